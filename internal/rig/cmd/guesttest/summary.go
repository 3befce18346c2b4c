//go:build linux

package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/need"
)

// A tally counts tests and subtests. A crash, a broken guest or an unexpected skip
// counts as a failure.
type tally struct{ passed, failed, skipped int }

func (t tally) String() string {
	return fmt.Sprintf("%d passed, %d failed, %d skipped", t.passed, t.failed, t.skipped)
}

func (t *tally) add(u tally) {
	t.passed += u.passed
	t.failed += u.failed
	t.skipped += u.skipped
}

// skips counts the tests that skipped for each need.
type skips map[need.Need]int

// A summary is the outcome of all rows.
type summary struct {
	tally  tally
	skips  skips
	faults []string
}

func (s *summary) add(row string, r *report) {
	s.tally.add(r.tally)
	for n, count := range r.skips {
		s.skips[n] += count
	}
	for _, fault := range r.faults {
		line, _, _ := strings.Cut(fault, "\n")
		s.faults = append(s.faults, row+": "+line)
	}
}

func (s *summary) String() string {
	var text strings.Builder
	if len(s.skips) > 0 {
		text.WriteString("Skipped as their rows expect, for want of:\n")
	}
	commonestFirst := func(a, b need.Need) int { return cmp.Or(s.skips[b]-s.skips[a], cmp.Compare(a, b)) }
	for _, n := range slices.SortedFunc(maps.Keys(s.skips), commonestFirst) {
		fmt.Fprintf(&text, "%6d  %s\n", s.skips[n], n)
	}
	for _, fault := range s.faults {
		fmt.Fprintf(&text, "FAIL  %s\n", fault)
	}
	fmt.Fprintln(&text, s.tally)
	return text.String()
}
