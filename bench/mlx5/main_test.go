//go:build linux && cgo

package main

import (
	"encoding/xml"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

func TestMain(m *testing.M) {
	if err := withSysfs(func() error { m.Run(); return nil }); err != nil {
		log.Fatal(err)
	}
}

// With no time to spend, each row runs once, with all its checks.
func TestEveryRowRuns(t *testing.T) {
	var output strings.Builder
	svg := filepath.Join(t.TempDir(), "chart.svg")
	if err := run(&output, options{rows: regexp.MustCompile(""), svg: svg}); err != nil {
		t.Fatal(err)
	}
	tables := strings.Split(strings.TrimSpace(output.String()), "\n\n")
	wantRows := []int{12, 12, 3, 2}
	if len(tables) != len(wantRows) {
		t.Fatalf("want %d tables:\n%s", len(wantRows), &output)
	}
	for i, table := range tables {
		if strings.Count(table, "\n") != wantRows[i] {
			t.Errorf("want a header and %d rows:\n%s", wantRows[i], table)
		}
	}
	drawn, err := os.ReadFile(svg)
	if err != nil {
		t.Fatal(err)
	}
	if err := xml.Unmarshal(drawn, new(struct{})); err != nil {
		t.Errorf("the chart is not XML: %v", err)
	}
}

func TestFaultsAreCaught(t *testing.T) {
	completeAll := func(c *contender, outcome plainmlx5.Syndrome) {
		for send, ok := c.adapter.qp.TakeSend(); ok; send, ok = c.adapter.qp.TakeSend() {
			if err := c.adapter.qp.CompleteSend(send, outcome); err != nil {
				t.Error(err)
			}
		}
	}
	polls := func(c *contender) bool {
		_, ok := c.poll()
		return ok
	}
	// Each follows the post of a full queue, and reports whether all seemed well.
	for name, passes := range map[string]func(*contender) bool{
		"no completions": polls,
		"wrong status":   func(c *contender) bool { completeAll(c, plainmlx5.Flushed); return polls(c) },
		"wrong ID":       func(c *contender) bool { completeAll(c, plainmlx5.Success); c.number(depth); return polls(c) },
		"wrong entry":    func(c *contender) bool { c.adapter.want[0]++; return c.adapter.complete() == nil },
		"not polled":     func(c *contender) bool { completeAll(c, plainmlx5.Success); return c.adapter.settled() == nil },
	} {
		r := row{benchCase: benchCase{batch: 16, work: write}}
		if err := r.open(); err != nil {
			t.Fatal(err)
		}
		for _, c := range r.contenders {
			c.number(0)
			if _, ok := c.post(); !ok {
				t.Errorf("%s: a request was refused", c.name)
			} else if passes(c) {
				t.Errorf("%s: %s went unnoticed", c.name, name)
			}
			c.close()
		}
	}
}
