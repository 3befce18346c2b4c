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
	switch {
	case cq.attention.Load() != 0:
		n, err = cq.pollAttentively(wcs)
	case len(wcs) != 1:
		if found := cq.provider.Poll(providerCompletions(wcs)); found != 0 {
			race.FromDevice()
			n = cq.retireFast(wcs[:found])
			if n < found {
				n = cq.retireRest(wcs, n, found)
			}
		}
	default:
		// A lone completion stays in registers until it is the user's.
		index, position, length, timestamp, op := cq.provider.PollOne(driver.LendOne[driver.Completion](&wcs[0]))
		if op == 0 {
			break
		}
		if op == driver.Unusual {
			n = cq.pollOther(wcs, false)
			break
		}
		race.FromDevice()
		wc := &wcs[0]
		if n = 1; cq.slotted {
			if !cq.lanesOf(index).retireLone(wc, position, length, op) {
				wc.ID, wc.Op = driver.Ticket(index, position), Opcode(op)
				n = cq.retireRest(wcs, 0, 1)
			}
			break
		}
		*wc = Completion{}
		wc.Op, wc.Len, wc.Timestamp = Opcode(op), int(length), Timestamp(timestamp)
		// Guessing the QP, and that the request is its oldest, lets the CPU fetch the
		// receipt without waiting for the entry.
		l := cq.lanesOf(index)
		if sends := l.send.inOrder; op == driver.OpSend && len(sends) != 0 {
			rec := &sends[uint(l.send.tail)&uint(len(sends)-1)]
			if uint16(requestAt(l.requests, position)) == uint16(l.send.tail) && !rec.silent() && !rec.watched {
				l.send.retireSend(rec, wc)
				break
			}
		} else if receives := l.recv.inOrder; op == driver.OpRecv && len(receives) != 0 {
			if rec := &receives[uint(l.recv.tail)&uint(len(receives)-1)]; !rec.watched {
				l.retireRecv(rec, wc, uint64(length))
				break
			}
		} else if op == driver.OpRecv && l.srq != nil {
			retired := l.srq.retireFast(wc, position)
			if retired {
				l.tookShared(wc)
				break
			}
		}
		wc.ID = driver.Ticket(index, position)
		n = cq.pollOther(wcs, true)
	}
	if cq.locked {
		cq.mu.Unlock()
	}
	return n, err
}

// lanesOf tries the QP of the last lone completion first.
func (cq *CQ) lanesOf(index driver.Index) *lanes {
	l := cq.latest
	if l.send.index != index {
		if l = cq.qps.At(index); l == nil {
			l = &noLanes
		}
		cq.latest = l
	}
	return l
}

// noLanes stands for a QP that the fast path knows nothing of.
var noLanes = lanes{send: progress{index: driver.MaxIndex + 1}}

// pollOther finishes a lone poll, whose completion may be in wcs already.
func (cq *CQ) pollOther(wcs []Completion, found bool) int {
	if !found && cq.provider.Poll(providerCompletions(wcs)) == 0 {
		return 0
	}
	race.FromDevice()
	if cq.retireFast(wcs) == 1 {
		return 1
	}
	return cq.retireRest(wcs, 0, 1)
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
		return d.srqs.At(index-driver.FirstSRQ).retire(wc, position, nil)
	}
	l := cq.qps.At(index)
	if l == nil {
		return nil
	}
	qp := l.owner
	wc.QP = qp.Number()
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
		qp.noteFailure(&s.workQueue, wc)
	}
	own := qp.retireHidden(wc)
	return deliver && !own
}

// received finishes the completion of a receive, whose QP may be unknown.
func (d *Device) received(wc *Completion, id uint64, qp *QP) {
	wc.ID = id
	switch {
	case wc.Status != StatusSuccess:
		wc.Len = 0
		if qp != nil {
			qp.noteFailure(&qp.recv, wc)
		}
	case wc.Flags&HasInvalidated != 0:
		d.invalidation(wc.Invalidated).apply(true)
	}
	if qp == nil {
		return
	}
	qp.lanes.received.bytes += uint64(wc.Len)
	if qp.config.SRQ != nil {
		qp.lanes.received.shared++
	}
}
