package uverbs

// A queue is ordered or slotted, which is what this file is about.
// In an ordered one, a request's number gives its slot, and a completion retires
// every request up to its own. In a slotted one, a request takes a free slot, and a
// completion retires that alone. Either way, retiring settles the request's watch.

// slot returns that of a request which is about to be posted, or is among the latest.
func (q *workQueue) slot(request uint32) uint32 {
	if len(q.slots) != 0 {
		return q.slots.Of(request)
	}
	return request & q.mask
}

// outstanding reports whether slot has a request that has not retired.
func (q *workQueue) outstanding(slot uint32) bool {
	if q.slots != nil {
		return q.receipts[slot].op != 0
	}
	return (slot-q.tail)&q.mask < q.head-q.tail
}

// retiredBefore reports whether every send before the given one has retired.
func (q *workQueue) retiredBefore(request uint32) bool {
	if int32(q.tail-request) < 0 {
		return false
	}
	for slot := range q.slots.Count() {
		if rec := &q.receipts[slot]; rec.op != 0 && int32(rec.next-request) <= 0 {
			return false
		}
	}
	return true
}

// retire ends the request that completed at a provider's position, and returns its
// receipt. It reports false if there is no such request.
func (q *workQueue) retire(position uint32, wc *Completion) (rec receipt, found bool) {
	succeeded := wc.Status == StatusSuccess
	switch {
	case q.slots != nil:
		slot := position & q.mask
		rec = q.receipts[slot]
		if rec.op == 0 {
			return rec, false
		}
		if succeeded {
			q.tally.bytes += uint64(rec.length)
		}
		q.settle(slot, succeeded)
		q.vacate(slot)
	case wc.Op == OpSend:
		slot := requestAt(q.requests, position) & q.mask
		rec = q.receipts[slot]
		if !succeeded {
			q.receipts[slot].length = 0
		}
		q.retireUpTo(rec.next, succeeded)
	default:
		rec = q.receipts[q.tail&q.mask]
		q.retireUpTo(q.tail+1, succeeded)
	}
	return rec, true
}

// vacate retires a slotted queue's request, which has no watch.
func (q *workQueue) vacate(slot uint32) {
	q.receipts[slot].op = 0
	if q.pool.free != nil {
		q.pool.put(slot)
	} else {
		q.requeue(q.tail, slot)
	}
	q.tail++
}

// requestAt returns the low bits of the number of the send at a provider's position.
func requestAt(requests []uint16, position uint32) uint32 {
	if len(requests) != 0 {
		return uint32(requests[uint(position)&uint(len(requests)-1)])
	}
	return position
}

// retireUpTo retires an ordered queue's requests before next. Only the last of them
// can have failed, since every failure has a completion of its own.
func (q *workQueue) retireUpTo(next uint32, lastSucceeded bool) {
	for ; q.watches != 0 && int32(next-q.tail) > 0; q.tail++ {
		q.settle(q.tail&q.mask, lastSucceeded || q.tail+1 != next)
	}
	q.tail = next
}

func (q *workQueue) watch(slot uint32) {
	if rec := &q.receipts[slot]; !rec.watched {
		rec.watched = true
		q.watches++
	}
}

// holdUntilRetired has the request in slot hold r.
func (q *workQueue) holdUntilRetired(slot uint32, r *resource) {
	r.hold("a request on " + q.owner.name)
	if q.holds == nil {
		q.holds = map[uint32][]*resource{}
	}
	q.holds[slot] = append(q.holds[slot], r)
	q.watch(slot)
}

// settle does what waited for the end of the request in slot.
func (q *workQueue) settle(slot uint32, succeeded bool) {
	if !q.receipts[slot].watched {
		return
	}
	q.receipts[slot].watched = false
	q.watches--
	if q.changes != nil {
		q.changes[slot].apply(succeeded)
		q.changes[slot] = windowChange{}
	}
	for _, r := range q.holds[slot] {
		r.letGo()
	}
	delete(q.holds, slot)
}

// restart forgets every request, which the device has dropped, and returns the
// windows that those may or may not have changed. The caller has frozen the queue.
func (q *workQueue) restart() (doubtful []*MW) {
	for slot := uint32(0); q.watches != 0; slot++ {
		if q.changes != nil && q.changes[slot].window != nil {
			change := q.changes[slot]
			q.changes[slot] = windowChange{}
			change.window.abandon(change)
			doubtful = append(doubtful, change.window)
		}
		q.settle(slot, false)
	}
	if q.slots != nil {
		clear(q.receipts)
		q.resetSlots()
	}
	q.catchUp()
	q.tally.retired += uint64(q.head - q.tail)
	q.head, q.tail, q.limit, q.survey.reached, q.tally.counted = 0, 0, 0, 0, 0
	q.hidden.drop()
	return doubtful
}
