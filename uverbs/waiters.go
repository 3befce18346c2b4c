package uverbs

import (
	"slices"
	"sync"
)

// signal wakes one goroutine, now or when it next receives.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) wake() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// await reports whether s was woken before done, which may be nil, was closed.
func (s signal) await(done <-chan struct{}) bool {
	if done == nil {
		<-s // This costs a third of a select.
		return true
	}
	select {
	case <-s:
		return true
	case <-done:
		return false
	}
}

func (s signal) clear() {
	select {
	case <-s:
	default:
	}
}

// waiters are the goroutines that sleep on a CQ or a QP.
type waiters struct {
	mu      sync.Mutex
	signals list[signal]
}

func (l *waiters) wake() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := range l.signals.all() {
		s.wake()
	}
}

// waiter is a goroutine's places among the waiters of several objects.
type waiter struct {
	woken signal
	seats []seat
	pool  *waiterPool
}

type seat struct {
	link[signal]
	among *waiters
}

// waiterPool keeps idle waiters. Each device has its own, because a channel that
// was made in a testing/synctest bubble must not be used outside it.
type waiterPool struct {
	mu   sync.Mutex
	idle []*waiter
}

// join returns a waiter that any of cqs wakes, and qp unless it is nil.
func (p *waiterPool) join(cqs []*CQ, qp *QP) *waiter {
	w := p.get()
	// Lists point into seats, which must not move afterwards.
	w.seats = slices.Grow(w.seats, len(cqs)+1)
	for _, cq := range cqs {
		w.sit(&cq.waiters)
	}
	if qp != nil {
		w.sit(&qp.waiters)
	}
	return w
}

func (p *waiterPool) get() *waiter {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.idle) - 1
	if last < 0 {
		return &waiter{woken: newSignal(), pool: p}
	}
	w := p.idle[last]
	p.idle = p.idle[:last]
	return w
}

func (w *waiter) sit(among *waiters) {
	w.seats = append(w.seats, seat{among: among})
	among.mu.Lock()
	defer among.mu.Unlock()
	among.signals.push(&w.seats[len(w.seats)-1].link, w.woken)
}

// leave undoes join.
func (w *waiter) leave() {
	for i := range w.seats {
		s := &w.seats[i]
		s.among.mu.Lock()
		s.leave()
		s.among.mu.Unlock()
		s.among = nil
	}
	w.seats = w.seats[:0]
	w.woken.clear()
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.pool.idle = append(w.pool.idle, w)
}
