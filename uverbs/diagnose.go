package uverbs

import (
	"errors"
	"fmt"
	"slices"
)

var (
	errMovedToError = errors.New("the program moved the QP to the error state")
	errForgotten    = errors.New("the cause is no longer known, since the QP has been reset or closed")
	errNoReason     = errors.New("the device failed the QP and gave no reason; Soft-RoCE does so " +
		"after a bad request from the peer, and if its interface drops a packet")
	errOwnRequest = errors.New("the device gave no reason, which Soft-RoCE does when a QP refuses its own request: " +
		"check the key, range and rights of the oldest one")
)

// Explain is [Completion.Err] with all that is known. It names the peer, and for a flush
// it says and matches the cause: the [Status] of the request that failed, or the reason given
// to [QP.Fail]. That knowledge ends when the QP is reset or closed.
func (cq *CQ) Explain(wc Completion) error {
	if wc.Status == StatusSuccess {
		return nil
	}
	qp := cq.res.dev.numberedQP(wc.QP)
	switch {
	case wc.Status == StatusFlushed && (qp == nil || !qp.failure.known()):
		return &Error{Op: wc.describe(), Device: cq.res.dev.info.Name, Err: flushed{errForgotten}}
	case qp == nil:
		return wc.Err()
	case wc.Status == StatusFlushed:
		return qp.wrap(wc, qp.whyFlushed(qp.cause()))
	}
	return qp.wrap(wc, qp.explainStatus(wc))
}

func (qp *QP) wrap(wc Completion, err error) error {
	return &Error{Op: wc.describe() + qp.peer(), Device: qp.res.dev.info.Name, Err: err}
}

// peer is the other end of a connection.
type peer struct {
	qp     QPN
	path   Path
	itself bool
}

// noteConnection follows a move that has set the path, or a reset.
func (qp *QP) noteConnection(change QPChange, source GIDEntry) {
	f := &qp.failure
	f.mu.Lock()
	defer f.mu.Unlock()
	f.source = source
	if change.Path == nil || !qp.transport.Addressing.HasPeer() {
		f.peer = nil
		return
	}
	p := peer{qp: valueOf(f.peer).qp, path: *change.Path}
	if change.PeerQP != nil {
		p.qp = *change.PeerQP
	}
	p.itself = p.qp == qp.Number() && !source.GID.IsZero() && source.GID == p.path.GID
	f.peer = &p
}

// peer returns words to follow the QP's name, or none if it has no connection.
func (qp *QP) peer() string {
	qp.failure.mu.Lock()
	defer qp.failure.mu.Unlock()
	switch p := qp.failure.peer; {
	case p == nil:
		return ""
	case p.itself:
		return ", connected to itself"
	case p.path.GID.IsZero():
		return fmt.Sprintf(", connected to QP %d at LID %d", p.qp, p.path.LID)
	default:
		return fmt.Sprintf(", connected to QP %d at %v", p.qp, p.path.GID)
	}
}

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
	deliberate, peer := qp.failure.deliberate, qp.failure.peer
	qp.failure.mu.Unlock()
	if deliberate {
		return flushed{errMovedToError}
	}
	guess := errNoReason
	if peer != nil && peer.itself {
		guess = errOwnRequest
	}
	return flushed{firstError(qp.circumstance(), guess)}
}
