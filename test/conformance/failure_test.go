package conformance

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// impatient gives up on a silent peer at once. It suits only requests that must fail.
var impatient = uverbs.ConnectOptions{AckTimeout: time.Millisecond, Retries: 1}

// bare leaves every check of a range to the peer's adapter.
func bare(r uverbs.Remote) uverbs.Remote { return uverbs.Remote{Addr: r.Addr, Key: r.Key} }

// expectFailure checks that wr fails even though it is unsignalled, that requests
// before and after its failure are flushed, and that the QP remembers the cause.
func (l *link) expectFailure(t *testing.T, wr uverbs.SendWR, status uverbs.Status) {
	t.Helper()
	rdmatest.Check(t, l.a.QP.Err())
	wr.ID, wr.Flags = 1, wr.Flags|uverbs.Unsignaled
	var cause error = status
	switch {
	case isSRD(l.a.QP): // It fails alone.
		l.a.Send(t, wr)
		expect(t, l.a, failed(1, wr.Op, status))
		rdmatest.Check(t, l.a.QP.Err())
		l.ping(t)
		return
	case isIWARP(l.a): // The peer just hangs up, and a send or a write has left by then.
		l.a.Send(t, wr, uverbs.SendWR{ID: 2, Op: uverbs.OpRead, Flags: uverbs.Unsignaled, Local: l.a.MR.Slice(0, 1), Remote: bare(l.b.MR.Remote())})
		if wr.Op == uverbs.OpRead {
			expect(t, l.a, flushed(1, wr.Op))
		}
		expect(t, l.a, flushed(2, uverbs.OpRead))
		cause = rdmatest.ErrHungUp
	default:
		l.a.Send(t, wr, uverbs.SendWR{ID: 2, Op: uverbs.OpWrite, Flags: uverbs.Unsignaled})
		expect(t, l.a, failed(1, wr.Op, status), flushed(2, uverbs.OpWrite))
	}
	l.a.Send(t, uverbs.SendWR{ID: 3, Op: uverbs.OpSend})
	expect(t, l.a, flushed(3, uverbs.OpSend))
	l.a.Recv(t, uverbs.RecvWR{ID: 4})
	expect(t, l.a, flushed(4, uverbs.OpRecv))
	expectError(t, l.a.QP.Err(), cause)
	equal(t, "the state", stateOf(t, l.a.QP), uverbs.StateError)
}

func TestRemoteAccessError(t *testing.T) {
	dev := rdmatest.Open(t)
	l := newLink(t, dev, uverbs.QPConfig{})
	grants := l.b.MR.Access()
	forbidden := rdmatest.Must(l.b.PD.Register(l.b.MR.Bytes(), uverbs.LocalWrite))(t)
	foreign := rdmatest.Must(l.a.PD.Register(l.b.MR.Bytes(), grants))(t)
	part := rdmatest.Must(l.b.PD.Register(l.b.MR.Bytes()[64:128], grants))(t).Remote()
	closed := rdmatest.Must(l.b.PD.Register(l.b.MR.Bytes(), grants))(t)
	stale := closed.Remote()
	rdmatest.Check(t, closed.Close())

	all := []uverbs.Opcode{uverbs.OpWrite, uverbs.OpRead, uverbs.OpFetchAdd}
	for _, c := range []struct {
		name   string
		ops    []uverbs.Opcode
		remote uverbs.Remote
	}{
		{"bad key", all, uverbs.Remote{Addr: part.Addr, Key: part.Key ^ 1}},
		{"closed region", all[:1], stale},
		{"before the start", all[1:], uverbs.Remote{Addr: part.Addr - 8, Key: part.Key}},
		{"over the end", all[:2], uverbs.Remote{Addr: part.Addr + part.Len - 7, Key: part.Key}},
		{"not granted", all, forbidden.Remote()},
		{"another PD", all[:2], foreign.Remote()},
	} {
		for _, op := range c.ops {
			t.Run(fmt.Sprintf("%s/%v", c.name, op), func(t *testing.T) {
				if op == uverbs.OpFetchAdd {
					needs(t, dev, uverbs.FeatureAtomics)
				}
				l.reconnect(t, uverbs.ConnectOptions{})
				_, want := l.fill()
				l.expectFailure(t, uverbs.SendWR{Op: op, Value: 1, Local: l.a.MR.Slice(0, 8), Remote: bare(c.remote)}, uverbs.StatusRemoteAccess)
				sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], want)
			})
		}
	}
}

func TestRequestFailure(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureRC)
	l := newLink(t, dev, uverbs.QPConfig{})
	message := uverbs.SendWR{Op: uverbs.OpSend, Local: l.a.MR.Slice(0, 100)}
	write := uverbs.SendWR{Op: withImm(l.a, uverbs.OpWriteImm), Local: message.Local, Remote: l.b.MR.Remote()}
	for _, c := range []struct {
		name    string
		options uverbs.ConnectOptions
		peer    uverbs.QPState
		wr      uverbs.SendWR
		status  uverbs.Status
	}{
		{"no receive", uverbs.ConnectOptions{RNRRetries: uverbs.NoRetries}, 0, message, uverbs.StatusRNRRetryExceeded},
		{"no receive after retries", uverbs.ConnectOptions{RNRRetries: 2}, 0, message, uverbs.StatusRNRRetryExceeded},
		{"no receive for an immediate", uverbs.ConnectOptions{RNRRetries: uverbs.NoRetries}, 0, write, uverbs.StatusRNRRetryExceeded},
		{"peer reset", impatient, uverbs.StateReset, message, uverbs.StatusRetryExceeded},
		{"peer failed", impatient, uverbs.StateError, write, uverbs.StatusRetryExceeded},
	} {
		t.Run(c.name, func(t *testing.T) {
			l.reconnect(t, c.options)
			if c.peer != 0 {
				rdmatest.Check(t, l.b.QP.Modify(uverbs.QPChange{State: c.peer}))
			}
			l.expectFailure(t, c.wr, c.status)
		})
	}

	t.Run("receive too short", func(t *testing.T) {
		l.reconnect(t, uverbs.ConnectOptions{})
		_, want := l.fill()
		l.b.Recv(t, uverbs.RecvWR{ID: 1, Local: l.b.MR.Slice(0, 99)}, uverbs.RecvWR{ID: 2})
		ours, theirs := uverbs.StatusRemoteInvalidRequest, uverbs.StatusLocalLength
		if isRXE(dev) {
			// Its send_data_in waits for ENOSPC, but copy_data reports EINVAL.
			ours, theirs = uverbs.StatusRemoteOperation, uverbs.StatusLocalOperation
		}
		l.expectFailure(t, message, ours)
		expect(t, l.b, failed(1, uverbs.OpRecv, theirs), flushed(2, uverbs.OpRecv))
		expectError(t, l.b.QP.Err(), theirs)
		sameBytes(t, "memory after the receive", l.b.MR.Bytes()[99:playground], want[99:])
	})

	t.Run("QP grants nothing", func(t *testing.T) {
		l.reconnect(t, uverbs.ConnectOptions{Access: uverbs.NoAccess})
		l.ping(t)
		_, want := l.fill()
		l.expectFailure(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: message.Local, Remote: write.Remote}, uverbs.StatusRemoteInvalidRequest)
		sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], want)
	})

	t.Run("successes before it stay successes", func(t *testing.T) {
		needs(t, dev, uverbs.FeatureConnect)
		l.reconnect(t, uverbs.ConnectOptions{})
		good := uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, Local: message.Local, Remote: write.Remote}
		silent, bad := good, good
		silent.ID, silent.Flags = 2, uverbs.Unsignaled
		bad.ID, bad.Remote.Key = 3, good.Remote.Key^1
		l.a.Send(t, good, silent, bad)
		expect(t, l.a, done(1, uverbs.OpWrite, 100), failed(3, uverbs.OpWrite, uverbs.StatusRemoteAccess))
	})

	t.Run("peer closed", func(t *testing.T) {
		l.reconnect(t, impatient)
		rdmatest.Check(t, l.b.QP.Close())
		l.expectFailure(t, message, uverbs.StatusRetryExceeded)
	})
}

// By default a send waits for a receive for ever.
func TestLateReceive(t *testing.T) {
	dev := rdmatest.Open(t)
	l, bystander := newLink(t, dev, uverbs.QPConfig{}), newLink(t, dev, uverbs.QPConfig{})
	if isIWARP(l.a) { // It cannot wait.
		l.expectFailure(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("early")}, 0)
		return
	}
	l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpSend, Inline: []byte("early")})
	for range 20 {
		bystander.ping(t)
		expectNothing(t, l.a.CQ)
	}
	l.b.Recv(t, uverbs.RecvWR{ID: 2, Local: l.b.MR.Slice(0, 5)})
	expect(t, l.a, done(1, uverbs.OpSend, 5))
	expect(t, l.b, done(2, uverbs.OpRecv, 5))
	sameBytes(t, "the message", l.b.MR.Bytes()[:5], []byte("early"))
}

// The batches add up to every distance round the ring, and the reset shows that no trace of them stays.
func TestLateSends(t *testing.T) {
	const depth = 7
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport, SendDepth: depth})
		rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
		for i := range depth * depth {
			size := 1 + i%depth
			l.a.Send(t, slices.Repeat([]uverbs.SendWR{{ID: uint64(i), Op: uverbs.OpSend, To: l.to}}, size)...)
			expect(t, l.a, slices.Repeat([]outcome{flushed(uint64(i), uverbs.OpSend)}, size)...)
		}
		l.reconnect(t, uverbs.ConnectOptions{})
		l.ping(t)
		l.ping(t)
	})
}

// The sender on an unreliable connection hears nothing of a refusal, and can go on.
func TestUnreliableLoss(t *testing.T) {
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.UC})
	_, want := l.fill()
	remote := l.b.MR.Remote()
	remote.Key ^= 1
	l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, Local: l.a.MR.Slice(0, 8), Remote: remote})
	expect(t, l.a, done(1, uverbs.OpWrite, 8))
	l.ping(t)
	sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], want)
}

// Each outstanding request is flushed once, in its queue's order, as what it was.
func TestFlushOnError(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureConnect), uverbs.QPConfig{})
	word, remote := l.a.MR.Slice(0, 8), l.b.MR.Remote()
	l.a.Recv(t, uverbs.RecvWR{ID: 1}, uverbs.RecvWR{ID: 2, Local: word}, uverbs.RecvWR{ID: 3})
	// The first send finds no receive, and holds up the others.
	l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpSend},
		uverbs.SendWR{ID: 2, Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: word, Remote: remote},
		uverbs.SendWR{ID: 3, Op: uverbs.OpRead, Local: word, Remote: remote})
	rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))

	wcs := rdmatest.Await(t, l.a.CQ, 6)
	sends := slices.DeleteFunc(slices.Clone(wcs), func(wc uverbs.Completion) bool { return wc.Op == uverbs.OpRecv })
	recvs := slices.DeleteFunc(wcs, func(wc uverbs.Completion) bool { return wc.Op != uverbs.OpRecv })
	match(t, l.a.QP, sends, flushed(1, uverbs.OpSend), flushed(2, uverbs.OpWrite), flushed(3, uverbs.OpRead))
	match(t, l.a.QP, recvs, flushed(1, uverbs.OpRecv), flushed(2, uverbs.OpRecv), flushed(3, uverbs.OpRecv))
	expectNothing(t, l.a.CQ)
	if err := l.a.QP.Err(); !errors.Is(err, uverbs.StatusFlushed) {
		t.Errorf("the QP's error is %v", err)
	}
}

// denial is the status of a read that the peer refuses.
func (l *link) denial() uverbs.Status {
	if isIWARP(l.a) {
		return uverbs.StatusFlushed
	}
	return uverbs.StatusRemoteAccess
}
