package siw

import (
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
)

// The kernel departs from verbs in two ways that would end a request's hold on its memory
// too soon, or never (sw/siw/siw_qp.c). A send or a write completes as soon as TCP has
// it, ahead of an earlier read. And nothing flushes what is posted after a failure.
// So the provider puts completions in order, and makes every flush itself.

// A sequence reports the requests of one queue, each once and in order.
type sequence struct {
	// posted is the poster's, and stopped says that the kernel is done with all of them.
	posted  atomic.Uint32
	stopped atomic.Bool
	cq      *cq
	owner   driver.Index
	op      driver.Opcode

	// These are the poller's. A send queue has a slot in early for each request.
	reported uint32
	early    []outcome
	failed   bool

	// The CQ's mutex guards these.
	listed bool
	next   *sequence
}

// outcome is how a send has ended, if it has.
type outcome struct {
	known  bool
	status driver.Status
}

func (s *sequence) slot(request uint32) *outcome { return &s.early[request&uint32(len(s.early)-1)] }

// add counts requests before the kernel can see them.
func (s *sequence) add(n int) {
	s.posted.Add(uint32(n))
	if s.stopped.Load() {
		s.cq.flushLater(s)
	}
}

// stop follows the kernel's move to the error state, which is final.
func (s *sequence) stop() {
	s.stopped.Store(true)
	s.cq.flushLater(s)
}

// report completes the oldest request if its outcome is known, or if flush is set.
func (s *sequence) report(wc *driver.Completion, flush bool) bool {
	if s.reported == s.posted.Load() {
		return false
	}
	var ended outcome
	if s.early != nil {
		ended, *s.slot(s.reported) = *s.slot(s.reported), outcome{}
	}
	switch {
	case !ended.known && !flush:
		return false
	case !ended.known, s.failed && ended.status == driver.StatusSuccess:
		ended.status = driver.StatusFlushed
	}
	*wc = driver.Completion{ID: driver.Ticket(s.owner, s.reported), Op: s.op, Status: ended.status}
	s.reported++
	s.failed = ended.status != driver.StatusSuccess
	return true
}

// flushLater has a poll flush the requests of a sequence that has stopped.
func (c *cq) flushLater(s *sequence) {
	c.mu.Lock()
	if !s.listed {
		s.listed, s.next = true, c.stopped.Swap(s)
	}
	c.mu.Unlock()
	c.wake()
}

// flush completes one request of a stopped sequence, unless the ring has an entry.
// That may be the request's own, from before it stopped.
func (c *cq) flush(wc *driver.Completion) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s := c.stopped.Load(); s != nil && c.waiting() == nil; s = c.stopped.Load() {
		if s.report(wc, true) {
			return true
		}
		c.stopped.Store(s.next)
		s.listed, s.next = false, nil
	}
	return false
}
