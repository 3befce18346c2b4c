package uverbs

import (
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// failure is what is known of why a QP has stopped, since it was created or reset.
// Its mutex comes last of all: pollers of two CQs may take it.
type failure struct {
	mu sync.Mutex
	// first is the first request that failed, or until there is one, the first flush.
	first Completion
	// reason was given to Fail, and event came from the device.
	reason, event error
	// suspicion is an event that has yet to be held against the QP's state, since it
	// may be from before a reset. suspicions counts them.
	suspicion  error
	suspicions uint64
	// deliberate says that the program asked for the error state before any failure.
	deliberate bool
	// source is the connection's address. If looked is set, circumstance is what was found.
	source       GIDEntry
	peer         *peer
	looked       bool
	circumstance error
	announced    bool
	// channel is made when Failed is first called.
	channel chan struct{}
}

// Err returns the first failure polled for the QP since it was created or reset,
// or nil. It is the cause of the [StatusFlushed] completions that follow it. After
// [QP.Fail], unless a request had failed, it matches StatusFlushed and the reason.
// It also tells of an event that failed the QP, of [ErrOverrun] in one of its CQs,
// and of [ErrDeviceRemoved].
// With two CQs, a flush may be polled from one before its cause is from the other.
func (qp *QP) Err() error {
	first := qp.cause()
	if first.Status != StatusSuccess && first.Status != StatusFlushed {
		return qp.wrap(first, qp.explainStatus(first))
	}
	if cause := qp.flushedBy(); cause != nil {
		return &Error{Op: qp.res.name + qp.peer(), Device: qp.res.dev.info.Name, Err: cause}
	}
	if first.Status == StatusFlushed {
		return qp.wrap(first, qp.explainFlush())
	}
	return nil
}

// Failed returns a channel that is closed once the QP is known to have failed. The
// library learns that from a polled completion, an event, [QP.Query], [QP.Fail], an
// overrun or the device's removal; [QP.Err] has the cause if there was a word of it.
// Closing the QP leaves the channel open. After [QP.Reset], ask for it again.
func (qp *QP) Failed() <-chan struct{} {
	f := &qp.failure
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.channel == nil {
		f.channel = make(chan struct{})
		if f.announced {
			close(f.channel)
		}
	}
	return f.channel
}

func (f *failure) known() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.announced
}

func (f *failure) announce() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.announced && f.channel != nil {
		close(f.channel)
	}
	f.announced = true
}

// Fail moves the QP to [StateError], which flushes its requests. The reason then
// shows in [QP.Err], and in the errors of [CQ.Explain] and [RemoteIO] for those flushes.
// The first one given stays until a reset. Any goroutine may call Fail, also with SingleOwner.
func (qp *QP) Fail(reason error) error {
	return qp.control("fail "+qp.res.name, func() error {
		if reason == nil {
			return invalid.Errorf("the reason is nil")
		}
		return qp.fail(reason)
	})
}

func (qp *QP) fail(reason error) error {
	if err := (move{qp.state, StateError}).check(qp.transport, 0); err != nil {
		return err
	}
	f := &qp.failure
	f.mu.Lock()
	earlier := f.reason
	f.reason = firstError(earlier, reason)
	f.mu.Unlock()
	// The reason must be there before the first flush can be polled.
	err := qp.modify(QPChange{State: StateError})
	if err != nil {
		f.mu.Lock()
		f.reason = earlier
		f.mu.Unlock()
	}
	return err
}

// flushedBy returns what stopped the QP, if that was not a request.
func (qp *QP) flushedBy() error {
	f := &qp.failure
	f.mu.Lock()
	defer f.mu.Unlock()
	cause := f.event
	switch gates := qp.send.gate.Load() | qp.recv.gate.Load(); {
	case gates&gateRemoved != 0:
		cause = ErrDeviceRemoved
	case gates&gateOverrun != 0:
		cause = errOverrunAdvice
	}
	switch {
	case cause != nil && f.reason != nil:
		return flushed{fmt.Errorf("%w; %w", f.reason, cause)}
	case cause != nil, f.reason != nil:
		return flushed{firstError(cause, f.reason)}
	}
	return nil
}

// flushed is [StatusFlushed] with its cause.
type flushed struct{ cause error }

func (f flushed) Error() string   { return "flushed: " + f.cause.Error() }
func (f flushed) Unwrap() []error { return []error{StatusFlushed, f.cause} }

// whyFlushed returns StatusFlushed, with as much of its cause as is known.
func (qp *QP) whyFlushed(first Completion) error {
	if first.Status != StatusSuccess && first.Status != StatusFlushed {
		return flushed{fmt.Errorf("after a failed %v: %w", first.Op, qp.explainStatus(first))}
	}
	return qp.explainFlush()
}

func (qp *QP) cause() Completion {
	qp.failure.mu.Lock()
	defer qp.failure.mu.Unlock()
	return qp.failure.first
}

// noteFailure runs under the lock of the CQ that found wc.
func (qp *QP) noteFailure(q *workQueue, wc *Completion) {
	if wc.Op != opNop {
		q.tally.failures++
	}
	// If the QP has failed with it after all, flushes will follow.
	if (qp.transport.Order == driver.Slotted || qp.transport.Addressing == driver.Frame && wc.Op == OpRecv) && wc.Status != StatusFlushed {
		return // The request has failed alone.
	}
	f := &qp.failure
	f.mu.Lock()
	if first := f.first.Status; wc.Op != opNop && (first == StatusSuccess || first == StatusFlushed && wc.Status != StatusFlushed) {
		f.first = *wc
	}
	f.mu.Unlock()
	qp.enteredError()
}

// enteredError sees to it that receives are flushed, however late they were
// posted, and that this wakes WaitSolicited. Not every device does so by itself.
func (qp *QP) enteredError() {
	if qp.stopping() {
		return
	}
	qp.failure.announce()
	if qp.config.SRQ != nil {
		return
	}
	known := qp.failed.Swap(true)
	if known {
		return
	}
	flushing := qp.recv.cq.flushing.Add(1)
	if flushing == 1 {
		qp.recv.cq.waiters.wake()
	}
	qp.markAiling()
}

// leftError follows a reset, a recovery from StateSQE, or the QP's end.
func (qp *QP) leftError() {
	failed := qp.failed.Swap(false)
	if failed {
		qp.recv.cq.flushing.Add(-1)
	}
}

// recovered starts afresh, though no move cures an overrun or a removal.
func (qp *QP) recovered() {
	qp.leftError()
	f := &qp.failure
	f.mu.Lock()
	defer f.mu.Unlock()
	f.first, f.reason, f.event, f.suspicion = Completion{}, nil, nil, nil
	f.deliberate, f.looked = false, false
	if f.announced && (qp.send.gate.Load()|qp.recv.gate.Load())&(gateOverrun|gateRemoved) == 0 {
		f.announced, f.channel = false, nil
	}
}

// suspect takes an event that says that the QP has failed.
func (qp *QP) suspect(event error) {
	qp.failure.mu.Lock()
	qp.failure.suspicion = firstError(qp.failure.suspicion, event)
	qp.failure.suspicions++
	qp.failure.mu.Unlock()
	qp.markAiling()
}

// markAiling asks for a call of tend, which posts and polls must not wait for.
func (qp *QP) markAiling() {
	l := &qp.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ailing.push(&qp.inAiling, qp)
	l.chores.wake()
}

// tendAiling takes one QP, so that one which keeps posting cannot hold up releases.
func (d *Device) tendAiling() {
	l := &d.ledger
	l.mu.Lock()
	qp := l.ailing.front()
	if qp != nil {
		qp.inAiling.leave()
	}
	if l.ailing.first != nil {
		l.chores.wake()
	}
	l.mu.Unlock()
	if qp == nil {
		return
	}
	if err := d.enter([]*resource{&qp.res}); err != nil {
		return
	}
	defer d.leave([]*resource{&qp.res})
	// A control call may sleep for long, so one that is under way is left to ask again.
	qp.untended.Store(true)
	locked := qp.controlMu.TryLock()
	if locked {
		defer qp.controlMu.Unlock()
		qp.untended.Store(false)
		qp.tend()
	}
}

// unlockControl releases controlMu.
func (qp *QP) unlockControl() {
	qp.controlMu.Unlock()
	if qp.untended.Load() {
		qp.markAiling()
	}
}

// tend confirms a suspicion, and has the device flush receives that were posted
// after it had failed the QP. Either fails only if the device is gone.
func (qp *QP) tend() {
	f := &qp.failure
	f.mu.Lock()
	suspicion, seen := f.suspicion, f.suspicions
	f.mu.Unlock()
	if suspicion != nil {
		_, _ = qp.query()
		f.mu.Lock()
		if f.suspicions == seen {
			f.suspicion = nil
		}
		f.mu.Unlock()
	}
	if qp.failed.Load() {
		qp.flushReceives()
	}
}

// flushReceives repeats the move to the error state. A post may bring it about, so
// it allocates only the first time, and its command takes no driver's part.
func (qp *QP) flushReceives() {
	if qp.repeatError == nil {
		prepared, err := qp.res.dev.kernel.PrepareError(qp.res.handle)
		if err != nil {
			return
		}
		qp.repeatError = func(kernel.DriverData) (driver.Reply, error) { return driver.Reply{}, prepared.Run() }
	}
	_, _ = qp.provider.Modify(driver.Change{Move: move{StateError, StateError}.forProvider()}, qp.repeatError)
}

// foundInError follows a query that has shown the error state.
func (qp *QP) foundInError() {
	f := &qp.failure
	f.mu.Lock()
	f.event = firstError(f.event, f.suspicion)
	f.mu.Unlock()
	qp.enteredError()
}
