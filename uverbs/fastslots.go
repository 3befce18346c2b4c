package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// This is the fast path of slotted queues. It has loops of its own, so that ordered
// queues do not pay for it in branches and registers.

// slottedRule narrows an ordered queue's rule to what admitSlotted can check.
func (s *sendQueue) slottedRule(rule fastRule) fastRule {
	switch {
	case rule.extra != checkDestination:
		return fastRule{}
	case !s.bareTransfers:
	case rule.remote != 0:
		rule.barred, rule.maxInline = Fence, 0
	default:
		rule.barred, rule.maxLength = Fence, min(rule.maxLength, s.maxMessage.Load())
		rule.maxInline = min(rule.maxInline, rule.maxLength)
	}
	return rule
}

// admitSlotted is admitFast for a slotted queue, whose requests each have a Destination.
// It stores each value as soon as it can, or there would be too few registers.
func (s *sendQueue) admitSlotted(wrs []SendWR) bool {
	request, wr, slot := s.head, &wrs[0], s.slots.Of(s.head)
	rec := &s.receipts[slot]
	for i := 1; ; i++ {
		request++
		ah := wr.To.AH
		switch {
		case ah == nil, permit(ah.permit.Load())|permitRights != s.permit, wr.To.QP > s.maxPeer, len(wr.SGL) != 0:
			return s.retract(request)
		}
		s.overflow[slot*s.maxSGEs] = ah.tag
		op, flags := wr.Op, wr.Flags
		rec.id, rec.next = wr.ID, request
		rec.op, rec.flags = op, uint8(flags)
		rule, length := &s.fastRules[op%Opcode(driver.Opcodes)], wr.Local.length
		switch {
		case op >= Opcode(driver.Opcodes), flags&rule.barred != 0:
			return s.retract(request)
		case len(wr.Inline) != 0:
			if length != 0 || !rule.takesInline(len(wr.Inline)) {
				return s.retract(request)
			}
			length, rec.first, rec.more = uint64(len(wr.Inline)), wr.To.AH.tag, 0
		case !rule.takesLength(length), !rule.takesRegion(wr.Local.mr, s.permit):
			return s.retract(request)
		default:
			rec.first, rec.more = wr.Local.mr.tag, 1
		}
		rec.length = uint32(length)
		if rule.remote != 0 && (!wr.Remote.covers(length) || !wr.Remote.grants(rule.remote) && !wr.Remote.mayGrant()) {
			return s.retract(request)
		}
		if uint(i) >= uint(len(wrs)) {
			return true
		}
		wr, slot = &wrs[i], s.slots.Of(request)
		rec = &s.receipts[slot]
	}
}

// postSlot is PostSend for one request on a slotted queue. It repeats the checks of admitSlotted,
// since a lone request would pay for that call and its loop in full.
func (qp *QP) postSlot(batch *[1]SendWR) (int, error) {
	s, wr := &qp.send, &batch[0]
	if s.locked {
		s.mu.Lock()
	}
	if !s.hasRoom(1) {
		if !s.fitsNow(1) {
			return qp.postOthers(batch[:])
		}
	}
	op, ah, length, slot := wr.Op, wr.To.AH, wr.Local.length, s.slots.Of(s.head)
	rule, rec := &s.fastRules[op%Opcode(driver.Opcodes)], &s.receipts[slot]
	switch {
	case s.gate.Load() != 0, op >= Opcode(driver.Opcodes), wr.Flags&rule.barred != 0, len(wr.SGL) != 0,
		ah == nil, permit(ah.permit.Load())|permitRights != s.permit, wr.To.QP > s.maxPeer:
		return qp.postOthers(batch[:])
	case len(wr.Inline) != 0:
		if length != 0 || !rule.takesInline(len(wr.Inline)) {
			return qp.postOthers(batch[:])
		}
		length, rec.first, rec.more = uint64(len(wr.Inline)), ah.tag, 0
	case !rule.takesLength(length), !rule.takesRegion(wr.Local.mr, s.permit):
		return qp.postOthers(batch[:])
	default:
		rec.first, rec.more = wr.Local.mr.tag, 1
		s.overflow[slot*s.maxSGEs] = ah.tag
	}
	if rule.remote != 0 && (!wr.Remote.covers(length) || !wr.Remote.grants(rule.remote) && !wr.Remote.mayGrant()) {
		return qp.postOthers(batch[:])
	}
	s.head++
	rec.id, rec.next = wr.ID, s.head
	rec.length, rec.op, rec.flags = uint32(length), op, uint8(wr.Flags)
	race.ToDevice()
	if err := qp.slotted.PostSlot(driver.LendOne[driver.SendWR](wr), slot); err != nil {
		return 1, s.failDoorbell(err)
	}
	if s.locked {
		s.mu.Unlock()
	}
	return 1, nil
}

// admitSlottedRecvs is admitFastRecvs for a slotted queue.
func (q *workQueue) admitSlottedRecvs(wrs []RecvWR) bool {
	receipts, slots, head := q.receipts, q.slots, q.head
	if len(slots) == 0 {
		return false
	}
	for i := range wrs {
		wr := &wrs[i]
		if len(wr.SGL) != 0 || !q.takesRecvLength(wr.Local.length) || !q.takesSink(wr.Local.mr) {
			return q.retract(head + uint32(i))
		}
		receipts[slots.Of(head+uint32(i))].noteRecv(wr.ID, wr.Local.mr.tag)
	}
	return true
}

// retract takes back the receipts of the requests from head to before end, which would
// pass for outstanding. The full checks may accept fewer, if a region closes meanwhile.
func (q *workQueue) retract(end uint32) (admitted bool) {
	for request := q.head; request != end; request++ {
		q.receipts[q.slots.Of(request)].op = 0
	}
	return false
}

func (q *workQueue) ifSlotted() *workQueue {
	if q.slots == nil {
		return nil
	}
	return q
}

// retireLone takes what PollOne has found on a slotted device, unless it needs more than the fast path.
func (l *lanes) retireLone(wc *Completion, position, length uint32, op driver.Opcode) (retired bool) {
	if op != driver.OpSend {
		q := l.slottedRecv
		if q == nil {
			return false
		}
		slot := position & q.mask
		rec := &q.receipts[slot]
		if rec.op == 0 || rec.watched {
			return false
		}
		rec.op = 0
		q.requeue(l.recv.tail, slot)
		l.retireRecv(rec, wc, uint64(length))
		return true
	}
	q := l.slottedSend
	if q == nil {
		return false
	}
	slot := position & q.mask
	rec := &q.receipts[slot]
	if rec.op == 0 || rec.watched || rec.silent() {
		return false
	}
	wc.Op, rec.op = rec.op, 0
	length, tail := rec.length, l.send.tail
	wc.ID, wc.Len, wc.QP = rec.id, int(length), l.send.qp
	q.tally.bytes += uint64(length)
	q.requeue(tail, slot)
	l.send.tail = tail + 1
	return true
}

// retireSlotted retires the first completion, which is a success, and those after it of the same
// kind and queue. It returns their number, which is zero unless that queue is slotted.
func (l *lanes) retireSlotted(wcs []Completion) (n int) {
	switch sends := wcs[0].Op == OpSend; {
	case sends && l.slottedSend != nil:
		return l.slottedSend.retireSlottedSends(wcs)
	case !sends && l.slottedRecv != nil:
		return l.retireSlottedRecvs(wcs)
	}
	return 0
}

func (q *workQueue) retireSlottedSends(wcs []Completion) (n int) {
	wc, p, bytes := &wcs[0], q.progress, uint64(0)
	for {
		slot := uint32(wc.ID) & q.mask
		rec := &q.receipts[slot]
		if rec.op == 0 || rec.watched || rec.silent() {
			break
		}
		rec.report(wc, p)
		bytes += uint64(wc.Len)
		rec.op = 0
		q.requeue(p.tail+uint32(n), slot)
		if n++; uint(n) >= uint(len(wcs)) {
			break
		}
		if wc = &wcs[n]; driver.Index(wc.ID>>32) != p.index || wc.Status != StatusSuccess || wc.Op != OpSend {
			break
		}
	}
	p.tail += uint32(n)
	q.tally.bytes += bytes
	return n
}

func (l *lanes) retireSlottedRecvs(wcs []Completion) (n int) {
	wc, q := &wcs[0], l.slottedRecv
	for owner := wc.ID >> 32; ; {
		slot := uint32(wc.ID) & q.mask
		rec := &q.receipts[slot]
		if rec.op == 0 || rec.watched {
			return n
		}
		rec.op = 0
		q.requeue(l.recv.tail, slot)
		l.retireRecv(rec, wc, uint64(wc.Len))
		if n++; uint(n) >= uint(len(wcs)) {
			return n
		}
		if wc = &wcs[n]; wc.ID>>32 != owner || wc.Status != StatusSuccess || wc.Op == OpSend || wc.Flags&HasInvalidated != 0 {
			return n
		}
	}
}
