//go:build linux

package safety_test

import (
	"errors"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// everyCall has the methods that need a working object, by the names of both.
func everyCall(t *testing.T, s *rdmatest.Side, srq *uverbs.SRQ) map[string]func() error {
	dev, ctx := s.PD.Device(), rdmatest.Context(t)
	calls := map[string]func() error{
		"Device.NewPD":        func() error { return errorOf(dev.NewPD()) },
		"Device.NewCQ":        func() error { return errorOf(dev.NewCQ(uverbs.CQConfig{})) },
		"Device.NextEvent":    func() error { return errorOf(dev.NextEvent(ctx)) },
		"Device.Port":         func() error { return errorOf(dev.Port(1)) },
		"PD.Alloc":            func() error { return errorOf(s.PD.Alloc(64, 0)) },
		"PD.Register":         func() error { return errorOf(s.PD.Register(make([]byte, 64), 0)) },
		"PD.NewQP":            func() error { return errorOf(s.PD.NewQP(uverbs.QPConfig{SendCQ: s.CQ})) },
		"PD.NewSRQ":           func() error { return errorOf(s.PD.NewSRQ(uverbs.SRQConfig{})) },
		"PD.NewAH":            func() error { return errorOf(s.PD.NewAH(uverbs.Path{})) },
		"PD.NewMW":            func() error { return errorOf(s.PD.NewMW(uverbs.WindowType2)) },
		"CQ.Poll":             func() error { return errorOf(s.CQ.Poll(make([]uverbs.Completion, 1))) },
		"CQ.Wait":             func() error { return waitOne(ctx, s.CQ) },
		"CQ.Resize":           func() error { return s.CQ.Resize(1024) },
		"QP.PostSend":         func() error { return errorOf(s.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend})) },
		"QP.PostRecv":         func() error { return errorOf(s.QP.PostRecv(uverbs.RecvWR{})) },
		"QP.Send":             func() error { return s.QP.Send(0, s.MR.Slice(0, 8)) },
		"QP.SendInline":       func() error { return s.QP.SendInline(0, []byte{1}) },
		"QP.Recv":             func() error { return s.QP.Recv(0, s.MR.Slice(0, 8)) },
		"QP.Bind":             func() error { return errorOf(s.QP.Bind(uverbs.BindWR{})) },
		"QP.Drain":            func() error { return s.QP.Drain(ctx) },
		"QP.WaitRoom":         func() error { return s.QP.WaitRoom(ctx) },
		"QP.Endpoint":         func() error { return errorOf(s.QP.Endpoint()) },
		"QP.Connect":          func() error { return s.QP.Connect(uverbs.Endpoint{}) },
		"QP.Modify":           func() error { return s.QP.Modify(uverbs.QPChange{State: uverbs.StateError}) },
		"QP.Query":            func() error { return errorOf(s.QP.Query()) },
		"QP.Shutdown":         func() error { return s.QP.Shutdown(ctx) },
		"QP.NewFlow":          func() error { return errorOf(s.QP.NewFlow(uverbs.FlowRule{})) },
		"CQ.Moderate":         func() error { return s.CQ.Moderate(0, 0) },
		"PD.RegisterImplicit": func() error { return errorOf(s.PD.RegisterImplicit(0)) },
		"MR.Reregister":       func() error { return errorOf(s.MR.Reregister(uverbs.MRChange{})) },
		"MR.Prefetch":         func() error { return s.MR.All().Prefetch(uverbs.PrefetchRead) },
		"Device.NewXRCDomain": func() error { return errorOf(dev.NewXRCDomain(nil)) },
		"QP.Reset":            s.QP.Reset,
	}
	if srq != nil {
		calls["SRQ.PostRecv"] = func() error { return errorOf(srq.PostRecv(uverbs.RecvWR{})) }
		calls["SRQ.SetLimit"] = func() error { return srq.SetLimit(1) }
	}
	return calls
}

func TestUseAfterClose(t *testing.T) {
	for _, owner := range []string{"locked", "SingleOwner"} {
		for _, how := range []string{"one by one", "with the device"} {
			t.Run(owner+", "+how, func(t *testing.T) {
				dev, single := rdmatest.Open(t), owner == "SingleOwner"
				s, _ := newPair(t, dev, uverbs.QPConfig{SingleOwner: single})
				closers := []io.Closer{s.QP, s.MR, s.CQ, s.PD}
				if isSRD(s) {
					closers = slices.Insert(closers, 1, io.Closer(s.Peer.AH))
				}
				var srq *uverbs.SRQ
				if dev.Supports(uverbs.FeatureSRQ) {
					srq = must(s.PD.NewSRQ(uverbs.SRQConfig{SingleOwner: single}))(t)
					closers = slices.Insert(closers, 1, io.Closer(srq))
				}
				if how == "with the device" {
					check(t, dev.Close())
				}
				for _, c := range append(closers, closers...) {
					check(t, c.Close())
				}
				if how == "one by one" {
					// The kernel gives these the handles of the closed ones.
					a, b := newPair(t, dev, uverbs.QPConfig{})
					defer exchange(t, a, b, 1)
				}
				for name, call := range everyCall(t, s, srq) {
					if how == "one by one" && strings.HasPrefix(name, "Device.") {
						continue
					}
					if err := call(); !errors.Is(err, os.ErrClosed) {
						t.Errorf("%s: got %v, want %v", name, err, os.ErrClosed)
					}
				}
			})
		}
	}
}

func TestRequestsRefuseWhatIsClosed(t *testing.T) {
	dev := rdmatest.Open(t)
	windows := dev.Supports(uverbs.FeatureWindowType2)
	a, b := newPair(t, dev, uverbs.QPConfig{Windows: windows})
	l := newLoan(t, a.PD)
	check(t, l.Close())
	wantError(t, errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Local: l.all(), To: a.Peer})), os.ErrClosed)
	wantError(t, errorOf(a.QP.PostRecv(uverbs.RecvWR{SGL: []uverbs.Slice{a.MR.Slice(0, 8), l.all()}})), os.ErrClosed)
	if windows {
		open, closed := must(a.PD.NewMW(uverbs.WindowType2))(t), must(a.PD.NewMW(uverbs.WindowType2))(t)
		check(t, closed.Close())
		wantError(t, errorOf(a.QP.Bind(uverbs.BindWR{Window: open, Slice: l.all(), Access: readWrite})), os.ErrClosed)
		wantError(t, errorOf(a.QP.Bind(uverbs.BindWR{Window: closed, Slice: a.MR.Slice(0, 8), Access: readWrite})), os.ErrClosed)
	}
	exchange(t, a, b, 1)

	t.Run("address handle", func(t *testing.T) {
		a, b := newPair(t, dev, uverbs.QPConfig{Type: uverbs.UD})
		to := a.To(t, b)
		check(t, to.AH.Close())
		wantError(t, errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, To: to})), os.ErrClosed)
	})
}

func TestCloseWakesSleepers(t *testing.T) {
	dev := rdmatest.Open(t)
	a, _ := newPair(t, dev, uverbs.QPConfig{})
	sleepers := []struct {
		method string
		call   func() error
		object io.Closer
	}{
		{"(*QP).Drain", func() error { return a.QP.Drain(t.Context()) }, a.QP},
		{"(*CQ).Wait", func() error { return waitOne(t.Context(), a.CQ) }, a.CQ},
		{"(*Device).NextEvent", func() error { return errorOf(dev.NextEvent(t.Context())) }, dev},
	}
	if isIWARP(a) { // No send waits there.
		check(t, a.QP.Close())
		sleepers = sleepers[1:]
	} else {
		a.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
	}
	for _, tt := range sleepers {
		result := inBackground(t, tt.call)
		awaitSleepers(t, 1, tt.method)
		check(t, tt.object.Close())
		wantError(t, result(), os.ErrClosed)
	}
}

// A ring that was unmapped under one of these goroutines would kill the process.
func TestCloseRacesTheDataPath(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	for round := range 6 {
		dev := rdmatest.Open(t)
		// The peer outlasts the device, or on SRD and iWARP its end could fail a request first.
		a, b := newSide(t, dev, uverbs.QPConfig{SendDepth: 8, RecvDepth: 8}), newSide(t, rdmatest.Open(t), smallQP)
		join(t, a, b)
		l := newLoan(t, a.PD)
		succeeded := func(wcs []uverbs.Completion, n int, err error) error {
			if n == 1 {
				return wcs[0].Err()
			}
			return err
		}
		polled, awaited := make([]uverbs.Completion, 1), make([]uverbs.Completion, 1)
		var started sync.WaitGroup
		var results []func() error
		calls := []func() error{
			func() error {
				return errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Local: l.Slice(0, 64), Remote: b.MR.Remote(), To: a.Peer}))
			},
			func() error { return errorOf(a.QP.PostRecv(uverbs.RecvWR{Local: l.all()})) },
			func() error { return a.QP.Recv(0, l.all()) },
			func() error { return a.QP.Drain(t.Context()) },
			func() error { return errorOf(a.QP.Query()) },
			func() error { n, err := a.CQ.Poll(polled); return succeeded(polled, n, err) },
			func() error { n, err := a.CQ.Wait(t.Context(), awaited); return succeeded(awaited, n, err) },
		}
		closers := []io.Closer{l, a.CQ, a.PD, a.QP, a.QP}
		if isSRD(a) {
			closers = append(closers, a.Peer.AH)
		} else {
			calls = append(calls, func() error { return a.QP.Write(0, l.Slice(0, 64), b.MR.Remote()) })
		}
		if dev.Supports(uverbs.FeatureSRQ) {
			srq := must(a.PD.NewSRQ(uverbs.SRQConfig{}))(t)
			calls = append(calls, func() error { return errorOf(srq.PostRecv(uverbs.RecvWR{Local: l.all()})) })
			closers = append(closers, srq)
		}
		for _, call := range calls {
			started.Add(1)
			results = append(results, inBackground(t, func() error {
				for started.Done(); ; runtime.Gosched() {
					if err := call(); err != nil && !errors.Is(err, uverbs.ErrQueueFull) {
						return err
					}
				}
			}))
		}
		started.Wait()

		if round%2 == 1 {
			closers = []io.Closer{dev, dev}
		}
		var closing sync.WaitGroup
		for _, c := range closers {
			closing.Go(func() {
				if err := c.Close(); err != nil && !errors.Is(err, uverbs.ErrInUse) {
					t.Error(err)
				}
			})
		}
		closing.Wait()
		for _, result := range results {
			wantError(t, result(), os.ErrClosed)
		}
		l.awaitRelease(t)
	}
}
