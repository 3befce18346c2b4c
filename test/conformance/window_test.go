package conformance

import (
	"errors"
	"os"
	"strconv"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A window lies across two pages of a region that itself grants peers nothing.
const windowAt, windowLen = 4000, 200

// exposure is a link whose b end has a window.
type exposure struct {
	*link
	kind   uverbs.WindowType
	window *uverbs.MW
	hidden *uverbs.MR
}

var windowFeatures = map[uverbs.WindowType]uverbs.Features{
	uverbs.WindowType1: uverbs.FeatureWindowType1, uverbs.WindowType2: uverbs.FeatureWindowType2,
}

func newExposure(t *testing.T, dev *uverbs.Device, transport uverbs.QPType, kind uverbs.WindowType) *exposure {
	t.Helper()
	needs(t, dev, windowFeatures[kind])
	l := newLink(t, dev, uverbs.QPConfig{Type: transport, Windows: true, SendDepth: 12})
	hidden := rdmatest.Must(l.b.PD.Register(l.b.MR.Bytes(), uverbs.LocalWrite|uverbs.WindowBind))(t)
	return &exposure{l, kind, rdmatest.Must(l.b.PD.NewMW(kind))(t), hidden}
}

func (e *exposure) bind(t *testing.T, at, length int, access uverbs.Access) uverbs.Remote {
	t.Helper()
	remote := rdmatest.Must(e.b.QP.Bind(uverbs.BindWR{ID: 7, Window: e.window, Slice: e.hidden.Slice(at, at+length), Access: access}))(t)
	expect(t, e.b, done(7, uverbs.OpBind, 0))
	return remote
}

// expectWrite checks that writing all of remote changes exactly the bytes from at.
func (l *link) expectWrite(t *testing.T, remote uverbs.Remote, at int) {
	t.Helper()
	data, want := l.fill()
	copy(want[at:], data[:remote.Len])
	l.a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: l.a.MR.Slice(0, int(remote.Len)), Remote: remote})
	l.ping(t)
	sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], want)
}

func (l *link) expectDenial(t *testing.T, op uverbs.Opcode, remote uverbs.Remote, length int) {
	t.Helper()
	_, want := l.fill()
	l.expectFailure(t, uverbs.SendWR{Op: op, Local: l.a.MR.Slice(0, length), Remote: bare(remote)}, uverbs.StatusRemoteAccess)
	sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], want)
}

// revoke unbinds the window from its own end.
func (e *exposure) revoke(t *testing.T, remote uverbs.Remote) {
	t.Helper()
	if e.kind == uverbs.WindowType1 {
		e.bind(t, 0, 0, 0)
		return
	}
	e.b.Send(t, uverbs.SendWR{ID: 8, Op: uverbs.OpLocalInvalidate, Invalidate: remote.Key})
	expect(t, e.b, done(8, uverbs.OpLocalInvalidate, 0))
}

// stall holds up b's fenced requests, behind a send that finds no receive.
func (e *exposure) stall(t *testing.T) {
	t.Helper()
	e.b.Send(t, uverbs.SendWR{Op: uverbs.OpSend}, uverbs.SendWR{Op: uverbs.OpRead, Local: e.b.MR.Slice(0, 1), Remote: e.a.MR.Remote()})
}

// another returns a second link to the PD of b.
func (e *exposure) another(t *testing.T) *link {
	t.Helper()
	b := *e.b
	b.QP = rdmatest.Must(b.PD.NewQP(uverbs.QPConfig{SendCQ: b.CQ}))(t)
	return join(t, rdmatest.NewSide(t, b.PD.Device(), uverbs.QPConfig{}), &b, uverbs.ConnectOptions{})
}

func bindFailure(dev *uverbs.Device) uverbs.Status {
	if isRXE(dev) && !isOldRXE(dev) {
		return uverbs.StatusFlushed // Its flush_send_queue overtakes the report of a local error.
	}
	return uverbs.StatusBind
}

func TestWindow(t *testing.T) {
	both := []uverbs.WindowType{uverbs.WindowType1, uverbs.WindowType2}
	dev := rdmatest.Open(t)
	for _, c := range []struct {
		name  string
		kinds []uverbs.WindowType
		// run starts with the window bound for writing.
		run func(t *testing.T, e *exposure, remote uverbs.Remote)
	}{
		{"bounds", both, func(t *testing.T, e *exposure, remote uverbs.Remote) {
			if isRXE(dev) {
				need.ConnectX.Skip(t, "rxe's check_rkey holds a request to the region's bounds, not the window's")
			}
			e.expectDenial(t, uverbs.OpWrite, remote, windowLen+1)
		}},
		{"access", both, func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.expectDenial(t, uverbs.OpRead, remote, 1)
		}},
		{"revoked", both, func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.revoke(t, remote)
			rdmatest.Check(t, e.hidden.Close())
			e.expectDenial(t, uverbs.OpWrite, remote, 1)
		}},
		{"closed", both, func(t *testing.T, e *exposure, remote uverbs.Remote) {
			rdmatest.Check(t, e.window.Close())
			e.expectDenial(t, uverbs.OpWrite, remote, 1)
		}},
		{"bound again", both, func(t *testing.T, e *exposure, first uverbs.Remote) {
			remote := first
			for at := range 9 {
				if e.kind == uverbs.WindowType2 {
					e.revoke(t, remote)
				}
				remote = e.bind(t, windowAt-at, windowLen+at, uverbs.RemoteWrite|uverbs.RemoteRead)
				e.expectWrite(t, remote, windowAt-at)
			}
			e.a.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: e.a.MR.Slice(1000, 1000+windowLen), Remote: remote})
			e.a.Succeed(t)
			sameBytes(t, "read", e.a.MR.Bytes()[1000:][:windowLen], e.a.MR.Bytes()[:windowLen])
			e.expectDenial(t, uverbs.OpWrite, first, 1)
		}},
		{"serves the whole PD", both[:1], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.another(t).expectWrite(t, remote, windowAt)
		}},
		{"serves one QP", both[1:], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.another(t).expectDenial(t, uverbs.OpWrite, remote, 1)
		}},
		{"invalidated by the peer", both[1:], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			for i := range 2 {
				if i > 0 {
					remote = e.bind(t, 0, windowLen, uverbs.RemoteWrite)
					e.expectWrite(t, remote, 0)
				}
				e.b.Recv(t, uverbs.RecvWR{ID: 1, Local: e.b.MR.Slice(0, 4)})
				e.a.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpSendInvalidate, Invalidate: remote.Key, Inline: []byte("done")})
				expect(t, e.a, done(2, uverbs.OpSendInvalidate, 4))
				want := done(1, uverbs.OpRecv, 4)
				want.Flags, want.Invalidated = uverbs.HasInvalidated, remote.Key
				expect(t, e.b, want)
				sameBytes(t, "the message", e.b.MR.Bytes()[:4], []byte("done"))
			}
			rdmatest.Check(t, e.hidden.Close())
			e.expectDenial(t, uverbs.OpWrite, remote, 1)
		}},
		{"invalidated before its binds retire", both[1:], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.revoke(t, remote)
			for range 2 {
				e.a.Recv(t, uverbs.RecvWR{})
				e.b.Recv(t, uverbs.RecvWR{})
				remote = rdmatest.Must(e.b.QP.Bind(uverbs.BindWR{Flags: uverbs.Unsignaled, Window: e.window, Slice: e.hidden.Slice(0, 8), Access: uverbs.RemoteWrite}))(t)
				e.b.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled})
				e.a.Succeed(t)
				e.a.Send(t, uverbs.SendWR{Op: uverbs.OpSendInvalidate, Flags: uverbs.Unsignaled, Invalidate: remote.Key})
				equal(t, "the invalidated key", e.b.Succeed(t).Invalidated, remote.Key)
			}
			rdmatest.Check(t, e.b.QP.Drain(rdmatest.Context(t)))
			rdmatest.Check(t, e.hidden.Close())
		}},
		{"invalidation dropped by Close", both[1:], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.stall(t)
			e.b.Send(t, uverbs.SendWR{Op: uverbs.OpLocalInvalidate, Flags: uverbs.Fence, Invalidate: remote.Key})
			rdmatest.Check(t, e.b.QP.Close())
			rdmatest.Check(t, e.hidden.Close())
		}},
		{"bind dropped by Reset", both[:1], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			e.stall(t)
			wr := uverbs.BindWR{Flags: uverbs.Fence, Window: e.window, Slice: e.b.MR.Slice(0, 8), Access: uverbs.RemoteWrite}
			rdmatest.Must(e.b.QP.Bind(wr))(t)
			e.reconnect(t, uverbs.ConnectOptions{})
			expectError(t, errorOf(e.b.QP.Bind(wr)), os.ErrClosed)
			rdmatest.Check(t, e.hidden.Close())
			e.expectDenial(t, uverbs.OpWrite, remote, 1)
		}},
		{"bound twice", both[1:], func(t *testing.T, e *exposure, _ uverbs.Remote) {
			rdmatest.Must(e.b.QP.Bind(uverbs.BindWR{ID: 1, Window: e.window, Slice: e.hidden.Slice(0, 1), Access: uverbs.RemoteRead}))(t)
			expect(t, e.b, failed(1, uverbs.OpBind, bindFailure(dev)))
		}},
		{"refused binds", both[1:], func(t *testing.T, e *exposure, remote uverbs.Remote) {
			plain := rdmatest.Must(e.b.PD.Alloc(8, uverbs.LocalWrite))(t)
			expectError(t, errorOf(e.b.QP.Bind(uverbs.BindWR{Window: e.window, Slice: plain.Slice(0, 8)})), syscall.EINVAL, "WindowBind")
			expectError(t, errorOf(e.b.QP.Bind(uverbs.BindWR{Slice: e.hidden.Slice(0, 8)})), syscall.EINVAL, "Window")
			expectError(t, errorOf(e.a.QP.Bind(uverbs.BindWR{Window: e.window, Slice: e.a.MR.Slice(0, 8)})), syscall.EINVAL, "another PD")
			e.expectWrite(t, remote, windowAt)
		}},
	} {
		for _, kind := range c.kinds {
			t.Run(windowFeatures[kind].String()+"/"+c.name, func(t *testing.T) {
				e := newExposure(t, dev, uverbs.RC, kind)
				remote := e.bind(t, windowAt, windowLen, uverbs.RemoteWrite)
				e.expectWrite(t, remote, windowAt)
				c.run(t, e, remote)
			})
		}
	}
}

// The key of a bind can be sent at once, behind the bind itself.
func TestWindowUsedBeforeCompletion(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, connected, func(t *testing.T, transport uverbs.QPType) {
		e := newExposure(t, dev, transport, uverbs.WindowType2)
		room := e.a.MR.Slice(0, 64)
		e.a.Recv(t, uverbs.RecvWR{Local: room})
		remote := rdmatest.Must(e.b.QP.Bind(uverbs.BindWR{
			Flags: uverbs.Unsignaled, Window: e.window, Slice: e.hidden.Slice(windowAt, windowAt+windowLen), Access: uverbs.RemoteWrite,
		}))(t)
		e.b.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: rdmatest.Must(remote.MarshalBinary())(t)})
		var learnt uverbs.Remote
		rdmatest.Check(t, learnt.UnmarshalBinary(room.Bytes()[:e.a.Succeed(t).Len]))
		e.b.Succeed(t)
		e.expectWrite(t, learnt, windowAt)
		if isRXE(dev) && transport == uverbs.UC { // Its table of opcodes has this one for RC alone.
			expectError(t, errorOf(e.b.QP.PostSend(uverbs.SendWR{Op: uverbs.OpLocalInvalidate, Invalidate: remote.Key})), errors.ErrUnsupported)
			return
		}
		e.revoke(t, remote)
	})
}

// A failed bind is the one local error that the library cannot refuse beforehand,
// and so the only way into the SQE state.
func TestSendQueueError(t *testing.T) {
	dev := rdmatest.Open(t)
	e := newExposure(t, dev, uverbs.UC, uverbs.WindowType2)
	e.bind(t, windowAt, windowLen, uverbs.RemoteWrite)
	e.b.Recv(t, uverbs.RecvWR{ID: 3})
	rdmatest.Must(e.b.QP.Bind(uverbs.BindWR{ID: 1, Window: e.window, Slice: e.hidden.Slice(0, 1), Access: uverbs.RemoteWrite}))(t)
	if isRXE(dev) { // It has no such state.
		wcs := rdmatest.Await(t, e.b.CQ, 2)
		if wcs[0].Op == uverbs.OpRecv {
			wcs[0], wcs[1] = wcs[1], wcs[0]
		}
		match(t, e.b.QP, wcs, failed(1, uverbs.OpBind, bindFailure(dev)), flushed(3, uverbs.OpRecv))
		equal(t, "the state", stateOf(t, e.b.QP), uverbs.StateError)
		return
	}
	e.b.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpWrite})
	expect(t, e.b, failed(1, uverbs.OpBind, bindFailure(dev)), flushed(2, uverbs.OpWrite))
	equal(t, "the state", stateOf(t, e.b.QP), uverbs.StateSQE)
	e.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled})
	expect(t, e.b, done(3, uverbs.OpRecv, 0))

	rdmatest.Check(t, e.b.QP.Modify(uverbs.QPChange{State: uverbs.StateRTS}))
	rdmatest.Check(t, e.b.QP.Err())
	(&link{a: e.b, b: e.a}).ping(t)
}

func TestWindowList(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureWindowList)
	most := dev.Attr().MaxBindSGEs
	l := newLink(t, dev, uverbs.QPConfig{Windows: true, SendDepth: 5, BindSGEs: most})
	window := rdmatest.Must(l.b.PD.NewMW(uverbs.WindowList))(t)
	var regions [2]*uverbs.MR
	for i := range regions {
		regions[i] = rdmatest.Must(l.b.PD.Share(l.b.MR, uverbs.LocalWrite|uverbs.WindowBind))(t)
	}
	// The pieces run backwards, with gaps between them, through both regions.
	var pieces []uverbs.Slice
	for i := range most + 1 {
		end := playground - 200*i
		pieces = append(pieces, regions[i%2].Slice(end-100-i, end))
	}
	wr := uverbs.BindWR{Window: window, Access: readWrite}
	var remote uverbs.Remote
	for _, count := range []int{1, 4, 5, most, 2} {
		remote = rdmatest.Must(l.b.QP.BindList(wr, append([]uverbs.Slice{{}}, pieces[:count]...)...))(t)
		l.b.Succeed(t)
		data, want := l.fill()
		rest := data[:remote.Len]
		for i := range count {
			rest = rest[copy(want[playground-200*i-100-i:playground-200*i], rest):]
		}
		equal(t, "the start and the bytes left over", remote.Addr+uint64(len(rest)), 0)
		rdmatest.Check(t, l.a.QP.Write(0, l.a.MR.Slice(0, int(remote.Len)), remote))
		l.a.Succeed(t)
		sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], want)
	}
	expectError(t, errorOf(l.b.QP.BindList(wr, pieces...)), uverbs.ErrTooManySGEs, strconv.Itoa(most))
	expectError(t, errorOf(l.b.QP.BindList(wr)), syscall.EINVAL, "1 byte")
	expectError(t, errorOf(l.b.QP.BindList(uverbs.BindWR{Window: rdmatest.Must(l.b.PD.NewMW(uverbs.WindowType1))(t)}, pieces[:2]...)), uverbs.ErrTooManySGEs)

	ctx := rdmatest.Context(t)
	rdmatest.NoAllocation(t, func() {
		var err error
		remote, err = l.b.QP.BindList(wr, pieces[0], pieces[1])
		rdmatest.Check(t, err)
		rdmatest.Check(t, errorOf(l.b.CQ.Next(ctx)))
	})
	for range 5 {
		remote = rdmatest.Must(l.b.QP.BindList(wr, pieces[:2]...))(t)
	}
	rdmatest.Await(t, l.b.CQ, 5)

	// The peer gives the key back, as storage protocols do, and that lets go of every region.
	expectError(t, regions[1].Close(), uverbs.ErrInUse, "window")
	l.b.Recv(t, uverbs.RecvWR{})
	l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSendInvalidate, Invalidate: remote.Key})
	l.a.Succeed(t)
	equal(t, "the invalidated key", l.b.Succeed(t).Invalidated, remote.Key)
	rdmatest.Check(t, regions[1].Close())

	remote = rdmatest.Must(l.b.QP.BindList(wr, pieces[0]))(t)
	l.b.Send(t, uverbs.SendWR{Op: uverbs.OpLocalInvalidate, Flags: uverbs.Unsignaled, Invalidate: remote.Key})
	remote = rdmatest.Must(l.b.QP.BindList(wr, pieces[2], pieces[0]))(t)
	expect(t, l.b, done(0, uverbs.OpBind, 0), done(0, uverbs.OpBind, 0))
	rdmatest.Check(t, regions[0].Revoke())
	l.expectDenial(t, uverbs.OpWrite, remote, 1)
}
