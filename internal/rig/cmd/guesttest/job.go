//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
)

// execute boots the job's guest and runs each of its packages there.
func (j job) execute(ctx context.Context, dir string, opts options, r *report) error {
	cfg := guest.Config{Arch: j.arch, Kernel: j.kernel, Devices: strings.Split(j.device, ","), CPUs: j.cpus}
	if j.arch == "" {
		cfg.Programs = dir
	}
	if j.race {
		cfg.MemoryMiB = 2 * guest.DefaultMemoryMiB // for the detector's shadow memory
	}
	bootCtx, cancel := withTimeout(ctx, opts.timeout)
	defer cancel()
	g, err := guest.Boot(bootCtx, cfg)
	if err != nil {
		return err
	}
	defer func() { r.cpu = g.CPUTime() }()
	for i, t := range j.tasks {
		if err := j.runOne(ctx, g, dir, t, opts, r); err != nil {
			_ = g.Close() // err already holds what it would return
			for _, rest := range j.tasks[i+1:] {
				err = errors.Join(err, fmt.Errorf("not run: %s", rest.path))
			}
			return err
		}
	}
	return g.Close()
}

func (j job) runOne(ctx context.Context, g *guest.Guest, dir string, t task, opts options, r *report) error {
	// The binary's own limit comes first: it names the test that hangs.
	const grace = 30 * time.Second
	runCtx, cancel := withTimeout(ctx, opts.timeout+grace)
	defer cancel()
	run := opts.run
	if run == "" {
		run = pattern(t.only)
	} else {
		t.suite = suite{}
	}
	var stdout, stderr bytes.Buffer
	start := time.Now()
	status, runErr := g.Run(runCtx, guest.Command{
		Args: []string{
			j.binary(dir, t.target), "-test.v=test2json", "-test.paniconexit0", "-test.run=" + run, "-test.skip=" + pattern(t.except),
			fmt.Sprint("-test.count=", opts.count), fmt.Sprint("-test.timeout=", opts.timeout),
		},
		Env: j.env, Dir: t.dir, Stdout: &stdout, Stderr: &stderr,
	})
	// What an interrupted run printed is still worth showing.
	events, err := parse(context.WithoutCancel(ctx), &stdout)
	r.addPackage(t.path, events, stderr.String(), status == 0 && runErr == nil, time.Since(start))
	if status == 0 {
		r.require(t.path, t.only, events)
	}
	return errors.Join(runErr, err)
}

func withTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, d, fmt.Errorf("timed out after %v", d))
}
