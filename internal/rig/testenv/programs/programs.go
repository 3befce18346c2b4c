// Package programs finds and builds the programs that tests run: each directory
// of cmd and examples, and each C file in internal/rig/peers.
package programs

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// Module is the path of this module.
const Module = "github.com/goverbs/goverbs"

// A Program is a helper that is built from this module's source.
type Program struct {
	Name   string
	Source string // a Go package's directory, or a C file
	GOARCH string // of a Go program; by default, the environment's
}

// Root returns the module's directory, as seen from the working directory.
func Root(ctx context.Context) (string, error) {
	cmd := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", Module)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("find the source of %s from the working directory: %w\n%s", Module, err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}

// List returns all the programs.
func List(ctx context.Context) ([]Program, error) {
	root, err := Root(ctx)
	if err != nil {
		return nil, err
	}
	var all []Program
	for _, pattern := range []string{"cmd/*/*.go", "examples/*/*.go", "internal/rig/peers/*.c"} {
		files, err := fs.Glob(os.DirFS(root), pattern)
		if err != nil {
			return nil, err
		}
		for _, source := range files {
			if path.Ext(source) == ".go" {
				source = path.Dir(source)
			}
			p := Program{Name: strings.TrimSuffix(path.Base(source), ".c"), Source: filepath.Join(root, source)}
			switch i := slices.IndexFunc(all, func(q Program) bool { return q.Name == p.Name }); {
			case i < 0:
				all = append(all, p)
			case all[i] != p:
				return nil, fmt.Errorf("%s and %s are both named %s", all[i].Source, p.Source, p.Name)
			}
		}
	}
	return all, nil
}

// IsC reports whether the program needs gcc and rdma-core's headers.
func (p Program) IsC() bool { return filepath.Ext(p.Source) == ".c" }

// Build builds the program into dir and returns its path.
func (p Program) Build(ctx context.Context, dir string) (string, error) {
	target := filepath.Join(dir, p.Name)
	var cmd *exec.Cmd
	if p.IsC() {
		cmd = exec.CommandContext(ctx, "gcc", "-O1", "-Wall", "-o", target, p.Source, "-libverbs", "-lefa", "-lmlx5", "-lrdmacm")
	} else {
		cmd = exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", target)
		cmd.Dir = p.Source
		cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOARCH="+cmp.Or(p.GOARCH, os.Getenv("GOARCH")))
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", p.Name, err, out)
	}
	return target, nil
}
