//go:build linux

package safety_test

import (
	"fmt"
	"os"
	"runtime"
	"runtime/metrics"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// census is what the process holds, as the kernel and the runtime see it.
type census struct {
	Descriptors, Goroutines int
	PinnedKiB               int
	// SharedBytes covers registers, the kernel's rings and off-heap regions, and
	// PrivateBytes the rings that a provider maps for itself.
	SharedBytes, PrivateBytes int64
}

func takeCensus(t testing.TB) census {
	t.Helper()
	c := census{
		Descriptors: len(must(os.ReadDir("/proc/self/fd"))(t)),
		Goroutines:  runtime.NumGoroutine(),
		PinnedKiB:   pinnedKiB(t),
	}
	// The runtime may grow while it is measured.
	for {
		last := c
		c.SharedBytes, c.PrivateBytes = mappedBytes(t)
		if c == last {
			return c
		}
	}
}

// wantCensus allows for goroutines that have finished their work but not yet gone.
func wantCensus(t testing.TB, want census) {
	t.Helper()
	for ctx := rdmatest.Context(t); runtime.NumGoroutine() > want.Goroutines && ctx.Err() == nil; {
		time.Sleep(time.Millisecond)
	}
	got := takeCensus(t)
	got.Goroutines = max(got.Goroutines, want.Goroutines)
	// The runtime counts a few of its tables in bytes. A leak is whole pages.
	if more, page := got.PrivateBytes-want.PrivateBytes, int64(os.Getpagesize()); more > 0 && more < 3*page && more%page != 0 {
		got.PrivateBytes = want.PrivateBytes
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("the process holds something else (-before +after):\n%s", diff)
	}
}

// kernelObjects returns the device's counts of PDs, CQs, QPs, regions, SRQs and
// contexts, across all processes.
func kernelObjects(t testing.TB) string {
	t.Helper()
	return strings.TrimSpace(run(t, "rdma", "resource", "show", testenv.Device(t)))
}

func wantKernelObjects(t testing.TB, want string) {
	t.Helper()
	if got := kernelObjects(t); got != want {
		t.Fatalf("the kernel has other objects:\nbefore: %s\nafter:  %s", want, got)
	}
}

func pinnedKiB(t testing.TB) int { return processStatus(t, "VmPin") }

func processStatus(t testing.TB, field string) (value int) {
	t.Helper()
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))(t)), "\n"+field+":")
	must(fmt.Sscan(rest, &value))(t)
	return value
}

// mappedBytes counts what is mapped outside the Go runtime. Adjacent private
// mappings merge, so they can be told from the runtime's only by their total.
func mappedBytes(t testing.TB) (shared, private int64) {
	t.Helper()
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/maps"))(t))) {
		var start, end uint64
		var mode string
		must(fmt.Sscanf(line, "%x-%x %s", &start, &end, &mode))(t)
		if strings.HasSuffix(mode, "s") {
			shared += int64(end - start)
		} else if mode == "rw-p" && !strings.Contains(line, "[stack]") {
			private += int64(end - start)
		}
	}
	// The C library and the race detector map memory that the runtime does not count.
	if !builtWith("CGO_ENABLED", "0") {
		return shared, 0
	}
	return shared, private - int64(metric("/memory/classes/total:bytes"))
}

func metric(name string) uint64 {
	samples := []metrics.Sample{{Name: name}}
	metrics.Read(samples)
	return samples[0].Value.Uint64()
}

// liveHeap collects twice, because a sync.Pool keeps its contents through one
// collection, and each netlink socket has a pool of its own.
func liveHeap() int64 {
	runtime.GC()
	runtime.GC()
	return int64(metric("/gc/heap/live:bytes"))
}

// isMapped reports whether a shared mapping starts at address.
func isMapped(t testing.TB, address uint64) bool {
	t.Helper()
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/maps"))(t))) {
		if strings.HasPrefix(line, fmt.Sprintf("%x-", address)) && strings.Contains(line, " rw-s ") {
			return true
		}
	}
	return false
}
