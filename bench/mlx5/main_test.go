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

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

func TestMain(m *testing.M) {
	// A run against another rdma-core starts this program again.
	if slices.Contains(os.Args, "-json") {
		main()
		return
	}
	if err := benchmark.WithSysfs(func() error { m.Run(); return nil }); err != nil {
		log.Fatal(err)
	}
}

// With no time to spend, each row runs once, with all its checks.
func TestEveryRowRuns(t *testing.T) {
	var output strings.Builder
	defer func() { *svg = "" }()
	*svg = filepath.Join(t.TempDir(), "chart.svg")
	if err := benchmark.Run(&output, sidebyside.Options{Rows: regexp.MustCompile("")}); err != nil {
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
	drawn, err := os.ReadFile(*svg)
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
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	system := regexp.MustCompile(`/.*/libmlx5\.so\.1\.\d+\.(.*)`).FindStringSubmatch(string(maps))
	library, err := os.ReadFile(system[0])
	if err != nil {
		t.Fatal(err)
	}
	// The loader skips a file of the other word size.
	foreign := slices.Clone(library)
	foreign[elf.EI_CLASS] ^= byte(elf.ELFCLASS32 ^ elf.ELFCLASS64)
	for prefix, want := range map[string]string{
		prefixWith(t, library): "ratio to rdma-core " + system[1] + "\tratio to rdma-core 99.1\n",
		prefixWith(t, foreign): "was loaded in place of",
		t.TempDir():            "must be a prefix",
	} {
		var output strings.Builder
		err := benchmark.Run(&output, sidebyside.Options{Rows: regexp.MustCompile("locked.*SRQ"), RDMACore: prefix})
		if got := fmt.Sprint(&output, err); !strings.Contains(got, want) {
			t.Errorf("want %q in:\n%s", want, got)
		}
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

func adapterOf(c *sidebyside.Contender) *adapter { return c.Adapter.(*adapter) }

func TestFaultsAreCaught(t *testing.T) {
	polls := func(c *sidebyside.Contender, outcome plainmlx5.Syndrome) bool {
		completeAll(t, adapterOf(c), outcome)
		_, ok := c.Poll()
		return ok
	}
	// Each follows the post of a full queue, and reports whether all seemed well.
	faults := map[string]func(*sidebyside.Contender) bool{
		"none": func(c *sidebyside.Contender) bool {
			return polls(c, plainmlx5.Success) && adapterOf(c).Settled() == nil
		},
		"no completions":  func(c *sidebyside.Contender) bool { _, ok := c.Poll(); return ok },
		"wrong status":    func(c *sidebyside.Contender) bool { return polls(c, plainmlx5.Flushed) },
		"wrong ID":        func(c *sidebyside.Contender) bool { c.Number(depth); return polls(c, plainmlx5.Success) },
		"wrong timestamp": func(c *sidebyside.Contender) bool { adapterOf(c).qp.SendCQ.Clock++; return polls(c, plainmlx5.Success) },
		"wrong entry":     func(c *sidebyside.Contender) bool { adapterOf(c).want[0]++; return adapterOf(c).complete() == nil },
		"not taken":       func(c *sidebyside.Contender) bool { return adapterOf(c).Settled() == nil },
		"not polled": func(c *sidebyside.Contender) bool {
			completeAll(t, adapterOf(c), plainmlx5.Success)
			return adapterOf(c).Settled() == nil
		},
	}
	for _, benchCase := range allCases() {
		for fault, passes := range faults {
			r, err := openRow(benchCase)
			if err != nil {
				t.Fatal(err)
			}
			harmless := fault == "none" || fault == "wrong timestamp" && !benchCase.timestamps
			for _, c := range r.Contenders {
				c.Number(0)
				if _, ok := c.Post(); !ok {
					t.Errorf("%s: %s: a request was refused", r.Name, c.Name)
				} else if passes(c) != harmless {
					t.Errorf("%s: %s: with the fault %q, passed is %t", r.Name, c.Name, fault, !harmless)
				}
			}
			r.Close()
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
		both.Close()
	}
}
