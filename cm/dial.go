package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/addresses"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/invalid"
)

// resolveTimeout allows for a few lost neighbour requests.
const resolveTimeout = 4 * time.Second

// Dial connects to address, with a QP as [Options.QP] describes, in a PD of its
// own. It is [Resolve] and [Route.Connect], at each of a name's addresses until a
// listener accepts, or refuses with private data. It goes on to the next when one
// fails, and also, without giving that one up, after two seconds or its share of
// ctx's deadline.
func Dial(ctx context.Context, address string, privateData []byte, options Options) (*Conn, error) {
	if err := checkPrivateData(privateData, MaxConnectData); err != nil {
		return nil, fail("connect", address, err)
	}
	if err := options.check(); err != nil {
		return nil, fail("resolve address", address, err)
	}
	// Attempts overlap, but the CQs in the options may allow only one user at a time.
	turn := make(chan struct{}, 1)
	conn, err := addresses.Try(ctx, address, func(ctx context.Context, addr netip.AddrPort) (*Conn, error) {
		conn, err := cmid.SkipStale(func() (*Conn, error) {
			p, err := resolveOne(ctx, cmid.Connected, addr, options)
			if err != nil {
				return nil, err
			}
			route := newRoute(p, options)
			route.turn = turn
			return route.Connect(ctx, privateData)
		})
		return conn, markFinal(err)
	})
	return conn, fail("resolve address", address, err)
}

// markFinal keeps a name's other addresses from being tried after a refusal that
// cannot be the peer's kernel's.
func markFinal(err error) error {
	refusal, ok := errors.AsType[*RejectError](err)
	if ok && refusal.Reason == RejectByPeer && slices.ContainsFunc(refusal.PrivateData, func(b byte) bool { return b != 0 }) {
		return addresses.Final(err)
	}
	return err
}

// Route is the way to a listener: its device is known, and nothing has been sent.
// It is good for one Connect, or else must be closed. It is safe for concurrent use.
type Route struct{ pending }

func newRoute(p place, options Options) *Route {
	return &Route{pending{binding: newBinding(p), options: options.detach()}}
}

// Resolve finds the device and the path to address, which is "host:port" as in
// [net.Dial]. Of a name's addresses, it takes the first that a device reaches.
// Only [Dial] goes on to the others if nothing listens there.
func Resolve(ctx context.Context, address string, options Options) (*Route, error) {
	p, err := resolve(ctx, cmid.Connected, address, options)
	if err != nil {
		return nil, err
	}
	return newRoute(p, options), nil
}

func resolve(ctx context.Context, space cmid.PortSpace, address string, options Options) (place, error) {
	if err := options.check(); err != nil {
		return place{}, fail("resolve address", address, err)
	}
	p, err := addresses.Try(ctx, address, func(ctx context.Context, addr netip.AddrPort) (place, error) {
		return resolveOne(ctx, space, addr, options)
	})
	return p, fail("resolve address", address, err)
}

func resolveOne(ctx context.Context, space cmid.PortSpace, destination netip.AddrPort, options Options) (place, error) {
	// The kernel ignores the destination's zone if the source is a wildcard with a port.
	source := withHost(options.Source, destination.Addr())
	if destination.Addr().Zone() != "" && source.Addr().IsUnspecified() {
		probe, err := resolveOne(ctx, space, destination, Options{})
		if err != nil {
			return place{}, err
		}
		defer probe.Close()
		options.Source = netip.AddrPortFrom(probe.local.Addr(), source.Port())
	}
	id, err := newID(space, options.Source.Addr(), destination.Addr())
	if err != nil {
		return place{}, fail("resolve address", destination.String(), err)
	}
	p, err := resolveID(ctx, id, destination, options)
	if err != nil {
		return place{}, withCleanup(err, id.Close())
	}
	return p, nil
}

func resolveID(ctx context.Context, id cmid.ID, destination netip.AddrPort, options Options) (p place, err error) {
	if err := resolveAddress(ctx, id, destination, options); err != nil {
		return p, fail("resolve address", destination.String(), explainAddress(err))
	}
	// The route to a group comes with joining it.
	if id.Space() != cmid.Datagram || !destination.Addr().IsMulticast() {
		err = id.ResolveRoute(resolveTimeout)
		if err == nil {
			_, err = await(ctx, id, cmid.RouteResolved)
		}
	}
	if err == nil {
		p, err = locate(id)
	}
	return p, fail("resolve route", destination.String(), explainNoDevice(err))
}

func resolveAddress(ctx context.Context, id cmid.ID, destination netip.AddrPort, options Options) error {
	to, err := toKernel(destination)
	if err != nil {
		return err
	}
	from, err := toKernel(withHost(options.Source, to.Addr()))
	switch {
	case err != nil:
		return fmt.Errorf("Source: %w", err) //nolint:staticcheck // The field's name.
	case to.Addr().IsUnspecified():
		return invalid.Errorf("name the peer's host; even within one host, use the RDMA interface's own address")
	case to.Addr().IsLoopback():
		// The kernel would pick any device, and then find no route.
		return syscall.ENODEV
	case from.IsValid() && from.Addr().Is4() != to.Addr().Is4():
		return fmt.Errorf("%w (%w)", invalid.Errorf("Source is %v, of another IP family", options.Source), syscall.EAFNOSUPPORT)
	case options.TOS != nil:
		if err := id.SetTOS(*options.TOS); err != nil {
			return err
		}
	}
	if err := id.ResolveAddr(from, to, resolveTimeout); err != nil {
		return blamePort(id, from, err)
	}
	_, err = await(ctx, id, cmid.AddrResolved)
	return err
}

// Connect asks the listener for a connection, with up to [MaxConnectData] bytes for
// it to see. It creates the QP if NewQP has not. A refusal is a [*RejectError].
// If nobody answers, it waits until ctx ends, or for about a minute.
// After any error, the route and its QP are closed; on iWARP, once the kernel has given up too.
func (r *Route) Connect(ctx context.Context, privateData []byte) (*Conn, error) {
	return r.conclude("connect", func() (outcome, error) {
		offer, err := r.offer(ctx, privateData, MaxConnectData)
		if err != nil {
			return outcome{}, err
		}
		return r.newHandshake().request(ctx, offer)
	})
}
