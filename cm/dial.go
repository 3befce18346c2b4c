package cm

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/invalid"
)

// resolveTimeout allows for a few lost neighbour requests.
const resolveTimeout = 4 * time.Second

// Dial connects to address, with a QP as [Options.QP] describes, in a PD of its
// own. It is [Resolve] and [Route.Connect].
func Dial(ctx context.Context, address string, privateData []byte, options Options) (*Conn, error) {
	if err := checkPrivateData(privateData, MaxConnectData); err != nil {
		return nil, fail("connect", address, err)
	}
	route, err := Resolve(ctx, address, options)
	if err != nil {
		return nil, err
	}
	return route.Connect(ctx, privateData)
}

// Route is the way to a listener: its device is known, and nothing has been sent.
// It is good for one Connect, or else must be closed. It is safe for concurrent use.
type Route struct{ pending }

// Resolve finds the device and the path to address, which is "host:port" as in
// [net.Dial]. Of a name's addresses, it takes the first that a device reaches.
func Resolve(ctx context.Context, address string, options Options) (*Route, error) {
	p, err := resolve(ctx, cmid.Connected, address, options)
	if err != nil {
		return nil, err
	}
	return &Route{pending{binding: newBinding(p), options: options.detach()}}, nil
}

func resolve(ctx context.Context, space cmid.PortSpace, address string, options Options) (place, error) {
	if err := options.check(); err != nil {
		return place{}, fail("resolve address", address, err)
	}
	candidates, first := lookup(ctx, address)
	for _, candidate := range candidates {
		id, err := newID(space)
		if err != nil {
			return place{}, fail("resolve address", address, err)
		}
		p, err := resolveOne(ctx, id, candidate, options)
		if err == nil {
			return p, nil
		}
		first = cmp.Or(first, withCleanup(err, id.Close()))
	}
	return place{}, fail("resolve address", address, first)
}

func resolveOne(ctx context.Context, id cmid.ID, destination netip.AddrPort, options Options) (p place, err error) {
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
		return invalid.Errorf("Source is %v, of another IP family", options.Source)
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
// After any error, the route and its QP are closed.
func (r *Route) Connect(ctx context.Context, privateData []byte) (*Conn, error) {
	return r.conclude("connect", func() (outcome, error) {
		offer, err := r.offer(ctx, privateData, MaxConnectData)
		if err != nil {
			return outcome{}, err
		}
		return r.newHandshake().request(ctx, offer)
	})
}
