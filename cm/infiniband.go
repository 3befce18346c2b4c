package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// ibHandshake is the [handshake] of InfiniBand and RoCE. It has three messages, and
// each end moves its own QP to RTS before it sends its last:
//
//	dialler                    listener
//	request      -- REQ -->
//	             <-- REP --    accept
//	confirm      -- RTU -->
type ibHandshake struct {
	*binding
	options Options
	offer   cmid.Params
	// from is the present ID's local address.
	from netip.AddrPort
	// heard is the peer's private data.
	heard []byte
}

type ibState int

const (
	awaitingReply ibState = iota
	awaitingConfirmation
	established
	// establishedAndEnded follows a lost confirmation: the peer, which knew no
	// better, has sent all that it had and disconnected.
	establishedAndEnded
)

// request asks again for as long as the listener wants a smaller MTU.
func (h *ibHandshake) request(ctx context.Context, offer cmid.Params) (outcome, error) {
	h.offer = offer
	route, err := h.id.Route()
	if err != nil {
		return outcome{}, err
	}
	limit, err := portLimit(h.qp.PD().Device(), h.required.Port)
	if err != nil {
		return outcome{}, err
	}
	first := min(decodeMTU(route.MTU), limit.mtu, optionLimit(h.options).mtu)
	for mtu := first; ; {
		result, err := h.requestWith(ctx, route, mtu)
		if smaller := counterOffer(mtu, err); smaller != 0 {
			mtu = smaller
			continue
		}
		if err != nil && mtu != first {
			err = fmt.Errorf("the peer refused a path MTU of %d, and with %d: %w", first, mtu, err)
		}
		return result, err
	}
}

func (h *ibHandshake) requestWith(ctx context.Context, route cmid.Route, mtu uverbs.MTU) (outcome, error) {
	if route.MTU != encodeMTU(mtu) {
		route.MTU = encodeMTU(mtu)
		if err := h.reroute(ctx, route); err != nil {
			return outcome{}, err
		}
	}
	if err := h.id.Connect(h.offer); err != nil {
		return outcome{}, err
	}
	return h.run(ctx, awaitingReply)
}

// reroute starts again with a new ID, since an ID has one route for life.
func (h *ibHandshake) reroute(ctx context.Context, route cmid.Route) error {
	resolveFrom := func(port uint16) error {
		options := h.options
		options.Source = netip.AddrPortFrom(h.local.Addr(), port)
		if err := h.renew(ctx); err != nil {
			return err
		}
		return explainAddress(resolveAddress(ctx, h.id, h.remote, options))
	}
	err := resolveFrom(h.local.Port())
	// The kernel shares the ports that it chooses among IDs with different peers.
	if errors.Is(err, syscall.EADDRINUSE) {
		err = resolveFrom(h.options.Source.Port())
	}
	if err != nil {
		return err
	}
	bound, err := h.id.Binding()
	if err != nil {
		return err
	}
	h.from = netip.AddrPortFrom(h.local.Addr(), bound.Local.Port())
	if err := h.id.SetRoute(route); err != nil {
		return err
	}
	_, err = await(ctx, h.id, cmid.RouteResolved)
	return err
}

func (h *ibHandshake) accept(ctx context.Context, offer, asked cmid.Params) (outcome, error) {
	h.offer, h.heard = offer, asked.PrivateData
	if err := h.checkMTU(); err != nil {
		return outcome{}, err
	}
	var ece *uverbs.ECE
	if asked.ECEVendor != 0 {
		ece = &uverbs.ECE{Vendor: asked.ECEVendor, Options: asked.ECEOptions}
	}
	if err := h.bringUp(ctx, ece); err != nil {
		return outcome{}, err
	}
	// The reply repeats the peer's vendor, as librdmacm expects.
	offer.ECEVendor, offer.ECEOptions = asked.ECEVendor, h.qp.ECE().Options
	if err := h.id.Accept(offer); err != nil {
		return outcome{}, explainAbandoned(err)
	}
	return h.run(ctx, awaitingConfirmation)
}

// checkMTU refuses more than the port carries. The listener has seen to the other
// limits, which need no open device.
func (h *ibHandshake) checkMTU() error {
	asked, err := h.id.QPAttr(cmid.RTR)
	if err != nil {
		return explainAbandoned(err)
	}
	limit, err := portLimit(h.qp.PD().Device(), h.required.Port)
	if err != nil {
		return err
	}
	return limit.enforce(h.id, decodeMTU(asked.PathMTU))
}

func (h *ibHandshake) run(ctx context.Context, state ibState) (outcome, error) {
	for state == awaitingReply || state == awaitingConfirmation {
		event, err := h.id.Next(ctx)
		if err == nil {
			state, err = h.step(ctx, state, event)
		}
		if err != nil {
			return outcome{}, err
		}
	}
	return outcome{local: h.from, privateData: h.heard, disconnected: state == establishedAndEnded}, nil
}

// step returns the state that an event leads to.
func (h *ibHandshake) step(ctx context.Context, state ibState, event cmid.Event) (ibState, error) {
	type on struct {
		ibState
		cmid.EventType
	}
	switch (on{state, event.Type}) {
	case on{awaitingReply, cmid.ConnectResponse}:
		return established, h.confirm(ctx, event.Params)
	case on{awaitingConfirmation, cmid.Established}:
		return established, nil
	case on{awaitingConfirmation, cmid.Disconnected}:
		return establishedAndEnded, nil
	case on{awaitingReply, cmid.Disconnected}, on{awaitingConfirmation, cmid.Rejected}:
		return state, errAbandoned
	case on{awaitingReply, cmid.Unreachable}:
		return state, fmt.Errorf("%w: the peer's host has no RDMA device at this address, its listener's backlog is full, "+
			"the network drops RDMA's packets, or the address has just moved", failure(event))
	}
	return state, failure(event)
}

func (h *ibHandshake) confirm(ctx context.Context, reply cmid.Params) error {
	// A peer of another vendor must answer with ours, or with none.
	if reply.ECEVendor != 0 && reply.ECEVendor != h.offer.ECEVendor {
		return fmt.Errorf("the peer answered ECE vendor %#x with %#x: %w", h.offer.ECEVendor, reply.ECEVendor, syscall.EPROTO)
	}
	h.heard = reply.PrivateData
	if err := h.bringUp(ctx, &uverbs.ECE{Vendor: reply.ECEVendor, Options: reply.ECEOptions}); err != nil {
		return err
	}
	return explainAbandoned(h.id.Confirm())
}

// bringUp moves the QP to RTS. Depths are what the peer has asked for, within our offer.
func (h *ibHandshake) bringUp(ctx context.Context, ece *uverbs.ECE) error {
	var attrs [cmid.RTS + 1]*abi.QPAttr
	for state := cmid.Init; state <= cmid.RTS; state++ {
		attr, err := h.id.QPAttr(state)
		if err != nil {
			return explainAbandoned(err)
		}
		attrs[state] = attr
	}
	initial, rtr, rts, o := attrs[cmid.Init], attrs[cmid.RTR], attrs[cmid.RTS], h.options
	return h.control(ctx, func() error {
		path, err := decodePath(h.qp.PD().Device(), rtr.AHAttr)
		if err != nil {
			return err
		}
		for _, change := range []uverbs.QPChange{{
			State: uverbs.StateInit, PKeyIndex: new(int(initial.PkeyIndex)), ECE: ece,
		}, {
			State: uverbs.StateRTR, Path: &path, MTU: new(decodeMTU(rtr.PathMTU)),
			PeerQP: new(uverbs.QPN(rtr.DestQPNum)), RecvPSN: new(uverbs.PSN(rtr.RQPSN)),
			ResponderDepth: new(int(min(rtr.MaxDestRdAtomic, h.offer.ResponderDepth))),
			RNRTimer:       new(cmp.Or(o.RNRTimer, defaultRNRTimer)),
		}, {
			State: uverbs.StateRTS, SendPSN: new(uverbs.PSN(rts.SQPSN)),
			ReadDepth:  new(int(min(rts.MaxRdAtomic, h.offer.ReadDepth))),
			AckTimeout: new(cmp.Or(o.AckTimeout, decodeAckTimeout(rts.Timeout))),
			Retries:    new(count(o.Retries, int(rts.RetryCnt))), RNRRetries: new(count(o.RNRRetries, int(rts.RNRRetry))),
		}} {
			if err := h.qp.Modify(change); err != nil {
				return err
			}
		}
		return nil
	})
}
