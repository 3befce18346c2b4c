package cm

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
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
	p, err := resolve(ctx, ucma.Connected, address, options)
	if err != nil {
		return nil, err
	}
	return &Route{pending{binding: binding{place: p}, options: options.detach()}}, nil
}

func resolve(ctx context.Context, space ucma.PortSpace, address string, options Options) (place, error) {
	if err := options.check(); err != nil {
		return place{}, fail("resolve address", address, err)
	}
	candidates, first := lookup(ctx, address)
	for _, candidate := range candidates {
		id, err := ucma.New(space)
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

func resolveOne(ctx context.Context, id *ucma.ID, destination netip.AddrPort, options Options) (p place, err error) {
	if err := resolveAddress(ctx, id, destination, options); err != nil {
		return p, fail("resolve address", destination.String(), explainAddress(err))
	}
	// The route to a group comes with joining it.
	if id.Space() != ucma.Datagram || !destination.Addr().IsMulticast() {
		if err = id.ResolveRoute(resolveTimeout); err == nil {
			_, err = await(ctx, id, ucma.RouteResolved)
		}
	}
	if err == nil {
		p, err = locate(id)
	}
	return p, fail("resolve route", destination.String(), explainNoDevice(err))
}

func resolveAddress(ctx context.Context, id *ucma.ID, destination netip.AddrPort, options Options) error {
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
	_, err = await(ctx, id, ucma.AddrResolved)
	return err
}

// Connect asks the listener for a connection, with up to [MaxConnectData] bytes for
// it to see. It creates the QP if NewQP has not. A refusal is a [*RejectError].
// If nobody answers, it waits until ctx ends, or for about a minute.
// After any error, the route and its QP are closed.
func (r *Route) Connect(ctx context.Context, privateData []byte) (*Conn, error) {
	return r.conclude("connect", func() ([]byte, error) {
		if err := cmp.Or(checkPrivateData(privateData, MaxConnectData), ctx.Err()); err != nil {
			return nil, err
		}
		offer, err := r.offer(privateData)
		if err != nil {
			return nil, err
		}
		if err := r.id.Connect(offer); err != nil {
			return nil, err
		}
		reply, err := await(ctx, r.id, ucma.ConnectResponse)
		if reply.Type == ucma.Disconnected {
			err = errAbandoned
		}
		if err != nil {
			return nil, err
		}
		// A peer of another vendor must answer with ours, or with none.
		if reply.ECEVendor != 0 && reply.ECEVendor != offer.ECEVendor {
			return nil, fmt.Errorf("the peer answered ECE vendor %#x with %#x: %w", offer.ECEVendor, reply.ECEVendor, syscall.EPROTO)
		}
		if err := r.bringUp(offer, &uverbs.ECE{Vendor: reply.ECEVendor, Options: reply.ECEOptions}); err != nil {
			return nil, err
		}
		return reply.PrivateData, explainAbandoned(r.id.Confirm())
	})
}
