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
	ordinary := (q.fits(n) || q.fitsNow(n)) && q.admitOrdinaryRecvs(wrs, qp.minRecv)
	if !ordinary {
		n, err = qp.admitAnyRecvs(wrs)
	}
	if n > 0 {
		q.head += uint32(n)
		race.ToDevice()
		qp.provider.PostRecv(providerRecvs(wrs[:n]), ordinary)
		if qp.failed.Load() {
			qp.provider.FlushReceives()
		}
	}
	if q.locked {
		q.mu.Unlock()
	}
	return n, err
}

const maxRecvLength = math.MaxInt32

// admitOrdinaryRecvs is to receives of one slice what admitOrdinary is to sends.
func (q *workQueue) admitOrdinaryRecvs(wrs []RecvWR, minLength uint64) bool {
	for i := range wrs {
		wr := &wrs[i]
		length, mr := wr.Local.length, wr.Local.mr
		if len(wr.SGL) != 0 || length <= minLength || length > maxRecvLength || permit(mr.permit.Load()) != q.permit {
			return false
		}
		rec := &q.records[q.slot(q.head+uint32(i))]
		rec.id, rec.first, rec.more = wr.ID, mr.tag, 0
	}
	return true
}

func (qp *QP) admitAnyRecvs(wrs []RecvWR) (int, error) {
	q := &qp.recv
	n, why := q.fit(len(wrs))
	for i := range wrs[:n] {
		if refused := q.admitRecv(q.slot(q.head+uint32(i)), &wrs[i], qp.minRecv); refused != accepted {
			return i, q.refuse(refused)
		}
	}
	return n, q.refuse(why)
}

// admitRecv checks a receive and writes its record.
func (q *workQueue) admitRecv(slot uint32, wr *RecvWR, minLength uint64) reason {
	q.records[slot] = record{id: wr.ID}
	length, _, why := q.gather(slot, &wr.Local, wr.SGL, permitWrite)
	if why == accepted && length < minLength {
		return refusedTooShort
	}
	return why
}
