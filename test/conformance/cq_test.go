package conformance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// watched is a context that tells when somebody starts to wait for it.
type watched struct {
	context.Context
	announce func()
}

func (w watched) Done() <-chan struct{} {
	w.announce()
	return w.Context.Done()
}

// asleep starts a wait, and returns once that has found nothing and gone to sleep.
func asleep(ctx context.Context, t *testing.T, wait func(context.Context) error) <-chan error {
	t.Helper()
	sleeping, result := make(chan struct{}), make(chan error, 1)
	go func() { result <- wait(watched{ctx, sync.OnceFunc(func() { close(sleeping) })}) }()
	select {
	case <-sleeping:
	case err := <-result:
		t.Fatalf("the wait did not sleep, and returned %v", err)
	}
	return result
}

// sleepOn is asleep for a wait on a CQ. It returns a function that gets the completions.
func sleepOn(t *testing.T, wait func(context.Context, []uverbs.Completion) (int, error)) func() []uverbs.Completion {
	t.Helper()
	wcs := make([]uverbs.Completion, 8)
	result := asleep(rdmatest.Context(t), t, func(ctx context.Context) error {
		n, err := wait(ctx, wcs)
		wcs = wcs[:n]
		return err
	})
	return func() []uverbs.Completion {
		t.Helper()
		rdmatest.Check(t, <-result)
		return wcs
	}
}

// eachWidth runs a subtest for each size of entry.
func eachWidth(t *testing.T, dev *uverbs.Device, test func(t *testing.T, wide bool)) {
	t.Helper()
	t.Run("narrow", func(t *testing.T) { test(t, false) })
	t.Run("wide", func(t *testing.T) {
		needs(t, dev, uverbs.FeatureWideEntries)
		test(t, true)
	})
}

func TestSharedCQ(t *testing.T) {
	const qps, rounds = 5, 8
	dev := rdmatest.Open(t)
	base := newSide(t, dev, uverbs.QPConfig{})
	var sides []loop
	for range qps {
		sides = append(sides, loopback(t, base, uverbs.QPConfig{}))
	}
	for round := range uint64(rounds) {
		for i, s := range sides {
			s.far.Recv(t, uverbs.RecvWR{ID: round, Local: s.MR.Slice(64*i, 64*i+64)})
			s.Send(t, uverbs.SendWR{ID: round, Op: uverbs.OpSend, Inline: make([]byte, i)})
		}
	}
	wcs := rdmatest.Await(t, base.CQ, 2*qps*rounds)
	for i, s := range sides {
		for op, qp := range map[uverbs.Opcode]*uverbs.QP{uverbs.OpSend: s.QP, uverbs.OpRecv: s.far.QP} {
			var want []outcome
			for round := range uint64(rounds) {
				want = append(want, done(round, op, i))
			}
			others := func(wc uverbs.Completion) bool { return wc.QP != qp.Number() || wc.Op != op }
			match(t, qp, slices.DeleteFunc(slices.Clone(wcs), others), want...)
		}
	}
}

// Small results may travel inside an entry, at a place that depends on its size.
func TestEntrySizes(t *testing.T) {
	dev := rdmatest.Open(t)
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		side := func() *rdmatest.Side {
			return newSide(t, dev, uverbs.QPConfig{SendCQ: rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 3, WideEntries: wide}))(t)})
		}
		l := join(t, side(), side(), uverbs.ConnectOptions{})
		for _, size := range []int{8, 32, 33, 64, 65} {
			for _, op := range []uverbs.Opcode{uverbs.OpRead, withImm(l.a, uverbs.OpSendImm)} {
				l.transfer(t, op, layout{local: []span{{0, size}}, room: []span{{0, 128}}, imm: 1})
			}
		}
	})
}

func TestResize(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureResize)
	base := newSide(t, dev, uverbs.QPConfig{})
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 7, WideEntries: wide}))(t)
		s := loopback(t, base, uverbs.QPConfig{SendCQ: cq, RecvCQ: base.CQ})
		next := uint64(0)
		for _, c := range []struct{ waiting, depth, later int }{{0, 8, 3}, {5, 100, 10}, {6, 3, 3}, {3, 3, 1}, {2, 1, 1}, {1, 7, 7}} {
			var want []outcome
			produce := func(count int) {
				for range count {
					leave(t, s, next)
					want, next = append(want, left(next)), next+1
				}
			}
			produce(c.waiting)
			rdmatest.Check(t, cq.Resize(c.depth))
			if cq.Depth() < c.depth {
				t.Fatalf("asked for a depth of %d, and got %d", c.depth, cq.Depth())
			}
			produce(c.later)
			expect(t, s.Side, want...)
			expectNothing(t, cq)
		}

		woken := sleepOn(t, cq.Wait)
		rdmatest.Check(t, cq.Resize(30))
		leave(t, s, next)
		match(t, s.QP, woken(), left(next))
		expectError(t, cq.Resize(0), syscall.EINVAL, "depth")
		expectError(t, cq.Resize(dev.Attr().MaxCQDepth+1), syscall.EINVAL, "depth")
	})
}

// An adapter's arming has a sequence number of two bits.
func TestWakeOnEveryVector(t *testing.T) {
	const wakeUps, mostVectors = 6, 4
	dev := rdmatest.Open(t)
	base, vectors := newSide(t, dev, uverbs.QPConfig{}), dev.Attr().Vectors
	for vector := max(vectors-mostVectors, 0); vector < vectors; vector++ {
		t.Run(fmt.Sprint(vector), func(t *testing.T) {
			s := loopback(t, base, uverbs.QPConfig{SendCQ: rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Vector: vector}))(t)})
			for id := range uint64(wakeUps) {
				woken := sleepOn(t, s.CQ.Wait)
				s.Send(t, s.poke(id))
				match(t, s.QP, woken(), poked(id))
			}
		})
	}
	expectError(t, errorOf(dev.NewCQ(uverbs.CQConfig{Vector: vectors})), syscall.EINVAL, "Vector")
	rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Vector: vectors - 1}))(t)
}

func TestWaitSolicited(t *testing.T) {
	dev := rdmatest.Open(t)
	bystander := newLink(t, dev, uverbs.QPConfig{})
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport})
		room := uverbs.RecvWR{Local: l.b.MR.Slice(0, l.header)}
		if !dev.Supports(uverbs.FeatureSolicited) {
			l.b.Recv(t, room)
			woken := sleepOn(t, l.b.CQ.WaitSolicited)
			l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Solicited, To: l.to})
			match(t, l.b.QP, woken(), done(0, uverbs.OpRecv, l.header))
		}
		loud := map[uverbs.Opcode]uverbs.Opcode{uverbs.OpSendImm: uverbs.OpRecv}
		if transport != uverbs.UD {
			loud[uverbs.OpWriteImm] = uverbs.OpRecvWrite
		}
		for op, arrival := range loud {
			if !dev.Supports(uverbs.FeatureSolicited) {
				break
			}
			l.b.Recv(t, room, room)
			woken := sleepOn(t, l.b.CQ.WaitSolicited)
			l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, To: l.to})
			l.a.Succeed(t)
			// A waiter that woke too soon would return now, with one completion.
			bystander.ping(t)
			bystander.ping(t)
			l.a.Send(t, uverbs.SendWR{Op: op, Flags: uverbs.Solicited, Imm: 1, To: l.to})
			l.a.Succeed(t)
			match(t, l.b.QP, woken(), done(0, uverbs.OpRecv, l.header), done(0, arrival, l.header).withImm(1))
		}

		t.Run("failure", func(t *testing.T) {
			l.b.Recv(t, room)
			woken := sleepOn(t, l.b.CQ.WaitSolicited)
			rdmatest.Check(t, l.b.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
			match(t, l.b.QP, woken(), flushed(0, uverbs.OpRecv))
		})
	})
}

func TestWaitAny(t *testing.T) {
	// Each opening of the device is a Device of its own.
	var sides []loop
	var cqs []*uverbs.CQ
	for _, base := range []*rdmatest.Side{
		newSide(t, rdmatest.Open(t), uverbs.QPConfig{}), newSide(t, rdmatest.Open(t), uverbs.QPConfig{}),
	} {
		for range 2 {
			cq := rdmatest.Must(base.PD.Device().NewCQ(uverbs.CQConfig{}))(t)
			sides, cqs = append(sides, loopback(t, base, uverbs.QPConfig{SendCQ: cq, RecvCQ: base.CQ})), append(cqs, cq)
		}
	}
	var ready *uverbs.CQ
	waitAny := func(ctx context.Context, wcs []uverbs.Completion) (n int, err error) {
		ready, n, err = uverbs.WaitAny(ctx, cqs, wcs)
		return n, err
	}
	for _, i := range []int{2, 0, 3, 3, 1, 2} {
		woken := sleepOn(t, waitAny)
		leave(t, sides[i], uint64(i))
		match(t, sides[i].QP, woken(), left(uint64(i)))
		equal(t, "the CQ", slices.Index(cqs, ready), i)
	}

	t.Run("starves none", func(t *testing.T) {
		leave(t, sides[3], 1)
		for ctx := rdmatest.Context(t); ready != cqs[3] && ctx.Err() == nil; {
			leave(t, sides[0], 2)
			rdmatest.Must(waitAny(ctx, make([]uverbs.Completion, 1)))(t)
		}
		equal(t, "the CQ", slices.Index(cqs, ready), 3)
		expect(t, sides[0].Side, left(2))
	})

	t.Run("ends", func(t *testing.T) {
		wait := func(ctx context.Context) error { return errorOf(waitAny(ctx, make([]uverbs.Completion, 1))) }
		ctx, cancel := context.WithCancel(t.Context())
		result := asleep(ctx, t, wait)
		cancel()
		if err := <-result; !errors.Is(err, context.Canceled) {
			t.Fatalf("a cancelled wait returned %v", err)
		}
		result = asleep(rdmatest.Context(t), t, wait)
		rdmatest.Check(t, errors.Join(sides[1].QP.Close(), sides[1].far.QP.Close()))
		rdmatest.Check(t, cqs[1].Close())
		expectError(t, <-result, os.ErrClosed)
		equal(t, "the CQ", slices.Index(cqs, ready), 1)
	})
}

func TestTimestamps(t *testing.T) {
	dev := rdmatest.Open(t)
	base := newSide(t, dev, uverbs.QPConfig{})
	equal(t, "the time without a clock", base.CQ.Time(1), time.Time{})
	for clock, feature := range map[uverbs.Clock]uverbs.Features{
		uverbs.FreeRunningClock: uverbs.FeatureFreeRunningClock, uverbs.RealTimeClock: uverbs.FeatureRealTimeClock,
	} {
		t.Run(feature.String(), func(t *testing.T) {
			needs(t, dev, feature)
			eachWidth(t, dev, func(t *testing.T, wide bool) {
				cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Clock: clock, WideEntries: wide}))(t)
				s := loopback(t, base, uverbs.QPConfig{SendCQ: cq})
				s.Recv(t, uverbs.RecvWR{})
				s.Send(t, uverbs.SendWR{Op: uverbs.OpWrite})
				first := s.Succeed(t).Timestamp
				s.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled})
				second := s.Succeed(t).Timestamp
				if first == 0 || !cq.Time(second).After(cq.Time(first)) {
					t.Fatalf("a send at %v (%d) came before a receive at %v (%d)", cq.Time(first), first, cq.Time(second), second)
				}
				if clock == uverbs.FreeRunningClock {
					second := cq.Time(first + uverbs.Timestamp(1000*dev.Attr().ClockKHz)).Sub(cq.Time(first))
					equal(t, "a second's cycles", second.Round(10*time.Millisecond), time.Second)
				}
				t.Run("date", func(t *testing.T) {
					needsKnownDevice(t) // A real adapter's clock need not be set.
					if time.Since(cq.Time(first)).Abs() > time.Hour {
						t.Errorf("the send completed at %v, and it is %v", cq.Time(first), time.Now())
					}
				})
			})
		})
	}
}

func TestMixedClocks(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureFreeRunningClock)
	base := newSide(t, dev, uverbs.QPConfig{})
	free := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Clock: uverbs.FreeRunningClock}))(t)
	s := loopback(t, base, uverbs.QPConfig{SendCQ: free, RecvCQ: base.CQ})
	leave(t, s, 1)
	if s.Succeed(t).Timestamp == 0 {
		t.Error("a CQ with a clock gives no timestamp beside one without")
	}
	if dev.Supports(uverbs.FeatureRealTimeClock) {
		realTime := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Clock: uverbs.RealTimeClock}))(t)
		for _, other := range []*uverbs.CQ{base.CQ, free} {
			expectError(t, errorOf(base.PD.NewQP(uverbs.QPConfig{SendCQ: realTime, RecvCQ: other})), syscall.EINVAL, "clock")
		}
	}
}

func TestModerationLosesNoWakeUp(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureModeration)
	cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Spin: -1}))(t)
	l := join(t, newSide(t, dev, uverbs.QPConfig{SendCQ: cq}), newSide(t, dev, uverbs.QPConfig{}), uverbs.ConnectOptions{})
	attr := dev.Attr()
	expectError(t, cq.Moderate(attr.MaxModerationCount+1, 0), syscall.EINVAL, "count")
	expectError(t, cq.Moderate(1, attr.MaxModerationPeriod+1), syscall.EINVAL, "period")
	for _, count := range []int{attr.MaxModerationCount, 0} {
		rdmatest.Check(t, cq.Moderate(count, attr.MaxModerationPeriod))
		l.ping(t)
	}
}

func TestModerationDelaysTheWakeUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := uverbstest.NewFabric(uverbstest.Config{})
		defer fabric.Close()
		dev := rdmatest.Must(uverbs.Open(fabric.NewAdapter().Name()))(t)
		defer dev.Close()
		l := newLink(t, dev, uverbs.QPConfig{})
		rdmatest.Check(t, l.b.CQ.Moderate(2, 300*time.Microsecond-1))
		for messages, want := range []time.Duration{300 * time.Microsecond, 0} {
			start := time.Now()
			go func() {
				synctest.Wait()
				for range messages + 1 {
					l.b.Recv(t, uverbs.RecvWR{})
					l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
				}
			}()
			rdmatest.Await(t, l.b.CQ, messages+1)
			equal(t, "the delay", time.Since(start), want)
		}
	})
}
