package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// iWARPHandshake is the [handshake] of iWARP (RFC 5044). The kernel moves both QPs:
//
//	dialler                          listener
//	request   -- TCP, MPA request -->
//	          <-- MPA reply --       accept
type iWARPHandshake struct {
	*binding
	options Options
}

// The kernel chooses a port without asking TCP, which may have it. Another try gets another.
const portTries = 16

func portIsTaken(err error) bool {
	return errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

func (h iWARPHandshake) request(ctx context.Context, offer cmid.Params) (outcome, error) {
	offer.Blocking = true
	from, connect := h.local, func() error { return h.id.Connect(offer) }
	event, err := h.run(ctx, connect)
	for tries := 1; portIsTaken(err) && h.options.Source.Port() == 0 && tries < portTries; tries++ {
		if from, err = h.changePort(ctx); err != nil {
			return outcome{}, err
		}
		event, err = h.run(ctx, connect)
	}
	switch {
	case event.Type == cmid.Rejected:
		return outcome{}, &RejectError{Reason: RejectByPeer, PrivateData: padded(event.PrivateData, MaxRejectData)}
	case errors.Is(err, syscall.ECONNREFUSED):
		return outcome{}, &RejectError{Reason: RejectNoListener, PrivateData: padded(nil, MaxRejectData)}
	case event.Type == cmid.Unreachable:
		return outcome{}, fmt.Errorf("%w: the listener has not answered, or the port is a TCP program's", err)
	case event.Type == cmid.ConnectError:
		return outcome{}, fmt.Errorf("%w: the answer was not iWARP's, or the listener sent a message before this end had", syscall.ECONNABORTED)
	case err != nil:
		return outcome{}, err
	}
	return outcome{local: from, privateData: padded(event.PrivateData, MaxAcceptData)}, h.conclude(ctx, event)
}

// changePort starts again with a new ID, and returns its address.
func (h iWARPHandshake) changePort(ctx context.Context) (netip.AddrPort, error) {
	if err := h.renew(ctx); err != nil {
		return netip.AddrPort{}, err
	}
	options := h.options
	options.Source = netip.AddrPortFrom(h.local.Addr(), 0)
	p, err := resolveID(ctx, h.id, h.remote, options)
	return p.local, err
}

func (h iWARPHandshake) accept(ctx context.Context, offer, asked cmid.Params) (outcome, error) {
	event, err := h.run(ctx, func() error { return explainAbandoned(h.id.Accept(offer)) })
	if err != nil {
		return outcome{}, err
	}
	return outcome{local: h.local, privateData: asked.PrivateData}, h.conclude(ctx, event)
}

// run gives a command, and waits for the event that answers it. The kernel lets nothing
// interrupt that, nor destroys the QP or the ID until then, so if ctx ends first, the
// wait goes on in the background and puts off the binding's closing.
func (h iWARPHandshake) run(ctx context.Context, command func() error) (cmid.Event, error) {
	answered := make(chan struct{})
	if err := h.control(ctx, func() error { h.answered = answered; return nil }); err != nil {
		return cmid.Event{}, err
	}
	var event cmid.Event
	var err error
	go func() {
		defer close(answered)
		if err = command(); err == nil {
			event, err = await(context.WithoutCancel(ctx), h.id, cmid.Established)
		}
	}()
	select {
	case <-answered:
		return event, err
	case <-ctx.Done():
		return cmid.Event{}, ctx.Err()
	case <-h.closing.done():
		return cmid.Event{}, net.ErrClosed
	}
}

// conclude tells the QP what the two ends have settled on.
func (h iWARPHandshake) conclude(ctx context.Context, established cmid.Event) error {
	return h.control(ctx, func() error {
		// This event alone has the depths as the peer sees them (cma_iw_handler).
		err := h.qp.Modify(uverbs.QPChange{
			State: uverbs.StateRTS, ReadDepth: new(int(established.ResponderDepth)), ResponderDepth: new(int(established.ReadDepth)),
		})
		if errors.Is(err, syscall.ENOTCONN) || errors.Is(err, uverbs.ErrState) {
			// It has ended already, and what arrived until then can still be polled.
			return h.qp.Fail(h.fail(connOp, ErrDisconnected))
		}
		return err
	})
}

// padded makes iWARP's private data, which has its own length, like InfiniBand's.
func padded(data []byte, length int) []byte {
	return append(data, make([]byte, max(length-len(data), 0))...)
}
