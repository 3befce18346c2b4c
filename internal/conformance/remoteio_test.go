package conformance

import (
	"archive/zip"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// fewSmallBuffers makes a short slice take many requests, and every buffer twice.
var fewSmallBuffers = uverbs.RemoteIOConfig{Buffers: 3, BufferSize: 100}

// remoteIO gives a the first size bytes of b's region, and returns those too.
func (l *link) remoteIO(t *testing.T, size int, config uverbs.RemoteIOConfig) (*uverbs.RemoteIO, []byte) {
	t.Helper()
	theirs := l.b.MR.Slice(0, size)
	r := rdmatest.Must(l.a.QP.NewRemoteIO(theirs.Remote(), config))(t)
	t.Cleanup(func() { rdmatest.Check(t, r.Close()) })
	return r.WithContext(rdmatest.Context(t)), theirs.Bytes()
}

func noise(size int, seed uint8) []byte {
	p := make([]byte, size)
	rdmatest.Fill(p, seed)
	return p
}

// ioResult is what ReadAt or WriteAt returns.
type ioResult struct {
	n   int
	err error
}

func resultOf(n int, err error) ioResult { return ioResult{n, err} }

// writeAndRead writes p at off, where the peer sees it in theirs, and reads it back.
func writeAndRead(r *uverbs.RemoteIO, theirs, p []byte, off int) error {
	if n, err := r.WriteAt(p, int64(off)); err != nil || n != len(p) || !bytes.Equal(theirs[off:][:n], p) {
		return fmt.Errorf("writing %d bytes at %d gave %d, or the wrong ones: %w", len(p), off, n, err)
	}
	back := make([]byte, len(p))
	if n, err := r.ReadAt(back, int64(off)); err != nil || n != len(p) || !bytes.Equal(back, p) {
		return fmt.Errorf("reading %d bytes at %d gave %d, or the wrong ones: %w", len(p), off, n, err)
	}
	return nil
}

func TestRemoteIOContract(t *testing.T) {
	const size = 1000
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	_, want := l.fill()
	r, theirs := l.remoteIO(t, size, fewSmallBuffers)
	equal(t, "the size", r.Size(), size)

	t.Run("reads as bytes.Reader does", func(t *testing.T) {
		for _, off := range []int64{0, 1, size - 101, size - 1, size, size + 1, math.MaxInt64} {
			for _, length := range []int{0, 1, 100, 101, size, size + 1} {
				got, model := noise(length, 9), noise(length, 9)
				what := fmt.Sprintf("%d bytes at %d", length, off)
				equal(t, what, resultOf(r.ReadAt(got, off)), resultOf(bytes.NewReader(theirs).ReadAt(model, off)))
				sameBytes(t, what, got, model)
			}
		}
	})

	t.Run("writes", func(t *testing.T) {
		equal(t, "an empty one at the end", resultOf(r.WriteAt(nil, size)), ioResult{})
		for i, s := range []span{{0, 0}, {0, 1}, {size - 1, 1}, {3, 100}, {7, 101}, {399, 601}, {0, size}} {
			p := noise(i+s.length, uint8(i))[i:]
			rdmatest.Check(t, writeAndRead(r, theirs, p, s.at))
			copy(want[s.at:], p)
			sameBytes(t, "the peer's memory", l.b.MR.Bytes()[:playground], want)
		}
	})

	t.Run("out of range", func(t *testing.T) {
		p := noise(2, 9)
		for _, off := range []int64{-1, math.MinInt64} {
			expectError(t, errorOf(r.ReadAt(p, off)), uverbs.ErrOutOfRange, "negative")
			expectError(t, errorOf(r.ReadAt(nil, off)), uverbs.ErrOutOfRange, "negative")
		}
		for _, off := range []int64{-1, math.MinInt64, size - 1, size, size + 1, math.MaxInt64} {
			n, err := r.WriteAt(p, off)
			expectError(t, err, uverbs.ErrOutOfRange, fmt.Sprint(off))
			equal(t, "the count", n, 0)
		}
		sameBytes(t, "the peer's memory", l.b.MR.Bytes()[:playground], want)
	})

	t.Run("empty range", func(t *testing.T) {
		empty, _ := l.remoteIO(t, 0, fewSmallBuffers)
		equal(t, "a read", resultOf(empty.ReadAt(make([]byte, 1), 0)), ioResult{0, io.EOF})
		equal(t, "an empty write", resultOf(empty.WriteAt(nil, 0)), ioResult{})
		expectError(t, errorOf(empty.WriteAt([]byte{1}, 0)), uverbs.ErrOutOfRange)
	})

	t.Run("iotest", func(t *testing.T) {
		const at, length = 95, 30
		rdmatest.Check(t, iotest.TestReader(io.NewSectionReader(r, at, length), theirs[at:][:length]))
	})

	t.Run("zip", func(t *testing.T) {
		content, to := noise(500, 3), io.NewOffsetWriter(r, 0)
		archive := zip.NewWriter(to)
		rdmatest.Must(rdmatest.Must(archive.CreateHeader(&zip.FileHeader{Name: "noise"}))(t).Write(content))(t)
		rdmatest.Check(t, archive.Close())
		files := rdmatest.Must(zip.NewReader(r, rdmatest.Must(to.Seek(0, io.SeekCurrent))(t)))(t)
		sameBytes(t, "the file", rdmatest.Must(fs.ReadFile(files, "noise"))(t), content)
	})
	expectNothing(t, l.a.CQ)
}

func TestRemoteIORefusals(t *testing.T) {
	dev := rdmatest.Open(t)
	l := newLink(t, dev, uverbs.QPConfig{})
	whole := l.b.MR.Remote()
	other := func(config uverbs.QPConfig) *uverbs.QP {
		config.SendCQ = rdmatest.Must(dev.NewCQ(uverbs.CQConfig{SingleOwner: config.SingleOwner}))(t)
		return rdmatest.Must(l.a.PD.NewQP(config))(t)
	}
	for _, c := range []struct {
		qp     *uverbs.QP
		remote uverbs.Remote
		config uverbs.RemoteIOConfig
		word   string
	}{
		{qp: l.a.QP, remote: bare(whole), word: "length is unknown"},
		{qp: l.a.QP, remote: uverbs.Remote{Len: 1 << 63}, word: "greatest offset"},
		{qp: l.a.QP, remote: uverbs.Remote{Addr: math.MaxUint64, Len: 2}, word: "address space"},
		{l.a.QP, whole, uverbs.RemoteIOConfig{Buffers: -1}, "Buffers"},
		{l.a.QP, whole, uverbs.RemoteIOConfig{Buffers: math.MaxInt}, "Buffers"},
		{l.a.QP, whole, uverbs.RemoteIOConfig{BufferSize: -1}, "BufferSize"},
		{l.a.QP, whole, uverbs.RemoteIOConfig{BufferSize: math.MaxInt/4 + 1}, "BufferSize"},
		{qp: other(uverbs.QPConfig{Type: uverbs.UC}), remote: whole, word: "only RC"},
		{qp: other(uverbs.QPConfig{SingleOwner: true}), remote: whole, word: "SingleOwner"},
		{qp: other(uverbs.QPConfig{}), remote: whole, word: "connected"},
	} {
		expectError(t, errorOf(c.qp.NewRemoteIO(c.remote, c.config)), syscall.EINVAL, c.word)
	}

	// What the Remote rules out never reaches the QP, and what it leaves open does.
	for _, access := range []uverbs.Access{uverbs.RemoteRead, uverbs.RemoteWrite, uverbs.NoAccess, 0} {
		whole.Access = access
		r := rdmatest.Must(l.a.QP.NewRemoteIO(whole, fewSmallBuffers))(t)
		for needed, call := range map[uverbs.Access]func([]byte, int64) (int, error){uverbs.RemoteRead: r.ReadAt, uverbs.RemoteWrite: r.WriteAt} {
			if got := resultOf(call(make([]byte, 8), 0)); access == needed || access == 0 {
				equal(t, "an allowed call", got, ioResult{n: 8})
			} else {
				expectError(t, got.err, uverbs.ErrAccess)
			}
		}
	}
	l.ping(t)
}

// Only rxe in Linux 6.1 has a largest message that a test can afford to exceed.
func TestRemoteIOLargestMessage(t *testing.T) {
	const affordable = 8 << 20
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	limit := portOf(t, l.a).MaxMessage
	if limit > affordable {
		t.Skipf("the largest message is %d bytes", limit)
	}
	size := int(limit) + 1
	mr := rdmatest.Must(l.b.PD.Alloc(size, readWrite))(t)
	r := rdmatest.Must(l.a.QP.NewRemoteIO(mr.Remote(), uverbs.RemoteIOConfig{Buffers: 1, BufferSize: size}))(t)
	p := bytes.Repeat(noise(251, 1), size/251+1)[:size]
	equal(t, "the write", resultOf(r.WriteAt(p, 0)), ioResult{n: size})
	sameBytes(t, "the peer's memory", mr.Bytes(), p)
}

func TestRemoteIOAllocations(t *testing.T) {
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{SendDepth: 2})
	r, theirs := l.remoteIO(t, 450, fewSmallBuffers)
	var round byte
	expectNoAllocation(t, func() {
		// The RemoteIO finds this completion, and has to keep it.
		if _, err := l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpWrite}); err != nil {
			t.Fatal(err)
		}
		var out, in [450]byte
		round++
		out[0], out[449] = round, round
		wrote, read := resultOf(r.WriteAt(out[:], 0)), resultOf(r.ReadAt(in[:], 0))
		if wrote != read || read != (ioResult{n: len(in)}) || in != out || theirs[449] != round {
			t.Fatalf("the write gave %v and the read %v, or the wrong bytes", wrote, read)
		}
		spinFor(t, l.a.CQ, 1, uverbs.StatusSuccess)
	})
}

// Calls on two RemoteIOs compete for buffers and for a short queue, while the
// program sends on that QP and takes both ends' completions from one CQ.
func TestRemoteIOSharesItsQP(t *testing.T) {
	const callers, part, rounds, messages = 5, 700, 6, 40
	dev := rdmatest.Open(t)
	cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{}))(t)
	l := newLink(t, dev, uverbs.QPConfig{SendCQ: cq, SendDepth: 4})
	first, theirs := l.remoteIO(t, callers*part, fewSmallBuffers)
	second, _ := l.remoteIO(t, callers*part, uverbs.RemoteIOConfig{})
	for id := range uint64(messages) {
		l.b.Recv(t, uverbs.RecvWR{ID: id})
	}

	var sends, receives []uverbs.Completion
	var wantSends, wantReceives []outcome
	together(t, callers+2, func(ctx context.Context, i int) error {
		switch i {
		case callers:
			for id := uint64(0); id < messages; {
				// Only the even ones have completions.
				wr := uverbs.SendWR{ID: id, Op: uverbs.OpSend, Flags: uverbs.Unsignaled * uverbs.SendFlags(id%2)}
				if n, _ := l.a.QP.PostSend(wr); n == 1 {
					id++
				} else if err := l.a.QP.WaitRoom(ctx); err != nil {
					return err
				}
			}
		case callers + 1:
			for wcs := make([]uverbs.Completion, 3); len(sends)+len(receives) < messages*3/2; {
				n, err := cq.Wait(ctx, wcs)
				if err != nil {
					return err
				}
				for _, wc := range wcs[:n] {
					if wc.Op == uverbs.OpRecv {
						receives = append(receives, wc)
					} else {
						sends = append(sends, wc)
					}
				}
			}
		default:
			r, random := []*uverbs.RemoteIO{first, second}[i%2].WithContext(ctx), rand.New(rand.NewPCG(uint64(i), 0))
			for round := range rounds {
				at := random.IntN(part / 2)
				if err := writeAndRead(r, theirs, noise(random.IntN(part-at), uint8(round)), i*part+at); err != nil {
					return err
				}
			}
		}
		return nil
	})
	for id := range uint64(messages) {
		if wantReceives = append(wantReceives, done(id, uverbs.OpRecv, 0)); id%2 == 0 {
			wantSends = append(wantSends, done(id, uverbs.OpSend, 0))
		}
	}
	match(t, l.a.QP, sends, wantSends...)
	match(t, l.b.QP, receives, wantReceives...)
	expectNothing(t, cq)
}

const stallID = 0x57a11

// stall holds up a's send queue with a message for which b has no receive.
func (l *link) stall(t *testing.T) { l.a.Send(t, uverbs.SendWR{ID: stallID, Op: uverbs.OpSend}) }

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
	dev := rdmatest.Open(t)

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
		rdmatest.Check(t, writeAndRead(r, theirs, noise(1000, 3), 0))
		sameBytes(t, "the slice of the cancelled read", unread, noise(100, 2))
	})
}

// Each interruption meets calls that wait for a request, for room in the queue and
// for a buffer, and a program that polls the CQ all the while.
func TestRemoteIOInterrupted(t *testing.T) {
	peerDevice, toError := rdmatest.Open(t), uverbs.QPChange{State: uverbs.StateError}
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
			a := rdmatest.NewSide(t, rdmatest.Open(t), uverbs.QPConfig{SendDepth: 3})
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
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	p := noise(100, 1)

	t.Run("revoked key, polled by the program first", func(t *testing.T) {
		mr := rdmatest.Must(l.b.PD.Alloc(len(p), readWrite))(t)
		r := rdmatest.Must(l.a.QP.NewRemoteIO(mr.Remote(), fewSmallBuffers))(t)
		rdmatest.Check(t, writeAndRead(r, mr.Bytes(), p, 0))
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
		rdmatest.Check(t, writeAndRead(r, theirs, p, 0))
	})

	t.Run("a range that ends early gives a short count", func(t *testing.T) {
		mr := rdmatest.Must(l.b.PD.Register(noise(450, 2), readWrite))(t)
		overstated := mr.Remote()
		overstated.Len = 1000
		l.reconnect(t, uverbs.ConnectOptions{})
		r := rdmatest.Must(l.a.QP.NewRemoteIO(overstated, uverbs.RemoteIOConfig{Buffers: 1, BufferSize: 100}))(t)
		got := make([]byte, 1000)
		n, err := r.ReadAt(got, 0)
		expectError(t, err, uverbs.StatusRemoteAccess)
		equal(t, "the count", n, 400)
		sameBytes(t, "the slice", got, append(noise(450, 2)[:n], make([]byte, len(got)-n)...))
		expectError(t, errorOf(r.ReadAt(got, 0)), uverbs.StatusRemoteAccess, "failed read")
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
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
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
