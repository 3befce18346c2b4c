package conformance

import (
	"context"
	"errors"
	"os"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestResponderEvents(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureConnect)
	if isRXE(dev) {
		need.ConnectX.Skip(t, "rxe's responder raises none of these events")
	}
	l := newLink(t, dev, uverbs.QPConfig{})
	write := uverbs.SendWR{Op: uverbs.OpWrite, Local: l.a.MR.Slice(0, 8), Remote: l.b.MR.Remote()}
	badKey := write
	badKey.Remote.Key ^= 1
	for _, c := range []struct {
		event  uverbs.EventType
		access uverbs.Access
		wr     uverbs.SendWR
		words  string
	}{{uverbs.EventQPAccessError, 0, badKey, "wrong key"}, {uverbs.EventQPRequestError, uverbs.NoAccess, write, "invalid request"}} {
		t.Run(c.event.String(), func(t *testing.T) {
			l.reconnect(t, uverbs.ConnectOptions{Access: c.access})
			l.b.Recv(t, uverbs.RecvWR{ID: 1})
			equal(t, "a failure", hasFailed(l.b.QP), false)
			l.a.Send(t, c.wr)
			expectEvent(t, dev, uverbs.Event{Type: c.event, QP: l.b.QP})
			eventually(t, "the failure", func() bool { return hasFailed(l.b.QP) })
			expectError(t, l.b.QP.Err(), uverbs.StatusFlushed, c.words)
			expect(t, l.b, flushed(1, uverbs.OpRecv))
			equal(t, "the state", stateOf(t, l.b.QP), uverbs.StateError)
		})
	}

	t.Run(uverbs.EventEstablished.String(), func(t *testing.T) {
		ours, theirs := steps(t, l.a, l.b, 1), steps(t, l.b, l.a, 1)
		walk(t, l.a.QP, ours)
		enter(t, l.b.QP, theirs, uverbs.StateRTR)
		l.ping(t)
		expectEvent(t, dev, uverbs.Event{Type: uverbs.EventEstablished, QP: l.b.QP})
	})
}

func TestSendQueueDrained(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureStateSQD)
	l := newLink(t, dev, uverbs.QPConfig{})
	l.ping(t)
	rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateSQD, NotifyDrained: true}))
	expectEvent(t, dev, uverbs.Event{Type: uverbs.EventSendQueueDrained, QP: l.a.QP})
	if attr := rdmatest.Must(l.a.QP.Query())(t); attr.State != uverbs.StateSQD || attr.Draining {
		t.Fatalf("the drained QP has %+v", attr)
	}
	// On rxe any change within this state starts the draining anew.
	rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{Retries: new(3)}))
	equal(t, "Retries", rdmatest.Must(l.a.QP.Query())(t).Retries, 3)
	awaitDrained(t, l.a.QP)
	(&link{a: l.b, b: l.a}).ping(t)
	rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateRTS}))
	l.ping(t)
}

// overrun returns a side whose CQ has been given more completions than it holds, and
// an idle QP whose receives complete there.
func overrun(t *testing.T, dev *uverbs.Device) (s, bystander loop) {
	t.Helper()
	needs(t, dev, uverbs.FeatureOverrun)
	cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 4}))(t)
	s = loopback(t, newSide(t, dev, uverbs.QPConfig{}), uverbs.QPConfig{SendCQ: cq})
	bystander = loopback(t, s.Side, uverbs.QPConfig{SendCQ: rdmatest.Must(dev.NewCQ(uverbs.CQConfig{}))(t), RecvCQ: cq})
	s.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWrite}}, cq.Depth()+2)...)
	return s, bystander
}

func TestOverrun(t *testing.T) {
	dev := rdmatest.Open(t)
	s, idle := overrun(t, dev)
	cq, bystander := s.CQ, idle.QP
	expectEvent(t, dev, uverbs.Event{Type: uverbs.EventCQError, CQ: cq})
	wcs := make([]uverbs.Completion, 64)
	expectError(t, errorOf(cq.Poll(wcs)), uverbs.ErrOverrun)
	expectError(t, errorOf(cq.Wait(rdmatest.Context(t), wcs)), uverbs.ErrOverrun)
	if dev.Supports(uverbs.FeatureResize) {
		expectError(t, cq.Resize(1024), uverbs.ErrOverrun)
	}
	expectError(t, errorOf(s.PD.NewQP(uverbs.QPConfig{SendCQ: cq})), uverbs.ErrOverrun)
	for range 2 {
		equal(t, "the bystander's failure", hasFailed(bystander), true)
		expectError(t, bystander.Err(), uverbs.ErrOverrun)
		expectError(t, errorOf(bystander.PostSend(uverbs.SendWR{Op: uverbs.OpWrite})), uverbs.ErrOverrun)
		expectError(t, errorOf(bystander.PostRecv(uverbs.RecvWR{})), uverbs.ErrOverrun)
		if dev.Supports(uverbs.FeatureConnect) {
			rdmatest.Check(t, bystander.Reset())
		}
	}
}

func hasFailed(qp *uverbs.QP) bool {
	select {
	case <-qp.Failed():
		return true
	default:
		return false
	}
}

func TestEventsOfClosedObjects(t *testing.T) {
	dev := rdmatest.Open(t)
	gone, bystander := overrun(t, dev)
	eventually(t, "the overrun", func() bool { return errorOf(gone.CQ.Poll(nil)) != nil })
	rdmatest.Check(t, errors.Join(gone.QP.Close(), gone.far.QP.Close(), bystander.QP.Close(), bystander.far.QP.Close()))
	rdmatest.Check(t, gone.CQ.Close())

	result := asleep(rdmatest.Context(t), t, func(ctx context.Context) error {
		for {
			event, err := dev.NextEvent(ctx)
			if err != nil || event.Port == 0 {
				return err
			}
		}
	})
	rdmatest.Check(t, dev.Close())
	expectError(t, <-result, os.ErrClosed)
}

// A send that is never acknowledged keeps a QP draining.
func TestWhileDraining(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureStateSQD)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{})
	// The peer answers to a third QP, so it receives the send and its acknowledgement goes astray.
	stray := rdmatest.Must(a.QP.Endpoint())(t)
	stray.QP = newSide(t, dev, uverbs.QPConfig{}).QP.Number()
	rdmatest.Check(t, b.QP.Connect(stray))
	rdmatest.Check(t, a.QP.ConnectWithOptions(rdmatest.Must(b.QP.Endpoint())(t), uverbs.ConnectOptions{AckTimeout: uverbs.Forever}))
	b.Recv(t, uverbs.RecvWR{})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
	b.Succeed(t)
	rdmatest.Check(t, a.QP.Modify(uverbs.QPChange{State: uverbs.StateSQD}))
	expectError(t, a.QP.Modify(uverbs.QPChange{State: uverbs.StateRTS}), uverbs.ErrState, "still draining")
	rdmatest.Check(t, a.QP.Reset())
}
