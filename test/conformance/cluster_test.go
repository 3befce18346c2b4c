package conformance

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// inbox is an SRQ, with a CQ and a region, and what a request needs to reach it.
type inbox struct {
	*rdmatest.Side
	srq     *uverbs.SRQ
	address uverbs.SendWR
}

func newXRCInbox(t *testing.T, domain *uverbs.XRCDomain, dev *uverbs.Device) *inbox {
	t.Helper()
	in := &inbox{Side: rdmatest.NewSide(t, dev, uverbs.QPConfig{})}
	in.srq = rdmatest.Must(in.PD.NewSRQ(uverbs.SRQConfig{XRCDomain: domain, CQ: in.CQ, Depth: 4}))(t)
	in.address.SRQ = in.srq.Number()
	return in
}

func newDCInbox(t *testing.T, from *rdmatest.Side, key uverbs.DCKey) *inbox {
	t.Helper()
	in := &inbox{Side: rdmatest.NewSide(t, from.PD.Device(), uverbs.QPConfig{})}
	in.srq = rdmatest.Must(in.PD.NewSRQ(uverbs.SRQConfig{Depth: 4}))(t)
	in.QP = rdmatest.Must(in.PD.NewQP(uverbs.QPConfig{Type: uverbs.DCTarget, RecvCQ: in.CQ, SRQ: in.srq, DCKey: key}))(t)
	expectError(t, errorOf(in.QP.Endpoint()), uverbs.ErrState, "Activate")
	equal(t, "the state", stateOf(t, in.QP), uverbs.StateInit)
	rdmatest.Check(t, in.QP.Activate())
	in.address.To = from.To(t, in.Side)
	return in
}

// newXRC returns a sender that is connected to a QP in a new domain.
func newXRC(t *testing.T, dev *uverbs.Device, file *os.File, config uverbs.QPConfig) (*rdmatest.Side, *uverbs.QP, *uverbs.XRCDomain) {
	t.Helper()
	config.Type = uverbs.XRCSend
	from, domain := rdmatest.NewSide(t, dev, config), rdmatest.Must(dev.NewXRCDomain(file))(t)
	receiver := rdmatest.Must(rdmatest.Must(dev.NewPD())(t).NewQP(uverbs.QPConfig{Type: uverbs.XRCRecv, XRCDomain: domain}))(t)
	rdmatest.Connect(t, from.QP, receiver, uverbs.ConnectOptions{})
	return from, receiver, domain
}

func (in *inbox) direct(wr uverbs.SendWR) uverbs.SendWR {
	wr.SRQ, wr.To = in.address.SRQ, in.address.To
	return wr
}

// exercise runs every operation in every shape, and so wraps a shallow ring at each place.
func (in *inbox) exercise(t *testing.T, from *rdmatest.Side) {
	t.Helper()
	l := &link{a: from, b: in.Side, seed: uint8(in.QP.Number())}
	local, remote := from.MR.Slice(0, 5000), in.MR.Slice(8, 5008)
	for _, shape := range []uverbs.SendWR{
		{Local: local}, {Local: local.Slice(0, 7), SGL: []uverbs.Slice{local.Slice(7, 60)}}, {Inline: local.Bytes()[:3]}, {Inline: local.Bytes()[:64]}, {},
	} {
		length := shape.Local.Len() + len(shape.Inline)
		for _, s := range shape.SGL {
			length += s.Len()
		}
		for _, op := range []uverbs.Opcode{uverbs.OpSend, uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpWriteImm, uverbs.OpRead} {
			if op == uverbs.OpRead && shape.Inline != nil {
				continue
			}
			ours, theirs := l.fill()
			wr, arrival := in.direct(shape), done(2, uverbs.OpRecv, length)
			wr.ID, wr.Op, wr.Imm, wr.Remote = 1, op, 77, remote.Remote()
			arrives := op != uverbs.OpWrite && op != uverbs.OpRead
			if arrives {
				rdmatest.Must(in.srq.PostRecv(uverbs.RecvWR{ID: 2, Local: remote}))(t)
			}
			from.Send(t, wr)
			expect(t, from, done(1, op, length))
			switch op {
			case uverbs.OpSendImm:
				arrival = arrival.withImm(77)
			case uverbs.OpWriteImm:
				arrival = done(2, uverbs.OpRecvWrite, length).withImm(77)
			default:
			}
			if arrives {
				expect(t, in.Side, arrival)
			}
			if op == uverbs.OpRead {
				copy(ours[:length], theirs[8:])
			} else {
				copy(theirs[8:], ours[:length])
			}
			sameBytes(t, "our memory", from.MR.Bytes()[:playground], ours)
			sameBytes(t, "their memory", in.MR.Bytes()[:playground], theirs)
		}
	}

	if !from.PD.Device().Supports(uverbs.FeatureAtomics) {
		return
	}
	binary.NativeEndian.PutUint64(remote.Bytes(), 40)
	from.Send(t,
		in.direct(uverbs.SendWR{Op: uverbs.OpFetchAdd, Flags: uverbs.Unsignaled, Value: 2, Local: local.Slice(0, 8), Remote: remote.Remote()}),
		in.direct(uverbs.SendWR{Op: uverbs.OpCompareSwap, Flags: uverbs.Unsignaled, Compare: 42, Value: 9, Local: local.Slice(8, 16), Remote: remote.Remote()}))
	rdmatest.Check(t, from.QP.Drain(rdmatest.Context(t)))
	word := binary.NativeEndian.Uint64
	equal(t, "the results and the word", [3]uint64{word(local.Bytes()), word(local.Bytes()[8:]), word(remote.Bytes())}, [3]uint64{40, 42, 9})
	expectNothing(t, from.CQ)
}

func TestXRC(t *testing.T) {
	dev, other := rdmatest.Open(t, uverbs.FeatureXRC), rdmatest.Open(t)
	file := rdmatest.Must(os.Create(filepath.Join(t.TempDir(), "domain")))(t)
	from, receiver, domain := newXRC(t, dev, file, uverbs.QPConfig{SendDepth: 3})
	shared := rdmatest.Must(other.NewXRCDomain(file))(t)
	rdmatest.Check(t, file.Close())
	expectError(t, errorOf(dev.NewXRCDomain(file)), os.ErrClosed)
	near, far := newXRCInbox(t, domain, dev), newXRCInbox(t, shared, other)
	near.QP, far.QP = receiver, rdmatest.Must(far.PD.OpenQP(shared, receiver.Number()))(t)
	near.exercise(t, from)

	expectError(t, errorOf(far.PD.OpenQP(shared, from.QP.Number())), syscall.EINVAL, "no such QP")
	expectError(t, from.QP.Send(0, from.MR.Slice(0, 1)), syscall.EINVAL, "needs SRQ")
	expectError(t, from.QP.Recv(0, from.MR.All()), syscall.EINVAL, "no such queue")
	expectError(t, errorOf(receiver.PostSend(uverbs.SendWR{Op: uverbs.OpSend})), syscall.EINVAL, "no such queue")

	// The QP outlives its creator's handle, and the domain its first opener.
	expectError(t, domain.Close(), uverbs.ErrInUse)
	rdmatest.Check(t, errors.Join(receiver.Close(), near.srq.Close(), domain.Close()))
	equal(t, "the state", stateOf(t, far.QP), uverbs.StateRTS)
	far.exercise(t, from)

	stranger := newXRCInbox(t, rdmatest.Must(dev.NewXRCDomain(nil))(t), dev)
	from.Send(t, stranger.direct(uverbs.SendWR{Op: uverbs.OpSend}))
	expect(t, from, failed(0, uverbs.OpSend, uverbs.StatusRemoteInvalidRequest))
}

func TestXRCReceiveHoldsItsRegion(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureXRC)
	from, receiver, domain := newXRC(t, dev, nil, uverbs.QPConfig{})
	in := newXRCInbox(t, domain, dev)
	in.QP = receiver
	rdmatest.Must(in.srq.PostRecv(uverbs.RecvWR{ID: 1, Local: in.MR.All()}, uverbs.RecvWR{ID: 2, Local: in.MR.All()}))(t)
	expectError(t, in.MR.Close(), uverbs.ErrInUse, "SRQ")
	from.Send(t, in.direct(uverbs.SendWR{Op: uverbs.OpSend}))
	from.Succeed(t)

	// The next SRQ has the same index, and must not be given that completion.
	rdmatest.Check(t, errors.Join(in.srq.Close(), in.MR.Close()))
	next := rdmatest.Must(in.PD.NewSRQ(uverbs.SRQConfig{XRCDomain: domain, CQ: in.CQ}))(t)
	rdmatest.Must(next.PostRecv(uverbs.RecvWR{ID: 3}))(t)
	expect(t, in.Side, done(1, uverbs.OpRecv, 0))
	expectNothing(t, in.CQ)
	rdmatest.Check(t, errors.Join(receiver.Shutdown(rdmatest.Context(t)), receiver.Reset()))
}

func TestDC(t *testing.T) {
	from := rdmatest.NewSide(t, rdmatest.Open(t, uverbs.FeatureDC), uverbs.QPConfig{Type: uverbs.DCInitiator, SendDepth: 3})
	rdmatest.Check(t, from.QP.Activate())
	first, second := newDCInbox(t, from, 0x0102030405060708), newDCInbox(t, from, 0)
	first.exercise(t, from)
	second.exercise(t, from)
	equal(t, "the target's state", stateOf(t, first.QP), uverbs.StateRTR)
	expectError(t, first.QP.Fail(os.ErrClosed), uverbs.ErrState, "DCTarget")
	expectError(t, first.QP.Reset(), uverbs.ErrState)
	expectError(t, from.QP.Send(0, from.MR.Slice(0, 1)), syscall.EINVAL, "To.AH")

	narrow := rdmatest.Must(first.PD.NewQP(first.QP.Config()))(t)
	rdmatest.Check(t, narrow.ActivateWithOptions(uverbs.ConnectOptions{MTU: 256}))
	equal(t, "the MTU", rdmatest.Must(narrow.Endpoint())(t).MTU, 256)
	rdmatest.Check(t, narrow.Close())

	// A target ignores a wrong key. That fails the initiator, but not the target.
	rdmatest.Check(t, errors.Join(from.QP.Reset(), from.QP.ActivateWithOptions(impatient)))
	wrong := first.direct(uverbs.SendWR{ID: 1, Op: uverbs.OpSend})
	wrong.To.DCKey++
	from.Send(t, wrong, second.direct(uverbs.SendWR{ID: 2, Op: uverbs.OpWrite}))
	expect(t, from, failed(1, uverbs.OpSend, uverbs.StatusRetryExceeded), flushed(2, uverbs.OpWrite))
	rdmatest.Check(t, errors.Join(from.QP.Reset(), from.QP.Activate()))
	first.exercise(t, from)
	rdmatest.Check(t, errors.Join(first.QP.Shutdown(rdmatest.Context(t)), first.QP.Close(), first.srq.Close()))
}

func TestQueuesThatATypeLacksAreRefused(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureXRC|uverbs.FeatureDC)
	domain := rdmatest.Must(dev.NewXRCDomain(nil))(t)
	in := newXRCInbox(t, domain, dev)
	srq := rdmatest.Must(in.PD.NewSRQ(uverbs.SRQConfig{}))(t)
	for says, config := range map[string]uverbs.QPConfig{
		"belongs to no QP": {SRQ: in.srq}, "takes no SRQ": {Type: uverbs.DCInitiator, SRQ: srq}, "needs an SRQ": {Type: uverbs.DCTarget},
		"needs an XRCDomain": {Type: uverbs.XRCRecv}, "no other type": {XRCDomain: domain}, "no receive queue": {Type: uverbs.XRCSend, RecvDepth: 1},
		"no send queue": {Type: uverbs.DCTarget, SRQ: srq, SendDepth: 1}, "no DCKey": {Type: uverbs.DCInitiator, DCKey: 1},
		"cannot bind": {Type: uverbs.XRCSend, Windows: true},
	} {
		config.SendCQ = in.CQ
		expectError(t, errorOf(in.PD.NewQP(config)), syscall.EINVAL, says)
	}
	expectError(t, errorOf(in.PD.NewSRQ(uverbs.SRQConfig{XRCDomain: domain})), syscall.EINVAL, "both")
	sender := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.XRCSend})
	expectError(t, sender.QP.Connect(rdmatest.Must(sender.QP.Endpoint())(t)), syscall.EINVAL, "the peer's is XRCSend")
}

func TestNoInlineSpaceAndNoReceiveQueue(t *testing.T) {
	dev := rdmatest.Open(t)
	a := rdmatest.NewSide(t, dev, uverbs.QPConfig{RecvDepth: uverbs.None, MaxInline: uverbs.None})
	l := join(t, a, rdmatest.NewSide(t, dev, uverbs.QPConfig{}), uverbs.ConnectOptions{})
	config := a.QP.Config()
	equal(t, "the sizes", [3]int{config.RecvDepth, config.RecvSGEs, config.MaxInline}, [3]int{uverbs.None, 0, uverbs.None})
	expectError(t, a.QP.Recv(0, a.MR.All()), syscall.EINVAL, "no such queue")
	expectError(t, a.QP.SendInline(0, []byte{1}), uverbs.ErrInlineTooLarge)
	l.ping(t)
	l.reconnect(t, uverbs.ConnectOptions{})
	l.b.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: l.b.MR.Slice(0, 8), Remote: a.MR.Remote()})
	l.b.Succeed(t)
	rdmatest.Check(t, a.QP.Shutdown(rdmatest.Context(t)))
}

func TestNoRoomWithoutASendQueue(t *testing.T) {
	_, receiver, _ := newXRC(t, rdmatest.Open(t, uverbs.FeatureXRC), nil, uverbs.QPConfig{})
	expectError(t, receiver.WaitRoom(rdmatest.Context(t)), syscall.EINVAL, "no such queue")
}

func TestNoAllocationInClusters(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureXRC|uverbs.FeatureDC)
	sender, _, domain := newXRC(t, dev, nil, uverbs.QPConfig{})
	initiator := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.DCInitiator})
	rdmatest.Check(t, initiator.QP.Activate())
	for from, in := range map[*rdmatest.Side]*inbox{sender: newXRCInbox(t, domain, dev), initiator: newDCInbox(t, initiator, 1)} {
		ctx := rdmatest.Context(t)
		rdmatest.NoAllocation(t, func() {
			var text [40]byte
			_, err := in.srq.PostRecv(uverbs.RecvWR{Local: in.MR.All()})
			rdmatest.Check(t, err)
			rdmatest.Check(t, errorOf(from.QP.PostSend(
				uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: from.MR.Slice(0, 8), Remote: in.MR.Remote(), SRQ: in.address.SRQ, To: in.address.To},
				uverbs.SendWR{Op: uverbs.OpSend, Inline: text[:], SRQ: in.address.SRQ, To: in.address.To})))
			rdmatest.Check(t, errorOf(from.CQ.Next(ctx)))
			rdmatest.Check(t, errorOf(in.CQ.Next(ctx)))
		})
	}
}
