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
	q.lock()
	why := accepted
	if !q.fits(len(wrs)) {
		n, why = q.fit(len(wrs))
		wrs = wrs[:n]
	}
	// As for sends, a loop without calls takes the usual receive: one slice.
	for n = 0; n < len(wrs); n++ {
		wr := &wrs[n]
		if length := wr.Local.length; len(wr.SGL) != 0 || length <= qp.minRecv || length > maxRecvLength ||
			permit(wr.Local.mr.permit.Load()) != q.permit|permitWrite {
			n, why = qp.admitRecvs(wrs, n, why)
			break
		}
		rec := &q.records[q.slot(q.head+uint32(n))]
		rec.id, rec.first, rec.more = wr.ID, wr.Local.mr.tag, 0
	}
	if n > 0 {
		q.head += uint32(n)
		race.ToDevice()
		qp.provider.PostRecv(providerRecvs(wrs[:n]))
		if qp.failed.Load() {
			qp.provider.FlushReceives()
		}
	}
	q.unlock()
	return n, q.refuse(why)
}

const maxRecvLength = math.MaxInt32

// admitRecvs is to receives what admitRest is to sends.
func (qp *QP) admitRecvs(wrs []RecvWR, n int, why reason) (int, reason) {
	for q := &qp.recv; n < len(wrs); n++ {
		if refused := q.admitRecv(q.slot(q.head+uint32(n)), &wrs[n], qp.minRecv); refused != accepted {
			return n, refused
		}
	}
	return n, why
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
