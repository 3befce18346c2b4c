package cm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/addresses"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// Listener takes requests for connections. It is safe for concurrent use.
type Listener struct {
	id      cmid.ID
	addr    netip.AddrPort
	options Options
	removed atomic.Bool
}

// Listen listens at address, which is "host:port" as in [net.Listen]. With an
// empty host or "[::]" it listens on every device, also those added later, for
// IPv4 and IPv6; "0.0.0.0" is the same for IPv4. Port 0 lets the kernel choose.
// RDMA's ports are apart from TCP's.
func Listen(address string, options Options) (*Listener, error) {
	id, err := bind(cmid.Connected, address, options)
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

// bind binds a new ID to the first of a name's addresses that this machine can use.
func bind(space cmid.PortSpace, address string, options Options) (cmid.ID, error) {
	candidates, err := addresses.Lookup(context.Background(), address)
	if err := cmp.Or(options.check(), err); err != nil {
		return nil, fail("bind", address, err)
	}
	// Like package net, this prefers IPv4.
	slices.SortStableFunc(candidates, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	var failures []error
	for _, candidate := range candidates {
		id, err := bindOne(space, candidate, options)
		if err == nil {
			return id, nil
		}
		failures = append(failures, fail("bind", candidate.String(), err))
		if !addresses.IsUnusable(err) {
			break
		}
	}
	return nil, addresses.Blame(failures)
}

func bindOne(space cmid.PortSpace, addr netip.AddrPort, options Options) (cmid.ID, error) {
	local, err := toKernel(addr)
	if err != nil {
		return nil, err
	}
	id, err := newID(space)
	if err != nil {
		return nil, err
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
		return nil, withCleanup(explainAddress(err), id.Close())
	}
	return id, nil
}

// blamePort corrects the failure to bind an ID. The kernel says EADDRNOTAVAIL also if
// the port is taken and either address is a wildcard. To tell which, blamePort binds
// the ID to another port, so the caller must close it after any error.
func blamePort(id cmid.ID, local cmid.Addr, err error) error {
	if !errors.Is(err, syscall.EADDRNOTAVAIL) || local.Port() == 0 {
		return err
	}
	local.AddrPort = netip.AddrPortFrom(local.Addr(), 0)
	if anyPort := id.Bind(local); anyPort != nil {
		return err
	}
	return syscall.EADDRINUSE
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
		if event.Type == cmid.DeviceRemoval || errors.Is(err, cmid.ErrRemoved) {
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
		if event.Type != cmid.ConnectRequest {
			continue
		}
		p, err := locate(event.Request)
		if err == nil {
			return &Request{pending{binding: newBinding(p), options: l.options}, event.Params}, nil
		}
		_ = event.Request.Close()
		// Its sender may have given up since, or its device may be gone.
		if !errors.Is(err, syscall.EINVAL) && !errors.Is(err, cmid.ErrRemoved) {
			return nil, fail("listen", l.addr.String(), err)
		}
	}
}

// Close stops listening, refuses the requests that wait, and wakes Next with
// [net.ErrClosed]. Requests and connections that came from l are not affected.
func (l *Listener) Close() error { return fail("close", l.addr.String(), l.id.Close()) }
