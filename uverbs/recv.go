package uverbs

import "github.com/goverbs/goverbs/internal/race"

// PostRecv posts receives in order and returns how many it posted. If that is not
// all, the error is about wrs[n], and the rest are untouched.
//
// Each posted receive has exactly one completion, unless the QP is reset or closed
// first. The memory of its slices belongs to the device until then. Post receives
// before connecting, so that the peer's first message finds one.
func (qp *QP) PostRecv(wrs ...RecvWR) (n int, err error) {
	q := &qp.recv
	q.lock()
	n, why := q.fit(len(wrs))
	for i := range wrs[:n] {
		if refused := q.admitRecv(q.slot(q.head+uint32(i)), &wrs[i], qp.minRecv); refused != accepted {
			n, why = i, refused
			break
		}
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

// admitRecv checks a receive and writes its record.
func (q *workQueue) admitRecv(slot uint32, wr *RecvWR, minLength uint64) reason {
	q.records[slot] = record{id: wr.ID}
	length, _, why := q.gather(slot, &wr.Local, wr.SGL, permitWrite)
	if why == accepted && length < minLength {
		return refusedTooShort
	}
	return why
}
