//go:build linux && cgo

package main

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/internal/lock"
)

// Each lock has a loop of its own, so that its calls are inlined as in a real use.
func timeSyncMutex() time.Duration {
	var mu sync.Mutex
	start := sidebyside.Now()
	for range depth {
		mu.Lock()
		mu.Unlock() //nolint:staticcheck // The lock alone is measured.
	}
	return sidebyside.Now() - start
}

func timeOwnMutex() time.Duration {
	var mu lock.Mutex
	start := sidebyside.Now()
	for range depth {
		mu.Lock()
		mu.Unlock() //nolint:staticcheck // The lock alone is measured.
	}
	return sidebyside.Now() - start
}

// printLocks times a lock and an unlock that nobody contends.
func printLocks(w io.Writer, o sidebyside.Options) {
	header := "\ncase\tlock and unlock ns\n"
	for _, c := range []struct {
		name       string
		time, idle func() time.Duration
	}{
		{"uncontended: sync.Mutex", timeSyncMutex, sidebyside.TimeNothing},
		{"uncontended: pthread_spinlock_t", timeSpinlock, libmlx5{}.Idle},
		{"uncontended: goverbs' mutex", timeOwnMutex, sidebyside.TimeNothing},
	} {
		if !o.Rows.MatchString(c.name) {
			continue
		}
		var rounds, idles sidebyside.Samples
		for end, more := sidebyside.Now()+o.Duration/100, true; more; more = sidebyside.Now() < end {
			rounds, idles = append(rounds, c.time()), append(idles, c.idle())
		}
		fmt.Fprintf(w, "%s%s\t%.1f\n", header, c.name, (rounds.Low()-idles.Low())/depth)
		header = ""
	}
}
