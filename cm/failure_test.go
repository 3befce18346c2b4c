package cm_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"runtime/pprof"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/uverbs"
)

func TestNoListener(t *testing.T) {
	h := setUp(t)
	l := h.listen(t, cm.Options{})
	check(t, l.Close())
	_, err := cm.Dial(patient(t), l.Addr().String(), nil, cm.Options{})
	wantError(t, err, "connect", syscall.ECONNREFUSED, "no listener")
	wantRefusal(t, err, cm.RejectError{Reason: 8, PrivateData: make([]byte, refusalRoom)})
}

func TestAddressesWithoutADevice(t *testing.T) {
	setUpKernel(t)
	for _, address := range []string{"127.0.0.1:7471", "[::1]:7471"} {
		wantError(t, errorOf(cm.Dial(patient(t), address, nil, cm.Options{})), "resolve address", syscall.ENODEV, address, "own address")
		wantError(t, errorOf(cm.Listen(address, cm.Options{})), "bind", syscall.ENODEV, "own address")
	}
	wantError(t, errorOf(cm.Dial(patient(t), ":7471", nil, cm.Options{})), "resolve address", syscall.EINVAL, "peer's host")
	wantError(t, errorOf(cm.Listen(unused+":7471", cm.Options{})), "bind", syscall.EADDRNOTAVAIL, "no interface")
}

func TestPortInUse(t *testing.T) {
	h := setUp(t)
	addrs := append(h.wildcards(netip.IPv4Unspecified(), netip.IPv6Unspecified()), h.addr)
	for _, first := range addrs {
		l := must(cm.Listen(at(first, 0), cm.Options{}))(t)
		for _, second := range addrs {
			wantError(t, errorOf(cm.Listen(at(second, l.Addr().Port()), cm.Options{})), "bind", syscall.EADDRINUSE)
		}
		check(t, l.Close())
		check(t, must(cm.Listen(l.Addr().String(), cm.Options{}))(t).Close())
	}
}

// unused is on the guest's own link, where nothing has it.
const unused = "192.0.2.200"

// These wait for the kernel's timers, so they do it together.
func TestSilence(t *testing.T) {
	h := setUp(t)
	fromHere := cm.Options{Source: netip.AddrPortFrom(h.addr, 0)}
	t.Run("unused address", func(t *testing.T) {
		ctx, cancel := context.WithCancel(patient(t))
		defer cancel()
		if h.with(t, uverbs.FeatureConnect).isRxe() { // Its interface does without ARP, so only the request goes unanswered.
			route := must(cm.Resolve(ctx, unused+":7471", fromHere))(t)
			connected := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
			awaitSleepers(t, 1, "(*Route).Connect")
			cancel()
			wantError(t, errorOf(connected()), "connect", context.Canceled, unused)
			return
		}
		t.Parallel()
		wantError(t, errorOf(cm.Dial(ctx, unused+":7471", nil, fromHere)), "resolve address", syscall.ETIMEDOUT, unused, "ping")
	})
	t.Run("cancelled while resolving", func(t *testing.T) {
		if h.isSoftware() {
			need.ConnectX.Skip(t, "the interface does without ARP, so nothing waits")
		}
		ctx, cancel := context.WithCancel(patient(t))
		defer cancel()
		resolved := start(func() (*cm.Route, error) { return cm.Resolve(ctx, unused+":7471", fromHere) })
		awaitSleepers(t, 1, "cm.resolveAddress")
		cancel()
		wantError(t, errorOf(resolved()), "resolve address", context.Canceled)
	})
	t.Run("full backlog", func(t *testing.T) {
		t.Parallel()
		l, ctx := h.with(t, uverbs.FeatureConnect).listen(t, cm.Options{Backlog: 1}), patient(t)
		first := dial(ctx, l.Addr().String(), nil, cm.Options{})
		h.awaitRequests(t, l, 1)
		route := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
		second := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
		awaitSleepers(t, 2, "(*Route).Connect")
		// Requests are handled in order, so once this one is refused, the second has been dropped.
		wantError(t, errorOf(cm.Dial(ctx, at(h.addr, 1), nil, cm.Options{})), "connect", syscall.ECONNREFUSED)
		h.awaitRequests(t, l, 1)
		for _, dialled := range []func() (*cm.Conn, error){first, second} {
			server := keep(accept(ctx, l))(t)
			exchange(t, keep(dialled())(t), server)
		}
	})
}

func TestEndedContext(t *testing.T) {
	l := setUp(t).listen(t, cm.Options{})
	address := l.Addr().String()
	ended, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	wantError(t, errorOf(cm.Dial(ended, address, nil, cm.Options{})), "resolve address", context.DeadlineExceeded)
	wantError(t, errorOf(must(cm.Resolve(patient(t), address, cm.Options{}))(t).Connect(ended, nil)), "connect", context.DeadlineExceeded)
	dialled := dial(patient(t), address, nil, cm.Options{})
	wantError(t, errorOf(l.Next(ended)), "listen", context.DeadlineExceeded)
	wantError(t, errorOf(must(l.Next(patient(t)))(t).Accept(ended, nil)), "accept", context.DeadlineExceeded)
	wantError(t, errorOf(dialled()), "connect", syscall.ECONNREFUSED)
}

// interruptions runs a test for each way to end a wait.
func interruptions(t *testing.T, test func(ctx context.Context, t *testing.T, interrupt func(closeIt func() error), cause error)) {
	t.Run("cancel", func(t *testing.T) {
		ctx, cancel := context.WithCancel(patient(t))
		defer cancel()
		test(ctx, t, func(func() error) { cancel() }, context.Canceled)
	})
	t.Run("close", func(t *testing.T) {
		test(patient(t), t, func(closeIt func() error) { check(t, closeIt()) }, net.ErrClosed)
	})
}

func threads() int { return pprof.Lookup("threadcreate").Count() }

func TestInterruptedNext(t *testing.T) {
	const listeners, callers = 40, 2
	h := setUp(t)
	interruptions(t, func(ctx context.Context, t *testing.T, interrupt func(func() error), cause error) {
		var waits []func() (*cm.Request, error)
		var all []*cm.Listener
		before := threads()
		for range listeners {
			l := h.listen(t, cm.Options{})
			all = append(all, l)
			for range callers {
				waits = append(waits, start(func() (*cm.Request, error) { return l.Next(ctx) }))
			}
		}
		awaitSleepers(t, listeners*callers, "(*Listener).Next")
		if more := threads() - before; more > listeners/4 {
			t.Errorf("the waits hold %d threads", more)
		}
		for _, l := range all {
			interrupt(l.Close)
		}
		for _, wait := range waits {
			wantError(t, errorOf(wait()), "listen", cause)
		}
		if errors.Is(cause, context.Canceled) {
			connect(t, all[0], all[0].Addr().String(), cm.Options{})
		}
	})
}

func TestPeerGivesUpBeforeAccept(t *testing.T) {
	h := setUp(t)
	interruptions(t, func(ctx context.Context, t *testing.T, interrupt func(func() error), cause error) {
		l := h.listen(t, cm.Options{})
		route := must(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
		connected := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
		request := must(l.Next(patient(t)))(t)
		interrupt(route.Close)
		wantError(t, errorOf(connected()), "connect", cause)
		server, err := request.Accept(patient(t), nil)
		if h.isIWARP(t) && err == nil { // A request cannot be withdrawn.
			wantError(t, awaitEnd(t, keep(server, err)(t)), "connection to", cm.ErrDisconnected)
			return
		}
		wantError(t, err, "accept", syscall.ECONNABORTED, "given up")
	})
}

// halfConnect asks for a connection, and will not confirm it.
func halfConnect(t *testing.T, l *cm.Listener) cmid.ID { return halfConnectQP(t, l, 0x4791) }

func halfConnectQP(t *testing.T, l *cm.Listener, qp uint32) cmid.ID {
	id := routeBare(t, l.Addr())
	check(t, id.Connect(cmid.Params{QP: qp}))
	return id
}

func wantEvent(t *testing.T, id cmid.ID, want cmid.EventType) cmid.Event {
	t.Helper()
	event := must(id.Next(patient(t)))(t)
	equal(t, "the event", event.Type, want)
	return event
}

func TestNextSurvivesAPeerThatGivesUp(t *testing.T) {
	h, ctx := setUp(t).with(t, uverbs.FeatureConnect), patient(t)
	l := h.listen(t, cm.Options{})
	peer := halfConnect(t, l)
	h.awaitRequests(t, l, 1)
	check(t, peer.Close())
	dialled := dial(ctx, l.Addr().String(), []byte("patient"), cm.Options{})
	h.awaitRequests(t, l, 2)
	request := must(l.Next(ctx))(t)
	if request.PrivateData()[0] == 0 { // The kernel had not yet heard that it was withdrawn.
		check(t, request.Close())
		request = must(l.Next(ctx))(t)
	}
	server := keep(request.Accept(ctx, nil))(t)
	exchange(t, keep(dialled())(t), server)
}

func TestUnconfirmedAccept(t *testing.T) {
	h := setUp(t).with(t, uverbs.FeatureConnect)
	begin := func(ctx context.Context, t *testing.T) (cmid.ID, *cm.Request, func() (*cm.Conn, error)) {
		l := h.listen(t, cm.Options{})
		peer := halfConnect(t, l)
		request := must(l.Next(ctx))(t)
		accepted := start(func() (*cm.Conn, error) { return request.Accept(ctx, nil) })
		wantEvent(t, peer, cmid.ConnectResponse)
		return peer, request, accepted
	}
	interruptions(t, func(ctx context.Context, t *testing.T, interrupt func(func() error), cause error) {
		peer, request, accepted := begin(ctx, t)
		interrupt(request.Close)
		wantError(t, errorOf(accepted()), "accept", cause)
		wantEvent(t, peer, cmid.Rejected)
	})
	peer, _, accepted := begin(patient(t), t)
	check(t, peer.Close())
	wantError(t, errorOf(accepted()), "accept", syscall.ECONNABORTED)
}

func TestClosingAListener(t *testing.T) {
	h, ctx := setUp(t), patient(t)
	l := h.listen(t, cm.Options{})
	address := l.Addr().String()
	client, server := connect(t, l, address, cm.Options{})
	taken := dial(ctx, address, nil, cm.Options{})
	request := must(l.Next(ctx))(t)
	waiting := dial(ctx, address, nil, cm.Options{})
	h.awaitRequests(t, l, 3)

	check(t, errors.Join(l.Close(), l.Close()))
	wantError(t, errorOf(l.Next(ctx)), "listen", net.ErrClosed)
	wantError(t, errorOf(waiting()), "connect", syscall.ECONNREFUSED)
	exchange(t, client, server)
	server = keep(request.Accept(ctx, nil))(t)
	wantError(t, errorOf(request.Accept(ctx, nil)), "accept", net.ErrClosed)
	wantError(t, request.Reject(nil), "reject", net.ErrClosed)
	exchange(t, keep(taken())(t), server)
}
