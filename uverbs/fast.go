package uverbs

import "github.com/goverbs/goverbs/internal/driver"

// The fast path is for the requests that most programs post all day: those with
// one slice or inline bytes. It only ever accepts. Whatever it does not know to be
// right goes to admit, which has the whole rules and the errors; tests hold the two
// to the same verdicts.

// fastRule is the rule for one operation on one queue. The zero rule accepts nothing.
type fastRule struct {
	maxLength, maxInline uint32
	// excused has the bits of a permit that the slice's region need not have.
	excused uint8
	// special says that there is more to check: the request is an atomic, or has an address.
	special, atomic bool
	remote          Access
}

func (s *sendQueue) newFastRule(op operation) fastRule {
	rule := fastRule{maxLength: s.maxLength.Load(), excused: uint8(s.sinkExcused), special: s.addressing != driver.Connected, remote: op.remote}
	switch op.shape {
	case shapeSource:
		rule.maxInline, rule.excused = min(s.maxInline, rule.maxLength), uint8(s.sourceExcused)
	case shapeResult:
		rule.special, rule.atomic = true, true
	default:
	}
	return rule
}

// Each test is one comparison, because the compiler branches on that directly, but
// first makes a value of the result of several.

func (r *fastRule) takesLength(length uint64) bool { return length-1 < uint64(r.maxLength) }
func (r *fastRule) takesInline(length int) bool    { return uint(length)-1 < uint(r.maxInline) }

func (r *fastRule) takesRegion(mr *MR, want permit) bool {
	return permit(mr.permit.Load())|permit(r.excused) == want
}

// covers takes a length of at least one. An unknown Len wraps around to the greatest.
func (r *Remote) covers(length uint64) bool { return length-1 <= r.Len-1 }

// grants is true for an unknown Access too, whose predecessor has the upper half set,
// unless the key is zero, as in a Remote that was never set.
func (r *Remote) grants(rights Access) bool {
	return (uint64(r.Access)-1)>>32&uint64(r.Key)|uint64(r.Access&rights) != 0
}

// note writes a send's receipt field by field, since a literal would be built on
// the stack and copied in wider words, which stalls the CPU.
func (rec *receipt) note(next uint32, id uint64, op Opcode, flags SendFlags, length uint64, first tag) {
	rec.id, rec.length, rec.next, rec.first = id, uint32(length), next, first
	rec.op, rec.more, rec.flags = op, 0, uint8(flags)
}

// admitFast writes the receipts of a batch, and reports whether it accepts them all.
func (s *sendQueue) admitFast(wrs []SendWR) bool {
	request := s.head
	for i := range wrs {
		wr := &wrs[i]
		if wr.Op >= Opcode(driver.Opcodes) || len(wr.SGL) != 0 {
			return false
		}
		rule, length, first := &s.fastRules[wr.Op], wr.Local.length, tag(0)
		if n := len(wr.Inline); n != 0 {
			if length != 0 || !rule.takesInline(n) {
				return false
			}
			length = uint64(n)
		} else {
			mr := wr.Local.mr
			if !rule.takesLength(length) || !rule.takesRegion(mr, s.permit) {
				return false
			}
			first = mr.tag
		}
		if rule.remote != 0 && (!wr.Remote.covers(length) || !wr.Remote.grants(rule.remote)) {
			return false
		}
		slot := request & s.mask
		request++
		rec := &s.receipts[slot]
		rec.note(request, wr.ID, wr.Op, wr.Flags, length, first)
		if !rule.special {
			continue
		}
		if rule.atomic && (length != wordSize || wr.Remote.Addr%wordSize != 0) {
			return false
		}
		switch ah := wr.To.AH; {
		case s.addressing == driver.Connected:
		case s.addressing == driver.ConnectedToSRQ:
			if !wr.SRQ.valid() {
				return false
			}
		case ah == nil || wr.To.QP > max24 || permit(ah.permit.Load())|permitRights != s.permit:
			return false
		case first == 0:
			rec.first = ah.tag
		default:
			s.overflow[slot*s.maxSGEs], rec.more = ah.tag, 1
		}
	}
	return true
}

// takesRecvLength and takesSink are the rule for a receive of one slice.
func (q *workQueue) takesRecvLength(length uint64) bool {
	return length-uint64(q.minLength)-1 < maxRecvLength-uint64(q.minLength)
}

func (q *workQueue) takesSink(mr *MR) bool { return permit(mr.permit.Load())|q.sinkExcused == q.permit }

func (rec *receipt) noteRecv(id uint64, first tag) {
	rec.id, rec.first, rec.op, rec.more = id, first, OpRecv, 0
}

// admitFastRecvs is admitFast for the receives of an ordered queue.
func (q *workQueue) admitFastRecvs(wrs []RecvWR) bool {
	receipts, head := q.receipts, uint(q.head)
	if len(receipts) == 0 {
		return false
	}
	for i := range wrs {
		wr := &wrs[i]
		if len(wr.SGL) != 0 || !q.takesRecvLength(wr.Local.length) || !q.takesSink(wr.Local.mr) {
			return false
		}
		receipts[(head+uint(i))&uint(len(receipts)-1)].noteRecv(wr.ID, wr.Local.mr.tag)
	}
	return true
}
