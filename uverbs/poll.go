package uverbs

import (
	"slices"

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
		if n = cq.retireOrdinary(wcs[:found]); n < found {
			n = cq.retireRest(wcs, n, found)
		}
	}
	if cq.locked {
		cq.mu.Unlock()
	}
	return n, err
}

// retireOrdinary is retire for the completions that most programs see all day, in
// a loop that makes no calls. It stops at one that is a failure, hidden, watched or
// from an SRQ, and returns how many came before that.
func (cq *CQ) retireOrdinary(wcs []Completion) int {
	for i := 0; i < len(wcs); {
		index, _ := driver.SplitTicket(wcs[i].ID)
		qp := cq.qps.view().at(index)
		if qp == nil || wcs[i].Status != StatusSuccess {
			return i
		}
		if wc := &wcs[i]; wc.Op != OpSend {
			q := &qp.recv
			if q.depth == 0 || wc.Flags&HasInvalidated != 0 || len(q.watches) != 0 {
				return i
			}
			wc.ID, wc.QP = q.records[q.slot(q.tail)].id, q.qp
			q.tail++
			i++
			continue
		}
		s := &qp.send
		if len(s.watches) != 0 {
			return i
		}
		// Sends of one QP tend to complete together.
		for wc := &wcs[i]; ; {
			_, position := driver.SplitTicket(wc.ID)
			rec := &s.records[s.slot(s.requestAt(position))]
			if rec.flags&Unsignaled != 0 {
				return i
			}
			wc.ID, wc.Op, wc.Len, wc.QP = rec.id, rec.op, int(rec.length), s.qp
			s.tail = rec.next
			if i++; uint(i) >= uint(len(wcs)) {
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
	if n += cq.retire(wcs[n:found]); found == len(wcs) && n < found {
		n += cq.take(wcs[n:])
	}
	return n
}

// requestAt returns the low bits of the number of the send at a provider's position.
func (s *sendQueue) requestAt(position uint32) uint32 {
	if requests := s.requests; len(requests) != 0 {
		return uint32(requests[uint(position)&uint(len(requests)-1)])
	}
	return position
}

func (cq *CQ) pollAttentively(wcs []Completion) (int, error) {
	if failure := cq.failure(); failure != nil {
		return 0, failure
	}
	n := copy(wcs, cq.backlog)
	// Moving a short remainder to the front keeps the room for the next collect.
	if rest := cq.backlog[n:]; len(rest) <= collectBatch {
		cq.backlog = append(cq.backlog[:0], rest...)
	} else {
		cq.backlog = rest
	}
	if len(cq.backlog) == 0 {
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
		if n += cq.retire(room[:found]); found < len(room) || n == len(wcs) {
			return n
		}
	}
}

// retire turns a provider's completions into the user's, frees their requests'
// slots, and moves the ones to deliver to the front. It returns their number.
func (cq *CQ) retire(wcs []Completion) int {
	race.FromDevice()
	qps := cq.qps.view()
	kept := 0
	for i := range wcs {
		wc := &wcs[i]
		index, position := driver.SplitTicket(wc.ID)
		qp := qps.at(index)
		if qp == nil {
			continue
		}
		wc.QP = qp.number
		var deliver bool
		if wc.Op == OpSend {
			deliver = qp.retireSend(wc, position)
		} else {
			deliver = qp.retireRecv(wc, position)
		}
		if deliver && (!qp.closing() || !qp.owns(wc)) {
			if kept != i {
				wcs[kept] = *wc
			}
			kept++
		}
	}
	return kept
}

// retireSend retires a request, and the silent ones before it.
func (qp *QP) retireSend(wc *Completion, position uint32) (deliver bool) {
	s := &qp.send
	rec := &s.records[s.slot(s.requestAt(position))]
	s.tail = rec.next
	wc.ID, wc.Op, wc.Len = rec.id, rec.op, int(rec.length)
	if len(s.watches) != 0 {
		s.settleRetired(wc.Status)
	}
	if deliver = rec.flags&Unsignaled == 0; wc.Status != StatusSuccess {
		qp.noteFailure(wc)
		deliver = rec.op != opNop
	}
	if s.hidden.first != nil && qp.retireHidden(wc) {
		return false
	}
	return deliver
}

func (qp *QP) retireRecv(wc *Completion, position uint32) (deliver bool) {
	if qp.config.SRQ != nil {
		if wc.ID, deliver = qp.config.SRQ.retire(position); !deliver {
			return false
		}
	} else {
		q := &qp.recv
		wc.ID = q.records[q.slot(q.tail)].id
		if q.tail++; len(q.watches) != 0 {
			q.settleRetired(wc.Status)
		}
	}
	if wc.Status != StatusSuccess {
		qp.noteFailure(wc)
	} else if wc.Flags&HasInvalidated != 0 {
		qp.res.dev.invalidation(wc.Invalidated).apply(true)
	}
	return true
}

const collectBatch = 32

// collect empties the ring into the backlog. The caller holds the lock.
func (cq *CQ) collect() {
	var batch [collectBatch]Completion
	for cq.attention.Load()&cqResizing == 0 {
		found := cq.provider.Poll(providerCompletions(batch[:]))
		if cq.keep(batch[:found]); found < len(batch) {
			return
		}
	}
}

// collectUnlessFailed is collect for a caller that holds no lock, and does not keep the CQ open.
func (cq *CQ) collectUnlessFailed() {
	cq.lock()
	defer cq.unlock()
	if cq.failure() == nil {
		cq.collect()
	}
}

// keep retires a provider's completions into the backlog.
func (cq *CQ) keep(wcs []Completion) {
	if n := cq.retire(wcs); n > 0 && cq.attention.Load()&cqClosed == 0 {
		cq.backlog = append(cq.backlog, wcs[:n]...)
		cq.attention.Or(cqBacklog)
	}
}

// purge drops the completions of a QP that the device has stopped, and keeps the
// others in order.
func (cq *CQ) purge(qp *QP) {
	cq.ringMu.Lock()
	defer cq.ringMu.Unlock()
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.collect()
	// A closed QP's never got that far, and its number may be another's by now.
	if !qp.closing() {
		cq.dropBacklog(qp)
	}
}

// dropBacklog runs under the lock.
func (cq *CQ) dropBacklog(qp *QP) {
	cq.backlog = slices.DeleteFunc(cq.backlog, func(wc Completion) bool { return wc.QP == qp.number && qp.owns(&wc) })
}

func (qp *QP) closing() bool { return qp.send.gate.Load()&gateClosed != 0 }

// owns is false for a receive from an SRQ, whose buffer is not the QP's.
func (qp *QP) owns(wc *Completion) bool {
	return qp.config.SRQ == nil || wc.Op != OpRecv && wc.Op != OpRecvWrite
}
