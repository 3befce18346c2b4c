//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

// self imports testenv to make guests, not to be tested in them.
const self = programs.Module + "/internal/rig/cmd/guesttest"

var errNoRow = errors.New("no row matches; -list prints them")

// A job is a row with the packages that it is to test.
type job struct {
	row
	tasks []task
}

// A target is a package with tests.
type target struct {
	path string // relative to the module
	dir  string
}

// A task is one run of a target's tests.
type task struct {
	target
	suite
}

func (r row) goarch() string { return cmp.Or(r.arch, guest.DefaultArch) }

// binary returns where a target's tests are built for this row.
func (r row) binary(dir string, t target) string {
	variant := r.goarch()
	if r.race {
		variant += "-race"
	}
	return filepath.Join(dir, variant+".d", t.path, filepath.Base(t.dir)+".test")
}

// plan returns what is left of the rows by the user's choice of rows and packages.
func plan(ctx context.Context, rows []row, opts options) ([]job, error) {
	root, err := programs.Root(ctx)
	if err != nil {
		return nil, err
	}
	known, err := findTargets(ctx, root, []string{everything})
	if err != nil {
		return nil, err
	}
	chosen := known
	if len(opts.packages) > 0 {
		if chosen, err = findTargets(ctx, "", opts.packages); err != nil {
			return nil, err
		}
	}
	var jobs []job
	for _, r := range rows {
		if !opts.rows.MatchString(r.name()) {
			continue
		}
		tasks, err := r.tasks(known)
		if err != nil {
			return nil, err
		}
		tasks = slices.DeleteFunc(tasks, func(t task) bool { return !slices.Contains(chosen, t.target) })
		if len(tasks) > 0 {
			jobs = append(jobs, job{r, tasks})
		}
	}
	if len(jobs) == 0 {
		return nil, errNoRow
	}
	return jobs, nil
}

func (r row) tasks(known []target) ([]task, error) {
	var tasks []task
	for _, s := range r.suites {
		if !slices.ContainsFunc(known, s.has) {
			return nil, fmt.Errorf("row %s: no test in %s imports internal/rig/testenv", r.name(), s.packages)
		}
		tasks = slices.DeleteFunc(tasks, func(t task) bool { return s.has(t.target) })
		for _, t := range known {
			if s.has(t) && !s.none {
				tasks = append(tasks, task{t, s})
			}
		}
	}
	return tasks, nil
}

func (s suite) has(t target) bool {
	tree, isTree := strings.CutSuffix(s.packages, "...")
	return t.path == s.packages || isTree && strings.HasPrefix(t.path+"/", tree)
}

// findTargets returns the packages whose tests import testenv, directly or not.
func findTargets(ctx context.Context, dir string, patterns []string) ([]target, error) {
	cmd := exec.CommandContext(ctx, "go", append([]string{"list", "-test", "-json=ImportPath,Dir,Deps"}, patterns...)...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w", err)
	}
	isTestenv := func(dep string) bool {
		path, _, _ := strings.Cut(dep, " ") // a variant built for a test has a suffix
		return path == programs.Module+"/internal/rig/testenv"
	}
	var targets []target
	for dec := json.NewDecoder(bytes.NewReader(out)); dec.More(); {
		var p struct {
			ImportPath, Dir string
			Deps            []string
		}
		if err := dec.Decode(&p); err != nil {
			return nil, fmt.Errorf("go list: %w", err)
		}
		path, isTest := strings.CutSuffix(p.ImportPath, ".test")
		if isTest && path != self && slices.ContainsFunc(p.Deps, isTestenv) {
			targets = append(targets, target{"." + strings.TrimPrefix(path, programs.Module), p.Dir})
		}
	}
	if len(targets) == 0 {
		return nil, fmt.Errorf("no test in %s imports internal/rig/testenv", strings.Join(patterns, " "))
	}
	return targets, nil
}

// buildTests builds each binary once, however many rows run it.
func buildTests(ctx context.Context, dir string, jobs []job) error {
	built := map[string]bool{}
	for _, j := range jobs {
		for _, t := range j.tasks {
			binary := j.binary(dir, t.target)
			if built[binary] {
				continue
			}
			built[binary] = true
			cgo := "CGO_ENABLED=0"
			if j.race {
				cgo = "CGO_ENABLED=1"
			}
			cmd := exec.CommandContext(ctx, "go", "test", "-c", "-vet=off", "-ldflags=-w", fmt.Sprint("-race=", j.race), "-o", binary)
			cmd.Dir = t.dir
			// The compiler is quicker with a larger heap.
			cmd.Env = append(cmd.Environ(), cgo, "GOARCH="+j.goarch(), "GOGC=400")
			if out, err := cmd.CombinedOutput(); err != nil {
				return fmt.Errorf("build the tests of %s: %w\n%s", t.path, err, out)
			}
		}
	}
	return nil
}
