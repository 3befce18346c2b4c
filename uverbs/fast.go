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
	// special says that takesSpecial has more to check.
	special bool
	remote  Access
}

func (s *sendQueue) newFastRule(op operation) fastRule {
	rule := fastRule{maxLength: s.maxLength.Load(), excused: uint8(permitRights &^ s.sinkNeeds), special: s.datagram, remote: op.remote}
	switch op.shape {
	case shapeSource:
		rule.maxInline, rule.excused = min(s.maxInline, rule.maxLength), uint8(permitRights)
	case shapeResult:
		rule.special = true
	default:
	}
	return rule
}

func (r *fastRule) takesSlice(length uint64, mr *MR, want permit) bool {
	return length-1 < uint64(r.maxLength) && permit(mr.permit.Load())|permit(r.excused) == want
}

func (r *fastRule) takesInline(length int) bool { return uint(length)-1 < uint(r.maxInline) }

func (r *fastRule) takesRemote(length uint64, remote *Remote) bool {
	return r.remote == 0 || remote.allows(length, r.remote) == accepted
}

// takesSpecial checks a datagram or an atomic, whose receipt is otherwise written.
func (s *sendQueue) takesSpecial(slot uint32, wr *SendWR) bool {
	if s.datagram {
		return s.admitDestination(slot, &wr.To) == accepted
	}
	return wr.Local.length == wordSize && wr.Remote.Addr%wordSize == 0
}

// note writes a send's receipt field by field, since a literal would be built on
// the stack and copied in wider words, which stalls the CPU.
func (s *sendQueue) note(request uint32, id uint64, op Opcode, flags SendFlags, length uint64, first tag) {
	rec := &s.receipts[request&s.mask]
	rec.id, rec.length, rec.next, rec.first = id, uint32(length), request+1, first
	rec.op, rec.flags, rec.more = op, uint8(flags), 0
}

// admitFast writes the receipts of a batch, and reports whether it accepts them all.
func (s *sendQueue) admitFast(wrs []SendWR) bool {
	for i := range wrs {
		wr := &wrs[i]
		if wr.Op >= Opcode(driver.Opcodes) || len(wr.SGL) != 0 {
			return false
		}
		rule, length, first := &s.fastRules[wr.Op], wr.Local.length, tag(0)
		switch {
		case len(wr.Inline) == 0 && rule.takesSlice(length, wr.Local.mr, s.permit):
			first = wr.Local.mr.tag
		case length == 0 && rule.takesInline(len(wr.Inline)):
			length = uint64(len(wr.Inline))
		default:
			return false
		}
		if !rule.takesRemote(length, &wr.Remote) {
			return false
		}
		request := s.head + uint32(i)
		s.note(request, wr.ID, wr.Op, wr.Flags, length, first)
		if rule.special && !s.takesSpecial(request&s.mask, wr) {
			return false
		}
	}
	return true
}

// takesRecv is the rule for a receive of one slice.
func (q *workQueue) takesRecv(length uint64, mr *MR) bool {
	return length > uint64(q.minLength) && length <= maxRecvLength && permit(mr.permit.Load())|permitRights&^q.sinkNeeds == q.permit
}

func (q *workQueue) noteRecv(slot uint32, id uint64, mr *MR) {
	rec := &q.receipts[slot]
	rec.id, rec.first, rec.op, rec.more = id, mr.tag, OpRecv, 0
}

// admitFastRecvs is admitFast for the receives of an ordered queue.
func (q *workQueue) admitFastRecvs(wrs []RecvWR) bool {
	for i := range wrs {
		wr := &wrs[i]
		if len(wr.SGL) != 0 || !q.takesRecv(wr.Local.length, wr.Local.mr) {
			return false
		}
		q.noteRecv((q.head+uint32(i))&q.mask, wr.ID, wr.Local.mr)
	}
	return true
}
