package rdmatest

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// IsIWARP reports whether a device's connections are all the connection manager's.
func IsIWARP(dev *uverbs.Device) bool {
	return dev.Supports(uverbs.FeatureRC) && !dev.Supports(uverbs.FeatureConnect)
}

// ErrHungUp is the reason for which an iWARP QP fails when its connection ends.
var ErrHungUp = errors.New("the connection has ended")

// connectIWARP does for two QPs that exist what package cm does for those that it makes.
func connectIWARP(t testing.TB, a, b *uverbs.QP, options uverbs.ConnectOptions) {
	t.Helper()
	if a == b || !reflect.DeepEqual(options, uverbs.ConnectOptions{ReadDepth: options.ReadDepth}) {
		Needs(t, a.PD().Device(), uverbs.FeatureConnect)
	}
	const timeout, defaultDepth = time.Minute, 16
	ctx, depth := Context(t), cmp.Or(options.ReadDepth, defaultDepth)
	next := func(id cmid.ID, want cmid.EventType) cmid.Event {
		t.Helper()
		event := Must(id.Next(ctx))(t)
		if event.Type != want {
			t.Fatalf("got the event %+v, want one of type %d", event, want)
		}
		return event
	}
	offer := func(qp *uverbs.QP) cmid.Params {
		return cmid.Params{Blocking: true, QP: uint32(qp.Number()), ReadDepth: uint8(depth), ResponderDepth: uint8(depth)}
	}

	listener, dialler := Must(ucma.New(cmid.Connected))(t), Must(ucma.New(cmid.Connected))(t)
	defer listener.Close()
	Check(t, listener.Bind(cmid.Addr{AddrPort: netip.AddrPortFrom(testenv.Addr(t), 0)}))
	Check(t, listener.Listen(1))
	Check(t, dialler.ResolveAddr(cmid.Addr{}, Must(listener.Binding())(t).Local, timeout))
	next(dialler, cmid.AddrResolved)
	Check(t, dialler.ResolveRoute(timeout))
	next(dialler, cmid.RouteResolved)
	Check(t, dialler.Connect(offer(a)))
	acceptor := next(listener, cmid.ConnectRequest).Request
	Check(t, acceptor.Accept(offer(b)))
	// The test's own context would end the connection before the cleanups that may use it.
	var watchers sync.WaitGroup
	watching, stop := context.WithCancel(context.Background())
	t.Cleanup(func() {
		stop()
		watchers.Wait()
	})
	for id, qp := range map[cmid.ID]*uverbs.QP{dialler: a, acceptor: b} {
		next(id, cmid.Established)
		Check(t, qp.Modify(uverbs.QPChange{State: uverbs.StateRTS, ReadDepth: &depth, ResponderDepth: &depth}))
		watchers.Go(func() {
			defer id.Close()
			// The next event is the end, which closing the QP or its device brings about too.
			_, _ = id.Next(watching)
			_ = qp.Fail(ErrHungUp)
		})
	}
}
