package conformance

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A reset forgets requests, completions and failures, wherever the rings stood.
func TestResetAndReuse(t *testing.T) {
	const depth = 4
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport, SendDepth: depth, RecvDepth: depth})
		notOnIWARP(t, l.a)
		for round := range depth {
			for range round {
				l.ping(t)
			}
			stale := uverbs.RecvWR{ID: 99, Local: l.b.MR.Slice(0, 64)}
			l.b.Recv(t, stale, stale, stale, stale)
			l.a.Send(t, uverbs.SendWR{ID: 99, Op: uverbs.OpSend, To: l.to}, uverbs.SendWR{ID: 99, Op: uverbs.OpSend, To: l.to})
			l.b.Succeed(t)
			l.b.Succeed(t)
			if round%2 == 1 {
				rdmatest.Check(t, l.b.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
				expect(t, l.b, flushed(99, uverbs.OpRecv))
			}
			l.reconnect(t, uverbs.ConnectOptions{})
			rdmatest.Check(t, l.b.QP.Err())
			expectNothing(t, l.a.CQ)
			expectNothing(t, l.b.CQ)
			l.ping(t)
		}
	})
}

// Sends that a reset drops must not use up sequence numbers of the next connection.
func TestResetDropsSends(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureConnect), uverbs.QPConfig{})
	l.reconnect(t, uverbs.ConnectOptions{AckTimeout: uverbs.Forever})
	rdmatest.Check(t, l.b.QP.Reset())
	l.a.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWrite, Inline: []byte("dropped"), Remote: l.b.MR.Remote()}}, 3)...)
	l.reconnect(t, uverbs.ConnectOptions{Access: uverbs.NoAccess})
	l.ping(t)
	first := rdmatest.Must(l.a.QP.Endpoint())(t).PSN
	if next := rdmatest.Must(l.b.QP.Query())(t).RecvPSN; (next-first)%(1<<24) > 1 {
		t.Errorf("one message took the sequence numbers from %#x to %#x", first, next)
	}
}

// A loop is a reliable QP that reaches its own region.
type loop struct {
	*rdmatest.Side
	// far takes its messages, into its receive CQ. Except on iWARP, it is the same QP.
	far *rdmatest.Side
}

// loopback returns a loop with the rest of s.
func loopback(t *testing.T, s *rdmatest.Side, config uverbs.QPConfig) loop {
	t.Helper()
	if config.SendCQ == nil {
		config.SendCQ = s.CQ
	}
	config.Type = rdmatest.Reliable(s.PD.Device())
	near := &rdmatest.Side{PD: s.PD, CQ: config.SendCQ, QP: rdmatest.Must(s.PD.NewQP(config))(t), MR: s.MR}
	far := &rdmatest.Side{PD: s.PD, CQ: near.QP.RecvCQ(), QP: near.QP, MR: s.MR}
	if isIWARP(s) {
		far.QP = rdmatest.Must(s.PD.NewQP(config))(t)
	}
	rdmatest.Join(t, near, far, uverbs.ConnectOptions{})
	return loop{near, far}
}

// poke is a request that any loop can complete by itself.
func (s loop) poke(id uint64) uverbs.SendWR {
	return uverbs.SendWR{ID: id, Op: uverbs.OpWrite, Local: s.MR.Slice(0, 1), Remote: s.MR.Slice(1, 2).Remote()}
}

func poked(id uint64) outcome { return done(id, uverbs.OpWrite, 1) }

// leave returns once a completion is waiting in the send CQ of a loopback QP. It
// knows by a fenced message to the receive CQ, which must be another.
func leave(t *testing.T, s loop, id uint64) {
	t.Helper()
	read := uverbs.SendWR{ID: id, Op: uverbs.OpRead, Local: s.MR.Slice(0, 1), Remote: s.MR.Remote()}
	if isSRD(s.QP) { // It has no fence.
		s.Send(t, read)
		rdmatest.Check(t, s.QP.Drain(rdmatest.Context(t)))
		return
	}
	s.far.Recv(t, uverbs.RecvWR{ID: id})
	s.Send(t, read, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Fence | uverbs.Unsignaled})
	expect(t, s.far, done(id, uverbs.OpRecv, 0))
}

func left(id uint64) outcome { return done(id, uverbs.OpRead, 1) }

func TestCompletionsEndWithTheirQP(t *testing.T) {
	dev := rdmatest.Open(t)
	base := newSide(t, dev, uverbs.QPConfig{})
	config := uverbs.QPConfig{RecvCQ: rdmatest.Must(dev.NewCQ(uverbs.CQConfig{}))(t)}
	survivor := loopback(t, base, config)
	for name, end := range map[string]func(*uverbs.QP) error{"Close": (*uverbs.QP).Close, "Reset": (*uverbs.QP).Reset} {
		t.Run(name, func(t *testing.T) {
			if name == "Reset" {
				notOnIWARP(t, base)
			}
			victim := loopback(t, base, config)
			for id := range uint64(3) {
				leave(t, victim, 100+id)
				leave(t, survivor, id)
			}
			rdmatest.Check(t, end(victim.QP))
			successor := loopback(t, base, config)
			leave(t, successor, 200)
			expect(t, survivor.Side, left(0), left(1), left(2))
			expect(t, successor.Side, left(200))
			expectNothing(t, base.CQ)
		})
	}
}

func TestDrain(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l, ctx := newLink(t, dev, uverbs.QPConfig{Type: transport}), rdmatest.Context(t)
		rdmatest.Check(t, l.a.QP.Drain(ctx))

		source := rdmatest.Must(l.a.PD.Alloc(8, 0))(t)
		for id := range uint64(6) {
			l.b.Recv(t, uverbs.RecvWR{Local: l.b.MR.Slice(0, 64)})
			wr := uverbs.SendWR{ID: id, Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Local: source.Slice(0, 8), To: l.to}
			if id == 1 || id == 3 {
				wr.Flags = 0
			}
			l.a.Send(t, wr)
		}
		rdmatest.Check(t, l.a.QP.Drain(ctx))
		rdmatest.Check(t, source.Close())
		wcs := make([]uverbs.Completion, 8)
		match(t, l.a.QP, wcs[:rdmatest.Must(l.a.CQ.Poll(wcs))(t)], done(1, uverbs.OpSend, 8), done(3, uverbs.OpSend, 8))
		rdmatest.Await(t, l.b.CQ, 6)
		l.ping(t)
	})

	l := newLink(t, dev, uverbs.QPConfig{})
	stuck := uverbs.SendWR{ID: 1, Op: uverbs.OpSend, Flags: uverbs.Unsignaled}
	t.Run("cancelled", func(t *testing.T) {
		notOnIWARP(t, l.a)
		l.a.Send(t, stuck)
		ctx, cancel := context.WithCancel(t.Context())
		result := asleep(ctx, t, l.a.QP.Drain)
		cancel()
		if err := <-result; !errors.Is(err, context.Canceled) {
			t.Fatalf("Drain returned %v", err)
		}
		result = asleep(rdmatest.Context(t), t, l.a.QP.Drain)
		l.b.Recv(t, uverbs.RecvWR{ID: 2})
		rdmatest.Check(t, <-result)
		expect(t, l.b, done(2, uverbs.OpRecv, 0))
		expectNothing(t, l.a.CQ)
	})
	t.Run("failed", func(t *testing.T) {
		notOnIWARP(t, l.a)
		l.a.Send(t, stuck)
		result := asleep(rdmatest.Context(t), t, l.a.QP.Drain)
		rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
		rdmatest.Check(t, <-result)
		expect(t, l.a, flushed(1, uverbs.OpSend))
		expectNothing(t, l.a.CQ)
	})
}
