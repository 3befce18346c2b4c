package cm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// Listener takes requests for connections. It is safe for concurrent use.
type Listener struct {
	id      *ucma.ID
	addr    netip.AddrPort
	options Options
	removed atomic.Bool
}

// Listen listens at address, which is "host:port" as in [net.Listen]. With an
// empty host or "[::]" it listens on every device, also those added later, for
// IPv4 and IPv6; "0.0.0.0" is the same for IPv4. Port 0 lets the kernel choose.
// RDMA's ports are apart from TCP's.
func Listen(address string, options Options) (*Listener, error) {
	id, err := bind(ucma.Connected, address, options)
	if err != nil {
		return nil, err
	}
	bound, err := id.Binding()
	if err == nil {
		err = id.Listen(uint32(options.Backlog))
	}
	if err != nil {
		return nil, fail("listen", address, withCleanup(err, id.Close()))
	}
	return &Listener{id: id, addr: fromKernel(bound.Local), options: options.detach()}, nil
}

func bind(space ucma.PortSpace, address string, options Options) (*ucma.ID, error) {
	candidates, err := lookup(context.Background(), address)
	if err = cmp.Or(options.check(), err); err != nil {
		return nil, fail("bind", address, err)
	}
	// Like package net, this prefers a name's IPv4 address.
	chosen := candidates[max(slices.IndexFunc(candidates, func(a netip.AddrPort) bool { return a.Addr().Is4() }), 0)]
	local, err := toKernel(chosen)
	if err != nil {
		return nil, fail("bind", address, err)
	}
	id, err := ucma.New(space)
	if err != nil {
		return nil, fail("bind", address, err)
	}
	switch {
	case local.Addr().IsLoopback():
		// The kernel would take it, and no request could ever arrive.
		err = syscall.ENODEV
	case local.Addr() == netip.IPv6Unspecified():
		err = id.AllowIPv4()
	}
	if err == nil && options.TOS != nil {
		err = id.SetTOS(*options.TOS)
	}
	if err == nil {
		err = blamePort(id, local, id.Bind(local))
	}
	if err != nil {
		return nil, fail("bind", address, withCleanup(explainAddress(err), id.Close()))
	}
	return id, nil
}

// blamePort corrects the failure to bind an ID, which is of no use afterwards. The
// kernel says EADDRNOTAVAIL also if the port is taken and either address is a wildcard.
func blamePort(id *ucma.ID, local ucma.Addr, err error) error {
	if !errors.Is(err, syscall.EADDRNOTAVAIL) || local.Port() == 0 {
		return err
	}
	local.AddrPort = netip.AddrPortFrom(local.Addr(), 0)
	if id.Bind(local) == nil {
		return syscall.EADDRINUSE
	}
	return err
}

// Addr returns the address that l listens at.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Next waits for a request, which the caller must accept, reject or close within
// about a minute. No request, however wrong or short-lived, makes it fail: an error
// is about ctx, Close or this machine. If l is bound to one device and that is removed,
// Next returns [uverbs.ErrDeviceRemoved] from then on. If the process has no file
// descriptor for a request, that is refused, and l goes on working.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	for {
		event, err := l.id.Next(ctx)
		if event.Type == ucma.DeviceRemoval || errors.Is(err, ucma.ErrRemoved) {
			l.removed.Store(true)
			// This wakes the other callers.
			_ = l.id.Close()
		}
		if l.removed.Load() {
			err = uverbs.ErrDeviceRemoved
		}
		if err != nil {
			return nil, fail("listen", l.addr.String(), err)
		}
		if event.Type != ucma.ConnectRequest {
			continue
		}
		p, err := locate(event.Request)
		if err == nil {
			return &Request{pending{binding: binding{place: p}, options: l.options}, event.Params}, nil
		}
		_ = event.Request.Close()
		// Its sender may have given up since, or its device may be gone.
		if !errors.Is(err, syscall.EINVAL) && !errors.Is(err, ucma.ErrRemoved) {
			return nil, fail("listen", l.addr.String(), err)
		}
	}
}

// Close stops listening, refuses the requests that wait, and wakes Next with
// [net.ErrClosed]. Requests and connections that came from l are not affected.
func (l *Listener) Close() error { return fail("close", l.addr.String(), l.id.Close()) }

// Request is a peer's request for a connection. It is good for one Accept or
// Reject; closing it rejects it. It is safe for concurrent use.
type Request struct {
	pending
	asked ucma.Params
}

// PrivateData returns the peer's greeting, padded with zeros to [MaxConnectData].
// It is the caller's to keep.
func (r *Request) PrivateData() []byte { return slices.Clone(r.asked.PrivateData) }

// Accept accepts the request, with up to [MaxAcceptData] bytes for the peer, and
// waits until the peer confirms. It creates the QP if NewQP has not. A peer can
// keep it waiting for a minute, so a server calls it in a goroutine of its own.
// After any error, the request and its QP are closed.
func (r *Request) Accept(ctx context.Context, privateData []byte) (*Conn, error) {
	return r.conclude("accept", func() ([]byte, error) {
		if err := cmp.Or(checkPrivateData(privateData, MaxAcceptData), ctx.Err()); err != nil {
			return nil, err
		}
		offer, err := r.offer(privateData)
		if err != nil {
			return nil, err
		}
		offer.ReadDepth, offer.ResponderDepth = min(offer.ReadDepth, r.asked.ReadDepth), min(offer.ResponderDepth, r.asked.ResponderDepth)
		var ece *uverbs.ECE
		if r.asked.ECEVendor != 0 {
			ece = &uverbs.ECE{Vendor: r.asked.ECEVendor, Options: r.asked.ECEOptions}
		}
		if err := r.bringUp(offer, ece); err != nil {
			return nil, err
		}
		// The answer repeats the peer's vendor, as librdmacm expects.
		offer.ECEVendor, offer.ECEOptions = r.asked.ECEVendor, r.qp.ECE().Options
		if err := r.id.Accept(offer); err != nil {
			return nil, explainAbandoned(err)
		}
		// If the confirmation is lost, the peer may have sent all it has and disconnected.
		event, err := await(ctx, r.id, ucma.Established)
		if event.Type == ucma.Rejected {
			err = errAbandoned
		}
		return r.asked.PrivateData, err
	})
}

// Reject refuses the request, with up to [MaxRejectData] bytes for the peer, and
// closes it. After an error, the peer is refused without them.
func (r *Request) Reject(privateData []byte) error {
	if r.started.Swap(true) {
		return r.fail("reject", net.ErrClosed)
	}
	return r.fail("reject", cmp.Or(reject(r.id, privateData, MaxRejectData), r.Close()))
}

func reject(id *ucma.ID, privateData []byte, limit int) error {
	if err := checkPrivateData(privateData, limit); err != nil {
		return err
	}
	return explainAbandoned(id.Reject(privateData))
}
