package conformance

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A bad request in the middle of a batch stops it there, and does no harm.
func TestRefusedSend(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport, SendSGEs: 2, MaxInline: 31})
		word, remote := l.a.MR.Slice(0, 8), l.b.MR.Remote()
		readOnly, closed := rdmatest.Must(l.a.PD.Alloc(8, 0))(t), rdmatest.Must(l.a.PD.Alloc(8, 0))(t)
		stale := closed.Slice(0, 8)
		rdmatest.Check(t, closed.Close())
		mtu := int(portOf(t, l.a).MTU)
		unreliable, datagram, srd := transports[1:3], transports[2:3], transports[3:]
		addressed, writing, reading := transports[2:], slices.Concat(connected, srd), slices.Concat(reliable, srd)

		for _, c := range []struct {
			name  string
			on    []uverbs.QPType
			needs uverbs.Features
			wr    uverbs.SendWR
			cause error
			says  string
		}{
			{"too many entries", transports, 0, uverbs.SendWR{Op: uverbs.OpSend, Local: word, SGL: []uverbs.Slice{word, word}}, uverbs.ErrTooManySGEs, "for 2"},
			{"inline too large", transports, 0, uverbs.SendWR{Op: uverbs.OpSend, Inline: make([]byte, 32)}, uverbs.ErrInlineTooLarge, "31"},
			{"inline and slices", transports, 0, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte{1}, Local: word}, syscall.EINVAL, "Inline"},
			{"unknown opcode", transports, 0, uverbs.SendWR{Op: 200}, syscall.EINVAL, "Op"},
			{"no opcode", transports, 0, uverbs.SendWR{}, syscall.EINVAL, "Op"},
			{"completion's opcode", transports, 0, uverbs.SendWR{Op: uverbs.OpRecv}, syscall.EINVAL, "Op"},
			{"another PD", transports, 0, uverbs.SendWR{Op: uverbs.OpSend, Local: l.b.MR.Slice(0, 8)}, syscall.EINVAL, "another PD"},
			{"closed region", transports, 0, uverbs.SendWR{Op: uverbs.OpSend, Local: stale}, os.ErrClosed, "region"},
			{"read", unreliable, 0, uverbs.SendWR{Op: uverbs.OpRead, Local: word, Remote: remote}, syscall.EINVAL, "type of QP"},
			{"atomic", unreliable, 0, uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: word, Remote: remote}, syscall.EINVAL, "type of QP"},
			{"write", datagram, 0, uverbs.SendWR{Op: uverbs.OpWrite, Local: word, Remote: remote}, syscall.EINVAL, "type of QP"},
			{"over the MTU", datagram, 0, uverbs.SendWR{Op: uverbs.OpSend, Local: l.a.MR.Slice(0, mtu+1)}, uverbs.ErrMessageSize, strconv.Itoa(mtu)},
			{"no handle", addressed, 0, uverbs.SendWR{Op: uverbs.OpSend, To: uverbs.Destination{QP: l.to.QP}}, syscall.EINVAL, "To.AH"},
			{"wide QP number", addressed, 0, uverbs.SendWR{Op: uverbs.OpSend, To: uverbs.Destination{AH: l.to.AH, QP: 1 << 24}}, syscall.EINVAL, "24 bits"},
			{"beyond the remote", writing, 0, uverbs.SendWR{Op: uverbs.OpWrite, Local: word, Remote: l.b.MR.Slice(0, 7).Remote()}, uverbs.ErrOutOfRange, "Remote"},
			{"write without a remote", connected, 0, uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte{1}}, uverbs.ErrAccess, "Remote is zero"},
			{"read without a remote", reading, 0, uverbs.SendWR{Op: uverbs.OpRead, Local: word}, uverbs.ErrAccess, "Remote is zero"},
			{"atomic without a remote", reliable, uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: word}, uverbs.ErrAccess, "Remote is zero"},
			{"remote grants nothing", writing, 0, uverbs.SendWR{Op: uverbs.OpWrite, Local: word, Remote: readOnly.Remote()}, uverbs.ErrAccess, "Remote"},
			{"invalidate without Windows", reliable, uverbs.FeatureWindowType2, uverbs.SendWR{Op: uverbs.OpLocalInvalidate}, syscall.EINVAL, "Windows"},
			{"inline read", reading, 0, uverbs.SendWR{Op: uverbs.OpRead, Inline: []byte{1}, Remote: remote}, syscall.EINVAL, "Inline"},
			{"read into read-only", reading, 0, uverbs.SendWR{Op: uverbs.OpRead, Local: readOnly.Slice(0, 8), Remote: remote}, uverbs.ErrAccess, "LocalWrite"},
			{"fence", srd, 0, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Fence}, errors.ErrUnsupported, "no order"},
			{"empty write", srd, 0, uverbs.SendWR{Op: uverbs.OpWrite}, syscall.EINVAL, "not empty"},
			{"misaligned atomic", reliable, uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: word, Remote: l.b.MR.Slice(4, 12).Remote()}, syscall.EINVAL, "aligned"},
			{"short result", reliable, uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpCompareSwap, Local: word.Slice(0, 4), Remote: remote}, syscall.EINVAL, "exactly 8"},
		} {
			if !slices.Contains(c.on, transport) {
				continue
			}
			t.Run(c.name, func(t *testing.T) {
				needs(t, dev, c.needs)
				if c.wr.To.QP == 0 && c.name != "no handle" {
					c.wr.To = l.to
				}
				good := uverbs.SendWR{ID: 1, Op: uverbs.OpSend, Local: word, To: l.to}
				l.b.Recv(t, uverbs.RecvWR{ID: 1, Local: l.b.MR.Slice(0, 64)})
				n, err := l.a.QP.PostSend(good, c.wr, good)
				equal(t, "requests posted", n, 1)
				expectError(t, err, c.cause, c.says, dev.Name())
				expectNoOtherLimit(t, err, c.cause)
				expect(t, l.a, done(1, uverbs.OpSend, 8))
				expect(t, l.b, done(1, uverbs.OpRecv, l.header+8))
			})
		}
		l.ping(t)
	})
}

// expectNoOtherLimit tells apart the three that libibverbs reports with one errno.
func expectNoOtherLimit(t *testing.T, err, cause error) {
	t.Helper()
	for _, limit := range []error{uverbs.ErrQueueFull, uverbs.ErrTooManySGEs, uverbs.ErrInlineTooLarge} {
		if errors.Is(err, limit) && !errors.Is(cause, limit) {
			t.Errorf("%q also matches %q", err, limit)
		}
	}
}

func TestRefusedReceive(t *testing.T) {
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.UD, RecvSGEs: 2})
	room, readOnly := l.b.MR.Slice(0, 64), rdmatest.Must(l.b.PD.Alloc(64, uverbs.RemoteRead))(t)
	for _, c := range []struct {
		name  string
		wr    uverbs.RecvWR
		cause error
		says  string
	}{
		{"too many entries", uverbs.RecvWR{SGL: []uverbs.Slice{room, room, room}}, uverbs.ErrTooManySGEs, "for 2"},
		{"read-only", uverbs.RecvWR{Local: readOnly.Slice(0, 64)}, uverbs.ErrAccess, "LocalWrite"},
		{"another PD", uverbs.RecvWR{Local: l.a.MR.Slice(0, 64)}, syscall.EINVAL, "another PD"},
		{"no room for the header", uverbs.RecvWR{Local: room.Slice(0, uverbs.GRHLen-1)}, uverbs.ErrMessageSize, "40"},
	} {
		t.Run(c.name, func(t *testing.T) {
			n, err := l.b.QP.PostRecv(uverbs.RecvWR{ID: 1, Local: room}, c.wr, uverbs.RecvWR{ID: 3, Local: room})
			equal(t, "requests posted", n, 1)
			expectError(t, err, c.cause, c.says)
			l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, To: l.to})
			expect(t, l.b, done(1, uverbs.OpRecv, l.header))
			l.ping(t)
		})
	}
}

// A queue takes exactly its depth, and only polling frees a slot.
func TestQueueFull(t *testing.T) {
	dev := rdmatest.Open(t)
	for _, depth := range []int{1, 5, 8} {
		t.Run(strconv.Itoa(depth), func(t *testing.T) {
			l := newLink(t, dev, uverbs.QPConfig{SendDepth: depth, RecvDepth: depth})
			sends, recvs := slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpSend, To: l.to}}, depth+2), slices.Repeat([]uverbs.RecvWR{{Local: l.b.MR.Slice(0, 1)}}, depth+2)
			full := func(want, n int, err error) {
				t.Helper()
				equal(t, "requests posted", n, want)
				expectError(t, err, uverbs.ErrQueueFull, "all "+strconv.Itoa(depth))
				expectNoOtherLimit(t, err, uverbs.ErrQueueFull)
			}
			post := func(want int) {
				t.Helper()
				n, err := l.b.QP.PostRecv(recvs...)
				full(want, n, err)
				n, err = l.a.QP.PostSend(sends...)
				full(want, n, err)
			}
			post(depth)
			rdmatest.Await(t, l.b.CQ, depth)
			n, err := l.a.QP.PostSend(sends[0])
			full(0, n, err)
			rdmatest.Await(t, l.a.CQ, depth)

			post(depth)
			post(0)
			l.a.Succeed(t)
			l.b.Succeed(t)
			post(1)
			expect(t, l.a, slices.Repeat([]outcome{done(0, uverbs.OpSend, 0)}, depth)...)
			expect(t, l.b, slices.Repeat([]outcome{done(0, uverbs.OpRecv, 0)}, depth)...)
		})
	}
}

// A queue of nothing but unsignalled requests goes on for ever, whether its owner
// polls or waits for room.
func TestOnlyUnsignaled(t *testing.T) {
	const count = 40
	dev := rdmatest.Open(t)
	for _, depth := range []int{1, 6} {
		l := newLink(t, dev, uverbs.QPConfig{SendDepth: depth})
		for name, post := range map[string]func(*testing.T, uverbs.SendWR){
			"Poll": func(t *testing.T, wr uverbs.SendWR) {
				eventually(t, "room", func() bool {
					expectNothing(t, l.a.CQ)
					_, err := l.a.QP.PostSend(wr)
					if !errors.Is(err, uverbs.ErrQueueFull) {
						rdmatest.Check(t, err)
					}
					return err == nil
				})
			},
			"WaitRoom": func(t *testing.T, wr uverbs.SendWR) {
				rdmatest.Check(t, l.a.QP.WaitRoom(rdmatest.Context(t)))
				l.a.Send(t, wr)
			},
		} {
			t.Run(name+"/"+strconv.Itoa(depth), func(t *testing.T) {
				data, want := l.fill()
				copy(want, data[:count])
				for i := range count {
					post(t, uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: l.a.MR.Slice(i, i+1), Remote: l.b.MR.Slice(i, i+1).Remote(), To: l.to})
				}
				rdmatest.Check(t, l.a.QP.Drain(rdmatest.Context(t)))
				expectNothing(t, l.a.CQ)
				settle(t, l.a, l.b)
				sameBytes(t, "written memory", l.b.MR.Bytes()[:playground], want)
			})
		}
	}
}

// WaitRoom needs one request to end, not all of them, and leaves its completion.
func TestWaitRoom(t *testing.T) {
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{SendDepth: 2})
	notOnIWARP(t, l.a)
	l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpSend}, uverbs.SendWR{ID: 1, Op: uverbs.OpSend})
	result := asleep(rdmatest.Context(t), t, l.a.QP.WaitRoom)
	l.b.Recv(t, uverbs.RecvWR{})
	rdmatest.Check(t, <-result)
	l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpSend})
	expect(t, l.a, done(1, uverbs.OpSend, 0))
	expectNothing(t, l.a.CQ)
}
