package dispatch_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/dispatch"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.RoCE) }

var check = rdmatest.Check

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

func errorOf[T any](_ T, err error) error { return err }

func wantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error %q lacks %q", err, word)
		}
	}
}

func wantIndex(t testing.TB, err error, index int) {
	t.Helper()
	if failure, ok := errors.AsType[*dispatch.RequestError](err); !ok || failure.Index != index {
		t.Fatalf("got error %v, want one about request %d", err, index)
	}
}

// host is a dispatcher with a region.
type host struct {
	*dispatch.Dispatcher
	pd *uverbs.PD
	mr *uverbs.MR
}

func newHost(t testing.TB, dev *uverbs.Device, config uverbs.CQConfig) *host {
	t.Helper()
	h := &host{Dispatcher: must(dispatch.New(dev, config))(t), pd: must(dev.NewPD())(t)}
	h.mr = must(h.pd.Alloc(rdmatest.RegionSize, uverbs.RemoteRead|uverbs.RemoteWrite))(t)
	t.Cleanup(func() { check(t, h.Close()) })
	return h
}

func (h *host) attach(config uverbs.QPConfig) (*dispatch.Queue, error) {
	config.SendCQ, config.RecvCQ = h.SendCQ(), h.RecvCQ()
	qp, err := h.pd.NewQP(config)
	if err != nil {
		return nil, err
	}
	return h.Attach(qp)
}

// patient keeps a send outstanding for as long as the peer has no receive.
var patient = uverbs.ConnectOptions{AckTimeout: time.Minute, RNRTimer: 5 * time.Millisecond}

// connect returns a queue, and a peer that is driven by hand.
func (h *host) connect(t testing.TB, config uverbs.QPConfig) (*dispatch.Queue, *rdmatest.Side) {
	t.Helper()
	q, peer := must(h.attach(config))(t), rdmatest.NewSide(t, h.pd.Device(), uverbs.QPConfig{Type: config.Type})
	rdmatest.Connect(t, q.QP(), peer.QP, patient)
	return q, peer
}

// send stays outstanding until the peer posts a receive.
var send = uverbs.SendWR{Op: uverbs.OpSend}

func write(from uverbs.Slice, to *rdmatest.Side) uverbs.SendWR {
	return uverbs.SendWR{Op: uverbs.OpWrite, Local: from, Remote: to.MR.Remote()}
}

// briefly returns a context for a call that cannot finish.
func briefly(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-rdmatest.Context(t).Done():
		t.Fatal("nothing came")
	}
	return value
}

func inBackground(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}
