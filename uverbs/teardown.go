package uverbs

import (
	"errors"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
)

// Reset returns the QP to [StateInit], as it was created, so that it can be
// connected again. Requests and completions are dropped as by [QP.Close].
//
// Its Endpoint stays the same, so reset both ends before connecting either: a
// peer that still retries an old request could otherwise deliver it. On [IWARP], a QP cannot be reset.
func (qp *QP) Reset() error {
	return qp.control("reset "+qp.res.name, func() error {
		if err := qp.modify(QPChange{State: StateReset}); err != nil {
			return err
		}
		return qp.initialize()
	})
}

// Close destroys the QP. Its outstanding requests and unpolled completions are
// dropped, and let go of their memory; to see them end first, use [QP.Drain] or
// [QP.Shutdown].
//
// A QP that has an SRQ, or is in [StateSQD], passes through the error state, which
// flushes its requests. If a CQ might overrun from that, the library enlarges it.
//
// Some windows are closed with it: those whose bind or invalidation is dropped,
// and those of type 2 that are still bound through it. So are its flows.
func (qp *QP) Close() error { return qp.res.close() }

// Dropped returns a channel that is closed once the QP has been reset or closed, and the
// device has let go of its requests. They have no completions, so whoever waits for them needs
// to know. After a reset, ask for it again.
func (qp *QP) Dropped() <-chan struct{} {
	l := &qp.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	if qp.dropped == nil {
		qp.dropped = make(chan struct{})
		if qp.freed {
			close(qp.dropped)
		}
	}
	return qp.dropped
}

// announceDrop runs under the ledger's mutex.
func (qp *QP) announceDrop() {
	if qp.dropped != nil {
		close(qp.dropped)
		qp.dropped = nil
	}
}

func (qp *QP) shut() {
	qp.stop(gateClosed)
	for _, q := range []*workQueue{&qp.send.workQueue, &qp.recv} {
		q.freeze()
		q.cq.backlog.drop(q)
		q.thaw()
	}
	qp.waiters.wake()
	qp.closeFlows()
	// Windows must go before the QP, and only once their binds have stopped.
	if !qp.config.Windows {
		return
	}
	qp.moveTo(StateReset)
	if qp.state == StateReset {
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
	// In the error state, the device flushes a receive that the QP has taken from an SRQ
	// for a message in progress, which would otherwise be lost for good. A draining QP
	// may allow no other move.
	draining := qp.state == StateSQD
	if !draining && (qp.config.SRQ == nil || qp.transport.Unstoppable || qp.state < StateRTR || qp.res.dev.ledger.isClosed()) {
		return
	}
	if qp.state != StateError {
		err := errors.Join(qp.send.reserve(), qp.recv.reserve())
		if err != nil && !draining {
			return // Better to risk one shared receive than the whole CQ.
		}
	}
	qp.moveTo(StateError)
	if qp.state == StateError && qp.config.SRQ != nil && qp.res.dev.caps.LastReceiveEvent {
		const patience = 5 * time.Second
		select {
		case <-qp.lastReceive:
		case <-time.After(patience):
		}
	}
}

// stopping reports whether the QP is being reset or closed, or has been.
func (qp *QP) stopping() bool { return qp.recv.gate.Load()&(gateState|gateClosed) != 0 }

// moveTo makes a move that takes no attributes, if the device lets it.
func (qp *QP) moveTo(state QPState) {
	result, _ := qp.command(move{qp.state, state}, 0, abi.ModifyQP{}, ECE{})
	if result.moved {
		qp.state = state
	}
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
	d := qp.res.dev
	qp.pd.uses.forget(&qp.send.workQueue)
	qp.pd.uses.forget(&qp.recv)
	qp.addDemand(-1)
	qp.provider.Close()
	d.qps.vacate(qp.index)

	d.ledger.mu.Lock()
	defer d.ledger.mu.Unlock()
	qp.freed = true
	qp.announceDrop()
	// A new QP may have the number already.
	if d.ledger.qps[qp.Number()] == qp {
		delete(d.ledger.qps, qp.Number())
	}
}

// forgetRequests follows the device's dropping of all that was posted.
func (qp *QP) forgetRequests() {
	s, r := &qp.send, &qp.recv
	s.purge()
	r.purge()
	s.unreserve()
	r.unreserve()
	qp.leftError()
	r.freeze()
	r.restart()
	r.thaw()
	s.freeze()
	s.silent = 0
	s.resets++
	doubtful := s.restart()
	s.thaw()
	for _, mw := range doubtful {
		_ = mw.Close()
	}
}
