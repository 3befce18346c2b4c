package conformance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestNextReturnsOneCompletionOrItsFailure(t *testing.T) {
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	a, cq, forged := l.a, l.a.QP.SendCQ(), l.b.MR.Remote()
	forged.Key ^= 0xff
	a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpRead, Local: a.MR.Slice(0, 8), Remote: l.b.MR.Remote()})
	if wc, err := cq.Next(rdmatest.Context(t)); wc.ID != 1 || err != nil {
		t.Errorf("the first gave %+v, %v", wc, err)
	}
	a.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpRead, Local: a.MR.Slice(0, 8), Remote: forged})
	if wc, err := cq.Next(rdmatest.Context(t)); wc.ID != 2 || !errors.Is(err, l.denial()) {
		t.Errorf("the second gave %+v, %v", wc, err)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if wc, err := cq.Next(ended); wc != (uverbs.Completion{}) || !errors.Is(err, context.Canceled) {
		t.Errorf("an empty queue gave %+v, %v", wc, err)
	}
}

func TestReplyToReachesTheSender(t *testing.T) {
	a, b := rdmatest.NewPair(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.UD, QKey: 0x1234})
	a.Recv(t, uverbs.RecvWR{Local: a.MR.Slice(0, 64)})
	b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, 64)})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: []byte("ping"), To: a.To(t, b)})
	to := rdmatest.Must(b.QP.ReplyTo(b.Succeed(t), b.MR.Bytes()))(t)
	b.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("pong"), To: to})
	if got := a.MR.Bytes()[uverbs.GRHLen:a.Succeed(t).Len]; string(got) != "pong" {
		t.Errorf("the reply is %q", got)
	}
}

func TestDeviceClockStampsCompletions(t *testing.T) {
	dev := rdmatest.Open(t)
	cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Clock: dev.Clock()}))(t)
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: rdmatest.Reliable(dev), SendCQ: cq})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, 8), Remote: b.MR.Remote()})
	hasClock := dev.Supports(uverbs.FeatureFreeRunningClock) || dev.Supports(uverbs.FeatureRealTimeClock)
	if stamp := cq.Time(a.Succeed(t).Timestamp); stamp.IsZero() == hasClock {
		t.Errorf("with the clock %v, the time is %v", cq.Config().Clock, stamp)
	}
}

func TestCloseWhenUnused(t *testing.T) {
	dev := rdmatest.Open(t)
	pd := rdmatest.Must(dev.NewPD())(t)
	mr := rdmatest.Must(pd.Alloc(64, 0))(t)
	dev.CloseWhenUnused()
	if err := pd.Close(); !errors.Is(err, uverbs.ErrInUse) {
		t.Fatalf("closing the PD gave %v", err)
	}
	rdmatest.Must(dev.Port(1))(t)
	rdmatest.Check(t, mr.Close())
	if _, err := dev.Port(1); !errors.Is(err, os.ErrClosed) {
		t.Errorf("after its last object, the device gave %v", err)
	}
}

func TestNextDoesNotAllocate(t *testing.T) {
	dev := rdmatest.Open(t)
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: rdmatest.Reliable(dev)})
	ctx := rdmatest.Context(t)
	for range rdmatest.AllocationRuns + 1 {
		a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, 8), Remote: b.MR.Remote()})
	}
	rdmatest.Check(t, a.QP.Drain(ctx))
	rdmatest.NoAllocation(t, func() {
		if _, err := a.CQ.Next(ctx); err != nil {
			t.Error(err)
		}
	})
}

func TestFlushesNameTheirCause(t *testing.T) {
	ctx := rdmatest.Context(t)
	a, b := rdmatest.NewPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	remote := rdmatest.Must(a.QP.NewRemoteIO(b.MR.Remote(), uverbs.RemoteIOConfig{}))(t)
	a.Recv(t, uverbs.RecvWR{ID: 7, Local: a.MR.All()})
	reason := errors.New("the reason")
	rdmatest.Check(t, a.QP.Fail(reason))
	rdmatest.Check(t, a.QP.Fail(errors.New("too late")))
	beforePoll := a.QP.Err()
	wc, next := a.CQ.Next(ctx)
	_, read := remote.ReadAt(make([]byte, 1), 0)
	for _, err := range []error{beforePoll, next, read, a.QP.Err()} {
		if wc.ID != 7 || !errors.Is(err, reason) || !errors.Is(err, uverbs.StatusFlushed) {
			t.Errorf("got ID %d and %v", wc.ID, err)
		}
	}

	if isIWARP(a) { // The rest needs a reset.
		return
	}
	rdmatest.Check(t, errors.Join(a.QP.Reset(), b.QP.Reset(), a.QP.Err()))
	rdmatest.Connect(t, a.QP, b.QP, uverbs.ConnectOptions{})
	forged := b.MR.Remote()
	forged.Key ^= 0xff
	write := uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, 8), Remote: forged}
	a.Send(t, write, write)
	rdmatest.Await(t, a.CQ, 1)
	if _, err := a.CQ.Next(ctx); !errors.Is(err, uverbs.StatusFlushed) || !errors.Is(err, uverbs.StatusRemoteAccess) {
		t.Errorf("the flush after a refused write gave %v", err)
	}

	rdmatest.Check(t, a.QP.Reset())
	a.Recv(t, uverbs.RecvWR{})
	rdmatest.Check(t, a.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
	for _, err := range []error{errorOf(a.CQ.Next(ctx)), a.QP.Err()} {
		expectError(t, err, uverbs.StatusFlushed, "the program moved")
	}
}

func TestExplainNamesTheCauseAndThePeer(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureConnect)
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{})
	alone := rdmatest.NewSide(t, dev, uverbs.QPConfig{})
	rdmatest.Check(t, alone.QP.Connect(rdmatest.Must(alone.QP.Endpoint())(t)))
	peer := rdmatest.Must(b.QP.Endpoint())(t)
	for _, c := range []struct {
		from, to *rdmatest.Side
		peer     string
	}{{a, b, fmt.Sprintf("connected to QP %d at %v", peer.QP, peer.GID)}, {alone, alone, "connected to itself"}} {
		forged := c.to.MR.Remote()
		forged.Key ^= 0xff
		write := uverbs.SendWR{Op: uverbs.OpWrite, Local: c.from.MR.Slice(0, 8), Remote: forged}
		c.from.Send(t, uverbs.SendWR{Op: uverbs.OpWrite})
		rdmatest.Check(t, c.from.CQ.Explain(c.from.Succeed(t)))
		c.from.Send(t, write, write)
		wcs := rdmatest.Await(t, c.from.CQ, 2)
		for _, err := range []error{c.from.CQ.Explain(wcs[0]), c.from.CQ.Explain(wcs[1]), c.from.QP.Err()} {
			// Soft-RoCE's responder fails the QP before the requester has heard why.
			cause := uverbs.StatusRemoteAccess
			if isRXE(dev) && c.from == alone && wcs[0].Status == uverbs.StatusFlushed {
				cause = uverbs.StatusFlushed
			}
			expectError(t, err, cause, c.peer, "key, range", dev.Name())
		}
		rdmatest.Check(t, c.from.QP.Close())
		expectError(t, c.from.CQ.Explain(wcs[1]), uverbs.StatusFlushed, "reset or closed")
	}
}

func TestObjectsPrintTheirNames(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureSRQ, uverbs.FeatureWindowType2)
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{})
	for object, says := range map[fmt.Stringer]string{
		dev: dev.Name(), a.PD: "PD", a.CQ: fmt.Sprint("depth ", a.CQ.Depth()), a.MR: "65536 bytes", a.MR.Slice(3, 9): "[3:9]", uverbs.Slice{}: "empty",
		a.QP:          fmt.Sprintf("QP %d on %s (RC, connected to QP %d", a.QP.Number(), dev.Name(), b.QP.Number()),
		a.To(t, b).AH: "address handle",
		rdmatest.Must(a.PD.NewSRQ(uverbs.SRQConfig{Depth: 7}))(t):                  "depth 7",
		rdmatest.Must(a.PD.NewMW(uverbs.WindowType2))(t):                           "type 2",
		rdmatest.Must(a.QP.NewRemoteIO(b.MR.Remote(), uverbs.RemoteIOConfig{}))(t): b.MR.Remote().String(),
	} {
		if text := fmt.Sprintf("%+v", object); !strings.Contains(text, says) || len(text) > 250 {
			t.Errorf("a %T prints as %.300q, want a line with %q", object, text, says)
		}
	}
}

func TestSliceOf(t *testing.T) {
	memory := make([]byte, 300)
	mr := rdmatest.Must(rdmatest.Must(rdmatest.Open(t).NewPD())(t).Register(memory[100:200], 0))(t)
	for _, c := range []struct {
		lo, hi int
		within bool
	}{{100, 200, true}, {199, 200, true}, {120, 130, true}, {99, 101, false}, {199, 201, false}, {200, 201, false}, {0, 300, false}} {
		want := uverbs.Slice{}
		if c.within {
			want = mr.Slice(c.lo-100, c.hi-100)
		}
		if got, within := mr.SliceOf(memory[c.lo:c.hi]); got != want || within != c.within {
			t.Errorf("[%d:%d] gave %v and %t", c.lo, c.hi, got, within)
		}
	}
	if got, within := mr.SliceOf(nil); got.Len() != 0 || !within {
		t.Errorf("nil gave %v and %t", got, within)
	}
}

func TestSplit(t *testing.T) {
	mr := rdmatest.Must(rdmatest.Must(rdmatest.Open(t).NewPD())(t).Alloc(10, 0))(t)
	if got, want := mr.Split(4), []uverbs.Slice{mr.Slice(0, 4), mr.Slice(4, 8)}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestSourceByIndexAloneIsRefused(t *testing.T) {
	side := rdmatest.NewSide(t, rdmatest.Open(t), uverbs.QPConfig{Source: uverbs.GIDEntry{Index: 1}})
	if _, err := side.QP.Endpoint(); !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), "Device.GIDs") {
		t.Errorf("got %v", err)
	}
}
