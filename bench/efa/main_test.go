//go:build linux && cgo

package main

import (
	"errors"
	"log"
	"testing"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
)

func TestMain(m *testing.M) {
	if err := benchmark.WithSysfs(func() error { m.Run(); return nil }); err != nil {
		log.Fatal(err)
	}
}

func TestFaultsAreCaught(t *testing.T) {
	finishes := func(c *sidebyside.Contender, a *adapter) bool {
		if a.CompleteRound() != nil {
			return false
		}
		_, ok := c.Poll()
		return ok && a.Settled() == nil
	}
	// Each follows the post of a full queue, and reports whether all seemed well.
	faults := map[string]func(*sidebyside.Contender, *adapter) bool{
		"none":           finishes,
		"no completions": func(c *sidebyside.Contender, _ *adapter) bool { _, ok := c.Poll(); return ok },
		"wrong status":   func(c *sidebyside.Contender, a *adapter) bool { a.status++; return finishes(c, a) },
		"wrong ID":       func(c *sidebyside.Contender, a *adapter) bool { c.Number(depth); return finishes(c, a) },
		"wrong length":   func(c *sidebyside.Contender, a *adapter) bool { a.arrival.Length++; return finishes(c, a) },
		"wrong entry":    func(c *sidebyside.Contender, a *adapter) bool { a.want[len(a.want)-1]++; return finishes(c, a) },
		"one ID twice": func(_ *sidebyside.Contender, a *adapter) bool {
			for _, ring := range [][]byte{a.qp.Send.Memory, a.qp.Recv.Memory} {
				copy(ring[:len(a.want)], ring[len(a.want):])
			}
			return a.CompleteRound() == nil
		},
		"not taken":  func(_ *sidebyside.Contender, a *adapter) bool { return a.Settled() == nil },
		"not polled": func(_ *sidebyside.Contender, a *adapter) bool { return a.CompleteRound() != nil || a.Settled() == nil },
	}
	for _, benchCase := range allCases() {
		for fault, passes := range faults {
			r, err := openRow(benchCase)
			if err != nil && (benchCase.work != write || !errors.Is(err, errors.ErrUnsupported)) {
				t.Fatal(err)
			}
			harmless := fault == "none" || fault == "wrong length" && benchCase.work != recv
			for _, c := range r.Contenders {
				c.Number(0)
				if _, ok := c.Post(); !ok {
					t.Errorf("%s: %s: a request was refused", r.Name, c.Name)
				} else if passes(c, c.Adapter.(*adapter)) != harmless {
					t.Errorf("%s: %s: with the fault %q, passed is %t", r.Name, c.Name, fault, !harmless)
				}
			}
			r.Close()
		}
	}
}
