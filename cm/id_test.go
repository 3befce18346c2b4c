package cm_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// These tests speak to IDs, and so hold the simulator to the kernel in what package
// cm hides from a program.

// bareListener is an ID that listens.
type bareListener struct {
	cmid.ID
	addr netip.AddrPort
}

func (h *host) listenBare(t *testing.T) bareListener {
	id := rdmatest.NewID(t, cmid.Connected)
	check(t, errors.Join(id.Bind(cmid.Addr{AddrPort: netip.AddrPortFrom(h.addr, 0)}), id.Listen(0)))
	return bareListener{id, must(id.Binding())(t).Local.AddrPort}
}

func routeBare(t *testing.T, to netip.AddrPort) cmid.ID {
	id := rdmatest.NewID(t, cmid.Connected)
	check(t, id.ResolveAddr(cmid.Addr{}, cmid.Addr{AddrPort: to}, time.Minute))
	wantEvent(t, id, cmid.AddrResolved)
	check(t, id.ResolveRoute(time.Minute))
	wantEvent(t, id, cmid.RouteResolved)
	return id
}

// The steps of a handshake.
const requested, replied, confirmed = 1, 2, 3

// shake takes a handshake as far as a step. Its ends' QPs are qp and the next.
func (l bareListener) shake(t *testing.T, qp uint32, step int) (dialler, accepter cmid.ID) {
	dialler = routeBare(t, l.addr)
	check(t, dialler.Connect(cmid.Params{QP: qp}))
	accepter = keep(wantEvent(t, l, cmid.ConnectRequest).Request, nil)(t)
	if step >= replied {
		check(t, accepter.Accept(cmid.Params{QP: qp + 1}))
		wantEvent(t, dialler, cmid.ConnectResponse)
	}
	if step >= confirmed {
		check(t, dialler.Confirm())
		wantEvent(t, accepter, cmid.Established)
	}
	return dialler, accepter
}

func wantErrno(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s gave %v, want %v", what, err, want)
	}
}

func TestWhatClosingAnIDTellsItsPeer(t *testing.T) {
	l := setUp(t).with(t, uverbs.FeatureConnect).listenBare(t)
	refused := cmid.Event{Type: cmid.Rejected, Status: 28, Params: cmid.Params{PrivateData: make([]byte, refusalRoom)}}
	for i, test := range []struct {
		step          int
		diallerCloses bool
		want          cmid.Event
	}{
		{requested, false, refused}, {replied, false, refused}, {replied, true, refused},
		{confirmed, false, cmid.Event{Type: cmid.Disconnected}}, {confirmed, true, cmid.Event{Type: cmid.Disconnected}},
	} {
		peer, closing := l.shake(t, 0x5000+2*uint32(i), test.step)
		if test.diallerCloses {
			peer, closing = closing, peer
		}
		check(t, closing.Close())
		got := wantEvent(t, peer, test.want.Type)
		equal(t, "the status", got.Status, test.want.Status)
		equal(t, "the length of the private data", len(got.PrivateData), len(test.want.PrivateData))
		wantErrno(t, "confirming", peer.Confirm(), syscall.EINVAL)
		wantErrno(t, "asking for a path", errorOf(peer.QPAttr(cmid.RTR)), syscall.EINVAL)
		check(t, peer.Disconnect())
		wantErrno(t, "a closed ID", closing.Disconnect(), net.ErrClosed)
	}
}

func TestCommandsOutOfTurn(t *testing.T) {
	l := setUp(t).with(t, uverbs.FeatureConnect).listenBare(t)
	fresh, routed := rdmatest.NewID(t, cmid.Connected), routeBare(t, l.addr)
	dialler, _ := l.shake(t, 0x5100, requested)
	_, connected := l.shake(t, 0x5102, confirmed)
	for what, err := range map[string]error{
		"a route without an address": fresh.ResolveRoute(time.Minute),
		"connecting without a route": fresh.Connect(cmid.Params{}),
		"binding twice":              l.Bind(cmid.Addr{AddrPort: l.addr}),
		"a second route":             routed.ResolveRoute(time.Minute),
		"disconnecting a route":      routed.Disconnect(),
		"refusing a route":           routed.Reject(nil),
		"a long greeting":            routed.Connect(cmid.Params{PrivateData: pattern(requestRoom + 1)}),
		"connecting twice":           dialler.Connect(cmid.Params{}),
		"a path before the reply":    errorOf(dialler.QPAttr(cmid.RTR)),
		"refusing a connection":      connected.Reject(nil),
	} {
		wantErrno(t, what, err, syscall.EINVAL)
	}
}

func TestWhatEachEndHears(t *testing.T) {
	l := setUp(t).with(t, uverbs.FeatureConnect).listenBare(t)
	dialler := routeBare(t, l.addr)
	check(t, dialler.Connect(cmid.Params{QP: 0x5200, SRQ: true, ReadDepth: 8, ResponderDepth: 4, Retries: 9, RNRRetries: 2, ECEVendor: 3, ECEOptions: 5}))
	asked := wantEvent(t, l, cmid.ConnectRequest)
	equal(t, "the request", asked.Params, cmid.Params{
		PrivateData: make([]byte, requestRoom), QP: 0x5200, SRQ: true, ReadDepth: 4, ResponderDepth: 8, Retries: 7, RNRRetries: 2, ECEVendor: 3, ECEOptions: 5,
	})
	accepter := keep(asked.Request, nil)(t)
	type view struct{ Peer, Reads, Serves, Retries, RNRRetries, SendPSN, RecvPSN uint32 }
	viewOf := func(id cmid.ID) view {
		rtr, rts := must(id.QPAttr(cmid.RTR))(t), must(id.QPAttr(cmid.RTS))(t)
		const psnMask = 1<<24 - 1
		return view{
			rtr.DestQPNum, uint32(rts.MaxRdAtomic), uint32(rtr.MaxDestRdAtomic), uint32(rts.RetryCnt), uint32(rts.RNRRetry),
			rts.SQPSN & psnMask, rtr.RQPSN & psnMask,
		}
	}
	server := viewOf(accepter)
	check(t, accepter.Accept(cmid.Params{QP: 0x5201, ReadDepth: 2, ResponderDepth: 1, Retries: 3, RNRRetries: 9}))
	equal(t, "the reply", wantEvent(t, dialler, cmid.ConnectResponse).Params, cmid.Params{
		PrivateData: make([]byte, replyRoom), QP: 0x5201, ReadDepth: 1, ResponderDepth: 2, RNRRetries: 7,
	})
	client := viewOf(dialler)
	equal(t, "the listener's QP", server, view{0x5200, 4, 8, 7, 2, client.RecvPSN, client.SendPSN})
	equal(t, "the dialler's QP", client, view{0x5201, 1, 2, 7, 7, server.RecvPSN, server.SendPSN})
}

func TestStaleQPEndsTheOldConnection(t *testing.T) {
	const qp = 0x5300
	l := setUp(t).with(t, uverbs.FeatureConnect).listenBare(t)
	oldDialler, oldAccepter := l.shake(t, qp, confirmed)
	again := routeBare(t, l.addr)
	check(t, again.Connect(cmid.Params{QP: qp}))
	equal(t, "the reason", wantEvent(t, again, cmid.Rejected).Status, 10)
	wantEvent(t, oldDialler, cmid.Disconnected)
	check(t, oldDialler.Disconnect())
	wantEvent(t, oldAccepter, cmid.Disconnected)
	l.shake(t, qp, confirmed)
}
