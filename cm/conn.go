package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs"
)

// Conn is a connected RC QP. It is safe for concurrent use; if the QP has a single
// owner, Close is that owner's to call.
//
// A connection ends with [ErrDisconnected] when either end disconnects or closes,
// or its process exits. Its QP then moves to the error state, so that outstanding
// requests are flushed. Err has the cause before the first of those can be polled, and
// [uverbs.CQ.Next] and [uverbs.QP.Err] match it too. A wait on the CQ with nothing
// posted is not woken. A host that dies says nothing: only a send can find that out.
//
// A connection also ends when its QP is known to have failed (see [uverbs.QP.Failed]),
// and the peer is then disconnected.
type Conn struct {
	ending      *ending
	b           *binding
	local       netip.AddrPort
	privateData []byte
	// suspicion is the last change in the network that could explain a failure.
	suspicion atomic.Value
	// quiet is closed once the ID has reported its last event.
	quiet chan struct{}
}

func newConn(b *binding, shaken outcome) *Conn {
	c := &Conn{ending: newEnding(), b: b, local: shaken.local, privateData: shaken.privateData, quiet: make(chan struct{})}
	go c.followID(shaken.disconnected)
	go c.followQP()
	return c
}

// Done returns a channel that is closed when the connection ends.
func (c *Conn) Done() <-chan struct{} { return c.ending.done() }

// Err returns nil until the connection ends, and then the first cause:
// [ErrDisconnected], [net.ErrClosed] after Close, [uverbs.ErrDeviceRemoved], or the
// QP's failure. That matches [uverbs.QP.Err], and so names a failed request once it
// has been polled. Close is needed whatever the cause; rxe may not be removed until then.
func (c *Conn) Err() error {
	cause := c.cause()
	if errors.Is(cause, errQPFailed) {
		return c.b.fail(connOp, c.explainFailure())
	}
	return cause
}

// QP returns the connection's QP. See [uverbs.QP.PD], [uverbs.QP.SendCQ] and
// [uverbs.QP.RecvCQ], and for what was negotiated, [uverbs.QP.Query].
func (c *Conn) QP() *uverbs.QP { return c.b.qp }

// PrivateData returns what the peer sent as it connected or accepted, padded with
// zeros. It is the caller's to keep.
func (c *Conn) PrivateData() []byte { return slices.Clone(c.privateData) }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.b.remote }

// Disconnect ends the connection, and leaves the QP and its completions until
// Close. Sends that have not completed may be lost; see [uverbs.QP.Drain].
// It waits until the peer answers, ctx ends, or about a minute of retries is over.
func (c *Conn) Disconnect(ctx context.Context) error {
	if c.Err() == nil {
		if err := c.shutDown(ErrDisconnected); err != nil {
			return c.b.fail("disconnect", err)
		}
	}
	select {
	case <-c.quiet:
		return nil
	case <-ctx.Done():
		return c.b.fail("disconnect", ctx.Err())
	}
}

// Close closes the QP, as [uverbs.QP.Close] does, with the PD and the CQ if they
// were made for it. It tells the peer once, and does not wait; on a network that
// loses packets, call Disconnect first.
func (c *Conn) Close() error {
	c.ending.end(c.b.fail(connOp, net.ErrClosed))
	err := c.b.close()
	<-c.quiet
	return c.b.fail("close", err)
}
