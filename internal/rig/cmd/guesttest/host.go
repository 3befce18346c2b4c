//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

// A hostRow is one run of go test.
type hostRow struct {
	module   string   // a nested module's directory; by default, the root
	packages []string // by default, all
	cgo      bool
	race     bool
	boot     bool   // lets tests boot guests
	device   string // runs each package in a guest with this device
	// arch is another GOARCH, and emulator the command that runs its programs.
	arch, emulator string
}

func (h hostRow) name() string {
	parts := []string{"host", h.module, h.device, h.arch}
	if h.arch != "" {
		parts[0] = "emulated"
	}
	if h.race {
		parts = append(parts, "race")
	}
	if h.boot {
		parts = append(parts, "boot")
	}
	return strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), "/")
}

func (h hostRow) command(ctx context.Context, root string, opts options) *exec.Cmd {
	args := []string{"test", "-json", "-vet=off", "-timeout=30m", "-run=" + opts.run, fmt.Sprint("-count=", opts.count), fmt.Sprint("-race=", h.race)}
	// The race detector would sleep a second after each package.
	env := []string{"CGO_ENABLED=0", "GORACE=atexit_sleep_ms=0", "GOARCH=" + h.arch}
	if h.cgo || h.race {
		env = append(env, "CGO_ENABLED=1")
	}
	switch {
	case h.boot:
		args, env = append(args, "-p=2"), append(env, testenv.BootVar+"=1")
	case h.device != "":
		args = append(args, fmt.Sprintf("-exec=go -C '%s' run ./internal/rig/cmd/guest -device %s", root, h.device))
	case h.emulator != "":
		args = append(args, "-ldflags=-w", "-exec="+h.emulator)
	}
	packages := h.packages
	if len(opts.packages) > 0 {
		packages = opts.packages
	} else if packages == nil {
		packages = []string{everything}
	}
	cmd := exec.CommandContext(ctx, "go", append(args, packages...)...)
	cmd.Dir = filepath.Join(root, h.module)
	cmd.Env = append(cmd.Environ(), env...)
	return cmd
}

func (h hostRow) execute(ctx context.Context, _ string, opts options, r *report) error {
	root, err := programs.Root(ctx)
	if err != nil {
		return err
	}
	var stdout bytes.Buffer
	cmd := h.command(ctx, root, opts)
	cmd.Stdout, cmd.Stderr = &stdout, &r.text
	runErr := cmd.Run()
	if cmd.ProcessState != nil {
		r.cpu = cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	}
	events, err := decode(&stdout)
	r.addPackages(events)
	if r.tally.failed > 0 {
		return err
	}
	return errors.Join(runErr, err)
}

// addPackages records what go test -json printed, in which packages are interleaved.
func (r *report) addPackages(events []event) {
	packages := map[string][]event{}
	for _, e := range events {
		if e.Action == "build-output" {
			r.text.WriteString(e.Output)
		} else if e.Package != "" {
			packages[e.Package] = append(packages[e.Package], e)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(packages)) {
		events := packages[path]
		end := events[len(events)-1]
		ok := end.Test == "" && (end.Action == "pass" || end.Action == "skip")
		r.addPackage("."+strings.TrimPrefix(path, programs.Module), events, "", ok, time.Duration(end.Elapsed*float64(time.Second)))
	}
}
