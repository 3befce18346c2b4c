//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
)

// A tally counts tests and subtests. A crash or a broken guest counts as a failure.
type tally struct{ passed, failed, skipped int }

func (t tally) String() string {
	return fmt.Sprintf("%d passed, %d failed, %d skipped", t.passed, t.failed, t.skipped)
}

func (t *tally) add(u tally) {
	t.passed += u.passed
	t.failed += u.failed
	t.skipped += u.skipped
}

// An event is a record of go tool test2json. Test is empty outside any test.
type event struct{ Action, Test, Output string }

func parse(ctx context.Context, output io.Reader) ([]event, error) {
	cmd := exec.CommandContext(ctx, "go", "tool", "test2json")
	cmd.Stdin = output
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go tool test2json: %w", err)
	}
	var events []event
	for dec := json.NewDecoder(bytes.NewReader(out)); dec.More(); {
		var e event
		if err := dec.Decode(&e); err != nil {
			return nil, fmt.Errorf("go tool test2json: %w", err)
		}
		events = append(events, e)
	}
	return events, nil
}

// A report is the outcome of one row.
type report struct {
	tally   tally
	cpu     time.Duration
	verbose bool
	text    strings.Builder
}

// addPackage records a run of a test binary; ok says whether it exited with 0.
func (r *report) addPackage(path string, events []event, stderr string, ok bool, took time.Duration) {
	var count tally
	running := map[string][]string{} // the output of each test that has not ended
	for _, e := range events {
		output := running[e.Test]
		switch {
		case e.Action == "output" && r.verbose:
			r.text.WriteString(e.Output)
			fallthrough
		case e.Action == "output":
			running[e.Test] = append(output, e.Output)
			continue
		case e.Test == "":
			continue
		case e.Action == "pass":
			count.passed++
		case e.Action == "fail":
			count.failed++
			r.show(output)
		case e.Action == "skip":
			// These tests are not left out: they run on the host.
			if reason := skipReason(output); !strings.Contains(reason, string(need.Host)) {
				count.skipped++
				fmt.Fprintf(&r.text, "skip  %s %s: %s\n", path, e.Test, reason)
			}
		default:
			continue
		}
		delete(running, e.Test)
	}

	if !ok {
		for _, test := range slices.Sorted(maps.Keys(running)) {
			r.show(running[test])
			if test != "" {
				count.failed++
			}
		}
		count.failed = max(count.failed, 1)
	}
	verdict := "ok  "
	if count.failed > 0 {
		verdict = "FAIL"
	}
	if count.failed > 0 || r.verbose {
		r.text.WriteString(stderr)
	}
	if count != (tally{}) {
		fmt.Fprintf(&r.text, "%s  %s: %v (%v)\n", verdict, path, count, took.Round(time.Second))
	}
	r.tally.add(count)
}

// require fails each name that no test had, so that renaming a test cannot take
// it out of a row unnoticed.
func (r *report) require(path string, names []string, events []event) {
	for _, name := range names {
		if !slices.ContainsFunc(events, func(e event) bool { return strings.HasPrefix(e.Test, "Test"+name) }) {
			r.tally.failed++
			fmt.Fprintf(&r.text, "FAIL  %s: the row asks for Test%s, and there is none\n", path, name)
		}
	}
}

// show prints a test's output, unless all output is printed anyway.
func (r *report) show(output []string) {
	if !r.verbose {
		r.text.WriteString(strings.Join(output, ""))
	}
}

// skipReason returns the last line that a test logged.
func skipReason(output []string) string {
	for _, line := range slices.Backward(output) {
		if !strings.HasPrefix(line, "=== ") && !strings.HasPrefix(line, "--- ") {
			return strings.TrimSpace(line)
		}
	}
	return "no reason given"
}

// conclude records how the guest itself fared.
func (r *report) conclude(err error) {
	if err == nil && r.tally.passed+r.tally.failed == 0 {
		err = errors.New("no test ran")
	}
	if err != nil {
		r.tally.failed = max(r.tally.failed, 1)
		fmt.Fprintf(&r.text, "FAIL  %v\n", err)
	}
}
