package cm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"reflect"
	"strconv"
	"sync"

	"github.com/goverbs/goverbs/internal/addresses"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// defaultLookups is how many lookups can wait. Each takes a file descriptor.
const defaultLookups = 128

// UDConn is a UD QP with an IP address. It finds the QPs of peers and of multicast
// groups, and tells peers its own; datagrams are then posted on the QP. Call NewQP
// first, which returns the QP ready to send. It is safe for concurrent use.
type UDConn struct {
	b       *binding
	ending  *ending
	options Options
	lookups chan *Lookup

	groupsMu sync.Mutex
	groups   map[netip.Addr]*Group
}

// ListenUD binds to address, which is "host:port" with the host an RDMA device's
// own. Port 0 lets the kernel choose. Of the options, TOS and Backlog apply; lookups
// beyond the backlog, by default 128, are refused.
func ListenUD(address string, options Options) (*UDConn, error) {
	if !reflect.ValueOf(options.QP).IsZero() {
		return nil, fail("listen", address, invalid.Errorf("Options.QP is for connections; give its settings to NewQP"))
	}
	id, err := bind(cmid.Datagram, address, options)
	if err != nil {
		return nil, err
	}
	p, err := locate(id)
	if err == nil {
		err = id.Listen(0)
	}
	if err != nil {
		return nil, fail("listen", address, withCleanup(err, id.Close()))
	}
	const maxLookups = 1 << 16
	c := &UDConn{
		b: newBinding(p), ending: newEnding(), options: options.detach(), groups: map[netip.Addr]*Group{},
		lookups: make(chan *Lookup, min(cmp.Or(options.Backlog, defaultLookups), maxLookups)),
	}
	c.options.Source = netip.AddrPortFrom(p.local.Addr(), 0)
	if p.local.Addr().Zone() != "" {
		// The interface may be renamed.
		c.options.Source = netip.AddrPortFrom(p.local.Addr().WithZone(strconv.Itoa(p.netInterface().Index)), 0)
	}
	go c.followID()
	return c, nil
}

// DialUD is [ListenUD] for a client, which need not know its own address: it binds
// to the one that reaches address, as [Resolve] finds it. It tells the peer nothing;
// call NewQP, and then Lookup or Join.
func DialUD(ctx context.Context, address string, options Options) (*UDConn, error) {
	p, err := resolve(ctx, cmid.Datagram, address, options)
	if err != nil {
		return nil, err
	}
	if err := p.id.Close(); err != nil {
		return nil, fail("resolve address", address, err)
	}
	return ListenUD(netip.AddrPortFrom(p.local.Addr(), options.Source.Port()).String(), options)
}

// LocalAddr returns the address that c is bound to.
func (c *UDConn) LocalAddr() netip.AddrPort { return c.b.local }

// DevicePort returns the device and its port, without opening the device.
func (c *UDConn) DevicePort() (device netlink.DeviceIndex, port int) {
	return netlink.DeviceIndex(c.b.device.Index), c.b.required.Port
}

// Device returns the shared device, from which to make a PD, CQs or an SRQ.
// Do not close it; the package's documentation says how long it stays open.
func (c *UDConn) Device() (*uverbs.Device, error) { return c.b.sharedDevice() }

// NewQP creates c's one QP, ready to send, with the Q_Key that the connection
// manager's peers use. A nil pd and missing CQs are supplied, and closed with c, as by
// [Route.NewQP]. The QP is not the caller's to close.
func (c *UDConn) NewQP(pd *uverbs.PD, config uverbs.QPConfig) (*uverbs.QP, error) {
	return c.b.newQP(pd, config)
}

// Done returns a channel that is closed when c ends.
func (c *UDConn) Done() <-chan struct{} { return c.ending.done() }

// Err returns nil until c ends, and then the first cause: [net.ErrClosed] after
// Close, or [uverbs.ErrDeviceRemoved]. Close is needed whatever the cause.
func (c *UDConn) Err() error { return c.ending.cause() }

func (c *UDConn) followID() {
	defer close(c.lookups)
	for {
		event, err := c.b.id.Next(context.Background())
		switch {
		case errors.Is(err, cmid.ErrRefused):
		case err != nil || event.Type == cmid.DeviceRemoval:
			c.ending.end(c.b.fail("listen", cmp.Or(err, uverbs.ErrDeviceRemoved)))
			return
		case event.Type == cmid.ConnectRequest:
			c.enqueue(event)
		}
	}
}

func (c *UDConn) enqueue(event cmid.Event) {
	if bound, err := event.Request.Binding(); err == nil {
		remote := fromKernel(bound.Remote)
		if lacksZone(remote.Addr()) {
			remote = withZone(remote, place{local: c.options.Source, id: c.b.id}.netInterface().Name)
		}
		select {
		case c.lookups <- &Lookup{conn: c, id: event.Request, remote: remote, privateData: event.PrivateData}:
			return
		default:
		}
	}
	_ = event.Request.Close()
}

// withQP runs control calls that need the QP.
func (c *UDConn) withQP(ctx context.Context, call func(*uverbs.QP) error) error {
	return c.b.control(ctx, func() error {
		if c.b.qp == nil {
			return invalid.Errorf("there is no QP yet; call NewQP")
		}
		return call(c.b.qp)
	})
}

func (c *UDConn) needQP(ctx context.Context) error {
	return c.withQP(ctx, func(*uverbs.QP) error { return nil })
}

// interrupted names a step if it has failed, and blames c's end if that has come.
func (c *UDConn) interrupted(op, addr string, err error) error {
	if err == nil || c.Err() == nil {
		return fail(op, addr, err)
	}
	if named, ok := errors.AsType[*Error](err); ok {
		op = named.Op
	}
	return fail(op, addr, errors.Unwrap(c.Err()))
}

// Lookup asks the service at address for its QP, with up to [MaxLookupData] bytes
// for it to see, and returns the bytes of its answer too. The destination's address
// handle is the caller's to close. A refusal is a [*RejectError]. A name's addresses
// are tried as by [Dial].
func (c *UDConn) Lookup(ctx context.Context, address string, privateData []byte) (to uverbs.Destination, answer []byte, err error) {
	if err := cmp.Or(checkPrivateData(privateData, MaxLookupData), c.needQP(ctx)); err != nil {
		return to, nil, fail("look up", address, err)
	}
	ctx, cancel := c.ending.limit(ctx)
	defer cancel()
	got, err := addresses.Try(ctx, address, func(ctx context.Context, addr netip.AddrPort) (found, error) {
		got, err := c.lookUp(ctx, addr, privateData)
		return got, markFinal(c.interrupted("look up", addr.String(), err))
	})
	return got.to, got.answer, c.interrupted("resolve address", address, err)
}

// found is the answer to a lookup.
type found struct {
	to     uverbs.Destination
	answer []byte
}

func (f found) Close() error { return f.to.AH.Close() }

func (c *UDConn) lookUp(ctx context.Context, addr netip.AddrPort, privateData []byte) (got found, err error) {
	p, err := resolveOne(ctx, cmid.Datagram, addr, c.options)
	if err != nil {
		return got, err
	}
	defer p.Close()
	if p.device != c.b.device || p.required.Port != c.b.required.Port {
		return got, invalid.Errorf("the route uses another device than %v does", c.b.local.Addr())
	}
	if err := p.id.Connect(cmid.Params{PrivateData: privateData}); err != nil {
		return got, err
	}
	event, err := await(ctx, p.id, cmid.Established)
	if err != nil {
		return got, err
	}
	err = c.withQP(ctx, func(qp *uverbs.QP) (err error) {
		got.to, err = destination(qp.PD(), event)
		return err
	})
	got.answer = event.PrivateData
	return got, err
}

func destination(pd *uverbs.PD, event cmid.Event) (uverbs.Destination, error) {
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
		return nil, c.b.fail("listen", ctx.Err())
	}
}

// Close leaves all groups, refuses the lookups that wait, and closes the QP, with
// the PD and the CQ if they were made for it.
func (c *UDConn) Close() error {
	c.ending.end(c.b.fail("listen", net.ErrClosed))
	var err error
	for _, g := range c.joined() {
		err = errors.Join(err, g.Close())
	}
	err = errors.Join(err, c.b.close())
	for lookup := range c.lookups {
		err = errors.Join(err, lookup.id.Close())
	}
	return c.b.fail("close", err)
}
