package uverbs

import (
	"slices"
	"sync"
	"sync/atomic"
)

// record is what the library remembers of a posted request. It has no pointers:
// storing one taken from a request would move every request to the heap.
type record struct {
	id     uint64
	length uint32
	// next is the number of the send after this one.
	next uint32
	// first is the tag of an object that the request uses, or zero. It has more
	// others in the queue's overflow table.
	first tag
	op    Opcode
	more  uint8
	flags SendFlags
}

// maxRecordedSGEs is what a record can count. Devices take far fewer.
const maxRecordedSGEs = 1<<8 - 1

// The bits of a queue's gate. Any of them stops posting.
const (
	gateState uint32 = 1 << iota
	gateShared
	gateRemoved
	gateClosed
)

// workQueue is the bookkeeping of a send, receive or shared receive queue, which
// is the same for every provider. Requests are numbered from zero, and a number
// masked is the index of its record; a shared queue uses slots instead.
//
// Locks are taken in this order: a QP's queue, a CQ, a shared queue, a window,
// the ledger.
type workQueue struct {
	// Three groups of fields lie on different cache lines: those that the poster
	// writes, those that nobody does, and those that the poller writes.

	// mu guards posting, unless the queue has a single owner.
	mu     sync.Mutex
	locked bool
	gate   atomic.Uint32
	// head is the next request's number. It may reach limit without a look at tail.
	head, limit uint32
	// permit is that of a writable region of the queue's PD.
	permit   permit
	refusals [reasons]refusal

	records []record
	// requests is a send queue's [driver.QPInfo.Requests].
	requests       []uint16
	mask           uint32
	qp             QPN
	depth, maxSGEs uint32
	maxInline      uint32
	maxLength      atomic.Uint32
	// overflow has maxSGEs tags for each record.
	overflow []tag
	kind     string
	owner    *resource
	// cq is nil for a shared queue.
	cq *CQ

	// The rest is guarded by the CQ's lock, or by mu in a shared queue.

	// tail is the number of the oldest request that has not retired.
	tail    uint32
	watches []watch
	hidden  hiddenSends
	_       [64]byte
}

// watch is something to do when a request retires.
type watch struct {
	// request is a number, or a slot of a shared queue.
	request uint32
	// held is let go. If it is nil, change is applied.
	held   *resource
	change windowChange
}

func (q *workQueue) init(kind string, owner *resource, pd *PD, depth, slots, sges int) {
	q.kind, q.owner, q.permit = kind, owner, pd.permit()|permitWrite
	q.depth, q.limit, q.maxSGEs = uint32(depth), uint32(depth), uint32(sges)
	q.maxLength.Store(maxRecvLength)
	q.records, q.mask = make([]record, slots), uint32(slots-1)
	q.overflow = make([]tag, slots*sges)
	for why := range reasons {
		q.refusals[why] = refusal{q, why}
	}
}

func (q *workQueue) lock() {
	if q.locked {
		q.mu.Lock()
	}
}

func (q *workQueue) unlock() {
	if q.locked {
		q.mu.Unlock()
	}
}

func (q *workQueue) slot(request uint32) uint32 { return request & q.mask }

func (q *workQueue) whyShut() reason {
	switch gate := q.gate.Load(); {
	case gate&gateClosed != 0:
		return refusedClosed
	case gate&gateRemoved != 0:
		return refusedRemoved
	case gate&gateShared != 0:
		return refusedShared
	default:
		return refusedState
	}
}

// explain returns a refusal's cause alone, for a call that is not a post.
func (q *workQueue) explain(why reason) error { return q.refusals[why].expand().Err }

// fits is the quick part of fit: if it is false, there may still be room.
func (q *workQueue) fits(n int) bool { return q.gate.Load() == 0 && uint(n) <= uint(q.limit-q.head) }

// fitsNow also counts the room that polling has made, as a full pipeline needs each time.
func (q *workQueue) fitsNow(n int) bool {
	_, why := q.fit(n)
	return why == accepted
}

// fit returns how many of n requests there is room for, and if not all, why.
func (q *workQueue) fit(n int) (int, reason) {
	if q.gate.Load() != 0 {
		return 0, q.whyShut()
	}
	if uint(n) > uint(q.limit-q.head) && q.cq != nil {
		q.cq.lock()
		q.limit = q.tail + q.depth
		q.cq.unlock()
	}
	if room := int(q.limit - q.head); room < n {
		return room, refusedFull
	}
	return n, accepted
}

// allows checks an object's permit; need is permitWrite or zero.
func (q *workQueue) allows(has uint64, need permit) reason {
	switch p := permit(has); {
	case p == 0:
		return refusedUsedAfterClose
	case p|permitWrite != q.permit:
		return refusedForeign
	case p&need != need:
		return refusedReadOnly
	}
	return accepted
}

// use notes in a record that its request uses an object.
func (q *workQueue) use(slot uint32, object tag) {
	if rec := &q.records[slot]; rec.first == 0 {
		rec.first = object
	} else if rec.first != object {
		q.overflow[slot*q.maxSGEs+uint32(rec.more)] = object
		rec.more++
	}
}

func (q *workQueue) uses(slot uint32, object tag) bool {
	rec := &q.records[slot]
	return rec.first == object || slices.Contains(q.overflow[slot*q.maxSGEs:][:rec.more], object)
}

// gather checks a request's slices and notes their regions in its record. It
// returns their total length and how many are not empty.
func (q *workQueue) gather(slot uint32, local *Slice, sgl []Slice, need permit) (length uint64, entries uint32, why reason) {
	for i, s := 0, local; ; i, s = i+1, &sgl[i] {
		if s.length != 0 {
			if entries++; entries > q.maxSGEs {
				return 0, 0, refusedSGEs
			}
			if why := q.allows(s.mr.permit.Load(), need); why != accepted {
				return 0, 0, why
			}
			if length += s.length; length > uint64(q.maxLength.Load()) {
				return 0, 0, refusedTooLong
			}
			q.use(slot, s.mr.tag)
		}
		if i == len(sgl) {
			return length, entries, accepted
		}
	}
}

// holdWhileQueued has the outstanding requests that use r hold it.
func (q *workQueue) holdWhileQueued(r *resource) {
	q.mu.Lock()
	defer q.mu.Unlock()
	hold := func(request uint32) {
		r.hold("a request on " + q.owner.name)
		// Posting adds watches too, into room that must stay free.
		spare := min(cap(q.watches)-len(q.watches), int(q.depth))
		q.watches = append(slices.Grow(q.watches, spare+1), watch{request: request, held: r})
	}
	if q.cq == nil {
		for slot := range uint32(len(q.records)) {
			if q.uses(slot, r.tag()) {
				hold(slot)
			}
		}
		return
	}
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	// Requests retire in order, so the newest is enough.
	for request := q.head; request != q.tail; {
		if request--; q.uses(q.slot(request), r.tag()) {
			hold(request)
			return
		}
	}
}

// settle ends the watches that due selects.
func (q *workQueue) settle(due func(watch) (ended, succeeded bool)) {
	kept := q.watches[:0]
	for _, w := range q.watches {
		switch ended, succeeded := due(w); {
		case !ended:
			kept = append(kept, w)
		case w.held != nil:
			w.held.letGo()
		default:
			w.change.apply(succeeded)
		}
	}
	clear(q.watches[len(kept):])
	q.watches = kept
}

// settleRetired ends the watches on the requests before tail. Only the last of
// them can have failed, since every failure has a completion of its own.
func (q *workQueue) settleRetired(last Status) {
	q.settle(func(w watch) (bool, bool) {
		age := int32(q.tail - w.request)
		return age > 0, age > 1 || last == StatusSuccess
	})
}

// restart forgets every request of a QP's queue, which the device has dropped,
// and returns the windows that those may or may not have changed. The caller holds mu.
func (q *workQueue) restart() (doubtful []*MW) {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	q.head, q.tail, q.limit = 0, 0, q.depth
	q.hidden.drop()
	for _, w := range q.watches {
		if w.held != nil {
			w.held.letGo()
		} else if mw := w.change.window; mw != nil {
			mw.abandon(w.change)
			doubtful = append(doubtful, mw)
		}
	}
	clear(q.watches)
	q.watches = q.watches[:0]
	return doubtful
}

// quiesce shuts the gate, and waits for a post or poll that found it open.
func (q *workQueue) quiesce(bit uint32) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.cq != nil {
		q.cq.mu.Lock()
		defer q.cq.mu.Unlock()
	}
	q.gate.Or(bit)
}
