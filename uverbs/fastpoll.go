package uverbs

import "github.com/goverbs/goverbs/internal/driver"

// sendAt returns nil unless the queue is ordered.
func (l *lanes) sendAt(position uint32) *receipt {
	receipts := l.send.inOrder
	if len(receipts) == 0 {
		return nil
	}
	return &receipts[uint(requestAt(l.requests, position))&uint(len(receipts)-1)]
}

// isPlain is false for a send that is hidden or watched, or that may retire a watched one.
func (p *progress) isPlain(rec *receipt) bool {
	return rec != nil && !rec.silent() && (p.watches == 0 || !rec.watched && rec.next-p.tail == 1)
}

func (p *progress) retireSend(rec *receipt, wc *Completion) {
	wc.ID, wc.Op, wc.Len, wc.QP = rec.id, rec.op, int(rec.length), p.qp
	p.tail = rec.next
}

// retireRecv leaves a receive that is watched, or of a slotted queue.
func (p *progress) retireRecv(wc *Completion) bool {
	receipts := p.inOrder
	if len(receipts) == 0 {
		return false
	}
	rec := &receipts[uint(p.tail)&uint(len(receipts)-1)]
	if rec.watched {
		return false
	}
	wc.ID, wc.QP = rec.id, p.qp
	p.tail++
	return true
}

// retireFast is retire for the completions that most programs see all day. It stops
// at one that is a failure, hidden or watched, and returns how many came before that.
func (cq *CQ) retireFast(wcs []Completion) int {
	if len(wcs) > 2 && cq.demand.Load() > cachedRequests {
		cq.warm(wcs)
	}
	for i := 0; i < len(wcs); {
		wc := &wcs[i]
		index, position := driver.SplitTicket(wc.ID)
		l := cq.qps.At(index)
		if l == nil || wc.Status != StatusSuccess || wc.Flags&HasInvalidated != 0 {
			return i
		}
		if wc.Op != OpSend {
			if !l.recv.retireRecv(wc) {
				if l.srq == nil || !l.srq.retireFast(wc, position) {
					return i
				}
				wc.QP = l.recv.qp
			}
			i++
			continue
		}
		// Sends of one QP tend to complete together.
		for next := index; next == index && wc.Status == StatusSuccess && wc.Op == OpSend; next, position = driver.SplitTicket(wc.ID) {
			rec := l.sendAt(position)
			if !l.send.isPlain(rec) {
				return i
			}
			l.send.retireSend(rec, wc)
			i++
			if uint(i) >= uint(len(wcs)) {
				return i
			}
			wc = &wcs[i]
		}
	}
	return len(wcs)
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
