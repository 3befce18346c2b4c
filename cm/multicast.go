package cm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// JoinOptions adjust [UDConn.Join].
type JoinOptions struct {
	_ [0]func()
	// SendOnly joins without receiving the group's datagrams.
	SendOnly bool
}

// Group is a membership of a multicast group. It is safe for concurrent use.
type Group struct {
	ending *ending
	conn   *UDConn
	addr   netip.Addr
	id     cmid.ID
	to     uverbs.Destination
	// gid is zero unless the QP is attached.
	gid     uverbs.GID
	lid     uverbs.LID
	leaving sync.Once
}

// Join joins a multicast group, and attaches the QP to it. On RoCE v2, Linux joins
// only IPv4 groups.
func (c *UDConn) Join(ctx context.Context, group netip.Addr, options JoinOptions) (*Group, error) {
	g := &Group{ending: newEnding(), conn: c, addr: group.Unmap().WithZone("")}
	if !g.addr.IsMulticast() {
		return nil, g.fail("join", invalid.Errorf("not a multicast address"))
	}
	if err := c.needQP(ctx); err != nil {
		return nil, g.fail("join", err)
	}
	id, err := bindOne(cmid.Datagram, c.options.Source, c.options)
	if err != nil {
		return nil, c.interrupted("join", g.addr.String(), err)
	}
	g.id = id
	ctx, cancel := c.ending.limit(ctx)
	defer cancel()
	if err := g.join(ctx, options); err != nil {
		return nil, withCleanup(c.interrupted("join", g.addr.String(), err), g.id.Close())
	}
	go func() { g.ending.end(g.fail("group", awaitFailure(g.id))) }()
	return g, nil
}

func (g *Group) fail(op string, err error) error { return fail(op, g.addr.String(), err) }

func (g *Group) join(ctx context.Context, options JoinOptions) error {
	// ENOTSUPP is the kernel's own, and has no name outside it.
	const notSupported = syscall.Errno(524)
	switch err := g.id.Join(cmid.Addr{AddrPort: netip.AddrPortFrom(g.addr, 0)}, options.SendOnly); {
	case errors.Is(err, notSupported):
		return fmt.Errorf("on RoCE v2, Linux joins only IPv4 groups: %w", errors.ErrUnsupported)
	case err != nil:
		return err
	}
	event, err := await(ctx, g.id, cmid.MulticastJoin)
	if err != nil {
		return err
	}
	c := g.conn
	return c.withQP(ctx, func(qp *uverbs.QP) (err error) {
		c.groupsMu.Lock()
		defer c.groupsMu.Unlock()
		if err := c.Err(); err != nil {
			return err
		}
		if c.groups[g.addr] != nil {
			return fmt.Errorf("the QP is a member already: %w", syscall.EADDRINUSE)
		}
		g.to, err = destination(qp.PD(), event)
		if err != nil {
			return err
		}
		if !options.SendOnly {
			g.gid, g.lid = event.Path.GRH.DGID, uverbs.LID(event.Path.DLID)
			if err := qp.AttachMulticast(g.gid, g.lid); err != nil {
				return withCleanup(err, g.to.AH.Close())
			}
		}
		c.groups[g.addr] = g
		return nil
	})
}

func (c *UDConn) joined() []*Group {
	c.groupsMu.Lock()
	defer c.groupsMu.Unlock()
	return slices.Collect(maps.Values(c.groups))
}

// Destination returns where to send to reach the group. It is valid until Close.
func (g *Group) Destination() uverbs.Destination { return g.to }

// Done returns a channel that is closed when the membership ends.
func (g *Group) Done() <-chan struct{} { return g.ending.done() }

// Err returns nil until the membership ends, and then the first cause:
// [net.ErrClosed] after Close, [uverbs.ErrDeviceRemoved], or [syscall.ENETRESET] when
// InfiniBand's subnet manager has lost it; then close it and join again.
func (g *Group) Err() error { return g.ending.cause() }

// Close leaves the group.
func (g *Group) Close() (err error) {
	g.leaving.Do(func() {
		g.ending.end(g.fail("group", net.ErrClosed))
		err = g.fail("leave", errors.Join(throttle.Undo(g.detach), g.id.Close()))
	})
	return err
}

// detach finds the QP open, since [UDConn.Close] leaves every group first.
func (g *Group) detach() (err error) {
	c := g.conn
	c.groupsMu.Lock()
	defer c.groupsMu.Unlock()
	delete(c.groups, g.addr)
	if !g.gid.IsZero() {
		err = c.b.qp.DetachMulticast(g.gid, g.lid)
	}
	if errors.Is(err, uverbs.ErrDeviceRemoved) {
		err = nil
	}
	return errors.Join(err, g.to.AH.Close())
}
