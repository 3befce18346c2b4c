//go:build linux && cgo

package main

import (
	"debug/elf"
	"encoding/xml"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

func TestMain(m *testing.M) {
	// A run against another rdma-core starts this program again.
	if slices.Contains(os.Args, "-json") {
		main()
		return
	}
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
	wantRows := []int{33, 12, 42, 45, 3, 2}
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

// prefixWith makes a prefix whose libmlx5 has these contents, and is of release 99.1.
func prefixWith(t *testing.T, library []byte) string {
	t.Helper()
	const name = "libmlx5.so.1.2.99.1"
	prefix := filepath.Join(t.TempDir(), "a prefix")
	dir := filepath.Join(prefix, "lib")
	if err := errors.Join(
		os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, name), library, 0o644), os.Symlink(name, filepath.Join(dir, "libmlx5.so.1")),
	); err != nil {
		t.Fatal(err)
	}
	return prefix
}

func TestAnotherRelease(t *testing.T) {
	system, err := measureHere(options{rows: regexp.MustCompile("^$")})
	if err != nil {
		t.Fatal(err)
	}
	library, err := os.ReadFile(system.Library)
	if err != nil {
		t.Fatal(err)
	}
	// The loader skips a file of the other word size.
	foreign := slices.Clone(library)
	foreign[elf.EI_CLASS] ^= byte(elf.ELFCLASS32 ^ elf.ELFCLASS64)
	for prefix, want := range map[string]string{
		prefixWith(t, library): "ratio to rdma-core " + system.Release + "\tratio to rdma-core 99.1\n",
		prefixWith(t, foreign): "was loaded in place of",
		t.TempDir():            "must be a prefix",
	} {
		var output strings.Builder
		err := run(&output, options{rows: regexp.MustCompile("locked.*SRQ"), rdmaCore: prefix})
		if got := fmt.Sprint(&output, err); !strings.Contains(got, want) {
			t.Errorf("want %q in:\n%s", want, got)
		}
	}
}

func TestEachRowIsAgainstTheFaster(t *testing.T) {
	costs := func(ours, theirs float64) result { return result{Go: cost{Post: ours}, C: cost{Post: theirs}} }
	// The machine was twice as slow during the second run.
	first, second := []result{costs(5, 10), costs(5, 10)}, []result{costs(10, 16), costs(10, 24)}
	got := againstFastest([]report{{Results: first}, {Results: second}})
	if want := []result{second[0], first[1]}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// completeAll completes whatever is posted, without looking at it.
func completeAll(t *testing.T, a *adapter, outcome plainmlx5.Syndrome) {
	t.Helper()
	for send, ok := a.qp.TakeSend(); ok; send, ok = a.qp.TakeSend() {
		if err := a.qp.CompleteSend(send, outcome); err != nil {
			t.Error(err)
		}
	}
	for recv, ok := a.qp.TakeRecv(); ok; recv, ok = a.qp.TakeRecv() {
		if err := a.qp.CompleteRecv(recv, messageSize, outcome); err != nil {
			t.Error(err)
		}
	}
}

func TestFaultsAreCaught(t *testing.T) {
	polls := func(c *contender, outcome plainmlx5.Syndrome) bool {
		completeAll(t, c.adapter, outcome)
		_, ok := c.poll()
		return ok
	}
	// Each follows the post of a full queue, and reports whether all seemed well.
	faults := map[string]func(*contender) bool{
		"none":            func(c *contender) bool { return polls(c, plainmlx5.Success) && c.adapter.settled() == nil },
		"no completions":  func(c *contender) bool { _, ok := c.poll(); return ok },
		"wrong status":    func(c *contender) bool { return polls(c, plainmlx5.Flushed) },
		"wrong ID":        func(c *contender) bool { c.number(depth); return polls(c, plainmlx5.Success) },
		"wrong timestamp": func(c *contender) bool { c.adapter.qp.SendCQ.Clock++; return polls(c, plainmlx5.Success) },
		"wrong entry":     func(c *contender) bool { c.adapter.want[0]++; return c.adapter.complete() == nil },
		"not taken":       func(c *contender) bool { return c.adapter.settled() == nil },
		"not polled": func(c *contender) bool {
			completeAll(t, c.adapter, plainmlx5.Success)
			return c.adapter.settled() == nil
		},
	}
	for _, benchCase := range allCases() {
		for fault, passes := range faults {
			r := row{benchCase: benchCase}
			if err := r.open(); err != nil {
				t.Fatal(err)
			}
			harmless := fault == "none" || fault == "wrong timestamp" && !r.timestamps
			for _, c := range r.contenders {
				c.number(0)
				if _, ok := c.post(); !ok {
					t.Errorf("%s: %s: a request was refused", r.name, c.name)
				} else if passes(c) != harmless {
					t.Errorf("%s: %s: with the fault %q, passed is %t", r.name, c.name, fault, !harmless)
				}
			}
			r.close()
		}
	}
}

func TestFaultsAmongManyQPsAreCaught(t *testing.T) {
	turns := slices.Repeat([]int{0, 1}, burst/2)
	for fault, cause := range map[string]func(a, b *adapter){
		"wrong entry": func(a, _ *adapter) { a.want[0]++ },
		"wrong QP":    func(a, b *adapter) { *a, *b = *b, *a },
	} {
		both, err := openCrowds(2)
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range both {
			if err := c.pass(turns, turns); err != nil {
				t.Errorf("%s: %v", c.name, err)
			}
			cause(c.adapters[0], c.adapters[1])
			if c.pass(turns, turns) == nil {
				t.Errorf("%s: %s went unnoticed", c.name, fault)
			}
		}
		both.close()
	}
}
