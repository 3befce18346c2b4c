package conformance

import (
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestStats(t *testing.T) {
	const depth, rounds, size = 6, 20, 100
	ctx, dev := rdmatest.Context(t), rdmatest.Open(t)
	for name, single := range map[string]bool{"locked": false, "single owner": true} {
		t.Run(name, func(t *testing.T) {
			l := newLink(t, dev, uverbs.QPConfig{SendDepth: depth, RecvDepth: depth, SingleOwner: single})
			write := uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: l.a.MR.Slice(0, size), Remote: l.b.MR.Remote()}
			send := uverbs.SendWR{Op: uverbs.OpSend, Inline: make([]byte, 7)}
			signalled := 1
			if isSRD(l.a.QP) {
				// A later completion says nothing of an earlier request.
				write.Flags, signalled = 0, 2
			}
			for round := range rounds {
				// Lone completions and several at once take different paths.
				n := 1 + round%2
				for range n {
					l.b.Recv(t, uverbs.RecvWR{Local: l.b.MR.Slice(size, 2*size)})
					l.a.Send(t, write, send)
				}
				rdmatest.Await(t, l.a.CQ, n*signalled)
				rdmatest.Await(t, l.b.CQ, n)
			}
			const messages = rounds * 3 / 2
			l.b.Recv(t, uverbs.RecvWR{})
			equal(t, "the receiver", l.b.QP.Stats(), uverbs.QPStats{Recv: uverbs.QueueStats{Requests: messages + 1, Bytes: 7 * messages, Outstanding: 1}})

			// Drain may post a request of its own, which does not count.
			want := uverbs.QueueStats{Requests: 2*messages + 1, Bytes: (size + 7) * messages, Outstanding: 1}
			l.a.Send(t, write)
			equal(t, "the sender", l.a.QP.Stats().Send, want)
			rdmatest.Await(t, l.a.CQ, signalled-1)
			rdmatest.Check(t, l.a.QP.Drain(ctx))
			want.Bytes, want.Outstanding = want.Bytes+size, 0
			equal(t, "the drained sender", l.a.QP.Stats().Send, want)

			forged := write
			forged.Op, forged.Remote.Key = uverbs.OpRead, write.Remote.Key^0xff
			l.a.Send(t, forged, forged)
			rdmatest.Await(t, l.a.CQ, 2)
			want.Requests, want.Failures = want.Requests+2, 2
			equal(t, "the failed sender", l.a.QP.Stats().Send, want)

			failed := l.a.QP
			if l.reconnect(t, uverbs.ConnectOptions{}); l.a.QP != failed {
				want = uverbs.QueueStats{Bytes: 7} // iWARP needs no receive to complete the send.
			}
			l.a.Send(t, send)
			rdmatest.Check(t, l.a.QP.Close())
			want.Requests++
			equal(t, "the closed sender", l.a.QP.Stats(), uverbs.QPStats{Send: want})
		})
	}

	t.Run("SRQ", func(t *testing.T) {
		needs(t, dev, uverbs.FeatureSRQ)
		a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{})
		srq := rdmatest.Must(b.PD.NewSRQ(uverbs.SRQConfig{}))(t)
		b.QP = rdmatest.Must(b.PD.NewQP(uverbs.QPConfig{SendCQ: b.CQ, SRQ: srq}))(t)
		rdmatest.Connect(t, a.QP, b.QP, uverbs.ConnectOptions{})
		for _, n := range []int{1, 3} {
			for range n {
				rdmatest.Must(srq.PostRecv(uverbs.RecvWR{Local: b.MR.All()}))(t)
				a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: a.MR.Slice(0, size)})
			}
			rdmatest.Await(t, b.CQ, n)
		}
		equal(t, "the receiver", b.QP.Stats().Recv, uverbs.QueueStats{Requests: 4, Bytes: 4 * size})
	})
}
