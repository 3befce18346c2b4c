package uverbs

import "fmt"

// Err returns the first failure polled for the QP since it was created or reset,
// or nil. It is the cause of the [StatusFlushed] completions that follow it. After
// [QP.Fail], unless a request had failed, it matches StatusFlushed and the reason.
// With two CQs, a flush may be polled from one before its cause is from the other.
func (qp *QP) Err() error {
	first, name := qp.cause(), qp.res.dev.info.Name
	if reason := qp.flushedBy(); reason != nil && (first.Status == StatusSuccess || first.Status == StatusFlushed) {
		return &Error{Op: qp.res.name, Device: name, Err: reason}
	}
	if first.Status != StatusSuccess {
		return first.failure(name)
	}
	return nil
}

// Fail moves the QP to [StateError], which flushes its requests. The reason then
// shows in [QP.Err], and in the errors of [CQ.Next] and [RemoteIO] for those flushes.
// The first one given stays until a reset. Any goroutine may call Fail, also with SingleOwner.
func (qp *QP) Fail(reason error) error {
	return qp.control("fail "+qp.res.name, func() error {
		if reason == nil {
			return invalidf("the reason is nil")
		}
		if err := (move{qp.state, StateError}).check(qp.config.Type, 0); err != nil {
			return err
		}
		qp.failureMu.Lock()
		earlier := qp.failReason
		qp.failReason = firstError(earlier, reason)
		qp.failureMu.Unlock()
		// The reason must be there before the first flush can be polled.
		err := qp.modify(QPChange{State: StateError})
		if err != nil {
			qp.failureMu.Lock()
			qp.failReason = earlier
			qp.failureMu.Unlock()
		}
		return err
	})
}

// flushedBy returns nil unless Fail has given a reason.
func (qp *QP) flushedBy() error {
	qp.failureMu.Lock()
	defer qp.failureMu.Unlock()
	if qp.failReason == nil {
		return nil
	}
	return flushed{qp.failReason}
}

// flushed is [StatusFlushed] with its cause.
type flushed struct{ cause error }

func (f flushed) Error() string   { return "flushed: " + f.cause.Error() }
func (f flushed) Unwrap() []error { return []error{StatusFlushed, f.cause} }

// whyFlushed returns StatusFlushed, with as much of its cause as is known.
func (qp *QP) whyFlushed(first Completion) error {
	if first.Status != StatusSuccess && first.Status != StatusFlushed {
		return flushed{fmt.Errorf("after a failed %v: %w", first.Op, first.statusError())}
	}
	return firstError(qp.flushedBy(), StatusFlushed)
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
