//go:build linux

package safety_test

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"testing"
	"weak"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const messageSize = 8 << 10

// loan is a region whose release can be seen in the process's pinned memory.
type loan struct {
	*uverbs.MR
	pinnedWith int
}

func newLoan(t *testing.T, pd *uverbs.PD) loan {
	t.Helper()
	access := uverbs.LocalWrite
	if pd.Device().Supports(uverbs.FeatureWindowType2) {
		access |= uverbs.WindowBind
	}
	mr := must(pd.AllocWithOptions(messageSize, access, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(t)
	rdmatest.Fill(mr.Bytes(), 1)
	return loan{mr, pinnedKiB(t)}
}

func (l loan) all() uverbs.Slice { return l.Slice(0, messageSize) }

func (l loan) wantHeldBy(t *testing.T, user string) {
	t.Helper()
	wantError(t, l.Close(), uverbs.ErrInUse, user)
	if got := pinnedKiB(t); got != l.pinnedWith {
		t.Fatalf("%d KiB are pinned after a refused Close, want %d", got, l.pinnedWith)
	}
}

// awaitRelease makes no call on the region, as after a deferred Close.
func (l loan) awaitRelease(t *testing.T) {
	t.Helper()
	eventually(t, "the region's release", func() bool { return pinnedKiB(t) < l.pinnedWith && !isMapped(t, l.Remote().Addr) })
}

func nameOf(qp *uverbs.QP) string { return fmt.Sprint("QP ", qp.Number()) }

// receiveLater returns a function that posts a receive, and waits for its message. On
// iWARP, where a send would not wait, the receive is posted now.
func receiveLater(t *testing.T, b *rdmatest.Side) (receive func() []byte) {
	post := func() { b.Recv(t, uverbs.RecvWR{Local: b.MR.All()}) }
	if isIWARP(b) {
		post()
		post = func() {}
	}
	return func() []byte {
		t.Helper()
		post()
		return b.MR.Bytes()[:b.Succeed(t).Len]
	}
}

func TestRegionOutlivesCloseUntilItsSendCompletes(t *testing.T) {
	for _, place := range []string{"Local", "SGL", "Send"} {
		t.Run(place, func(t *testing.T) {
			a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
			l, receive := newLoan(t, a.PD), receiveLater(t, b)
			wr, skip := uverbs.SendWR{Op: uverbs.OpSend, Local: l.all(), To: a.Peer}, 0
			if place == "SGL" {
				skip = 8
				wr.Local, wr.SGL = a.MR.Slice(0, skip), []uverbs.Slice{l.all()}
			}
			if place == "Send" {
				rdmatest.Needs(t, a.PD.Device(), uverbs.FeatureRC)
				check(t, a.QP.Send(0, wr.Local))
			} else {
				a.Send(t, wr)
			}
			l.wantHeldBy(t, nameOf(a.QP))
			wantError(t, errorOf(a.QP.PostSend(wr)), os.ErrClosed)

			wantBytes(t, "message", receive()[skip:], pattern(messageSize, 1))
			// The peer has it all, yet an acknowledgement could have been lost.
			l.wantHeldBy(t, nameOf(a.QP))
			a.Succeed(t)
			l.awaitRelease(t)
			check(t, l.Close())
		})
	}
}

func TestRegionOutlivesCloseUntilItsLastReceiveCompletes(t *testing.T) {
	for _, queue := range []string{"QP", "SRQ"} {
		t.Run(queue, func(t *testing.T) {
			dev := rdmatest.Open(t)
			a, pd, cq := newSide(t, dev, uverbs.QPConfig{}), must(dev.NewPD())(t), must(dev.NewCQ(uverbs.CQConfig{}))(t)
			config := uverbs.QPConfig{Type: a.QP.Config().Type, RecvCQ: cq}
			if queue == "SRQ" {
				rdmatest.Needs(t, dev, uverbs.FeatureSRQ)
				config.SRQ = must(pd.NewSRQ(uverbs.SRQConfig{}))(t)
			}
			qp := must(pd.NewQP(config))(t)
			join(t, a, &rdmatest.Side{PD: pd, QP: qp})
			post := qp.PostRecv
			if queue == "SRQ" {
				post = config.SRQ.PostRecv
			}
			l := newLoan(t, pd)
			must(post(uverbs.RecvWR{Local: l.all()}, uverbs.RecvWR{Local: l.all()}))(t)
			for range 2 {
				l.wantHeldBy(t, queue)
				a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: a.MR.Slice(0, messageSize)})
				a.Succeed(t)
				check(t, rdmatest.Await(t, cq, 1)[0].Err())
			}
			l.awaitRelease(t)
		})
	}
}

func TestWhatLetsGoOfASilentSend(t *testing.T) {
	for name, letGo := range map[string]func(t *testing.T, a, b *rdmatest.Side, receive func() []byte){
		"a later completion": func(t *testing.T, a, b *rdmatest.Side, receive func() []byte) {
			rdmatest.Needs(t, a.PD.Device(), uverbs.FeatureRC) // On SRD it says nothing of others.
			receive()
			a.Send(t, leastWrite(a, b, 0, 0))
			a.Succeed(t)
		},
		"Drain": func(t *testing.T, a, _ *rdmatest.Side, receive func() []byte) {
			receive()
			check(t, a.QP.Drain(rdmatest.Context(t)))
			wantNoCompletion(t, a.CQ)
		},
		"a flush": func(t *testing.T, a, _ *rdmatest.Side, _ func() []byte) {
			notOnIWARP(t, a)
			check(t, a.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
			wantError(t, rdmatest.Await(t, a.CQ, 1)[0].Err(), uverbs.StatusFlushed)
		},
		"Reset": func(t *testing.T, a, _ *rdmatest.Side, _ func() []byte) {
			notOnIWARP(t, a)
			check(t, a.QP.Reset())
		},
		"Close": func(t *testing.T, a, _ *rdmatest.Side, _ func() []byte) { check(t, a.QP.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
			l, receive := newLoan(t, a.PD), receiveLater(t, b)
			a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Local: l.all()})
			l.wantHeldBy(t, nameOf(a.QP))
			letGo(t, a, b, receive)
			l.awaitRelease(t)
		})
	}
}

func TestBoundWindowHoldsItsRegion(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t, uverbs.FeatureWindowType2), uverbs.QPConfig{Windows: true})
	l, window := newLoan(t, a.PD), must(a.PD.NewMW(uverbs.WindowType2))(t)
	remote := must(a.QP.Bind(uverbs.BindWR{Window: window, Slice: l.all(), Access: uverbs.RemoteRead}))(t)
	a.Succeed(t)
	l.wantHeldBy(t, "window")
	b.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: b.MR.Slice(0, messageSize), Remote: remote})
	b.Succeed(t)
	wantBytes(t, "read", b.MR.Bytes()[:messageSize], pattern(messageSize, 1))
	check(t, window.Close())
	l.awaitRelease(t)
}

func TestDrainWaitsAndKeepsCompletionsInOrder(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	notOnIWARP(t, a)
	const visible = 40
	for id := range uint64(visible) {
		a.Send(t, leastWrite(a, b, id, 0), leastWrite(a, b, 999, uverbs.Unsignaled))
	}
	last := must(a.PD.Register(pattern(messageSize, 2), 0))(t)
	a.Send(t, uverbs.SendWR{ID: 999, Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Local: last.Slice(0, messageSize)})

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, a.QP.Drain(ctx), context.Canceled)
	drained := inBackground(t, func() error { return a.QP.Drain(t.Context()) })
	awaitSleepers(t, 1, "(*QP).Drain")
	b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, messageSize)})
	check(t, drained())
	clear(last.Bytes())
	check(t, last.Close())
	wantBytes(t, "message", b.MR.Bytes()[:b.Succeed(t).Len], pattern(messageSize, 2))

	a.Send(t, leastWrite(a, b, visible, 0))
	wantSuccesses(t, a, visible+1)
}

func TestAddressHandleClosedStraightAfterPosting(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.UD})
	const rounds, burst = 5, 32
	for range rounds {
		wrs, to := make([]uverbs.SendWR, burst), a.To(t, b)
		for i := range wrs {
			b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, 1024)})
			wrs[i] = uverbs.SendWR{Op: uverbs.OpSend, Local: a.MR.Slice(0, 512), To: to}
		}
		a.Send(t, wrs...)
		check(t, to.AH.Close())
		for range burst {
			a.Succeed(t)
			b.Succeed(t)
		}
	}
	// A handle that was never released would keep the PD in use.
	check(t, a.QP.Close())
	check(t, a.MR.Close())
	eventually(t, "the handles' release", func() bool { return a.PD.Close() == nil })
}

// rxe looks a handle up only when it sends, which a QP in StateSQD puts off.
func TestAddressHandleClosedBeforeTheDeviceReadsIt(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t, uverbs.FeatureStateSQD), uverbs.QPConfig{Type: uverbs.UD})
	to := a.To(t, b)
	b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, 1024)})
	check(t, a.QP.Modify(uverbs.QPChange{State: uverbs.StateSQD}))
	eventually(t, "the end of draining", func() bool { return !rdmatest.Must(a.QP.Query())(t).Draining })
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("late"), To: to})
	check(t, to.AH.Close())
	check(t, a.QP.Modify(uverbs.QPChange{State: uverbs.StateRTS}))
	a.Succeed(t)
	wantBytes(t, "datagram", b.MR.Bytes()[uverbs.GRHLen:b.Succeed(t).Len], []byte("late"))
}

func TestCancelledWaitReleasesNothing(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	notOnIWARP(t, a)
	l, receive := newLoan(t, a.PD), receiveLater(t, b)
	a.Send(t, uverbs.SendWR{ID: 7, Op: uverbs.OpSend, Local: l.all()})
	ctx, cancel := context.WithCancel(t.Context())
	waited := inBackground(t, func() error { return waitOne(ctx, a.CQ) })
	awaitSleepers(t, 1, "(*CQ).Wait")
	cancel()
	wantError(t, waited(), context.Canceled)

	l.wantHeldBy(t, nameOf(a.QP))
	wantBytes(t, "message", receive(), pattern(messageSize, 1))
	if wc := a.Succeed(t); wc.ID != 7 {
		t.Errorf("got %+v, want ID 7", wc)
	}
	l.awaitRelease(t)
}

// collect frees all that it can, returns the pages to the kernel, and fills
// whatever was freed with something else.
func collect(size int) {
	for range 3 {
		debug.FreeOSMemory()
		for range 16 {
			litter = pattern(size, 0xff)
		}
	}
}

var litter []byte

func TestDroppingEveryReferenceReleasesNothing(t *testing.T) {
	b := newSide(t, rdmatest.Open(t), uverbs.QPConfig{})
	var receive func() []byte
	length := min(rdmatest.RegionSize, int(must(b.PD.Device().Port(1))(t).MaxMessage))
	forgotten, memory := func() (weak.Pointer[uverbs.Device], weak.Pointer[byte]) {
		dev := must(uverbs.Open(b.PD.Device().Name()))(t)
		a := newSide(t, dev, uverbs.QPConfig{})
		join(t, a, b)
		receive = receiveLater(t, b)
		message := pattern(rdmatest.RegionSize, 3)
		mr := must(a.PD.Register(message, 0))(t)
		a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: mr.Slice(0, length)})
		return weak.Make(dev), weak.Make(&message[0])
	}()
	collect(rdmatest.RegionSize)
	dev := forgotten.Value()
	if dev == nil {
		t.Fatal("an open device was collected")
	}
	defer dev.Close()
	if memory.Value() == nil {
		t.Error("the memory of an outstanding send was collected")
	}
	wantBytes(t, "message", receive(), pattern(length, 3))
}

func TestClosedObjectsAreCollected(t *testing.T) {
	dev := must(uverbs.Open(rdmatest.Open(t).Name()))(t)
	a, b := newPair(t, dev, uverbs.QPConfig{})
	exchange(t, a, b, 1)
	device, memory := weak.Make(dev), weak.Make(&a.MR.Bytes()[0])
	check(t, dev.Close())
	eventually(t, "the collector", func() bool {
		liveHeap()
		return device.Value() == nil && memory.Value() == nil
	})
}
