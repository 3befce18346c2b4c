package conformance

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Requests of every size go round small rings many times, so that long ones
// straddle the end.
func TestRingWrap(t *testing.T) {
	const depth, rounds, stride = 3, 50, 512
	dev := rdmatest.Open(t)
	sges, inline := min(9, dev.Attr().MaxSGEs), min(220, dev.Attr().MaxInline)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		side := func() *rdmatest.Side {
			return newSide(t, dev, uverbs.QPConfig{
				Type: transport, SendCQ: rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: depth}))(t),
				SendDepth: depth, RecvDepth: depth, SendSGEs: sges, MaxInline: inline,
			})
		}
		l, random := join(t, side(), side(), uverbs.ConnectOptions{}), rand.New(rand.NewPCG(1, 2))
		memory, _ := l.fill()
		pick := func() (spans []span, data []byte) {
			for range random.IntN(sges + 1) {
				spans = append(spans, span{random.IntN(playground / 2), 1 + random.IntN(inline/sges)})
			}
			return spans, gather(memory, spans)
		}
		for round := range rounds {
			var (
				wrs           []uverbs.SendWR
				payloads      [][]byte
				sent, arrived []outcome
			)
			for i := range 1 + random.IntN(depth) {
				spans, data := pick()
				for slices.ContainsFunc(payloads, func(p []byte) bool { return len(p) == len(data) }) {
					spans, data = pick()
				}
				wr := uverbs.SendWR{ID: uint64(round*depth + i), Op: uverbs.OpSend, Inline: data, To: l.to}
				if random.IntN(2) == 0 {
					wr.Inline, wr.SGL = nil, slicesOf(l.a.MR, spans)
				}
				l.b.Recv(t, uverbs.RecvWR{ID: wr.ID, Local: l.b.MR.Slice(i*stride, (i+1)*stride)})
				wrs, payloads = append(wrs, wr), append(payloads, data)
				sent, arrived = append(sent, done(wr.ID, wr.Op, len(data))), append(arrived, done(wr.ID, uverbs.OpRecv, l.header+len(data)))
			}
			l.a.Send(t, wrs...)
			expect(t, l.a, sent...)
			for i, at := range l.expectArrivals(t, arrived) {
				sameBytes(t, "a message", l.b.MR.Bytes()[at*stride+l.header:][:len(payloads[i])], payloads[i])
			}
		}
	})
}

// An adapter counts requests in 16 bits.
func TestCounterWrap(t *testing.T) {
	const batch, count = 500, 1<<16 + 1000
	dev := rdmatest.Open(t, uverbs.FeatureSRQ, uverbs.FeatureImmediate)
	if isRXE(dev) {
		need.ConnectX.Skip(t, "rxe has only ring indexes, and no counters")
	}
	for _, queue := range []string{"own receives", "shared receives"} {
		t.Run(queue, func(t *testing.T) {
			config := uverbs.QPConfig{SendDepth: batch, RecvDepth: batch}
			a, b := newSide(t, dev, config), newSide(t, dev, config)
			postRecv := b.QP.PostRecv
			if queue == "shared receives" {
				srq := rdmatest.Must(b.PD.NewSRQ(uverbs.SRQConfig{Depth: batch}))(t)
				b.QP, postRecv = rdmatest.Must(b.PD.NewQP(uverbs.QPConfig{RecvCQ: b.CQ, SRQ: srq}))(t), srq.PostRecv
			}
			join(t, a, b, uverbs.ConnectOptions{})
			sends, recvs := make([]uverbs.SendWR, batch), make([]uverbs.RecvWR, batch)
			for first := uint64(0); first < count; first += batch {
				for i := range uint64(batch) {
					sends[i].ID, sends[i].Op, sends[i].Imm, recvs[i].ID = first+i, uverbs.OpSendImm, uint32(first+i), first+i
				}
				rdmatest.Must(postRecv(recvs...))(t)
				a.Send(t, sends...)
				sent, arrived := rdmatest.Await(t, a.CQ, batch), rdmatest.Await(t, b.CQ, batch)
				for i := range uint64(batch) {
					if s, r := &sent[i], &arrived[i]; s.ID != first+i || r.ID != s.ID || uint64(r.Imm) != s.ID || s.Err() != nil || r.Err() != nil {
						t.Fatalf("request %d completed as %+v and arrived as %+v", first+i, s, r)
					}
				}
			}
		})
	}
}

func TestPSNWrap(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, connected, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport})
		ops := []uverbs.Opcode{uverbs.OpSend, uverbs.OpWrite}
		ours, theirs := steps(t, l.a, l.b, 0xfffff0), steps(t, l.b, l.a, 0xfffff0)
		if transport == uverbs.RC {
			ops, theirs[0].change.Access = append(ops, uverbs.OpRead), new(uverbs.RemoteWrite|uverbs.RemoteRead)
		}
		for _, op := range ops {
			walk(t, l.a.QP, ours)
			walk(t, l.b.QP, theirs)
			// At 512 bytes a packet, the numbers wrap within the message.
			l.transfer(t, op, layout{local: []span{{0, 24 * 512}}, room: []span{{0, playground}}})
			l.ping(t)
		}
	})
}
