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
	for round := range 40 {
		transport := []driver.QPType{driver.RC, driver.UD, driver.XRCSend, driver.DCInitiator}[round%4]
		fast, general := testQP(t, transport), testQP(t, transport)
		for _, r := range []*sendRing{&fast.send, &general.send} {
			r.requests, r.scatterLimit = make([]uint16, 4), uint64(round&4)<<28
			r.forms = newForms(r.qpn, transport, r.scatterLimit != 0)
		}
		for range 500 {
			sends := []driver.SendWR{randomSend(random, &fast.send), randomSend(random, &fast.send)}[random.IntN(2):]
			wr, signalLast := &sends[0], random.IntN(8) == 0
			if random.IntN(16) == 0 {
				fast.send.fence, general.send.fence = controlSmallFence, controlSmallFence
			}
			switch lone := len(sends) == 1 && !signalLast && wr.Flags == 0 && fast.send.addressing == driver.Connected &&
				driver.OperationsOf(driver.OpSend, driver.OpWrite, driver.OpRead).Has(wr.Op); {
			case !lone:
				_ = fast.withFastPath().PostFast(sends, signalLast)
			case len(wr.Inline) != 0:
				_ = fast.PostInline(wr.Op, wr.Inline, wr.Remote.Addr, wr.Remote.Key)
			default:
				_ = fast.PostOne(wr.Op, wr.Local.Addr, uint32(wr.Local.Len), wr.Local.Region.LKey, wr.Remote.Addr, wr.Remote.Key)
			}
			_ = general.PostSend(sends, signalLast)
			f, g := &fast.send, &general.send
			if !bytes.Equal(f.bytes, g.bytes) || *f.record != *g.record || !slices.Equal(f.requests, g.requests) ||
				f.bell.turn != g.bell.turn || f.fence != g.fence || f.latest != g.latest {
				t.Fatalf("after %+v the rings are\n%x %v\n%x %v", sends, f.bytes, f.requests, g.bytes, g.requests)
			}

			receives := []driver.RecvWR{{Local: randomSlice(random)}, {Local: randomSlice(random)}}[random.IntN(2):]
			if local := receives[0].Local; len(receives) == 1 {
				fast.PostOneRecv(local.Addr, uint32(local.Len), local.Region.LKey)
			} else {
				fast.PostRecv(receives, true)
			}
			general.PostRecv(receives, false)
			if !slices.Equal(fast.recv.segments, general.recv.segments) || *fast.recv.record != *general.recv.record {
				t.Fatalf("after %+v the rings are\n%x\n%x", receives, fast.recv.segments, general.recv.segments)
			}
		}
	}
}

func randomSlice(random *rand.Rand) driver.Slice {
	return driver.Slice{Addr: random.Uint64(), Len: 1 + random.Uint64N(1<<30), Region: &driver.Region{LKey: random.Uint32()}}
}

// randomSend returns one that r's fast path takes.
func randomSend(random *rand.Rand, r *sendRing) driver.SendWR {
	wr := driver.SendWR{
		Flags: driver.SendFlags(random.IntN(8) * random.IntN(2)), Imm: random.Uint32(), Local: randomSlice(random),
		Remote: driver.Remote{Addr: random.Uint64(), Key: random.Uint32()}, Compare: random.Uint64(), Value: random.Uint64(),
		To:  driver.Destination{AH: &driver.Address{2: random.Uint64(), 5: random.Uint64()}, QP: random.Uint32N(1 << 24), QKey: random.Uint32(), DCKey: random.Uint64()},
		SRQ: random.Uint32N(1 << 24),
	}
	for !r.fastOperations().Has(wr.Op) {
		wr.Op = driver.Opcode(random.IntN(int(driver.Opcodes)))
	}
	if !fetches.Has(wr.Op) && random.IntN(2) == 0 {
		wr.Local = driver.Slice{}
		for range 1 + random.IntN(shortInline+8) {
			wr.Inline = append(wr.Inline, byte(random.Uint32()))
		}
	}
	return wr
}
