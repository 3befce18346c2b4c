package uverbs

import (
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Reset returns the QP to [StateInit], as it was created, so that it can be
// connected again. Requests and completions are dropped as by [QP.Close].
//
// Its Endpoint stays the same, so reset both ends before connecting either: a
// peer that still retries an old request could otherwise deliver it.
func (qp *QP) Reset() error {
	return qp.control("reset "+qp.res.name, func() error {
		if err := qp.modify(QPChange{State: StateReset}); err != nil {
			return err
		}
		return qp.initialize()
	})
}

// Close destroys the QP. Its outstanding requests and unpolled completions are
// dropped, and let go of their memory; to see them end first, use [QP.Drain], or
// move the QP to [StateError] and poll.
//
// A QP that has an SRQ, or is in [StateSQD], passes through the error state, so
// each outstanding send takes an entry of the CQ for a moment, even if [Unsignaled].
// A CQ without room for them overruns; see [CQConfig.Depth].
//
// Some windows are closed with it: those whose bind or invalidation is dropped,
// and those of type 2 that are still bound through it.
func (qp *QP) Close() error { return qp.res.close() }

func (qp *QP) shut() {
	qp.stop(gateClosed)
	for _, cq := range []*CQ{qp.send.cq, qp.recv.cq} {
		cq.mu.Lock()
		cq.dropBacklog(qp)
		cq.mu.Unlock()
	}
	qp.send.cq.waiters.wake()
	// Windows must go before the QP, and only once their binds have stopped.
	if qp.config.Windows && qp.moveTo(StateReset) == nil {
		qp.state = StateReset
		qp.forgetRequests()
		qp.closeWindows()
	}
}

// stop precedes a reset or destruction. Once it returns, no post or poll uses
// the QP's handle.
func (qp *QP) stop(gate uint32) {
	// A poller of either CQ consults the receive queue's gate, so that shuts first.
	qp.recv.quiesce(gate)
	qp.send.quiesce(gate)
	if qp.config.SRQ != nil && qp.state >= StateRTR {
		qp.returnSharedReceive()
	}
	// While a QP is draining, rxe allows no other move.
	if qp.state == StateSQD && qp.moveTo(StateError) == nil {
		qp.state = StateError
	}
}

// returnSharedReceive has the device flush a receive that the QP has taken for a
// message in progress, which would otherwise be lost to the SRQ for good.
func (qp *QP) returnSharedReceive() {
	const patience = 5 * time.Second
	d := qp.res.dev
	if qp.moveTo(StateError) != nil {
		return
	}
	if qp.state = StateError; d.caps.LastReceiveEvent {
		select {
		case <-qp.lastReceive:
		case <-time.After(patience):
		}
	}
}

func (qp *QP) moveTo(state QPState) error {
	return qp.res.dev.kernel.ModifyQP(qp.res.handle, kernel.AttrState, abi.ModifyQP{QPState: state.code()}, kernel.DriverData{})
}

func (qp *QP) destroy() error {
	for g := range qp.groups {
		_ = qp.detach(g) // If it matters, destroying fails too.
	}
	return qp.res.dev.kernel.DestroyQP(qp.res.handle)
}

func (qp *QP) free() {
	// A reset has forgotten them all, and nothing can be posted in that state.
	if qp.state != StateReset {
		qp.forgetRequests()
	}
	qp.pd.removeQueues(&qp.send.workQueue, &qp.recv)
	qp.res.dev.qps.vacate(qp.index)
	qp.provider.Close()
}

// forgetRequests follows the device's dropping of all that was posted.
func (qp *QP) forgetRequests() {
	s, r := &qp.send, &qp.recv
	s.cq.purge(qp)
	if r.cq != s.cq {
		r.cq.purge(qp)
	}
	qp.leftError()
	r.mu.Lock()
	r.restart()
	r.mu.Unlock()
	s.mu.Lock()
	s.silent = 0
	s.resets++
	doubtful := s.restart()
	s.mu.Unlock()
	for _, mw := range doubtful {
		_ = mw.Close()
	}
}
