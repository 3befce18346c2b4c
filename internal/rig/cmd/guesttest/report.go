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

// An event is a record of go tool test2json. Test is empty outside any test.
type event struct {
	Action, Package, Test, Output string
	Key, Value                    string // of an attribute
	Elapsed                       float64
}

func parse(ctx context.Context, output io.Reader) ([]event, error) {
	cmd := exec.CommandContext(ctx, "go", "tool", "test2json")
	cmd.Stdin = output
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go tool test2json: %w", err)
	}
	return decode(bytes.NewReader(out))
}

func decode(records io.Reader) ([]event, error) {
	var events []event
	for dec := json.NewDecoder(records); dec.More(); {
		var e event
		if err := dec.Decode(&e); err != nil {
			return events, fmt.Errorf("read the tests' results: %w", err)
		}
		events = append(events, e)
	}
	return events, nil
}

// A report is the outcome of one row.
type report struct {
	lacks lacks
	tally tally
	skips skips
	// faults sums up each failure in a line.
	faults  []string
	cpu     time.Duration
	verbose bool
	text    strings.Builder
}

// fault records a failure, which the caller counts.
func (r *report) fault(format string, args ...any) {
	line := fmt.Sprintf(format, args...)
	r.faults = append(r.faults, line)
	fmt.Fprintf(&r.text, "FAIL  %s\n", line)
}

// addPackage records a run of a test binary; ok says whether it exited with 0.
func (r *report) addPackage(path string, events []event, stderr string, ok bool, took time.Duration) {
	var count tally
	running := map[string][]string{} // the output of each test that has not ended
	needs := map[string]need.Need{}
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
		case e.Action == "attr" && e.Key == need.Attribute:
			needs[e.Test] = need.Need(e.Value)
			continue
		case e.Action == "pass":
			count.passed++
		case e.Action == "fail":
			count.failed++
			r.show(output)
			r.faults = append(r.faults, path+" "+e.Test)
		case e.Action == "skip" && r.lacks[needs[e.Test]]:
			count.skipped++
			r.skips[needs[e.Test]]++
		case e.Action == "skip":
			count.failed++
			r.fault("%s %s skipped (%s), %s", path, e.Test, skipReason(output), unexpected(needs[e.Test]))
		default:
			continue
		}
		delete(running, e.Test)
		delete(needs, e.Test)
	}

	if !ok {
		for _, test := range slices.Sorted(maps.Keys(running)) {
			r.show(running[test])
			if test != "" {
				count.failed++
				r.faults = append(r.faults, path+" "+test+" did not end")
			}
		}
		if count.failed == 0 {
			count.failed++
			r.faults = append(r.faults, path+" failed outside its tests")
		}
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
			r.fault("%s: the row asks for Test%s, and there is none", path, name)
		}
	}
}

// show prints a test's output, unless all output is printed anyway.
func (r *report) show(output []string) {
	if !r.verbose {
		r.text.WriteString(strings.Join(output, ""))
	}
}

// unexpected says what to do about a skip that a row does not expect.
func unexpected(n need.Need) string {
	if n == "" {
		return "which names no need: in place of t.Skip, call Skip on a constant of internal/rig/need"
	}
	return fmt.Sprintf("yet the row should have %q: name the need that is truly missing, "+
		"or correct the rule for this one in internal/rig/cmd/guesttest/expect.go", n)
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

// conclude records how the guest, or the go command, itself fared.
func (r *report) conclude(err error) {
	if err == nil && r.tally.passed+r.tally.failed == 0 {
		err = errors.New("no test ran")
	}
	if err != nil {
		r.tally.failed = max(r.tally.failed, 1)
		r.fault("%v", err)
	}
}
