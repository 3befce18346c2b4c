package conformance

import (
	"os"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const readWrite = uverbs.RemoteRead | uverbs.RemoteWrite

// exercise uses a region of b, whose bytes can be seen in view, at both ends of a
// request and in both directions.
func (l *link) exercise(t *testing.T, mr *uverbs.MR, view []byte) {
	t.Helper()
	const skip = 3
	size := mr.Len() - skip
	theirs, ours := mr.Slice(skip, mr.Len()), l.a.MR.Slice(0, size)
	for i, c := range []struct {
		requester *rdmatest.Side
		wr        uverbs.SendWR
		source    []byte
	}{
		{l.a, uverbs.SendWR{Op: uverbs.OpWrite, Local: ours, Remote: theirs.Remote()}, ours.Bytes()},
		{l.a, uverbs.SendWR{Op: uverbs.OpRead, Local: ours, Remote: theirs.Remote()}, view[skip:]},
		{l.b, uverbs.SendWR{Op: uverbs.OpWrite, Local: theirs, Remote: ours.Remote()}, view[skip:]},
		{l.b, uverbs.SendWR{Op: uverbs.OpRead, Local: theirs, Remote: ours.Remote()}, ours.Bytes()},
	} {
		want := make([]byte, size)
		rdmatest.Fill(want, uint8(i))
		copy(c.source, want)
		c.requester.Send(t, c.wr)
		expect(t, c.requester, done(0, c.wr.Op, size))
		if c.wr.Op == uverbs.OpWrite {
			settle(t, c.requester, map[bool]*rdmatest.Side{true: l.b, false: l.a}[c.requester == l.a])
		}
		sameBytes(t, "the region", view[skip:], want)
		sameBytes(t, "the other end", ours.Bytes(), want)
	}
}

func TestRegion(t *testing.T) {
	const size, offset = 9000, 4001
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	pd, page := l.b.PD, uint64(os.Getpagesize())
	memory := l.b.MR.Bytes()[offset:][:size]
	inPage := (l.b.MR.Remote().Addr + offset) % page
	for _, c := range []struct {
		name     string
		register func() (*uverbs.MR, error)
		addr     *uint64
	}{
		{"unaligned", func() (*uverbs.MR, error) { return pd.Register(memory, readWrite) }, new(l.b.MR.Remote().Addr + offset)},
		{"low IOVA", func() (*uverbs.MR, error) { return pd.RegisterAt(memory, inPage, readWrite) }, &inPage},
		{"high IOVA", func() (*uverbs.MR, error) { return pd.RegisterAt(memory, 0xfedcba98<<32+inPage, readWrite) }, new(0xfedcba98<<32 + inPage)},
		{"zero-based", func() (*uverbs.MR, error) {
			return pd.AllocWithOptions(size, readWrite, uverbs.AllocOptions{ZeroBased: true})
		}, new(uint64(0))},
		{"off the heap", func() (*uverbs.MR, error) {
			return pd.AllocWithOptions(size, readWrite, uverbs.AllocOptions{Memory: uverbs.OffHeap})
		}, nil},
		{"relaxed ordering", func() (*uverbs.MR, error) { return pd.Alloc(size, readWrite|uverbs.RelaxedOrdering) }, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.addr != nil && *c.addr != l.b.MR.Remote().Addr+offset {
				needs(t, pd.Device(), uverbs.FeatureIOVA)
			}
			mr := rdmatest.Must(c.register())(t)
			if c.addr != nil {
				equal(t, "the address", mr.Remote().Addr, *c.addr)
			}
			l.exercise(t, mr, mr.Bytes())
			rdmatest.Check(t, mr.Close())
		})
	}
	expectError(t, errorOf(pd.RegisterAt(memory, inPage+1, readWrite)), syscall.EINVAL, "IOVA")
	expectError(t, errorOf(pd.Register(nil, readWrite)), syscall.EINVAL, "length")
}

func TestReregister(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureReregister)
	l, other := newLink(t, dev, uverbs.QPConfig{}), newLink(t, dev, uverbs.QPConfig{})
	first := rdmatest.Must(l.b.PD.Register(l.b.MR.Bytes()[:100], 0))(t)
	writable := rdmatest.Must(first.Reregister(uverbs.MRChange{Access: new(uverbs.RemoteWrite)}))(t)
	equal(t, "released", isReleased(first), true)
	expectError(t, l.b.QP.Send(0, first.All()), os.ErrClosed)
	expectError(t, errorOf(first.Reregister(uverbs.MRChange{})), os.ErrClosed)
	l.expectWrite(t, writable.Remote(), 0)

	// Each of these leaves the region as it was.
	move := uverbs.MRChange{PD: other.b.PD, Memory: other.b.MR.Bytes()[5000:9000]}
	l.b.Recv(t, uverbs.RecvWR{Local: writable.All()})
	expectError(t, errorOf(writable.Reregister(move)), uverbs.ErrInUse, "QP")
	expectError(t, errorOf(writable.Reregister(uverbs.MRChange{Memory: []byte{}})), syscall.EINVAL, "length")
	expectError(t, errorOf(writable.Reregister(uverbs.MRChange{PD: rdmatest.Must(rdmatest.Open(t).NewPD())(t)})), syscall.EINVAL, "another Device")
	l.b.Recv(t, uverbs.RecvWR{Local: writable.All()})
	for range 2 {
		rdmatest.Check(t, l.a.QP.Send(0, l.a.MR.Slice(0, 1)))
		l.a.Succeed(t)
		l.b.Succeed(t)
	}

	moved := rdmatest.Must(writable.Reregister(move))(t)
	other.expectWrite(t, moved.Remote(), 5000)
	l.expectDenial(t, uverbs.OpWrite, writable.Remote(), 1)
	other.expectDenial(t, uverbs.OpWrite, rdmatest.Must(moved.Reregister(uverbs.MRChange{Access: new(uverbs.RemoteRead | uverbs.LocalWrite)}))(t).Remote(), 1)
}
