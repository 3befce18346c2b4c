package conformance

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const stallID = 0x57a11

// stall holds up a's send queue with a message for which b has no receive.
func (l *link) stall(t *testing.T) {
	t.Helper()
	notOnIWARP(t, l.a)
	l.a.Send(t, uverbs.SendWR{ID: stallID, Op: uverbs.OpSend})
}

func (l *link) unstall(t *testing.T) {
	t.Helper()
	l.b.Recv(t, uverbs.RecvWR{ID: stallID})
	expect(t, l.b, done(stallID, uverbs.OpRecv, 0))
}

// blocked starts a call on p, and returns once that sleeps. The function that it
// returns waits for the call's result.
func blocked(ctx context.Context, t *testing.T, r *uverbs.RemoteIO, call remoteCall, p []byte) func() ioResult {
	t.Helper()
	var n int
	result := asleep(ctx, t, func(ctx context.Context) (err error) {
		n, err = call(r.WithContext(ctx), p, 0)
		return err
	})
	return func() ioResult {
		err := <-result
		return ioResult{n, err}
	}
}

type remoteCall func(*uverbs.RemoteIO, []byte, int64) (int, error)

var readAt, writeAt remoteCall = (*uverbs.RemoteIO).ReadAt, (*uverbs.RemoteIO).WriteAt

func TestRemoteIOWaiting(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureRC)

	t.Run("a call posts a request for each buffer, and no more", func(t *testing.T) {
		const depth = 8
		l := newLink(t, dev, uverbs.QPConfig{SendDepth: depth})
		r, theirs := l.remoteIO(t, 1000, fewSmallBuffers)
		p := noise(1000, 1)
		l.stall(t)
		result := blocked(rdmatest.Context(t), t, r, writeAt, p)
		room, _ := l.a.QP.PostSend(slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled}}, depth)...)
		equal(t, "the room in the queue", room, depth-1-fewSmallBuffers.Buffers)
		l.unstall(t)
		equal(t, "the write", result(), ioResult{n: len(p)})
		sameBytes(t, "the peer's memory", theirs, p)
		expect(t, l.a, done(stallID, uverbs.OpSend, 0))
		expectNothing(t, l.a.CQ)
	})

	t.Run("no thread is held", func(t *testing.T) {
		const calls = 48
		l := newLink(t, dev, uverbs.QPConfig{})
		r, _ := l.remoteIO(t, 1, uverbs.RemoteIOConfig{Buffers: calls * 2 / 3, BufferSize: 1})
		l.stall(t)
		ctx, threads := rdmatest.Context(t), pprof.Lookup("threadcreate")
		before := threads.Count()
		var results []func() ioResult
		for range calls {
			results = append(results, blocked(ctx, t, r, readAt, make([]byte, 1)))
		}
		if made := threads.Count() - before; made >= calls/4 {
			t.Errorf("%d waiting calls took %d threads", calls, made)
		}
		l.unstall(t)
		for _, result := range results {
			equal(t, "a read", result(), ioResult{n: 1})
		}
	})

	t.Run("a cancelled call lets go of its slice", func(t *testing.T) {
		l := newLink(t, dev, uverbs.QPConfig{})
		r, theirs := l.remoteIO(t, 1000, uverbs.RemoteIOConfig{Buffers: 2, BufferSize: 100})
		written, unread := noise(100, 1), noise(100, 2)
		l.stall(t)
		ctx, cancel := context.WithCancel(rdmatest.Context(t))
		// The last call finds no buffer.
		results := []func() ioResult{blocked(ctx, t, r, writeAt, written), blocked(ctx, t, r, readAt, unread), blocked(ctx, t, r, readAt, unread)}
		cancel()
		for _, result := range results {
			equal(t, "a cancelled call", result(), ioResult{err: context.Canceled})
		}
		equal(t, "a later one", resultOf(r.WithContext(ctx).WriteAt(written, 500)), ioResult{err: context.Canceled})
		clear(written)

		// Both buffers are still the device's, so this must not fill them yet.
		later := noise(200, 4)
		behind := func(r *uverbs.RemoteIO, p []byte, _ int64) (int, error) { return r.WriteAt(p, 100) }
		result := blocked(rdmatest.Context(t), t, r, behind, later)
		l.unstall(t)
		equal(t, "the next write", result(), ioResult{n: len(later)})
		sameBytes(t, "the peer's memory", theirs, slices.Concat(noise(100, 1), later, make([]byte, 700)))
		rdmatest.Check(t, l.writeAndRead(r, theirs, noise(1000, 3), 0))
		sameBytes(t, "the slice of the cancelled read", unread, noise(100, 2))
	})
}

// Each interruption meets calls that wait for a request, for room in the queue and
// for a buffer, and a program that polls the CQ all the while.
func TestRemoteIOInterrupted(t *testing.T) {
	peerDevice, toError := rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPChange{State: uverbs.StateError}
	for _, c := range []struct {
		name      string
		interrupt func(*link, *uverbs.RemoteIO) error
		cause     error
		word      string
	}{
		{"Close", func(_ *link, r *uverbs.RemoteIO) error { return r.Close() }, fs.ErrClosed, "RemoteIO"},
		{"QP.Close", func(l *link, _ *uverbs.RemoteIO) error { return l.a.QP.Close() }, fs.ErrClosed, "QP: "},
		{"Device.Close", func(l *link, _ *uverbs.RemoteIO) error { return l.a.PD.Device().Close() }, fs.ErrClosed, "QP: "},
		{"QP.Reset", func(l *link, _ *uverbs.RemoteIO) error { return l.a.QP.Reset() }, uverbs.ErrState, "reset"},
		{"error state", func(l *link, _ *uverbs.RemoteIO) error { return l.a.QP.Modify(toError) }, uverbs.StatusFlushed, "error state"},
		{"dead peer", func(l *link, _ *uverbs.RemoteIO) error { return l.b.QP.Close() }, uverbs.StatusRetryExceeded, "failed send"},
	} {
		t.Run(c.name, func(t *testing.T) {
			a := rdmatest.NewSide(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{SendDepth: 3})
			l := join(t, a, rdmatest.NewSide(t, peerDevice, uverbs.QPConfig{}), uverbs.ConnectOptions{})
			r, _ := l.remoteIO(t, 100, fewSmallBuffers)
			ctx, cancel := context.WithCancel(rdmatest.Context(t))
			l.stall(t)
			p := noise(100, 1)
			var results []func() ioResult
			for _, call := range []remoteCall{writeAt, readAt, readAt, writeAt} {
				results = append(results, blocked(ctx, t, r, call, p))
			}
			var strays atomic.Int32
			polled := asleep(ctx, t, func(ctx context.Context) error {
				for wcs := make([]uverbs.Completion, 1); ; {
					if _, err := l.a.CQ.Wait(ctx, wcs); err != nil {
						return err
					} else if wcs[0].ID != stallID {
						strays.Add(1)
					}
				}
			})
			rdmatest.Check(t, c.interrupt(l, r))
			for _, result := range append(results, func() ioResult { return resultOf(r.WriteAt(p, 0)) }) {
				got := result()
				expectError(t, got.err, c.cause, c.word)
				equal(t, "the count", got.n, 0)
			}
			cancel()
			if err := <-polled; !errors.Is(err, context.Canceled) {
				expectError(t, err, fs.ErrClosed)
			}
			equal(t, "the RemoteIO's completions that the program saw", strays.Load(), 0)
			sameBytes(t, "the slice", p, noise(100, 1))
		})
	}
}

// napping is a context that does something when a call is about to sleep, and so
// between that call's post and its next look at the CQ.
func napping(t *testing.T, meanwhile func()) context.Context {
	ctx, happened := rdmatest.Context(t), false
	return watched{ctx, func() {
		if !happened {
			happened = true
			meanwhile()
		}
	}}
}

func TestRemoteIOFailure(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{})
	p := noise(100, 1)

	t.Run("revoked key, polled by the program first", func(t *testing.T) {
		mr := rdmatest.Must(l.b.PD.Alloc(len(p), readWrite))(t)
		r := rdmatest.Must(l.a.QP.NewRemoteIO(mr.Remote(), fewSmallBuffers))(t)
		rdmatest.Check(t, l.writeAndRead(r, mr.Bytes(), p, 0))
		rdmatest.Check(t, mr.Close())
		l.stall(t)
		n, err := r.WithContext(napping(t, func() {
			l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite})
			l.unstall(t)
			expect(t, l.a, done(stallID, uverbs.OpSend, 0), flushed(1, uverbs.OpWrite))
			expectError(t, l.a.QP.Err(), uverbs.StatusRemoteAccess)
			// This makes the QP forget the failure.
			l.reconnect(t, uverbs.ConnectOptions{})
		})).WriteAt(p, 0)
		expectError(t, err, uverbs.StatusRemoteAccess)
		equal(t, "the count", n, 0)
	})

	t.Run("reset and reused between the post and the wait", func(t *testing.T) {
		l.reconnect(t, uverbs.ConnectOptions{})
		r, theirs := l.remoteIO(t, len(p), fewSmallBuffers)
		l.stall(t)
		n, err := r.WithContext(napping(t, func() {
			l.reconnect(t, uverbs.ConnectOptions{})
			// These succeed under the numbers that the dropped requests had.
			l.ping(t)
			l.ping(t)
		})).WriteAt(p, 0)
		expectError(t, err, uverbs.ErrState, "reset")
		equal(t, "the count", n, 0)
		expectError(t, errorOf(r.WriteAt(p, 0)), uverbs.ErrState, "reset")
		sameBytes(t, "the peer's memory", theirs, make([]byte, len(p)))
		r, _ = l.remoteIO(t, len(p), fewSmallBuffers)
		rdmatest.Check(t, l.writeAndRead(r, theirs, p, 0))
	})

	t.Run("a range that ends early gives a short count", func(t *testing.T) {
		mr := rdmatest.Must(l.b.PD.Register(noise(450, 2), readWrite))(t)
		overstated := mr.Remote()
		overstated.Len = 1000
		l.reconnect(t, uverbs.ConnectOptions{})
		r := rdmatest.Must(l.a.QP.NewRemoteIO(overstated, uverbs.RemoteIOConfig{Buffers: 1, BufferSize: 100}))(t)
		got := make([]byte, 1000)
		n, err := r.ReadAt(got, 0)
		expectError(t, err, l.denial())
		equal(t, "the count", n, 400)
		sameBytes(t, "the slice", got, append(noise(450, 2)[:n], make([]byte, len(got)-n)...))
		if err := errorOf(r.ReadAt(got, 0)); isIWARP(l.a) {
			expectError(t, err, rdmatest.ErrHungUp)
		} else {
			expectError(t, err, uverbs.StatusRemoteAccess, "failed read")
		}
		expectNothing(t, l.a.CQ)
	})

	t.Run("dead peer", func(t *testing.T) {
		l.reconnect(t, impatient)
		r, _ := l.remoteIO(t, 1000, fewSmallBuffers)
		rdmatest.Check(t, l.b.QP.Close())
		n, err := r.WriteAt(make([]byte, 1000), 0)
		expectError(t, err, uverbs.StatusRetryExceeded)
		equal(t, "the count", n, 0)
		rdmatest.Check(t, l.a.QP.Drain(rdmatest.Context(t)))
		expectNothing(t, l.a.CQ)
	})
}

func TestRemoteIOClose(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{})
	r, _ := l.remoteIO(t, 100, fewSmallBuffers)
	p := noise(100, 1)
	l.stall(t)
	expectError(t, errorOf(r.WithContext(napping(t, func() { rdmatest.Check(t, r.Close()) })).ReadAt(p, 0)), fs.ErrClosed)
	expectError(t, errorOf(r.ReadAt(nil, 0)), fs.ErrClosed)

	// The read goes on, into a buffer that is still registered.
	l.unstall(t)
	expect(t, l.a, done(stallID, uverbs.OpSend, 0))
	l.ping(t)
	sameBytes(t, "the slice", p, noise(100, 1))
	for _, object := range []io.Closer{l.a.QP, l.a.MR, l.a.PD} {
		rdmatest.Check(t, object.Close())
	}
	expectError(t, errorOf(l.a.QP.NewRemoteIO(l.b.MR.Remote(), fewSmallBuffers)), fs.ErrClosed)
}
