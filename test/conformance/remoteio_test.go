package conformance

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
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
func (l *link) writeAndRead(r *uverbs.RemoteIO, theirs, p []byte, off int) error {
	if n, err := r.WriteAt(p, int64(off)); err != nil || n != len(p) || !isIWARP(l.a) && !bytes.Equal(theirs[off:][:n], p) {
		return fmt.Errorf("writing %d bytes at %d gave %d, or the wrong ones: %w", len(p), off, n, err)
	}
	back := make([]byte, len(p))
	if n, err := r.ReadAt(back, int64(off)); err != nil || n != len(p) || !bytes.Equal(back, p) || !bytes.Equal(theirs[off:][:n], p) {
		return fmt.Errorf("reading %d bytes at %d gave %d, or the wrong ones: %w", len(p), off, n, err)
	}
	return nil
}

func TestRemoteIOContract(t *testing.T) {
	const size = 1000
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{})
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
			rdmatest.Check(t, l.writeAndRead(r, theirs, p, s.at))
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
	dev := rdmatest.Open(t, uverbs.FeatureRC)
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
		{qp: other(uverbs.QPConfig{SingleOwner: true}), remote: whole, word: "SingleOwner"},
		{qp: other(uverbs.QPConfig{}), remote: whole, word: "connected"},
	} {
		expectError(t, errorOf(c.qp.NewRemoteIO(c.remote, c.config)), syscall.EINVAL, c.word)
	}

	if dev.Supports(uverbs.FeatureUC) {
		expectError(t, errorOf(other(uverbs.QPConfig{Type: uverbs.UC}).NewRemoteIO(whole, fewSmallBuffers)), syscall.EINVAL, "only RC")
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
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{})
	limit := portOf(t, l.a).MaxMessage
	if !isRXE(l.a.PD.Device()) {
		need.SoftRoCE.Skip(t, "others take larger messages")
	}
	if limit > affordable {
		need.OldKernel.Skip(t, "later ones take larger messages")
	}
	size := int(limit) + 1
	mr := rdmatest.Must(l.b.PD.Alloc(size, readWrite))(t)
	r := rdmatest.Must(l.a.QP.NewRemoteIO(mr.Remote(), uverbs.RemoteIOConfig{Buffers: 1, BufferSize: size}))(t)
	p := bytes.Repeat(noise(251, 1), size/251+1)[:size]
	equal(t, "the write", resultOf(r.WriteAt(p, 0)), ioResult{n: size})
	sameBytes(t, "the peer's memory", mr.Bytes(), p)
}

func TestRemoteIOAllocations(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{SendDepth: 2})
	r, theirs := l.remoteIO(t, 450, fewSmallBuffers)
	var round byte
	rdmatest.NoAllocation(t, func() {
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
	dev := rdmatest.Open(t, uverbs.FeatureRC)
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
				if err := l.writeAndRead(r, theirs, noise(random.IntN(part-at), uint8(round)), i*part+at); err != nil {
					return err
				}
			}
		}
		return nil
	})
	for id := range uint64(messages) {
		wantReceives = append(wantReceives, done(id, uverbs.OpRecv, 0))
		if id%2 == 0 {
			wantSends = append(wantSends, done(id, uverbs.OpSend, 0))
		}
	}
	match(t, l.a.QP, sends, wantSends...)
	match(t, l.b.QP, receives, wantReceives...)
	expectNothing(t, cq)
}
