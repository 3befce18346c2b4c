package rdmanet_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

// ask asks for a connection and never confirms the answer, like a dialer that is
// suspended. Package cm cannot.
func ask(t *testing.T, l net.Listener) (await func(...cmid.EventType) cmid.EventType) {
	t.Helper()
	// The QP is never used, so a number that no other connection has will do.
	lastQP++
	return askAs(t, l, lastQP)
}

func askAs(t *testing.T, l net.Listener, qp uint32) (await func(...cmid.EventType) cmid.EventType) {
	t.Helper()
	id := rdmatest.NewID(t, cmid.Connected)
	await = func(anyOf ...cmid.EventType) cmid.EventType {
		t.Helper()
		event := must(id.Next(rdmatest.Context(t)))(t)
		if !slices.Contains(anyOf, event.Type) {
			t.Fatalf("got %+v, want an event of %v", event, anyOf)
		}
		return event.Type
	}
	check(t, id.ResolveAddr(cmid.Addr{}, cmid.Addr{AddrPort: netip.MustParseAddrPort(l.Addr().String())}, time.Minute))
	await(cmid.AddrResolved)
	check(t, id.ResolveRoute(time.Minute))
	await(cmid.RouteResolved)
	greeting := connData{Version: 1, Credits: mockCredits, SGL: sge{Len: 2}, Buffer: sge{Len: mockBuffer}}
	check(t, id.Connect(cmid.Params{QP: qp, PrivateData: encode(binary.BigEndian, greeting)}))
	return await
}

var lastQP uint32 = 1 << 22

// stall is ask, once the listener has answered.
func stall(t *testing.T, l net.Listener) (await func(...cmid.EventType) cmid.EventType) {
	t.Helper()
	await = ask(t, l)
	await(cmid.ConnectResponse)
	return await
}

func wantServed(t *testing.T, l net.Listener) {
	t.Helper()
	a, b := dial(t, smallest, l.Addr().String()), accept(t, l)
	check(t, send(a, 10))
	check(t, receive(b, 10))
}

func TestStalledHandshake(t *testing.T) {
	notOnIWARP(t)
	t.Run("blocks neither Accept nor Close", func(t *testing.T) {
		l := listen(t, rdmanet.Config{HandshakeTimeout: time.Hour})
		await := stall(t, l)
		wantServed(t, l)
		check(t, background(t, l.Close)())
		await(cmid.Rejected)
	})
	t.Run("yields to a newcomer", func(t *testing.T) {
		l := listen(t, rdmanet.Config{HandshakeTimeout: time.Hour, MaxPending: 2})
		oldest := stall(t, l)
		stall(t, l)
		// The newcomer is not the first in the queue.
		ask(t, l)
		ask(t, l)
		wantServed(t, l)
		oldest(cmid.Rejected)
	})
	t.Run("gives up its place", func(t *testing.T) {
		l := listen(t, rdmanet.Config{HandshakeTimeout: time.Second, MaxPending: 1})
		stall(t, l)(cmid.Rejected)
		stall(t, l)
	})
}

func TestDialAfterAReboot(t *testing.T) {
	l := listen(t, rdmanet.Config{HandshakeTimeout: time.Hour})
	if rdmatest.Simulated() == nil && testenv.Guest(t) != "rxe" {
		need.SoftRoCE.Skip(t, "only its QP numbers can be foreseen, and the simulator's")
	}
	route := must(cm.Resolve(rdmatest.Context(t), l.Addr().String(), cm.Options{}))(t)
	defer route.Close()
	// The listener takes the next number for its end of the stale connection.
	next := uint32(must(route.NewQP(nil, uverbs.QPConfig{}))(t).Number()) + 2
	askAs(t, l, next)(cmid.ConnectResponse)
	wantServed(t, l)
}

func TestDialTimesOutOnAListenerThatStalls(t *testing.T) {
	l := must(cm.Listen(anyPort(t), cm.Options{}))(t)
	defer l.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	err := errorOf(smallest.Dial(ctx, l.Addr().String()))
	if wantTimeout(t, err, context.DeadlineExceeded); errors.Is(err, uverbs.ErrInUse) {
		t.Errorf("%v has a second cause", err)
	}
}
