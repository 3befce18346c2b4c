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
	extra   extraChecks
	// barred has the flags that a slotted queue's request must not have.
	barred SendFlags
	remote Access
}

// extraChecks is what a request needs beyond those of its data and its Remote.
type extraChecks uint8

const (
	checkWord extraChecks = 1 << iota
	checkSRQ
	checkDestination
)

var addressChecks = map[driver.Addressing]extraChecks{driver.ConnectedToSRQ: checkSRQ, driver.Datagram: checkDestination}

func (s *sendQueue) newFastRule(op operation) fastRule {
	rule := fastRule{maxLength: s.maxLength.Load(), excused: uint8(s.sinkExcused), extra: addressChecks[s.addressing], remote: op.remote}
	switch op.shape {
	case shapeSource:
		rule.maxInline, rule.excused = min(s.maxInline, rule.maxLength), uint8(s.sourceExcused)
	case shapeResult:
		rule.extra |= checkWord
	default:
	}
	if !s.ordered {
		return s.slottedRule(rule)
	}
	return rule
}

// Each test is one comparison, because the compiler branches on that directly, but
// first makes a value of the result of several. Likewise a case's list is cheaper than ||.

func (r *fastRule) takesLength(length uint64) bool { return length-1 < uint64(r.maxLength) }
func (r *fastRule) takesInline(length int) bool    { return uint(length)-1 < uint(r.maxInline) }

func (r *fastRule) takesRegion(mr *MR, want permit) bool {
	return permit(mr.permit.Load())|permit(r.excused) == want
}

// covers takes a length of at least one. An unknown Len wraps around to the greatest.
func (r *Remote) covers(length uint64) bool { return length-1 <= r.Len-1 }

func (r *Remote) grants(rights Access) bool { return r.Access&rights != 0 }

// mayGrant is true for an unknown Access, whose predecessor has the upper half set,
// unless the key is zero, as in a Remote that was never set.
func (r *Remote) mayGrant() bool { return (uint64(r.Access)-1)>>32&uint64(r.Key) != 0 }

// note writes a send's receipt field by field, since a literal would be built on
// the stack and copied in wider words, which stalls the CPU.
func (rec *receipt) note(next uint32, id uint64, op Opcode, flags SendFlags, length uint64, first tag) {
	rec.id, rec.length, rec.next, rec.first = id, uint32(length), next, first
	rec.op, rec.more, rec.flags = op, 0, uint8(flags)
}

// admitFast writes the receipts of a batch, which is not empty, and reports whether it
// accepts them all. A pointer that is carried round the loop takes one register, where
// an element of a slice would take two.
func (s *sendQueue) admitFast(wrs []SendWR) bool {
	request := s.head
	wr, rec := &wrs[0], &s.receipts[request&s.mask]
	for i := 1; ; i++ {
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
		if rule.remote != 0 && (!wr.Remote.covers(length) || !wr.Remote.grants(rule.remote) && !wr.Remote.mayGrant()) {
			return false
		}
		rec.note(request+1, wr.ID, wr.Op, wr.Flags, length, first)
		if extra := rule.extra; extra != 0 {
			if extra&checkWord != 0 && (length != wordSize || wr.Remote.Addr%wordSize != 0) {
				return false
			}
			switch ah := wr.To.AH; {
			case extra&checkDestination == 0:
				if extra&checkSRQ != 0 && !wr.SRQ.valid() {
					return false
				}
			case ah == nil || wr.To.QP > max24 || permit(ah.permit.Load())|permitRights != s.permit:
				return false
			case first == 0:
				rec.first = ah.tag
			default:
				s.overflow[(request&s.mask)*s.maxSGEs], rec.more = ah.tag, 1
			}
		}
		if uint(i) >= uint(len(wrs)) {
			return true
		}
		request++
		wr, rec = &wrs[i], &s.receipts[request&s.mask]
	}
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
