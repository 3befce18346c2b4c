package uverbs

// Err returns the first failure polled for the QP since it was created or reset,
// or nil. It is the cause of the [StatusFlushed] completions that follow it.
// With two CQs, a flush may be polled from one before its cause is from the other.
func (qp *QP) Err() error {
	if first := qp.cause(); first.Status != StatusSuccess {
		return first.failure(qp.res.dev.info.Name)
	}
	return nil
}

func (qp *QP) cause() Completion {
	qp.failureMu.Lock()
	defer qp.failureMu.Unlock()
	return qp.firstFailure
}

// noteFailure runs under the lock of the CQ that found wc.
func (qp *QP) noteFailure(wc *Completion) {
	wc.Len = 0
	qp.failureMu.Lock()
	first := qp.firstFailure.Status
	if wc.Op != opNop && (first == StatusSuccess || first == StatusFlushed && wc.Status != StatusFlushed) {
		qp.firstFailure = *wc
	}
	qp.failureMu.Unlock()
	qp.enteredError()
}

// enteredError sees to it that receives are flushed, however late they were
// posted, and that this wakes WaitSolicited. rxe does neither by itself.
func (qp *QP) enteredError() {
	// The gate is shut for a QP with an SRQ, and while one is reset or closed.
	if qp.recv.gate.Load() == 0 && !qp.failed.Swap(true) {
		qp.recv.cq.flushing.Add(1)
		qp.recv.cq.waiters.wake()
		qp.provider.FlushReceives()
	}
}

// leftError follows a reset, a recovery from StateSQE, or the QP's end.
func (qp *QP) leftError() {
	if qp.failed.Swap(false) {
		qp.recv.cq.flushing.Add(-1)
	}
}
