package uverbs

// QPStats counts a QP's work since its creation, across resets.
type QPStats struct {
	_          struct{}
	Send, Recv QueueStats
}

// QueueStats counts the requests of one queue. An SRQ's receive counts for the QP
// that took it, once it has completed.
type QueueStats struct {
	_ struct{}
	// Requests is how many have been posted.
	Requests uint64
	// Bytes is the sum of [Completion.Len] over those that have succeeded, silently too.
	Bytes uint64
	// Failures is how many have ended with another status, [StatusFlushed] included.
	Failures uint64
	// Outstanding is how many have yet to end, as far as polling has shown.
	Outstanding int
}

// Stats returns the QP's counts, also after Close. It makes no system call. With
// SingleOwner, only the owner may call it.
func (qp *QP) Stats() (stats QPStats) {
	s, r := &qp.send, &qp.recv
	s.freeze()
	stats.Send = s.stats()
	s.thaw()
	r.freeze()
	stats.Recv = r.stats()
	stats.Recv.Requests += qp.lanes.received.shared
	stats.Recv.Bytes = qp.lanes.received.bytes
	r.thaw()
	return stats
}

// tally is a queue's counts, under the lock of its progress. Posts and the fast poll
// add nothing to it: it catches up from the receipts before their slots are used again.
type tally struct {
	// counted is the number of the first request that retired and bytes lack.
	counted                  uint32
	retired, bytes, failures uint64
	// nops counts the library's own requests, and is guarded by the queue's mu.
	nops uint64
}

// received is what a QP's receives have brought, under the lock of their CQ.
type received struct{ bytes, shared uint64 }

// catchUp counts the requests that have retired. A failed send's receipt has no length.
func (q *workQueue) catchUp() {
	t := &q.tally
	t.retired += uint64(q.tail - t.counted)
	if q.sends && len(q.inOrder) != 0 {
		count, first := int(min(q.tail-t.counted, q.mask+1)), q.inOrder[t.counted&q.mask:]
		first = first[:min(len(first), count)]
		t.bytes += totalLength(first) + totalLength(q.inOrder[:count-len(first)])
	}
	t.counted = q.tail
}

// totalLength takes four at a time, because every send pays for this loop.
func totalLength(receipts []receipt) (sum uint64) {
	for ; len(receipts) > 4; receipts = receipts[4:] {
		sum += uint64(receipts[0].length) + uint64(receipts[1].length) + uint64(receipts[2].length) + uint64(receipts[3].length)
	}
	for i := range receipts {
		sum += uint64(receipts[i].length)
	}
	return sum
}

func (q *workQueue) stats() QueueStats {
	q.catchUp()
	t := &q.tally
	stats := QueueStats{Requests: t.retired + uint64(q.head-q.tail) - t.nops, Bytes: t.bytes, Failures: t.failures, Outstanding: int(q.head - q.tail)}
	for slot := uint32(0); t.nops != 0 && slot <= q.mask; slot++ {
		if q.receipts[slot].op == opNop && q.outstanding(slot) {
			stats.Outstanding--
		}
	}
	return stats
}
