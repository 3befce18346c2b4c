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
	fast := true
	if !q.ordered || q.gate.Load() != 0 || !q.hasRoom(n) && !q.fitsNow(n) || !q.admitFastRecvs(wrs) {
		if fast = !q.ordered && q.fitsNow(n) && q.admitSlottedRecvs(wrs); !fast {
			n, err = q.admitAnyRecvs(wrs)
		}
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

func (q *workQueue) admitAnyRecvs(wrs []RecvWR) (int, error) {
	n, why := q.fit(len(wrs))
	for i := range wrs[:n] {
		if refused := q.admitRecv(q.slot(q.head+uint32(i)), &wrs[i]); refused != accepted {
			return i, q.refuse(refused)
		}
	}
	return n, q.refuse(why)
}

// admitRecv checks a receive and writes its receipt.
func (q *workQueue) admitRecv(slot uint32, wr *RecvWR) reason {
	q.receipts[slot] = receipt{id: wr.ID}
	length, _, why := q.gather(slot, &wr.Local, wr.SGL, permitRights&^q.sinkExcused)
	switch {
	case why != accepted:
		return why
	case length < uint64(q.minLength):
		return refusedTooShort
	}
	q.receipts[slot].op = OpRecv
	return accepted
}
