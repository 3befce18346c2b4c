package dispatch_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/goverbs/goverbs/dispatch"
	"github.com/goverbs/goverbs/internal/race"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

func TestManyGoroutinesShareShallowQueues(t *testing.T) {
	const queues, goroutines, rounds, size = 3, 6, 10, 500
	ctx, h := rdmatest.Context(t), newHost(t, rdmatest.Open(t), uverbs.CQConfig{Depth: 4})
	var all sync.WaitGroup
	defer all.Wait()
	parts := h.mr.Split(size)
	for i := range queues {
		q, peer := h.connect(t, uverbs.QPConfig{SendDepth: 5})
		for j := range goroutines {
			from, back, there := parts[2*(i*goroutines+j)], parts[2*(i*goroutines+j)+1], peer.MR.Slice(j*size, (j+1)*size).Remote()
			all.Go(func() {
				for round := range rounds {
					rdmatest.Fill(from.Bytes(), uint8(round+j))
					err := q.Do(ctx,
						uverbs.SendWR{Op: uverbs.OpWrite, Local: from, Remote: there},
						uverbs.SendWR{Op: uverbs.OpRead, Flags: uverbs.Unsignaled, Local: back, Remote: there})
					if err != nil || !bytes.Equal(from.Bytes(), back.Bytes()) {
						t.Errorf("round %d read back other bytes: %v", round, err)
						return
					}
				}
			})
		}
	}
}

func TestErrorsNameTheirRequest(t *testing.T) {
	ctx, h := rdmatest.Context(t), newHost(t, rdmatest.Open(t), uverbs.CQConfig{})
	q, peer := h.connect(t, uverbs.QPConfig{SendDepth: 3})
	good := write(h.mr.Slice(0, 8), peer)
	refused, forged := good, good
	refused.Remote, forged.Remote.Key = uverbs.Remote{}, good.Remote.Key^0xff

	check(t, q.Do(ctx))
	wantError(t, q.Do(ctx, good, good, good, good), syscall.EINVAL, "4 requests", "depth of 3")
	for index := range 3 {
		err := q.Do(ctx, slices.Insert([]uverbs.SendWR{good, good}, index, refused)...)
		wantError(t, err, uverbs.ErrAccess)
		wantIndex(t, err, index)
	}
	if got, want := q.QP().Stats().Send, (uverbs.QueueStats{Requests: 3, Bytes: 24}); got != want {
		t.Errorf("after the refusals, the QP has %+v, want %+v", got, want)
	}

	batch := must(q.Submit(ctx, good, forged, refused))(t)
	for range 2 {
		err := batch.Wait(ctx)
		wantError(t, err, uverbs.StatusRemoteAccess, fmt.Sprint("connected to QP ", peer.QP.Number()))
		wantIndex(t, err, 1)
		later := q.Do(ctx, good, good, good)
		wantError(t, later, uverbs.StatusFlushed)
		wantError(t, later, uverbs.StatusRemoteAccess)
	}
}

func TestFailureShowsWithoutAWaiter(t *testing.T) {
	ctx, h := rdmatest.Context(t), newHost(t, rdmatest.Open(t), uverbs.CQConfig{})
	q, peer := h.connect(t, uverbs.QPConfig{})
	forged := write(h.mr.Slice(0, 8), peer)
	forged.Remote.Key ^= 0xff
	must(q.Submit(ctx, forged))(t)
	receive(t, q.QP().Failed())
	wantError(t, q.QP().Err(), uverbs.StatusRemoteAccess)
}

func TestBindTakesItsTurn(t *testing.T) {
	ctx, h := rdmatest.Context(t), newHost(t, rdmatest.Open(t, uverbs.FeatureWindowType2), uverbs.CQConfig{})
	q, peer := h.connect(t, uverbs.QPConfig{SendDepth: 1, Windows: true})
	lent := must(h.pd.Alloc(8, uverbs.LocalWrite|uverbs.WindowBind))(t)
	wr := uverbs.BindWR{Window: must(h.pd.NewMW(uverbs.WindowType2))(t), Slice: h.mr.All(), Access: uverbs.RemoteWrite}
	_, _, err := q.Bind(ctx, wr)
	wantError(t, err, syscall.EINVAL, "WindowBind")
	wr.Slice = lent.All()
	remote, batch, err := q.Bind(ctx, wr)
	check(t, errors.Join(err, q.Do(ctx, write(uverbs.Slice{}, peer)), batch.Wait(ctx)))
	check(t, peer.QP.WriteInline(0, []byte("borrowed"), remote))
	peer.Succeed(t)
	if string(lent.Bytes()) != "borrowed" {
		t.Errorf("the window's memory has %q", lent.Bytes())
	}
}

func TestCancelledWaitKeepsTheMemory(t *testing.T) {
	ctx, h := rdmatest.Context(t), newHost(t, rdmatest.Open(t), uverbs.CQConfig{})
	q, peer := h.connect(t, uverbs.QPConfig{SendDepth: 1})
	batch := must(q.Submit(ctx, uverbs.SendWR{Op: uverbs.OpSend, Local: h.mr.Slice(0, 8)}))(t)
	err := batch.Wait(briefly(t))
	wantError(t, err, context.DeadlineExceeded)
	pending, _ := errors.AsType[*dispatch.PendingError](err)
	done := pending.Batch.Done()
	wantError(t, h.mr.Close(), uverbs.ErrInUse)

	// This one never gets room, so nothing of it is pending.
	if err := q.Do(briefly(t), send); err != context.DeadlineExceeded { //nolint:errorlint // It must not be wrapped.
		t.Fatalf("a wait for room gave %v", err)
	}
	select {
	case <-done:
		t.Fatal("the batch is done before the peer has a receive")
	default:
	}
	waits := []<-chan error{inBackground(func() error { return batch.Wait(ctx) }), inBackground(func() error { return batch.Wait(ctx) })}
	peer.Recv(t, uverbs.RecvWR{Local: peer.MR.All()})
	receive(t, done)
	receive(t, h.mr.Released())
	check(t, errors.Join(receive(t, waits[0]), receive(t, waits[1])))

	// The next batch has the same record, and must not be taken for this one.
	must(q.Submit(ctx, send))(t)
	check(t, batch.Wait(ctx))
	receive(t, batch.Done())
}

func TestEveryEndReachesEveryWaiter(t *testing.T) {
	lost := errors.New("the peer is lost")
	for name, c := range map[string]struct {
		end   func(*host, *dispatch.Queue) error
		cause error
	}{
		"QP fails":          {func(_ *host, q *dispatch.Queue) error { return q.QP().Fail(lost) }, lost},
		"queue closed":      {func(_ *host, q *dispatch.Queue) error { return q.Close() }, os.ErrClosed},
		"QP closed":         {func(_ *host, q *dispatch.Queue) error { return q.QP().Close() }, os.ErrClosed},
		"QP reset":          {func(_ *host, q *dispatch.Queue) error { return q.QP().Reset() }, os.ErrClosed},
		"dispatcher closed": {func(h *host, _ *dispatch.Queue) error { return h.Close() }, os.ErrClosed},
		"device closed":     {func(h *host, _ *dispatch.Queue) error { return h.pd.Device().Close() }, os.ErrClosed},
		"send CQ closed":    {func(h *host, _ *dispatch.Queue) error { _ = h.SendCQ().Close(); return nil }, os.ErrClosed},
		"receive CQ closed": {func(h *host, _ *dispatch.Queue) error { _ = h.RecvCQ().Close(); return nil }, os.ErrClosed},
		"device removed":    {nil, uverbs.ErrDeviceRemoved},
	} {
		t.Run(name, func(t *testing.T) {
			var dev *uverbs.Device
			if c.end != nil {
				dev = rdmatest.Open(t)
			} else {
				var adapter *uverbstest.Adapter
				dev, adapter = simulate(t)
				c.end = func(*host, *dispatch.Queue) error { adapter.Remove(); return nil }
			}
			ctx, h := rdmatest.Context(t), newHost(t, dev, uverbs.CQConfig{})
			q, _ := h.connect(t, uverbs.QPConfig{SendDepth: 3})
			check(t, q.Receive(h.mr.Split(1024)[1:4], func(dispatch.Message) error { return nil }))
			held := uverbs.SendWR{Op: uverbs.OpSend, Local: h.mr.Slice(0, 8)}
			awaited, unwatched := must(q.Submit(ctx, held, held))(t), must(q.Submit(ctx, held))(t)
			waiting := inBackground(func() error { return awaited.Wait(ctx) })
			crowded := inBackground(func() error { return q.Do(ctx, held) })
			wantError(t, awaited.Wait(briefly(t)), context.DeadlineExceeded)

			check(t, c.end(h, q))
			for _, err := range []error{receive(t, waiting), unwatched.Wait(ctx)} {
				wantError(t, err, c.cause)
				wantIndex(t, err, 0)
			}
			wantError(t, receive(t, crowded), c.cause)
			wantError(t, q.Do(ctx, held), c.cause)
			check(t, q.Close())
			check(t, h.mr.Close())
			if err := q.Receive(nil, nil); !errors.Is(err, os.ErrClosed) && !errors.Is(err, c.cause) {
				t.Errorf("Receive after the end gave %v", err)
			}
		})
	}
}

func TestBadSetUpIsRefused(t *testing.T) {
	dev := rdmatest.Open(t)
	wantError(t, errorOf(dispatch.New(dev, uverbs.CQConfig{SingleOwner: true})), syscall.EINVAL, "SingleOwner")
	h := newHost(t, dev, uverbs.CQConfig{Depth: 4})
	q, peer := h.connect(t, uverbs.QPConfig{})
	wantError(t, errorOf(h.Attach(peer.QP)), syscall.EINVAL, "SendCQ and RecvCQ")
	wantError(t, errorOf(h.Attach(q.QP())), syscall.EINVAL, "attached already")
	wantError(t, q.Do(t.Context(), make([]uverbs.SendWR, h.SendCQ().Depth()+1)...), syscall.EINVAL, "CQ")

	busy := must(h.pd.NewQP(uverbs.QPConfig{SendCQ: h.SendCQ(), RecvCQ: h.RecvCQ()}))(t)
	must(busy.PostRecv(uverbs.RecvWR{}))(t)
	wantError(t, errorOf(h.Attach(busy)), syscall.EINVAL, "requests already")
	check(t, errors.Join(busy.Close(), h.Close()))
	wantError(t, errorOf(h.Attach(q.QP())), os.ErrClosed)
}

// simulate opens an adapter of the test's own.
func simulate(t testing.TB) (*uverbs.Device, *uverbstest.Adapter) {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	t.Cleanup(fabric.Close)
	adapter := fabric.NewAdapter()
	dev := must(uverbs.Open(adapter.Name()))(t)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev, adapter
}

func TestRoomGoesInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, _ := simulate(t)
		ctx, h := t.Context(), newHost(t, dev, uverbs.CQConfig{})
		slow, peer := h.connect(t, uverbs.QPConfig{SendDepth: 3})
		other, otherPeer := h.connect(t, uverbs.QPConfig{})
		must(slow.Submit(ctx, send))(t)
		large := inBackground(func() error { return slow.Do(ctx, send, send, send) })
		synctest.Wait()
		small := inBackground(func() error { return slow.Do(ctx, send) })
		synctest.Wait()
		if posted := slow.QP().Stats().Send.Requests; posted != 1 {
			t.Errorf("%d requests were posted: a small batch has overtaken a large one", posted)
		}
		check(t, other.Do(ctx, write(h.mr.All(), otherPeer)))
		peer.Recv(t, make([]uverbs.RecvWR, 5)...)
		check(t, errors.Join(<-large, <-small))
	})
}

func TestTenThousandWaitersHoldNoThread(t *testing.T) {
	waiters := 10_000
	if race.Enabled {
		waiters /= 4 // The detector follows only so many goroutines cheaply.
	}
	synctest.Test(t, func(t *testing.T) {
		dev, adapter := simulate(t)
		h := newHost(t, dev, uverbs.CQConfig{})
		q, peer := h.connect(t, uverbs.QPConfig{SendDepth: 2048})
		release, threads := adapter.HoldCompletions(), pprof.Lookup("threadcreate")
		before, results := threads.Count(), make(chan error, waiters)
		for range waiters {
			go func() { results <- q.Do(t.Context(), write(uverbs.Slice{}, peer)) }()
		}
		// This returns only if all are parked by the scheduler, which a system call or a spin is not.
		synctest.Wait()
		// The runtime may have had yet to start a thread for each processor.
		if more := threads.Count() - before; more > runtime.GOMAXPROCS(0)+1 || len(results) != 0 {
			t.Errorf("%d waiters took %d threads, and %d did not wait", waiters, more, len(results))
		}
		release()
		for range waiters {
			check(t, <-results)
		}
	})
}
