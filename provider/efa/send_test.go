package efa

import (
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/cpu"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/mmio"
)

// testQP has rings of one entry.
func testQP() *qp {
	registers, slots := mmio.Plain(make([]byte, 2*entrySize)), driver.Slots{3, 5}
	bell := registers.Doorbell(entrySize)
	return &qp{
		send: sendRing{ring: registers, bell: bell, slots: slots, common: alwaysThere, maxBatch: 1},
		recv: recvRing{descriptors: make([]descriptor, 1), bell: bell, slots: slots},
	}
}

// Package uverbs hides its arguments from escape analysis. Called directly, the
// methods would move these to the heap if they kept a pointer to or from them.
func TestArgumentsDoNotEscape(t *testing.T) {
	q, completions := testQP(), &cq{turn: &completionRing{entries: make([]completion, 1)}}
	if allocations := testing.AllocsPerRun(10, func() {
		sgl := []driver.Slice{{Len: 1, Region: &driver.Region{}}}
		wrs := []driver.SendWR{{Op: driver.OpSend, Local: sgl[0], SGL: sgl, Inline: []byte{1}, To: driver.Destination{AH: &driver.Address{}}}}
		_, _, _ = q.PostSend(wrs, false), q.PostFast(wrs, false), q.PostSlot(&wrs[0], 0)
		q.PostRecv([]driver.RecvWR{{SGL: sgl}}, false)
		completions.Poll(make([]driver.Completion, 2))
		completions.PollOne(new(driver.Completion))
	}); allocations != 0 {
		t.Fatalf("%v allocations", allocations)
	}
}

// The model and libefa see only one of the encoders for each request.
func TestFastEncoderAgreesWithTheGeneral(t *testing.T) {
	if cpu.IsBigEndian {
		need.Architecture.Skip(t, "the adapter is refused on a big-endian one")
	}
	random := rand.New(rand.NewPCG(1, 1))
	q := testQP()
	r := &q.send
	ops := []driver.Opcode{driver.OpSend, driver.OpSendImm, driver.OpRead, driver.OpWrite, driver.OpWriteImm}
	for range 10_000 {
		wr := driver.SendWR{Op: ops[random.IntN(len(ops))], Imm: random.Uint32(), Remote: driver.Remote{Addr: random.Uint64(), Key: random.Uint32()}}
		wr.To.AH, wr.To.QP, wr.To.QKey = &driver.Address{random.Uint64N(1<<16) << 32}, 77, random.Uint32()
		if controls[wr.Op]&transferBits == 0 && random.IntN(2) == 0 {
			for range 1 + random.IntN(inlineSize) {
				wr.Inline = append(wr.Inline, byte(random.Uint32()))
			}
		} else {
			wr.Local = driver.Slice{Addr: random.Uint64(), Len: 1 + random.Uint64N(1<<30), Region: &driver.Region{LKey: random.Uint32()}}
		}
		want, previous := mmio.Block{}, r.staged[0]
		encode(&want, &wr, r.common|3)
		if r.stageFast([]driver.SendWR{wr}); r.staged[0] != want {
			t.Fatalf("%+v:\n got %x\nwant %x", wr, r.staged[0], want)
		}
		r.staged[0] = previous
		if err := q.PostSlot(&wr, 3); err != nil || r.staged[0] != want {
			t.Fatalf("%+v alone: %v\n got %x\nwant %x", wr, err, r.staged[0], want)
		}
		r.posted = 0
	}
}
