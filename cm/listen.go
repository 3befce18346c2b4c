package cm

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// Listener takes requests for connections. It is safe for concurrent use.
type Listener struct {
	id      cmid.ID
	addr    netip.AddrPort
	options Options
	removed atomic.Bool
	refused refusals
}

// Listen listens at address, which is "host:port" as in [net.Listen]. With an
// empty host or "[::]" it listens on every device, also those added later, for
// IPv4 and IPv6; "0.0.0.0" is the same for IPv4. Port 0 lets the kernel choose.
// Except on iWARP, RDMA's ports are apart from TCP's. Options that the device can
// never grant are refused; for a wildcard, those that no present device can.
func Listen(address string, options Options) (*Listener, error) {
	for tries := 1; ; tries++ {
		l, err := listen(address, options)
		if failed, ok := errors.AsType[*Error](err); !ok || failed.Op != "listen" || !portIsTaken(err) || tries == portTries {
			return l, err
		}
	}
}

func listen(address string, options Options) (*Listener, error) {
	id, err := bind(cmid.Connected, address, options)
	if err != nil {
		return nil, err
	}
	bound, err := id.Binding()
	if err == nil {
		err = checkGrantable(bound, options)
	}
	if err == nil {
		err = id.Listen(uint32(options.Backlog))
	}
	if err != nil {
		return nil, fail("listen", address, withCleanup(err, id.Close()))
	}
	return &Listener{id: id, addr: fromKernel(bound.Local), options: options.detach()}, nil
}

// Addr returns the address that l listens at.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Next waits for a request, which the caller must accept, reject or close within
// about a minute. No request, however wrong or short-lived, makes it fail: an error
// is about ctx, Close or this machine. If l is bound to one device and that is removed,
// Next returns [uverbs.ErrDeviceRemoved] from then on. If the process has no file
// descriptor for a request, that is refused, and l goes on working.
//
// A peer that asks for a larger path MTU than this end carries is refused, and told
// why. This package then asks again with less. If the peer does not, Next returns its
// request a few seconds later, and using it fails with [syscall.EMSGSIZE].
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	for {
		request, err := l.poll(ctx)
		if request != nil || err != nil {
			return request, fail("listen", l.addr.String(), err)
		}
	}
}

// poll handles one event. It returns nothing if that is none of the caller's business.
func (l *Listener) poll(ctx context.Context) (*Request, error) {
	waiting, cancel := l.refused.limit(ctx)
	defer cancel()
	event, err := l.id.Next(waiting)
	if event.Type == cmid.DeviceRemoval || errors.Is(err, cmid.ErrRemoved) {
		l.removed.Store(true)
		// This wakes the other callers.
		_ = l.id.Close()
	}
	switch {
	case l.removed.Load():
		return nil, uverbs.ErrDeviceRemoved
	case errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil:
		return l.refused.takeDue(), nil
	case err != nil || event.Type != cmid.ConnectRequest:
		return nil, err
	}
	request, err := l.admit(event)
	if err == nil {
		return request, nil
	}
	_ = event.Request.Close()
	// Its sender may have given up since, or its device may be gone.
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, cmid.ErrRemoved) || errors.Is(err, syscall.EMSGSIZE) {
		return nil, nil
	}
	return nil, err
}

func (l *Listener) admit(event cmid.Event) (*Request, error) {
	p, err := locate(event.Request)
	if err != nil {
		return nil, err
	}
	asked, err := p.id.QPAttr(cmid.RTR)
	if err != nil {
		return nil, err
	}
	event.PrivateData = padded(event.PrivateData, MaxConnectData)
	request := &Request{pending{binding: newBinding(p), options: l.options}, event.Params}
	l.refused.forgive(request)
	limit := optionLimit(l.options)
	// Only RoCE's packets pass through the interface that has the address.
	if isRoCE := asked.AHAttr.IsGlobal != 0 && asked.AHAttr.DLID == 0; isRoCE {
		if ifi := p.netInterface(); ifi.MTU != 0 {
			limit = limit.and(interfaceLimit(ifi))
		}
	}
	if err := limit.enforce(p.id, decodeMTU(asked.PathMTU)); err != nil {
		request.closing.end(err)
		l.refused.add(request)
		return nil, err
	}
	return request, nil
}

// Close stops listening, refuses the requests that wait, and wakes Next with
// [net.ErrClosed]. Requests and connections that came from l are not affected.
func (l *Listener) Close() error { return fail("close", l.addr.String(), l.id.Close()) }
