// Package lock has the mutex of the data path.
//
// sync.Mutex takes two locked instructions, and each costs about as much as
// encoding a request. This one takes one to lock and a plain store to unlock, as a
// spinlock does, but its waiters sleep and cannot starve.
package lock

import (
	"sync"
	"sync/atomic"
	"time"
)

// Mutex is a mutual exclusion lock. The zero Mutex is unlocked.
type Mutex struct {
	held uint32
	// wanted is set by the first waiter, and sends newcomers to the back of the line.
	wanted atomic.Uint32
	// line holds the other waiters, and guards the creation of sleep.
	line  sync.Mutex
	sleep *sleep
}

// sleep is where the first waiter sleeps.
type sleep struct {
	woken chan struct{}
	timer *time.Timer
}

// Lock waits until it has the mutex.
func (m *Mutex) Lock() {
	if m.wanted.Load() != 0 || !atomic.CompareAndSwapUint32(&m.held, 0, 1) {
		m.wait()
	}
}

// Unlock releases the mutex, which the caller holds.
func (m *Mutex) Unlock() {
	release(&m.held)
	if m.wanted.Load() != 0 {
		m.wake()
	}
}

// A short spin outlasts a post or a poll on another CPU, and a long one also the
// cache misses that its stores may be queued behind.
const shortSpin, longSpin = 200, 8000

func (m *Mutex) spin(tries int, heedLine bool) bool {
	for range tries {
		if heedLine && m.wanted.Load() != 0 {
			return false
		}
		if atomic.LoadUint32(&m.held) == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1) {
			return true
		}
	}
	return false
}

func (m *Mutex) wait() {
	if m.spin(shortSpin, true) {
		return
	}
	m.line.Lock()
	defer m.line.Unlock()
	// Unlock has no fence, so it may miss wanted while we miss its store. That store
	// is on its way, though, and the long spin all but always sees it. The timer is for the rest.
	const lookAgain = time.Millisecond
	if m.sleep == nil {
		m.sleep = &sleep{make(chan struct{}, 1), time.NewTimer(lookAgain)}
	}
	m.wanted.Store(1)
	for delay, tries := lookAgain, longSpin; !m.spin(tries, false); delay, tries = min(2*delay, time.Second), shortSpin {
		m.sleep.timer.Reset(delay)
		select {
		case <-m.sleep.woken:
		case <-m.sleep.timer.C:
		}
	}
	m.wanted.Store(0)
}

//go:noinline
func (m *Mutex) wake() {
	select {
	case m.sleep.woken <- struct{}{}:
	default:
	}
}
