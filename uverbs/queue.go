package uverbs

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/lock"
)

// receipt is what the library keeps of a posted request. It has no pointers:
// storing one taken from a request would move every request to the heap.
type receipt struct {
	id     uint64
	length uint32
	// next is the number of the send after this one.
	next uint32
	// first is the tag of an object that the request uses, or zero. It has more
	// others in the queue's overflow table.
	first tag
	// op is zero in a slotted queue's free slots.
	op   Opcode
	more uint8
	// flags has the low byte of a send's, of which only Unsignaled matters later.
	flags uint8
	// watched says that something is to be done when the request retires.
	watched bool
}

func (r *receipt) silent() bool { return r.flags&uint8(Unsignaled) != 0 }

// maxReceiptSGEs is what a receipt can count. Devices take far fewer.
const maxReceiptSGEs = 1<<8 - 1

// The bits of a queue's gate. Any of them stops posting.
const (
	gateState uint32 = 1 << iota
	gateShared
	gateAbsent
	gateShutdown
	gateOverrun
	gateRemoved
	gateClosed
)

// workQueue is the bookkeeping of a send, receive or shared receive queue, which
// is the same for every provider. Requests are numbered from zero, and each has a
// slot for its receipt until it retires; retire.go has the two ways of that.
//
// Locks are taken in this order: a PD's uses, a QP's queue, a CQ, a shared queue,
// a window, the ledger.
type workQueue struct {
	// The fields that the poster writes lie on other cache lines than those that
	// nobody does, and than the progress, which the poller writes.

	// mu guards posting, unless the queue has a single owner.
	mu     lock.Mutex
	locked bool
	gate   atomic.Uint32
	// head is the next request's number. It may reach limit without a look at tail.
	head, limit uint32
	// permit is that of a region of the queue's PD with all rights, of which a
	// request can do without sinkExcused to fill a slice, and sourceExcused to read one.
	permit, sinkExcused, sourceExcused permit
	refusals                           [reasons]refusal

	receipts []receipt
	// requests is a send queue's [driver.QPInfo.Requests].
	requests []uint16
	*progress
	mask uint32
	// ordered is false if the queue has slots, and for one that its QP lacks.
	ordered, sends bool
	depth, maxSGEs uint32
	maxInline      uint32
	// minLength is the shortest receive; only datagrams have one.
	minLength uint32
	maxLength atomic.Uint32
	// maxMessage is the longest send, where reads and writes can be longer.
	maxMessage atomic.Uint32
	// overflow has maxSGEs tags for each receipt.
	overflow []tag
	slots    driver.Slots
	kind     string
	owner    *resource
	pd       *PD
	// cq is nil for a shared queue.
	cq *CQ

	// The next group is guarded by the CQ's lock, or by mu in a shared queue.

	pool  slotPool
	tally tally
	// What is to be done for a watched receipt is in holds or changes, by slot.
	holds   map[uint32][]*resource
	changes []windowChange
	hidden  hiddenSends
	claim   *claim

	survey survey
	// reserved is the queue's share of its CQ's, under the same lock.
	reserved int
	// doorbell is why the kernel last refused one.
	doorbellMu sync.Mutex
	doorbell   error
}

// progress is all that retiring an everyday request touches, beside its receipt. It
// is guarded by the CQ's lock, or by mu in a shared queue.
type progress struct {
	// inOrder is the queue's receipts if it is ordered.
	inOrder []receipt
	// tail counts the requests that have retired, and watches the watched receipts.
	tail, watches uint32
	qp            QPN
	index         driver.Index
}

// init makes the queue slotted if slots is not nil.
func (q *workQueue) init(kind string, owner *resource, pd *PD, depth, sges int, slots driver.Slots, p *progress) {
	count := max(driver.CeilPow2(depth), slots.Count())
	q.kind, q.owner, q.pd, q.permit = kind, owner, pd, pd.permit()|permitRights
	q.progress, q.sinkExcused, q.sourceExcused = p, permitCPU, permitCPU|permitWrite
	q.depth, q.maxSGEs, q.slots, q.ordered = uint32(depth), uint32(sges), slots, slots == nil && depth > 0
	q.maxLength.Store(maxRecvLength)
	q.receipts, q.mask = make([]receipt, count), uint32(count-1)
	q.overflow, q.claim = make([]tag, count*sges), new(claim)
	if q.ordered {
		q.inOrder = q.receipts
	}
	q.resetSlots()
	if depth == 0 {
		q.gate.Or(gateAbsent)
	}
	for why := range reasons {
		q.refusals[why] = refusal{q, why}
	}
}

func (q *workQueue) scatterToCQE() {
	q.sinkExcused &^= permitCPU
	q.pd.scatters.Store(true)
}

// lock and unlock are too large to be inlined, so the fast paths spell them out.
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

// freeze keeps out both posting and polling, until thaw.
func (q *workQueue) freeze() {
	q.mu.Lock()
	if q.cq != nil {
		q.cq.mu.Lock()
	}
}

func (q *workQueue) thaw() {
	if q.cq != nil {
		q.cq.mu.Unlock()
	}
	q.mu.Unlock()
}

// quiesce shuts the gate, and waits for a post or poll that found it open.
func (q *workQueue) quiesce(bit uint32) {
	q.freeze()
	defer q.thaw()
	q.gate.Or(bit)
}

func (q *workQueue) whyShut() reason {
	switch gate := q.gate.Load(); {
	case gate&gateClosed != 0:
		return refusedClosed
	case gate&gateRemoved != 0:
		return refusedRemoved
	case gate&gateOverrun != 0:
		return refusedOverrun
	case gate&gateShared != 0:
		return refusedShared
	case gate&gateAbsent != 0:
		return refusedAbsent
	case gate&gateShutdown != 0:
		return refusedShutdown
	default:
		return refusedState
	}
}

// explain returns a refusal's cause alone, for a call that is not a post.
func (q *workQueue) explain(why reason) error { return q.refusals[why].expand().Err }

// hasRoom is the fast part of fit: if it is false, there may still be room.
func (q *workQueue) hasRoom(n int) bool { return uint(n) <= uint(q.limit-q.head) }

// fitsNow also counts the room that polling has made, as a full pipeline needs each time.
// The hottest paths nest it under hasRoom, since with && the compiler makes a value of the two.
func (q *workQueue) fitsNow(n int) bool {
	_, why := q.fit(n)
	return why == accepted
}

// fit returns how many of n requests there is room for, and if not all, why.
func (q *workQueue) fit(n int) (int, reason) {
	if q.gate.Load() != 0 {
		return 0, q.whyShut()
	}
	if uint(n) > uint(q.limit-q.head) {
		if q.cq != nil {
			q.cq.lock()
		}
		q.raiseLimit()
		if q.cq != nil {
			q.cq.unlock()
		}
	}
	if room := int(q.limit - q.head); room < n {
		return room, refusedFull
	}
	return n, accepted
}

// raiseLimit counts the room that polling has made. The caller keeps pollers out.
func (q *workQueue) raiseLimit() {
	q.catchUp()
	q.limit = q.tail + q.depth
	if q.pool.free != nil {
		q.pool.assign(q.slots, q.limit)
	}
	q.markActive()
}

// allows checks an object's permit; need has the rights that it must include.
func (q *workQueue) allows(has uint64, need permit) reason {
	switch p := permit(has); {
	case p == 0:
		return refusedUsedAfterClose
	case p|permitRights != q.permit:
		return refusedForeign
	case need&^p&permitWrite != 0:
		return refusedReadOnly
	case need&^p&permitPinned != 0:
		return refusedOnDemand
	case need&^p != 0:
		return refusedNotCPU
	}
	return accepted
}

// use notes in a receipt that its request uses an object.
func (q *workQueue) use(slot uint32, object tag) {
	if rec := &q.receipts[slot]; rec.first == 0 {
		rec.first = object
	} else if rec.first != object {
		q.overflow[slot*q.maxSGEs+uint32(rec.more)] = object
		rec.more++
	}
}

// appendTags appends the objects that the request in slot uses.
func (q *workQueue) appendTags(tags []tag, slot uint32) []tag {
	rec := &q.receipts[slot]
	if rec.first == 0 {
		return tags
	}
	return append(append(tags, rec.first), q.overflow[slot*q.maxSGEs:][:rec.more]...)
}

// gather checks a request's slices and notes their regions in its receipt. It
// returns their total length and how many are not empty.
func (q *workQueue) gather(slot uint32, local *Slice, sgl []Slice, need permit) (length uint64, entries uint32, why reason) {
	for i, s := 0, local; ; i, s = i+1, &sgl[i] {
		if s.length != 0 {
			entries, length = entries+1, length+s.length
			if entries > q.maxSGEs {
				return 0, 0, refusedSGEs
			}
			if why := q.allows(s.mr.permit.Load(), need); why != accepted {
				return 0, 0, why
			}
			if length > uint64(q.maxLength.Load()) {
				return 0, 0, refusedTooLong
			}
			q.use(slot, s.mr.tag)
		}
		if i == len(sgl) {
			return length, entries, accepted
		}
	}
}
