package conformance

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Ending a QP that has an SRQ, or is drained, flushes its requests.
func TestTeardownOnSharedCQ(t *testing.T) {
	const sends = 60
	for name, end := range map[string]func(*uverbs.QP) error{"Close": (*uverbs.QP).Close, "Reset": (*uverbs.QP).Reset} {
		for kind, feature := range map[string]uverbs.Features{"plain": 0, "SRQ": uverbs.FeatureSRQ, "SQD": uverbs.FeatureStateSQD} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				dev := rdmatest.Open(t, feature, uverbs.FeatureConnect)
				cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 4}))(t)
				bystander := loopback(t, newSide(t, dev, uverbs.QPConfig{}), uverbs.QPConfig{SendCQ: cq})
				config, depth := uverbs.QPConfig{SendCQ: cq}, cq.Depth()
				if feature == uverbs.FeatureSRQ {
					config.SRQ = rdmatest.Must(bystander.PD.NewSRQ(uverbs.SRQConfig{}))(t)
				}
				ending := loopback(t, bystander.Side, config)
				if feature == uverbs.FeatureStateSQD {
					rdmatest.Check(t, ending.QP.Modify(uverbs.QPChange{State: uverbs.StateSQD}))
					ending.Recv(t, make([]uverbs.RecvWR, 2*sends)...)
				}
				// Without a receive to take, or in a drained QP, these stay in the queue.
				ending.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpSend, Flags: uverbs.Unsignaled}}, sends)...)
				bystander.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite})
				rdmatest.Check(t, end(ending.QP))
				bystander.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpWrite})
				expect(t, bystander.Side, done(1, uverbs.OpWrite, 0), done(2, uverbs.OpWrite, 0))
				expectNothing(t, cq)
				equal(t, "the CQ's depth", cq.Depth(), depth)
			})
		}
	}
}

func TestShutdownDeliversEveryCompletion(t *testing.T) {
	const qps, depth = 10, 64
	ctx, dev := rdmatest.Context(t), rdmatest.Open(t)
	cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 2 * qps * depth}))(t)
	var sides []*rdmatest.Side
	for range qps {
		// The peer posts no receive, so all of these stay outstanding.
		a := newSide(t, dev, uverbs.QPConfig{SendCQ: cq, SendDepth: depth, RecvDepth: depth})
		rdmatest.Join(t, a, newSide(t, dev, uverbs.QPConfig{}), uverbs.ConnectOptions{AckTimeout: time.Minute, RNRTimer: 100 * time.Millisecond})
		for i := range depth {
			a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: []uverbs.SendFlags{0, uverbs.Unsignaled}[i%2], Local: a.MR.Slice(0, 8)})
			a.Recv(t, uverbs.RecvWR{Local: a.MR.Slice(8, 16)})
		}
		sides = append(sides, a)
	}

	// With nobody polling, the flushes wait, and so does Shutdown.
	short, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	equal(t, "the error", sides[0].QP.Shutdown(short), context.DeadlineExceeded)
	expectError(t, errorOf(sides[0].QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend})), uverbs.ErrState, "shut down")
	expectError(t, errorOf(sides[0].QP.PostRecv(uverbs.RecvWR{})), uverbs.ErrState, "shut down")

	var closing sync.WaitGroup
	defer closing.Wait()
	for _, a := range sides {
		closing.Go(func() {
			// Nothing is left to hold the region.
			if err := errors.Join(a.QP.Shutdown(ctx), a.MR.Close(), a.QP.Close()); err != nil {
				t.Error(err)
			}
		})
	}
	for _, wc := range rdmatest.Await(t, cq, 2*qps*depth) {
		equal(t, "the status", wc.Status, uverbs.StatusFlushed)
	}
}

func TestShutdownLastsUntilReset(t *testing.T) {
	ctx, dev := rdmatest.Context(t), rdmatest.Open(t)
	l := newLink(t, dev, uverbs.QPConfig{})
	for range 2 {
		rdmatest.Check(t, l.a.QP.Shutdown(ctx))
		expectError(t, l.a.QP.Err(), uverbs.StatusFlushed, "shut the QP down")
	}
	l.reconnect(t, uverbs.ConnectOptions{})
	l.ping(t)
	rdmatest.Check(t, l.a.QP.Close())
	expectError(t, l.a.QP.Shutdown(ctx), os.ErrClosed)
	recvCQ := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{}))(t)
	unconnected := newSide(t, dev, uverbs.QPConfig{RecvCQ: recvCQ}).QP
	rdmatest.Check(t, unconnected.Shutdown(ctx))
	expectError(t, recvCQ.Close(), uverbs.ErrInUse)
	expectError(t, unconnected.Shutdown(ctx), os.ErrClosed)
	expectError(t, newSide(t, dev, uverbs.QPConfig{SingleOwner: true}).QP.Shutdown(ctx), syscall.EINVAL, "SingleOwner")
}
