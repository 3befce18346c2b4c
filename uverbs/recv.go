package uverbs

import (
	"math"

	"github.com/goverbs/goverbs/internal/race"
)

// PostRecv posts receives in order and returns how many it posted. If that is not
// all, the error is about wrs[n], and the rest are untouched.
//
// Each posted receive has exactly one completion, unless the QP is reset or closed
// first. The memory of its slices belongs to the device until then. Post receives
// before connecting, so that the peer's first message finds one.
func (qp *QP) PostRecv(wrs ...RecvWR) (n int, err error) {
	q := &qp.recv
	if q.locked {
		q.mu.Lock()
	}
	n = len(wrs)
	fast := q.ordered && (q.fits(n) || q.fitsNow(n)) && q.admitFastRecvs(wrs, qp.minRecv)
	if !fast {
		n, err = q.admitAnyRecvs(wrs, qp.minRecv)
	}
	if n > 0 {
		q.head += uint32(n)
		race.ToDevice()
		qp.provider.PostRecv(providerRecvs(wrs[:n]), fast)
		if qp.failed.Load() {
			qp.markAiling()
		}
	}
	if q.locked {
		q.mu.Unlock()
	}
	return n, err
}

const maxRecvLength = math.MaxInt32

// admitFastRecvs is to receives of one slice what admitFast is to sends.
func (q *workQueue) admitFastRecvs(wrs []RecvWR, minLength uint64) bool {
	for i := range wrs {
		wr := &wrs[i]
		length, mr := wr.Local.length, wr.Local.mr
		if len(wr.SGL) != 0 || length <= minLength || length > maxRecvLength || permit(mr.permit.Load()) != q.permit {
			return false
		}
		rec := &q.receipts[(q.head+uint32(i))&q.mask]
		rec.id, rec.first, rec.more = wr.ID, mr.tag, 0
	}
	return true
}

func (q *workQueue) admitAnyRecvs(wrs []RecvWR, minLength uint64) (int, error) {
	n, why := q.fit(len(wrs))
	for i := range wrs[:n] {
		if refused := q.admitRecv(q.slot(q.head+uint32(i)), &wrs[i], minLength); refused != accepted {
			return i, q.refuse(refused)
		}
	}
	return n, q.refuse(why)
}

// admitRecv checks a receive and writes its receipt.
func (q *workQueue) admitRecv(slot uint32, wr *RecvWR, minLength uint64) reason {
	q.receipts[slot] = receipt{id: wr.ID}
	length, _, why := q.gather(slot, &wr.Local, wr.SGL, permitWrite)
	switch {
	case why != accepted:
		return why
	case length < minLength:
		return refusedTooShort
	}
	q.receipts[slot].op = OpRecv
	return accepted
}
