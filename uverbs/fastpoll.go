package uverbs

import "github.com/goverbs/goverbs/internal/driver"

// retireFast is retire for the completions that most programs see all day. It stops
// at one that is a failure, hidden or watched, and returns how many came before that.
func (cq *CQ) retireFast(wcs []Completion) int {
	if len(wcs) > 2 && cq.demand.Load() > cachedRequests {
		cq.warm(wcs)
	}
	for i := 0; uint(i) < uint(len(wcs)); {
		wc := &wcs[i]
		index, position := driver.SplitTicket(wc.ID)
		l := cq.qps.At(index)
		if l == nil || wc.Status != StatusSuccess || wc.Flags&HasInvalidated != 0 {
			return i
		}
		// One queue's requests tend to complete together.
		switch sends, receives := l.send.inOrder, l.recv.inOrder; {
		case wc.Op == OpSend && len(sends) != 0:
			p, requests := &l.send, l.requests
			rec := &sends[uint(requestAt(requests, position))&uint(len(sends)-1)]
			for {
				if rec.silent() || p.watches != 0 && p.passesWatch(rec) {
					return i
				}
				p.retireSend(rec, wc)
				i++
				if uint(i) >= uint(len(wcs)) {
					return i
				}
				wc = &wcs[i]
				if driver.Index(wc.ID>>32) != index || wc.Status != StatusSuccess || wc.Op != OpSend {
					break
				}
				rec = &sends[uint(requestAt(requests, uint32(wc.ID)))&uint(len(sends)-1)]
			}
		case wc.Op != OpSend && len(receives) != 0:
			p := &l.recv
			rec := &receives[uint(p.tail)&uint(len(receives)-1)]
			for {
				if rec.watched {
					return i
				}
				l.retireRecv(rec, wc, uint64(wc.Len))
				i++
				if uint(i) >= uint(len(wcs)) {
					return i
				}
				wc = &wcs[i]
				if driver.Index(wc.ID>>32) != index || wc.Status != StatusSuccess || wc.Op != OpRecv || wc.Flags != 0 {
					break
				}
				rec = &receives[uint(p.tail)&uint(len(receives)-1)]
			}
		case wc.Op != OpSend && l.srq != nil:
			retired := l.srq.retireFast(wc, position)
			if !retired {
				return i
			}
			l.tookShared(wc)
			i++
		default:
			retired := l.retireSlotted(wcs[i:])
			if retired == 0 {
				return i
			}
			i += retired
		}
	}
	return len(wcs)
}

// passesWatch reports whether a send is watched, or retires silent ones that may be.
func (p *progress) passesWatch(rec *receipt) bool { return rec.watched || rec.next-p.tail != 1 }

func (p *progress) retireSend(rec *receipt, wc *Completion) {
	rec.report(wc, p)
	p.tail = rec.next
}

// report fills in a send's completion.
func (rec *receipt) report(wc *Completion, p *progress) {
	// One assignment of all four would take a register for each.
	wc.ID, wc.Op = rec.id, rec.op
	wc.Len, wc.QP = int(rec.length), p.qp
}

func (l *lanes) retireRecv(rec *receipt, wc *Completion, length uint64) {
	wc.ID, wc.QP = rec.id, l.recv.qp
	l.recv.tail++
	l.received.bytes += length
}

func (l *lanes) tookShared(wc *Completion) {
	wc.QP = l.recv.qp
	l.received.shared++
	l.received.bytes += uint64(wc.Len)
}

// cachedRequests is about as many as a CPU's caches keep the queues of.
const cachedRequests = 1 << 16

// warm reads what retiring wcs will need. These loads wait for nothing but their
// own QP, so the CPU overlaps their misses, which it cannot do across retireFast's branches.
func (cq *CQ) warm(wcs []Completion) {
	var batch [collectBatch]*lanes
	wcs = wcs[:min(len(wcs), len(batch))]
	sum := uint32(0)
	for i := range wcs {
		index, _ := driver.SplitTicket(wcs[i].ID)
		batch[i] = cq.qps.At(index)
	}
	for i, l := range batch[:len(wcs)] {
		if l != nil {
			sum += l.of(wcs[i].Op).tail
		}
	}
	for i, l := range batch[:len(wcs)] {
		if l == nil {
			continue
		}
		// The oldest request is the likely one, and finding it needs no other load.
		if p := l.of(wcs[i].Op); len(p.inOrder) != 0 {
			sum += p.inOrder[uint(p.tail)&uint(len(p.inOrder)-1)].length
		}
		if _, position := driver.SplitTicket(wcs[i].ID); wcs[i].Op == OpSend {
			sum += requestAt(l.requests, position)
		}
	}
	cq.warmed = sum
}

func (l *lanes) of(op Opcode) *progress {
	if op == OpSend {
		return &l.send
	}
	return &l.recv
}
