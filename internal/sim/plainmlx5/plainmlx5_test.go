//go:build linux

package plainmlx5_test

import (
	"bytes"
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
	"github.com/goverbs/goverbs/mmio"
	_ "github.com/goverbs/goverbs/provider/mlx5"
	"github.com/goverbs/goverbs/uverbs"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, config uverbs.CQConfig) (*uverbs.QP, *uverbs.CQ, *plainmlx5.QP) {
	t.Helper()
	if !mmio.Supported() {
		need.Architecture.Skip(t, "this one has no mlx5 provider")
	}
	plain := plainmlx5.New()
	defer plain.Close()
	dev := must(uverbs.Open(plain.Name()))
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	cq := must(dev.NewCQ(config))
	qp := must(must(dev.NewPD()).NewQP(uverbs.QPConfig{SendCQ: cq, SendDepth: 4, MaxInline: 150}))
	if err := qp.Connect(must(qp.Endpoint())); err != nil {
		t.Fatal(err)
	}
	return qp, cq, plain.QP(uint32(qp.Number()))
}

// This device is not a simulation, so the provider takes it for hardware.
func TestArchitectureWithoutBarriers(t *testing.T) {
	if mmio.Supported() {
		need.NoBarriers.Skip(t)
	}
	plain := plainmlx5.New()
	defer plain.Close()
	if _, err := uverbs.Open(plain.Name()); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), runtime.GOARCH) {
		t.Errorf("got error %v, want ErrUnsupported for %s", err, runtime.GOARCH)
	}
}

// Entries of three blocks straddle the end of the send ring, and the CQ laps too.
func TestSendsWrap(t *testing.T) {
	for _, wide := range []bool{false, true} {
		qp, cq, adapter := connect(t, uverbs.CQConfig{Depth: 4, WideEntries: wide})
		for id := range uint64(40) {
			message := bytes.Repeat([]byte{byte(id + 1)}, 150)
			must(qp.PostSend(uverbs.SendWR{ID: id, Op: uverbs.OpSend, Inline: message}))
			send, ok := adapter.TakeSend()
			if !ok || !send.Signaled || !bytes.Contains(send.Entry, message) {
				t.Fatalf("send %d is %+v", id, send)
			}
			if err := adapter.CompleteSend(send, plainmlx5.Success); err != nil {
				t.Fatal(err)
			}
			var wcs [2]uverbs.Completion
			if n := must(cq.Poll(wcs[:])); n != 1 || wcs[0].ID != id || wcs[0].Err() != nil {
				t.Fatalf("send %d completed as %+v", id, wcs[:n])
			}
		}
	}
}

func TestReceivesFailAndOverrun(t *testing.T) {
	qp, cq, adapter := connect(t, uverbs.CQConfig{Depth: 1})
	must(qp.PostRecv(uverbs.RecvWR{ID: 1}, uverbs.RecvWR{ID: 2}, uverbs.RecvWR{ID: 3}))
	for _, want := range []error{nil, nil, plainmlx5.ErrOverrun} {
		recv, ok := adapter.TakeRecv()
		if err := adapter.CompleteRecv(recv, 0, plainmlx5.Flushed); !ok || !errors.Is(err, want) {
			t.Fatalf("found a receive: %t; completing it gave %v, want %v", ok, err, want)
		}
	}
	if err := adapter.RecvCQ.Notify(); err != nil {
		t.Fatal(err)
	}
	var wcs [3]uverbs.Completion
	if n := must(cq.Wait(t.Context(), wcs[:])); n != 2 || wcs[1].ID != 2 || wcs[1].Status != uverbs.StatusFlushed {
		t.Errorf("the completions are %+v", wcs[:n])
	}
}
