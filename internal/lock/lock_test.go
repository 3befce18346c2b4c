package lock

import (
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestExclusion(t *testing.T) {
	const goroutines, turns = 8, 50_000
	var m Mutex
	var all sync.WaitGroup
	count := 0
	for range goroutines {
		all.Go(func() {
			for i := range turns {
				m.Lock()
				seen := count
				if i%1000 == 0 {
					runtime.Gosched()
				}
				count = seen + 1
				m.Unlock()
			}
		})
	}
	all.Wait()
	if count != goroutines*turns {
		t.Errorf("counted %d, want %d", count, goroutines*turns)
	}
}

// A bubble's clock moves only while every goroutine sleeps.
func TestWaiterSleepsAndGoesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Mutex
		var served time.Time
		m.Lock()
		go func() {
			m.Lock()
			served = time.Now()
			m.Unlock()
		}()
		time.Sleep(time.Minute)
		released := time.Now()
		m.Unlock()
		m.Lock()
		if !served.Equal(released) {
			t.Errorf("the waiter was served at %v, and the mutex released at %v", served, released)
		}
	})
}

func TestWaiterSurvivesAMissedWakeUp(t *testing.T) {
	synctest.Test(t, func(*testing.T) {
		var m Mutex
		var waiter sync.WaitGroup
		m.Lock()
		waiter.Go(m.Lock)
		synctest.Wait()
		release(&m.held)
		waiter.Wait()
	})
}
