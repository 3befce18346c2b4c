package uverbs

import (
	"errors"
	"fmt"
	"slices"
)

var (
	errMovedToError = errors.New("the program moved the QP to the error state")
	errNoReason     = errors.New("the device failed the QP and gave no reason; Soft-RoCE does so " +
		"after a bad request from the peer, and if its interface drops a packet")
)

// circumstance returns what is wrong around a failed QP, if anything is. A status
// says nothing of that, and some devices give no status either. It looks only once.
func (qp *QP) circumstance() error {
	f := &qp.failure
	f.mu.Lock()
	source, looked, found := f.source, f.looked, f.circumstance
	f.mu.Unlock()
	if looked {
		return found
	}
	d, number := qp.res.dev, int(qp.port.Load())
	if port, err := d.Port(number); err == nil && !port.active() {
		found = fmt.Errorf("port %d is %v", number, port.State)
	} else if table, err := d.GIDs(number); err == nil && !source.GID.IsZero() && !slices.Contains(table, source) {
		found = fmt.Errorf("the QP's source address %v was removed or replaced, as by a bond's failover; connect again", source.GID)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.looked, f.circumstance = true, found
	return found
}

// explainStatus returns a failed request's status, with its circumstance if that
// may be the cause.
func (qp *QP) explainStatus(first Completion) error {
	err := first.statusError()
	if first.Status != StatusRetryExceeded && first.Status != StatusLocalOperation {
		return err
	}
	if found := qp.circumstance(); found != nil {
		return fmt.Errorf("%w; %w", err, found)
	}
	return err
}

// explainFlush returns the cause of a flush that follows no failed request.
func (qp *QP) explainFlush() error {
	if cause := qp.flushedBy(); cause != nil {
		return cause
	}
	qp.failure.mu.Lock()
	deliberate := qp.failure.deliberate
	qp.failure.mu.Unlock()
	if deliberate {
		return flushed{errMovedToError}
	}
	return flushed{firstError(qp.circumstance(), errNoReason)}
}
