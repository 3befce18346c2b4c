//go:build linux && cgo

package main

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/lock"
)

// Each lock has a loop of its own, so that its calls are inlined as in a real use.
func timeSyncMutex() time.Duration {
	var mu sync.Mutex
	start := now()
	for range depth {
		mu.Lock()
		mu.Unlock() //nolint:staticcheck // The lock alone is measured.
	}
	return now() - start
}

func timeOwnMutex() time.Duration {
	var mu lock.Mutex
	start := now()
	for range depth {
		mu.Lock()
		mu.Unlock() //nolint:staticcheck // The lock alone is measured.
	}
	return now() - start
}

// printLocks times a lock and an unlock that nobody contends.
func printLocks(w io.Writer, o options) {
	header := "\ncase\tlock and unlock ns\n"
	for _, c := range []struct {
		name       string
		time, idle func() time.Duration
	}{
		{"uncontended: sync.Mutex", timeSyncMutex, timeNothing},
		{"uncontended: pthread_spinlock_t", timeSpinlock, libmlx5{}.idle},
		{"uncontended: goverbs' mutex", timeOwnMutex, timeNothing},
	} {
		if !o.rows.MatchString(c.name) {
			continue
		}
		var rounds, idles samples
		for end, more := now()+o.duration/100, true; more; more = now() < end {
			rounds, idles = append(rounds, c.time()), append(idles, c.idle())
		}
		fmt.Fprintf(w, "%s%s\t%.1f\n", header, c.name, (rounds.low()-idles.low())/depth)
		header = ""
	}
}
