//go:build linux && (amd64 || arm64)

package mlx5

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

func TestFastEncodersAgreeWithTheGeneralOnes(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	fast, general := testQP(t, driver.RC), testQP(t, driver.RC)
	fast.send.requests, general.send.requests = make([]uint16, 4), make([]uint16, 4)
	for range 5000 {
		sends, receives := make([]driver.SendWR, 1+random.IntN(2)), []driver.RecvWR(nil)
		for i := range sends {
			wr := &sends[i]
			*wr = driver.SendWR{
				Op:    []driver.Opcode{driver.OpSend, driver.OpSendImm, driver.OpWrite, driver.OpWriteImm, driver.OpRead}[random.IntN(5)],
				Flags: driver.SendFlags(random.IntN(8)), Imm: random.Uint32(), Remote: driver.Remote{Addr: random.Uint64(), Key: random.Uint32()},
				Local: driver.Slice{Addr: random.Uint64(), Len: 1 + random.Uint64N(1<<30), Region: &driver.Region{LKey: random.Uint32()}},
			}
			receives = append(receives, driver.RecvWR{Local: wr.Local})
			if wr.Op != driver.OpRead && random.IntN(2) == 0 {
				wr.Local = driver.Slice{}
				for range 1 + random.IntN(shortInline+8) {
					wr.Inline = append(wr.Inline, byte(random.Uint32()))
				}
			}
		}
		signalLast := random.IntN(8) == 0
		_, _ = fast.PostFast(sends, signalLast), general.PostSend(sends, signalLast)
		fast.PostRecv(receives, true)
		general.PostRecv(receives, false)

		q, g := &fast.send, &general.send
		if !bytes.Equal(q.bytes, g.bytes) || *q.record != *g.record || !slices.Equal(q.requests, g.requests) || q.bell.turn != g.bell.turn {
			t.Fatalf("after %+v the rings are\n%x %v\n%x %v", sends, q.bytes, q.requests, g.bytes, g.requests)
		}
		if !slices.Equal(fast.recv.segments, general.recv.segments) || *fast.recv.record != *general.recv.record {
			t.Fatalf("after %+v the rings are\n%x\n%x", receives, fast.recv.segments, general.recv.segments)
		}
	}
}
