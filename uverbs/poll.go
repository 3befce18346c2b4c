package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// Poll moves waiting completions into wcs and returns their number, which may be
// zero. It may use all of wcs as scratch space. The error is about the CQ itself;
// a failed request is a completion whose [Completion.Err] is not nil.
func (cq *CQ) Poll(wcs []Completion) (n int, err error) {
	if cq.locked {
		cq.mu.Lock()
	}
	if cq.attention.Load() != 0 {
		n, err = cq.pollAttentively(wcs)
	} else if found := cq.provider.Poll(providerCompletions(wcs)); found != 0 {
		race.FromDevice()
		n = cq.retireFast(wcs[:found])
		if n < found {
			n = cq.retireRest(wcs, n, found)
		}
	}
	if cq.locked {
		cq.mu.Unlock()
	}
	return n, err
}

// retireFast is retire for the completions that most programs see all day, in a
// loop that makes no calls. It stops at one that is a failure, hidden, watched or
// from a slotted queue, and returns how many came before that.
func (cq *CQ) retireFast(wcs []Completion) int {
	for i := 0; i < len(wcs); {
		index, _ := driver.SplitTicket(wcs[i].ID)
		qp := cq.qps.at(index)
		if qp == nil || wcs[i].Status != StatusSuccess {
			return i
		}
		if wc := &wcs[i]; wc.Op != OpSend {
			q := &qp.recv
			rec := &q.receipts[q.tail&q.mask]
			if !q.ordered || wc.Flags&HasInvalidated != 0 || rec.watched {
				return i
			}
			wc.ID, wc.QP = rec.id, q.qp
			q.tail++
			i++
			continue
		}
		s := &qp.send
		if !s.ordered {
			return i
		}
		// Sends of one QP tend to complete together.
		for wc := &wcs[i]; ; {
			_, position := driver.SplitTicket(wc.ID)
			rec := &s.receipts[s.requestAt(position)&s.mask]
			// A watch may also be on a silent request that this one retires.
			if rec.silent() || s.watches != 0 && (rec.watched || rec.next-s.tail != 1) {
				return i
			}
			wc.ID, wc.Op, wc.Len, wc.QP = rec.id, rec.op, int(rec.length), s.qp
			s.tail = rec.next
			i++
			if uint(i) >= uint(len(wcs)) {
				return i
			}
			wc = &wcs[i]
			if next, _ := driver.SplitTicket(wc.ID); next != index || wc.Status != StatusSuccess || wc.Op != OpSend {
				break
			}
		}
	}
	return len(wcs)
}

// retireRest retires wcs[n:found], and fills the room that hidden ones leave.
func (cq *CQ) retireRest(wcs []Completion, n, found int) int {
	n += cq.retireAll(wcs[n:found])
	if found == len(wcs) && n < found {
		n += cq.take(wcs[n:])
	}
	return n
}

func (cq *CQ) pollAttentively(wcs []Completion) (int, error) {
	if failure := cq.failure(); failure != nil {
		return 0, failure
	}
	n := cq.backlog.take(wcs)
	if cq.backlog.empty() {
		cq.attention.And(^cqBacklog)
	}
	if cq.attention.Load() == 0 {
		n += cq.take(wcs[n:])
	}
	return n, nil
}

func (cq *CQ) failure() *Error {
	switch attention := cq.attention.Load(); {
	case attention&cqClosed != 0:
		return &cq.errClosed
	case attention&cqRemoved != 0:
		return &cq.errRemoved
	case attention&cqOverrun != 0:
		return &cq.errOverrun
	}
	return nil
}

// take fills wcs from the ring.
func (cq *CQ) take(wcs []Completion) int {
	for n := 0; ; {
		room := wcs[n:]
		found := cq.provider.Poll(providerCompletions(room))
		if found == 0 {
			return n
		}
		// Hidden completions leave room for more.
		n += cq.retireAll(room[:found])
		if found < len(room) || n == len(wcs) {
			return n
		}
	}
}

// retireAll moves the completions to deliver to the front, and returns their number.
func (cq *CQ) retireAll(wcs []Completion) (kept int) {
	for i := range wcs {
		from := cq.retire(&wcs[i])
		if from == nil {
			continue
		}
		if kept != i {
			wcs[kept] = wcs[i]
		}
		kept++
	}
	return kept
}

// retire turns a provider's completion into the user's, and frees its request's
// slot. It returns the request's queue, or nil if there is nothing to deliver.
func (cq *CQ) retire(wc *Completion) *workQueue {
	race.FromDevice()
	d := cq.res.dev
	index, position := driver.SplitTicket(wc.ID)
	if index >= driver.FirstSRQ {
		return d.srqs.at(index-driver.FirstSRQ).retire(wc, position, nil)
	}
	qp := cq.qps.at(index)
	if qp == nil {
		return nil
	}
	wc.QP = qp.number
	q := &qp.recv
	var deliver bool
	switch {
	case wc.Op == OpSend:
		q, deliver = &qp.send.workQueue, qp.retireSend(wc, position)
	case qp.config.SRQ != nil:
		return qp.config.SRQ.retire(wc, position, qp)
	default:
		rec, found := q.retire(position, wc)
		if found {
			d.received(wc, rec.id, qp)
		}
		deliver = found
	}
	if !deliver || q.gate.Load()&gateClosed != 0 {
		return nil
	}
	return q
}

func (qp *QP) retireSend(wc *Completion, position uint32) (deliver bool) {
	s := &qp.send
	rec, found := s.retire(position, wc)
	if !found {
		return false
	}
	wc.ID, wc.Op, wc.Len = rec.id, rec.op, int(rec.length)
	deliver = !rec.silent()
	if wc.Status != StatusSuccess {
		wc.Len, deliver = 0, rec.op != opNop
		qp.noteFailure(wc)
	}
	own := qp.retireHidden(wc)
	return deliver && !own
}

// received finishes the completion of a receive. Only a failure needs its QP, which
// may be unknown.
func (d *Device) received(wc *Completion, id uint64, qp *QP) {
	wc.ID = id
	switch {
	case wc.Status != StatusSuccess:
		wc.Len = 0
		if qp != nil {
			qp.noteFailure(wc)
		}
	case wc.Flags&HasInvalidated != 0:
		d.invalidation(wc.Invalidated).apply(true)
	}
}
