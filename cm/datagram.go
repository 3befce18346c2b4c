package cm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// defaultLookups is how many lookups can wait. Each takes a file descriptor.
const defaultLookups = 128

// UDConn is a UD QP with an IP address. It finds the QPs of peers and of multicast
// groups, and tells peers its own; datagrams are then posted on the QP. Call NewQP
// first, which returns the QP ready to send. It is safe for concurrent use.
type UDConn struct {
	*binding
	*ending
	options Options
	lookups chan *Lookup
	// groups is guarded by the binding's mutex.
	groups map[netip.Addr]*Group
}

// ListenUD binds to address, which is "host:port" with the host an RDMA device's
// own. Port 0 lets the kernel choose. Of the options, TOS and Backlog apply; lookups
// beyond the backlog, by default 128, are refused.
func ListenUD(address string, options Options) (*UDConn, error) {
	id, err := bind(ucma.Datagram, address, options)
	if err != nil {
		return nil, err
	}
	b, err := newBinding(id)
	if err == nil {
		err = id.Listen(0)
	}
	if err != nil {
		return nil, fail("listen", address, withCleanup(err, id.Close()))
	}
	const maxLookups = 1 << 16
	c := &UDConn{
		binding: b, ending: newEnding(), options: options.detach(), groups: map[netip.Addr]*Group{},
		lookups: make(chan *Lookup, min(cmp.Or(options.Backlog, defaultLookups), maxLookups)),
	}
	c.options.Source = netip.AddrPortFrom(b.local.Addr(), 0)
	go c.watch()
	return c, nil
}

func (c *UDConn) watch() {
	defer close(c.lookups)
	for {
		event, err := c.id.Next(context.Background())
		switch {
		case errors.Is(err, ucma.ErrRefused):
		case err != nil || event.Type == ucma.DeviceRemoval:
			c.end(c.fail("listen", cmp.Or(err, uverbs.ErrDeviceRemoved)))
			return
		case event.Type == ucma.ConnectRequest:
			c.enqueue(event)
		}
	}
}

func (c *UDConn) enqueue(event ucma.Event) {
	if bound, err := event.Request.Binding(); err == nil {
		select {
		case c.lookups <- &Lookup{conn: c, id: event.Request, remote: fromKernel(bound.Remote), privateData: event.PrivateData}:
			return
		default:
		}
	}
	_ = event.Request.Close()
}

// withQP runs control calls that need the QP.
func (c *UDConn) withQP(call func(*uverbs.QP) error) error {
	return c.control(func() error {
		if c.qp == nil {
			return invalidf("there is no QP yet; call NewQP")
		}
		return call(c.qp)
	})
}

func (c *UDConn) needQP() error { return c.withQP(func(*uverbs.QP) error { return nil }) }

// bound returns a context that also ends with c, and then has c's error as its cause.
func (c *UDConn) bound(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-c.done:
			cancel(c.err)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Resolve asks the service at address for its QP, with up to [MaxLookupData] bytes
// for it to see, and returns the bytes of its answer too. The destination's address
// handle is the caller's to close. A refusal is a [*RejectError].
func (c *UDConn) Resolve(ctx context.Context, address string, privateData []byte) (to uverbs.Destination, answer []byte, err error) {
	if err := cmp.Or(checkPrivateData(privateData, MaxLookupData), c.needQP()); err != nil {
		return to, nil, fail("look up", address, err)
	}
	ctx, cancel := c.bound(ctx)
	defer cancel()
	b, err := resolve(ctx, ucma.Datagram, address, c.options)
	if err != nil {
		return to, nil, cmp.Or(c.Err(), err)
	}
	defer b.id.Close()
	var event ucma.Event
	if b.device != c.device || b.required.Port != c.required.Port {
		err = invalidf("the route uses another device than %v does", c.local.Addr())
	} else if err = b.id.Connect(ucma.Params{PrivateData: privateData}); err == nil {
		event, err = await(ctx, b.id, ucma.Established)
	}
	if err == nil {
		err = c.withQP(func(qp *uverbs.QP) (err error) {
			to, err = destination(qp.PD(), event)
			return err
		})
	}
	if err != nil {
		return to, nil, b.fail("look up", cmp.Or(c.Err(), err))
	}
	return to, event.PrivateData, nil
}

func destination(pd *uverbs.PD, event ucma.Event) (uverbs.Destination, error) {
	path, err := decodePath(pd.Device(), event.Path)
	if err != nil {
		return uverbs.Destination{}, err
	}
	ah, err := pd.NewAH(path)
	if err != nil {
		return uverbs.Destination{}, err
	}
	return uverbs.Destination{AH: ah, QP: uverbs.QPN(event.QP), QKey: uverbs.QKey(event.QKey)}, nil
}

// Next waits for a peer's lookup, which the caller must accept or reject.
func (c *UDConn) Next(ctx context.Context) (*Lookup, error) {
	select {
	case lookup, ok := <-c.lookups:
		if !ok {
			return nil, c.Err()
		}
		return lookup, nil
	case <-ctx.Done():
		return nil, c.fail("listen", ctx.Err())
	}
}

// Close leaves all groups, refuses the lookups that wait, and closes the QP, with
// the PD and the CQ if they were made for it.
func (c *UDConn) Close() error {
	c.end(c.fail("listen", net.ErrClosed))
	var err error
	for _, g := range c.joined() {
		err = errors.Join(err, g.Close())
	}
	err = errors.Join(err, c.close())
	for lookup := range c.lookups {
		err = errors.Join(err, lookup.id.Close())
	}
	return c.fail("close", err)
}

// Lookup is a peer's question for a [UDConn]'s QP. It is good for one Accept or
// Reject. It is safe for concurrent use.
type Lookup struct {
	conn        *UDConn
	id          *ucma.ID
	remote      netip.AddrPort
	privateData []byte
	answered    atomic.Bool
}

// RemoteAddr returns the peer's address. The port is not the one that it listens at.
func (l *Lookup) RemoteAddr() netip.AddrPort { return l.remote }

// PrivateData returns the peer's greeting, padded with zeros to [MaxLookupData].
// It is the caller's to keep.
func (l *Lookup) PrivateData() []byte { return slices.Clone(l.privateData) }

// Accept tells the peer the QP's number, and up to [MaxAnswerData] bytes. After
// an error, the peer is refused.
func (l *Lookup) Accept(privateData []byte) error {
	return l.answer("accept", func() error {
		if err := cmp.Or(checkPrivateData(privateData, MaxAnswerData), l.conn.needQP()); err != nil {
			return err
		}
		return l.id.Accept(ucma.Params{QP: uint32(l.conn.qp.Number()), PrivateData: privateData})
	})
}

// Reject refuses the peer, with up to [MaxAnswerData] bytes.
func (l *Lookup) Reject(privateData []byte) error {
	return l.answer("reject", func() error { return reject(l.id, privateData, MaxAnswerData) })
}

func (l *Lookup) answer(op string, send func() error) error {
	err := net.ErrClosed
	if !l.answered.Swap(true) {
		err = cmp.Or(send(), l.id.Close())
	}
	return fail(op, l.remote.String(), err)
}
