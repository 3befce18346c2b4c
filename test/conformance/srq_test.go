package conformance

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// sharing returns an SRQ, and links whose b ends take their receives from it. Those
// have one PD and region, and each its own CQ.
func sharing(t *testing.T, dev *uverbs.Device, config uverbs.SRQConfig, types ...uverbs.QPType) (*uverbs.SRQ, []*link) {
	t.Helper()
	pd := rdmatest.Must(dev.NewPD())(t)
	srq, mr := rdmatest.Must(pd.NewSRQ(config))(t), rdmatest.Must(pd.Alloc(rdmatest.RegionSize, readWrite))(t)
	var links []*link
	for _, transport := range types {
		cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{SingleOwner: config.SingleOwner}))(t)
		qp := rdmatest.Must(pd.NewQP(uverbs.QPConfig{Type: transport, RecvCQ: cq, SRQ: srq, SingleOwner: config.SingleOwner}))(t)
		a := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: transport})
		links = append(links, join(t, a, &rdmatest.Side{PD: pd, CQ: cq, QP: qp, MR: mr}, uverbs.ConnectOptions{}))
	}
	return srq, links
}

// Receives are taken in the order of posting, and come back in the order in which
// the CQs are polled, which shuffles the queue's slots.
func TestSRQ(t *testing.T) {
	const depth, rounds, stride = 5, 15, 256
	dev := rdmatest.Open(t, uverbs.FeatureSRQ)
	for name, single := range map[string]bool{"locked": false, "single owner": true} {
		t.Run(name, func(t *testing.T) {
			last := uverbs.RC
			if dev.Supports(uverbs.FeatureUD) {
				last = uverbs.UD
			}
			srq, links := sharing(t, dev, uverbs.SRQConfig{Depth: depth, SingleOwner: single}, uverbs.RC, uverbs.RC, last)
			mr, random := links[0].b.MR, rand.New(rand.NewPCG(3, 4))
			var queued []int
			post := func(buffer int) error {
				at := buffer * stride
				return errorOf(srq.PostRecv(uverbs.RecvWR{ID: uint64(buffer), Local: mr.Slice(at, at+50), SGL: []uverbs.Slice{mr.Slice(at+50, at+stride)}}))
			}
			for buffer := range depth {
				rdmatest.Check(t, post(buffer))
				queued = append(queued, buffer)
			}
			for round := range rounds {
				expectError(t, post(depth), uverbs.ErrQueueFull, "all 5")
				var payloads [3][60]byte
				for i, l := range links {
					rdmatest.Fill(payloads[i][:], uint8(3*round+i))
					l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: payloads[i][:], To: l.to})
					l.a.Succeed(t)
					settle(t, l.a, l.b)
				}
				// The datagram went last, because its completion does not say that it has arrived.
				taken := slices.Clone(queued[:len(links)])
				queued = queued[len(links):]
				for _, i := range random.Perm(len(links)) {
					l := links[i]
					expect(t, l.b, done(uint64(taken[i]), uverbs.OpRecv, l.header+60))
					sameBytes(t, "a message", mr.Bytes()[taken[i]*stride+l.header:][:60], payloads[i][:])
					rdmatest.Check(t, post(taken[i]))
					queued = append(queued, taken[i])
				}
			}
		})
	}
}

func TestSRQLimit(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureSRQ)
	srq, links := sharing(t, dev, uverbs.SRQConfig{Depth: 8}, uverbs.RC)
	l := links[0]
	consume := func(count int) {
		for range count {
			l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled})
			l.b.Succeed(t)
		}
	}
	rdmatest.Must(srq.PostRecv(make([]uverbs.RecvWR, 8)...))(t)
	for _, limit := range []int{6, 3} {
		rdmatest.Check(t, srq.SetLimit(limit))
		consume(2)
		equal(t, "the limit, when just reached", rdmatest.Must(srq.Limit())(t), limit)
		consume(1)
		expectEvent(t, dev, uverbs.Event{Type: uverbs.EventSRQLimit, SRQ: srq})
		if !isIWARP(l.b) {
			equal(t, "the limit after its event", rdmatest.Must(srq.Limit())(t), 0)
		}
	}
	expectError(t, srq.SetLimit(9), syscall.EINVAL, "limit")
}

// A QP's end takes nothing from the SRQ: neither what is queued, nor what has arrived.
func TestSRQOutlivesQP(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureSRQ)
	srq, links := sharing(t, dev, uverbs.SRQConfig{Depth: 3}, uverbs.RC, uverbs.RC)
	victim, survivor := links[0], links[1]
	expectError(t, errorOf(victim.b.QP.PostRecv(uverbs.RecvWR{})), syscall.EINVAL, "SRQ")
	rdmatest.Must(srq.PostRecv(uverbs.RecvWR{ID: 1}, uverbs.RecvWR{ID: 2}, uverbs.RecvWR{ID: 3}))(t)
	victim.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
	victim.a.Succeed(t)
	settle(t, victim.a, victim.b)

	rdmatest.Check(t, victim.b.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
	if !isOldRXE(dev) && !isIWARP(victim.b) { // They lack the event.
		expectEvent(t, dev, uverbs.Event{Type: uverbs.EventLastReceive, QP: victim.b.QP})
	}
	rdmatest.Check(t, victim.b.QP.Close())
	expect(t, victim.b, done(1, uverbs.OpRecv, 0))
	expectNothing(t, victim.b.CQ)

	rdmatest.Must(srq.PostRecv(uverbs.RecvWR{ID: 4}))(t)
	if !dev.Supports(uverbs.FeatureImmediate) {
		survivor.a.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpSend}}, 3)...)
		expect(t, survivor.b, done(2, uverbs.OpRecv, 0), done(3, uverbs.OpRecv, 0), done(4, uverbs.OpRecv, 0))
		return
	}
	survivor.a.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWriteImm, Imm: 9}}, 3)...)
	expect(t, survivor.b, done(2, uverbs.OpRecvWrite, 0).withImm(9), done(3, uverbs.OpRecvWrite, 0).withImm(9), done(4, uverbs.OpRecvWrite, 0).withImm(9))
}
