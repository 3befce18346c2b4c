package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// connOp is the step that a connection's end is reported as.
const connOp = "connection to"

// errQPFailed is the cause of an end that the connection manager had no part in.
// Its words are for a QP that has none of its own.
var errQPFailed = errors.New("the QP has failed; unless its CQ holds a failed request, " +
	"it refused one of the peer's, or could not send")

// cause returns why c has ended, or nil. Whoever has just polled a failure must
// find c ended, so this does not leave it to followQP to notice.
func (c *Conn) cause() error {
	select {
	case <-c.b.qp.Failed():
		if c.b.iWARP && errors.Is(cmp.Or(c.qpCause(), ErrDisconnected), ErrDisconnected) {
			// There a disconnection fails the QP.
			c.ending.end(c.b.fail(connOp, ErrDisconnected))
		}
		c.ending.end(errQPFailed)
	default:
	}
	return c.ending.cause()
}

func (c *Conn) followQP() {
	select {
	case <-c.b.qp.Failed():
	case <-c.ending.done():
	}
	if cause := c.cause(); errors.Is(cause, errQPFailed) {
		// This fails only if c is closed or its device gone, and then nothing is left to do.
		_ = c.shutDown(cause)
	}
}

func (c *Conn) followID(disconnected bool) {
	defer close(c.quiet)
	cause := ErrDisconnected
	if !disconnected {
		cause = c.awaitEnd()
	}
	// A listener that gives up before our confirmation arrives says so by refusing.
	if errors.Is(cause, syscall.ECONNREFUSED) {
		cause = ErrDisconnected
	}
	// The peer may be disconnecting over a failure that has hit both QPs. Where the
	// device raises no event for that, as rxe does not, only a query reveals it.
	if errors.Is(cause, ErrDisconnected) && c.cause() == nil {
		_ = c.b.undo(func() error {
			if c.b.iWARP {
				// Failing the QP disconnects it too. If the caller is doing so, its reason comes first.
				return c.b.qp.Fail(c.b.fail(connOp, cause))
			}
			_, err := c.b.qp.Query()
			return err
		})
	}
	_ = c.shutDown(cmp.Or(c.cause(), cause))
}

// awaitEnd waits for an event that ends the connection. A changed address does not,
// under librdmacm either: the QP may well go on working.
func (c *Conn) awaitEnd() error {
	for {
		event, err := c.b.id.Next(context.Background())
		switch event.Type {
		case cmid.Unreachable:
			c.suspicion.Store("the peer's link-layer address has changed since connecting")
		case cmid.AddrChange:
			c.suspicion.Store("the bond has failed over since connecting")
		default:
			if err := cmp.Or(err, failure(event)); err != nil {
				return err
			}
		}
	}
}

// shutDown fails the QP, and asks the peer to disconnect or answers its request.
func (c *Conn) shutDown(cause error) error {
	c.ending.end(c.b.fail(connOp, cause))
	err := c.b.undo(func() error {
		first := c.ending.cause()
		switch explained := errors.Is(first, errQPFailed) && c.qpCause() != nil; {
		case c.b.closing.cause() != nil:
			return nil
		case explained:
			// Not every device flushes the other requests after one has failed.
			return c.b.qp.Modify(uverbs.QPChange{State: uverbs.StateError})
		}
		return c.b.qp.Fail(first)
	})
	return errors.Join(err, c.b.id.Disconnect())
}

// qpCause is the QP's error, unless that is a flush which says nothing of its cause.
func (c *Conn) qpCause() error {
	err := c.b.qp.Err()
	if errors.Unwrap(err) == error(uverbs.StatusFlushed) { //nolint:errorlint // One with a cause matches too.
		return nil
	}
	return err
}

func (c *Conn) explainFailure() error {
	cause := cmp.Or(c.qpCause(), errQPFailed)
	if suspicion := c.suspicion.Load(); suspicion != nil {
		return fmt.Errorf("%w; %s", cause, suspicion)
	}
	return cause
}
