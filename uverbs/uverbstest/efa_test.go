package uverbstest_test

import (
	"errors"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/mmio"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// overSRD returns two EFAs, each of which knows the other.
func overSRD(t *testing.T) (a, b host) {
	t.Helper()
	if !mmio.Supported() {
		need.Architecture.Skip(t, "the EFA provider refuses this one")
	}
	fabric, config := newFabric(t, uverbstest.Config{EFA: true}), uverbs.QPConfig{Type: uverbs.SRD}
	a, b = newHost(t, fabric, config), newHost(t, fabric, config)
	rdmatest.Connect(t, a.QP, b.QP, uverbs.ConnectOptions{})
	a.peer, b.peer = a.To(t, b.Side), b.To(t, a.Side)
	return a, b
}

func (h host) writeWord(t *testing.T, to host) {
	t.Helper()
	h.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: h.MR.Slice(0, wordSize), Remote: to.MR.Remote(), To: h.peer})
}

// lingerers is enough requests for some to be among those that stay behind.
const lingerers = 40

func TestSRDKeepsNoOrder(t *testing.T) {
	for name, batch := range map[string]int{"in one post": lingerers, "in a post each": 1} {
		t.Run(name, func(t *testing.T) {
			// The clock stands still while we post, so what lingers is overtaken.
			synctest.Test(t, func(t *testing.T) {
				a, b := overSRD(t)
				var sends []uverbs.SendWR
				var posted, completed, arrived []uint64
				for id := range uint64(lingerers) {
					b.Recv(t, uverbs.RecvWR{Local: b.MR.All()})
					sends, posted = append(sends, uverbs.SendWR{ID: id, Op: uverbs.OpSendImm, Imm: uint32(id), To: a.peer}), append(posted, id)
				}
				for wrs := range slices.Chunk(sends, batch) {
					a.Send(t, wrs...)
				}
				for range posted {
					completed, arrived = append(completed, a.Succeed(t).ID), append(arrived, uint64(b.Succeed(t).Imm))
				}
				for _, order := range [][]uint64{completed, arrived} {
					if slices.IsSorted(order) || !slices.Equal(slices.Sorted(slices.Values(order)), posted) {
						t.Errorf("got %v, want each request once, and not in order", order)
					}
				}
			})
		})
	}
}

func TestEFACutOff(t *testing.T) {
	for name, set := range map[string]func(*uverbstest.Adapter, bool){
		"link": (*uverbstest.Adapter).SetLink, "reachable": (*uverbstest.Adapter).SetReachable,
	} {
		t.Run(name, func(t *testing.T) {
			a, b := overSRD(t)
			for range lingerers {
				a.writeWord(t, b)
				set(b.Adapter, false)
				a.expectStatus(t, uverbs.StatusSuccess)
				a.writeWord(t, b)
				a.expectStatus(t, uverbs.StatusResponseTimeout)
				b.expectPort(t, uverbs.PortActive)
				set(b.Adapter, true)
			}
		})
	}
	a, b := overSRD(t)
	b.SetLink(false)
	b.SetReachable(true)
	a.writeWord(t, b)
	a.expectStatus(t, uverbs.StatusResponseTimeout)
}

func TestEFAHoldsCompletions(t *testing.T) {
	a, b := overSRD(t)
	first, second := a.HoldCompletions(), a.HoldCompletions()
	b.Recv(t, uverbs.RecvWR{Local: b.MR.All()})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("held"), To: a.peer})
	b.Succeed(t)
	b.expectText(t, "held")
	first()
	a.expectNothing(t)
	second()
	a.Succeed(t)

	// What was held for a QP must not pass for the completion of its next request.
	release := a.HoldCompletions()
	a.writeWord(t, b)
	a.SetLink(true) // lets it run
	rdmatest.Check(t, errors.Join(a.QP.Reset(), a.QP.Activate()))
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, To: a.peer})
	release()
	a.expectNothing(t)
}

func TestEFAReordersBytes(t *testing.T) {
	a, b := overSRD(t)
	b.SetReordering(true)
	if !sawEndFirst(t, a, b, untilSeen) {
		t.Error("with reordering, the end never came first")
	}
	b.SetReordering(false)
	if sawEndFirst(t, a, b, 50) {
		t.Error("without reordering, the end came first")
	}
}

func TestEFARemoved(t *testing.T) {
	a, b := overSRD(t)
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, To: a.peer}) // waits for a receive
	b.Remove()
	a.expectStatus(t, uverbs.StatusResponseTimeout)
	b.expectEvent(t, uverbs.Event{Type: uverbs.EventDeviceFatal})
	if err := b.QP.Recv(0, b.MR.All()); !errors.Is(err, uverbs.ErrDeviceRemoved) {
		t.Errorf("a post gave %v", err)
	}
}

func TestEFAIdles(t *testing.T) {
	runtime.GC() // The first one starts goroutines.
	synctest.Test(t, func(t *testing.T) {
		a, b := overSRD(t)
		a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, To: a.peer})
		time.Sleep(time.Second)
		before := goroutinesCreated()
		time.Sleep(time.Hour)
		if woken := goroutinesCreated() - before; woken != 0 {
			t.Errorf("%d wake-ups", woken)
		}
		b.Recv(t, uverbs.RecvWR{Local: b.MR.All()})
		a.Succeed(t)
	})
}

func TestEFARefusals(t *testing.T) {
	a, b := overSRD(t)
	address := b.Addr().String() + ":7471"
	for _, err := range []error{errorOf(rdmanet.Listen(address)), errorOf(rdmanet.Dial(rdmatest.Context(t), address))} {
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "EFA") {
			t.Errorf("a connection gave %v", err)
		}
	}
	nobody := uverbs.Endpoint{GID: rdmatest.Must(uverbs.ParseGID("fe80::99"))(t)}
	if err := errorOf(a.PD.NewAH(nobody.Path())); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("a handle for nobody gave %v", err)
	}
	defer func() {
		if recover() == nil {
			t.Error("a fabric is both InfiniBand and EFA")
		}
	}()
	uverbstest.NewFabric(uverbstest.Config{InfiniBand: true, EFA: true})
}
