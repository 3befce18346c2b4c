package engine

import (
	"maps"
	"slices"
	"time"
)

// SRD keeps no order. The requests of a doorbell are shuffled, and one in lingerOdds
// stays behind until the next doorbell's have gone, or for at most Delay.
const (
	lingerOdds = 8

	// Delay is also the pause before a request that found no receive is tried again.
	Delay = 2 * time.Millisecond
)

// flight holds a QP's requests from their doorbell to their completion.
type flight struct {
	requests []request
	timer    *time.Timer
	ticking  bool
	listed   bool // in the fabric's blocked
}

type request struct {
	sendEntry
	stage   stage
	retries uint8
}

type stage uint8

const (
	lingering stage = iota
	blocked         // found no receive
	done
)

// advance tries the last fresh requests, and then those that were lingering.
func (q *qp) advance(fresh int) {
	if q.State == StateError {
		q.flushSends(func(*request) bool { return true })
		return
	}
	all, random := q.flight.requests, q.dev.random
	older, batch := all[:len(all)-fresh], all[len(all)-fresh:]
	if q.transport == SRD {
		random.Shuffle(fresh, func(i, j int) { batch[i], batch[j] = batch[j], batch[i] })
	}
	for i := range batch {
		if q.transport == UD || random.IntN(lingerOdds) != 0 {
			q.try(&batch[i])
		}
	}
	q.tryAll(older, lingering)
	q.settle()
}

func (q *qp) tryAll(requests []request, s stage) {
	for i := range requests {
		if requests[i].stage == s {
			q.try(&requests[i])
		}
	}
}

func (q *qp) try(r *request) {
	if q.State == StateSQD {
		return
	}
	s := q.execute(&r.sendEntry)
	if s == remoteNotReady && (q.RNRRetry == RetryForever || r.retries < q.RNRRetry) {
		r.stage = blocked
		return
	}
	q.finish(r, s)
}

func (q *qp) finish(r *request, s status) {
	switch {
	case s == success:
	case r.opcode() == opRead:
		q.dev.counters.FailedReads++
	case r.opcode() == opWrite:
		q.dev.counters.FailedWrites++
	}
	r.stage = done
	q.complete(completion{id: r.id(), status: s, opcode: r.opcode()})
}

func (q *qp) flushSends(chosen func(*request) bool) {
	for i := range q.flight.requests {
		if r := &q.flight.requests[i]; chosen(r) {
			q.finish(r, flushed)
		}
	}
	q.settle()
}

// settle forgets the requests that are done, and sees that the rest are tried again.
func (q *qp) settle() {
	f := &q.flight
	f.requests = slices.DeleteFunc(f.requests, func(r request) bool { return r.stage == done })
	var waits, timed bool
	for i := range f.requests {
		s := f.requests[i].stage
		waits = waits || s == blocked
		timed = timed || s == lingering || q.RNRRetry != RetryForever
	}
	if waits && !f.listed {
		f.listed, q.dev.fabric.blocked = true, append(q.dev.fabric.blocked, q)
	}
	if !timed || f.ticking || q.State == StateSQD {
		return
	}
	if f.ticking = true; f.timer == nil {
		f.timer = time.AfterFunc(Delay, q.tick)
	} else {
		f.timer.Reset(Delay)
	}
}

func (q *qp) tick() {
	q.dev.lock()
	defer q.dev.unlock()
	q.flight.ticking = false
	for i := range q.flight.requests {
		r := &q.flight.requests[i]
		if r.stage == blocked {
			r.retries++
		}
		q.try(r)
	}
	q.settle()
}

// Hurry tries every request that lingers, without waiting for its time.
func (f *Fabric) Hurry() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, d := range f.devices {
		for _, slot := range slices.Sorted(maps.Keys(d.qps.slots)) {
			d.qps.slots[slot].object.advance(0)
		}
	}
}

// cancel drops the requests without a word. A timer that is running finds none.
func (q *qp) cancel() { q.flight.requests = nil }

// unblock gives a try, which does not count, to every request that waits for a
// receive: one may have come, or its QP may have gone.
func (f *Fabric) unblock() {
	f.blocked = slices.DeleteFunc(f.blocked, func(q *qp) bool {
		q.tryAll(q.flight.requests, blocked)
		q.settle()
		q.flight.listed = len(q.flight.requests) > 0
		return !q.flight.listed
	})
}
