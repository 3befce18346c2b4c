package rdmatest

import (
	"regexp"
	"runtime"
	"testing"
	"time"
)

// AllocationRuns is how often [NoAllocation] calls its function, after once to warm up.
const AllocationRuns = 64

// NoAllocation fails the test if call allocates, itself or through the goroutines that it wakes.
// The mean is rounded down, which hides what the runtime allocates for its threads and timers.
func NoAllocation(t testing.TB, call func()) {
	t.Helper()
	settle(t)
	if n := testing.AllocsPerRun(AllocationRuns, call); n != 0 {
		t.Errorf("each call makes %v allocations", n)
	}
}

// Only our own system calls count, since the profiler's and os/signal's last for ever.
var busyGoroutine = regexp.MustCompile(`(?m)^goroutine \d+ .*\[(runnable|preempted|syscall.*\n(.+\n)*.*/goverbs/)`)

// settle waits until every other goroutine is blocked. Allocations are counted for the
// whole process, so goroutines that are still starting or ending would add theirs.
func settle(t testing.TB) {
	t.Helper()
	buffer := make([]byte, 1<<20)
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		stacks := buffer[:runtime.Stack(buffer, true)]
		if !busyGoroutine.Match(stacks) {
			return
		}
		if time.Since(start) > patience {
			t.Fatalf("other goroutines stay busy:\n%s", stacks)
		}
	}
}
