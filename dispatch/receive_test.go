package dispatch_test

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/goverbs/goverbs/dispatch"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func say(text string, to uverbs.Destination) uverbs.SendWR {
	return uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte(text), To: to}
}

func TestHandlerAnswersMoreMessagesThanItHasBuffers(t *testing.T) {
	ctx, dev := rdmatest.Context(t), rdmatest.Open(t)
	for name, transport := range map[string]uverbs.QPType{"RC": uverbs.RC, "UD": uverbs.UD, "SRQ": uverbs.RC} {
		t.Run(name, func(t *testing.T) {
			h, config := newHost(t, dev, uverbs.CQConfig{}), uverbs.QPConfig{Type: transport}
			echo := func(m dispatch.Message) (err error) {
				var to uverbs.Destination
				if m.Header != nil && transport == uverbs.UD {
					if to, err = m.Queue.QP().ReplyTo(m.Completion, m.Header); err != nil {
						return err
					}
				}
				return m.Queue.Do(ctx, say(string(m.Data)+"!", to))
			}
			buffers := h.mr.Split(100)
			if name == "SRQ" {
				rdmatest.Needs(t, dev, uverbs.FeatureSRQ)
				config.SRQ = must(h.pd.NewSRQ(uverbs.SRQConfig{}))(t)
				check(t, h.ReceiveShared(config.SRQ, buffers[:2], echo))
				wantError(t, h.ReceiveShared(config.SRQ, buffers[:2], echo), syscall.EINVAL, "already")
			}
			for i := range 2 {
				q, peer := h.connect(t, config)
				if err := q.Receive(buffers[2*i+2:][:2], echo); name == "SRQ" {
					wantError(t, err, syscall.EINVAL, "ReceiveShared")
				} else {
					check(t, err)
				}
				to, header := uverbs.Destination{}, 0
				if transport == uverbs.UD {
					to, header = peer.To(t, &rdmatest.Side{QP: q.QP()}), uverbs.GRHLen
				}
				for j := range 7 {
					text := fmt.Sprint("message ", j)
					peer.Recv(t, uverbs.RecvWR{Local: peer.MR.All()})
					peer.Send(t, say(text, to))
					for _, wc := range rdmatest.Await(t, peer.CQ, 2) {
						check(t, wc.Err())
						if wc.Op == uverbs.OpRecv && string(peer.MR.Bytes()[header:wc.Len]) != text+"!" {
							t.Fatalf("%q was answered with %q", text, peer.MR.Bytes()[header:wc.Len])
						}
					}
				}
			}
			check(t, h.Close())
			check(t, h.mr.Close())
		})
	}
}

func TestBlockedHandlerHoldsUpOnlyItsQueue(t *testing.T) {
	h := newHost(t, rdmatest.Open(t), uverbs.CQConfig{})
	blocked, first := h.connect(t, uverbs.QPConfig{})
	free, second := h.connect(t, uverbs.QPConfig{})
	slow, quick := make(chan string), make(chan dispatch.Message, 1)
	check(t, blocked.Receive(h.mr.Split(100)[:3], func(m dispatch.Message) error { slow <- string(m.Data); return nil }))
	check(t, free.Receive(h.mr.Split(100)[3:4], func(m dispatch.Message) error { quick <- m; return nil }))
	for _, text := range []string{"a", "b", "c"} {
		first.Send(t, say(text, uverbs.Destination{}))
		first.Succeed(t)
	}
	second.Send(t, uverbs.SendWR{Op: uverbs.OpWriteImm, Imm: 7, Local: second.MR.Slice(0, 500), Remote: h.mr.Slice(1000, 1500).Remote()})
	if m := receive(t, quick); m.Completion.Imm != 7 || m.Completion.Len != 500 || m.Data != nil || m.Queue != free {
		t.Errorf("a write with immediate gave %+v", m)
	}

	// The peer was told that these arrived, so closing must not lose them.
	closed := inBackground(blocked.Close)
	receive(t, blocked.QP().Failed())
	if got := receive(t, slow) + receive(t, slow) + receive(t, slow); got != "abc" {
		t.Errorf("the handler got %q", got)
	}
	check(t, receive(t, closed))
}

func TestHandlerErrorFailsTheQP(t *testing.T) {
	h := newHost(t, rdmatest.Open(t), uverbs.CQConfig{})
	q, peer := h.connect(t, uverbs.QPConfig{})
	rude, calls, sent := errors.New("rude"), 0, make(chan struct{})
	check(t, q.Receive(h.mr.Split(100)[:2], func(dispatch.Message) error { <-sent; calls++; return rude }))
	peer.Send(t, send, send)
	rdmatest.Await(t, peer.CQ, 2)
	close(sent)
	receive(t, q.QP().Failed())
	wantError(t, q.Do(rdmatest.Context(t), send), rude)
	check(t, q.Close())
	if calls != 1 {
		t.Errorf("the handler had %d calls", calls)
	}
}

func TestBadBuffersAreRefused(t *testing.T) {
	h := newHost(t, rdmatest.Open(t), uverbs.CQConfig{Depth: 4})
	depth, buffers := h.RecvCQ().Depth(), h.mr.Split(64)
	got := make(chan string, 1)
	handler := func(m dispatch.Message) error { got <- string(m.Data); return nil }
	q, peer := h.connect(t, uverbs.QPConfig{RecvDepth: 2})
	foreign := peer.MR.All()
	wantError(t, q.Receive(nil, handler), syscall.EINVAL, "one buffer")
	wantError(t, q.Receive(buffers[:1], nil), syscall.EINVAL, "a handler")
	wantError(t, q.Receive(buffers[:3], handler), syscall.EINVAL, "depth of 2")
	wantIndex(t, q.Receive([]uverbs.Slice{foreign}, handler), 0)
	wantIndex(t, q.Receive([]uverbs.Slice{buffers[0], foreign}, handler), 1)
	wantError(t, q.Receive(buffers[:1], handler), syscall.EINVAL, "already")
	peer.Send(t, say("still", uverbs.Destination{}))
	if text := receive(t, got); text != "still" {
		t.Errorf("the buffer before the refused one got %q", text)
	}

	other, _ := h.connect(t, uverbs.QPConfig{RecvDepth: depth})
	wantError(t, other.Receive(buffers[1:][:depth], handler), syscall.EINVAL, "CQ's Depth")
	check(t, q.Close())
	check(t, other.Receive(buffers[1:][:depth], handler))
	check(t, h.Close())
	wantError(t, must(newHost(t, h.pd.Device(), uverbs.CQConfig{}).attach(uverbs.QPConfig{}))(t).Receive(buffers[:1], handler), syscall.EINVAL, "another PD")
	wantError(t, h.ReceiveShared(must(h.pd.NewSRQ(uverbs.SRQConfig{}))(t), buffers[:1], handler), os.ErrClosed)
}

func TestNoAllocation(t *testing.T) {
	rdmatest.NeedsKernel(t, "the simulated adapter allocates")
	// With no spin, most waits go to sleep.
	for _, config := range []uverbs.CQConfig{{}, {Spin: -1}} {
		ctx, h := rdmatest.Context(t), newHost(t, rdmatest.Open(t), config)
		a, b := must(h.attach(uverbs.QPConfig{SendDepth: 2}))(t), must(h.attach(uverbs.QPConfig{}))(t)
		rdmatest.Connect(t, a.QP(), b.QP(), patient)
		got := make(chan struct{}, 3)
		check(t, b.Receive(h.mr.Split(100)[:4], func(dispatch.Message) error { got <- struct{}{}; return nil }))
		rdmatest.NoAllocation(t, func() {
			var text [40]byte
			first, err := a.Submit(ctx, uverbs.SendWR{Op: uverbs.OpSend, Inline: text[:]}, send)
			check(t, err)
			check(t, a.Do(ctx, uverbs.SendWR{Op: uverbs.OpSend, SGL: []uverbs.Slice{h.mr.Slice(500, 510)}}))
			check(t, first.Wait(ctx))
			<-got
			<-got
			<-got
		})
	}
}

func TestSharedHandlerIsDoneWithAClosedQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, _ := simulate(t)
		h := newHost(t, dev, uverbs.CQConfig{})
		srq, proceed := must(h.pd.NewSRQ(uverbs.SRQConfig{}))(t), make(chan struct{})
		var closed atomic.Bool
		check(t, h.ReceiveShared(srq, h.mr.Split(100)[:3], func(dispatch.Message) error {
			<-proceed
			if closed.Load() {
				t.Error("the handler ran after Close")
			}
			return nil
		}))
		q, peer := h.connect(t, uverbs.QPConfig{SRQ: srq})
		peer.Send(t, send, send, send)
		synctest.Wait()
		result := inBackground(func() error { defer closed.Store(true); return q.Close() })
		synctest.Wait()
		close(proceed)
		check(t, <-result)
	})
}

func TestXRCMessageNeedsNoQueue(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureXRC)
	h, domain := newHost(t, dev, uverbs.CQConfig{}), must(dev.NewXRCDomain(nil))(t)
	srq, got := must(h.pd.NewSRQ(uverbs.SRQConfig{XRCDomain: domain, CQ: h.RecvCQ()}))(t), make(chan string, 1)
	check(t, h.ReceiveShared(srq, h.mr.Split(100)[:1], func(m dispatch.Message) error { got <- string(m.Data); return nil }))
	q := must(h.attach(uverbs.QPConfig{Type: uverbs.XRCSend}))(t)
	// The receiving QP lives on in its other handle, as it would in another process.
	receiver := must(h.attach(uverbs.QPConfig{Type: uverbs.XRCRecv, XRCDomain: domain}))(t)
	rdmatest.Connect(t, q.QP(), receiver.QP(), patient)
	must(h.pd.OpenQP(domain, receiver.QP().Number()))(t)
	check(t, receiver.Close())
	for _, text := range []string{"one", "two"} {
		check(t, q.Do(rdmatest.Context(t), uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte(text), SRQ: srq.Number()}))
		if received := receive(t, got); received != text {
			t.Errorf("got %q, want %q", received, text)
		}
	}
}

func TestHandlerErrorLeavesADCTargetListening(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureDC)
	h, from := newHost(t, dev, uverbs.CQConfig{}), rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.DCInitiator})
	srq, got := must(h.pd.NewSRQ(uverbs.SRQConfig{}))(t), make(chan string, 1)
	target := must(h.pd.NewQP(uverbs.QPConfig{Type: uverbs.DCTarget, SRQ: srq, SendCQ: h.SendCQ(), RecvCQ: h.RecvCQ()}))(t)
	check(t, errors.Join(from.QP.Activate(), target.Activate()))
	must(h.Attach(target))(t)
	check(t, h.ReceiveShared(srq, h.mr.Split(100)[:2], func(m dispatch.Message) error { got <- string(m.Data); return errors.New("unwelcome") }))
	to := from.To(t, &rdmatest.Side{QP: target})
	for _, text := range []string{"one", "two"} {
		from.Send(t, say(text, to))
		if received := receive(t, got); received != text {
			t.Errorf("got %q, want %q", received, text)
		}
	}
}
