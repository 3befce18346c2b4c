//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"
	"encoding/hex"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/mmio"
)

func plainMapping(t testing.TB, length int) *mmio.Mapping {
	zero, err := os.OpenFile("/dev/zero", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer zero.Close()
	mapping, err := mmio.Map(int(zero.Fd()), 0, length)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(mapping.Close)
	return mapping
}

func testQP(t testing.TB, transport driver.QPType) *qp {
	u := uars{perPage: 1, registerSize: 512}
	u.addRegisters(plainMapping(t, uarSize), 0)
	return &qp{
		send: newSendRing(make([]byte, 4*blockSize), new(uint32), u.blueFlame[0], 0x123456, transport, 0),
		recv: recvRing{segments: make([]segment, 8), stride: 2, record: new(uint32)},
	}
}

func testCQ(wide uint32) *cq {
	memory := make([]byte, 4*cqeSize<<wide)
	return &cq{ring: newCQRing(memory, wide), memory: queueMemory{ring: memory, record: new(record)}, fast: wide == 0, scatterers: &scatterers{}}
}

// Package uverbs hides its arguments from escape analysis. Called directly, the
// methods would move these to the heap if they kept a pointer to or from them.
func TestArgumentsDoNotEscape(t *testing.T) {
	q, connected, completions := testQP(t, driver.UD), testQP(t, driver.RC), testCQ(0)
	shared := &srq{recvRing: q.recv, slots: make(driver.Slots, 4)}
	if allocations := testing.AllocsPerRun(10, func() {
		sgl := []driver.Slice{{Len: 1, Region: &driver.Region{}}}
		to := driver.Destination{AH: &driver.Address{}}
		_ = q.PostSend([]driver.SendWR{{Op: driver.OpSend, SGL: sgl, To: to}, {Op: driver.OpSend, Inline: []byte{1}, To: to}}, false)
		q.PostRecv([]driver.RecvWR{{SGL: sgl}}, false)
		_ = datagramQP{q}.PostFast([]driver.SendWR{{Op: driver.OpSend, Local: sgl[0], To: to}, {Op: driver.OpSend, Inline: []byte{1}, To: to}}, false)
		_ = connected.PostInline(driver.OpSend, make([]byte, shortInline+1), 0, 0)
		shared.PostRecv([]driver.RecvWR{{SGL: sgl}})
		completions.Poll(make([]driver.Completion, 2))
	}); allocations != 0 {
		t.Fatalf("%v allocations", allocations)
	}
}

// The expected bytes follow the segments of the kernel's include/linux/mlx5/qp.h.
func TestEntryWrapsRingAndCounter(t *testing.T) {
	for _, position := range []uint32{1<<16 - 1, 1<<32 - 1} {
		q, region := testQP(t, driver.RC), &driver.Region{LKey: 0xaabbccdd}
		q.send.position = position
		_ = q.PostSend([]driver.SendWR{{
			Op: driver.OpWriteImm, Imm: 0x01020304, Flags: driver.Fence | driver.Solicited, Remote: driver.Remote{Addr: 0x1122334455667788, Key: 0x99},
			SGL: []driver.Slice{{}, {Addr: 0x10, Len: 1, Region: region}, {Addr: 0x20, Len: 2, Region: region}, {}, {Addr: 0x30, Len: 3, Region: region}},
		}}, false)
		want := "00000003aabbccdd0000000000000030" + strings.Repeat("00", 3*blockSize-segmentSize) +
			"00ffff09123456050000008a01020304" + "11223344556677880000009900000000" +
			"00000001aabbccdd0000000000000010" + "00000002aabbccdd0000000000000020"
		if got := hex.EncodeToString(q.send.bytes); got != want {
			t.Errorf("at %#x the ring is\n%s, want\n%s", position, got, want)
		}
		if got := binary.BigEndian.Uint32(abi.Bytes(q.send.record)); got != 1 {
			t.Errorf("at %#x the record is %#x, want 1", position, got)
		}
	}
}

func TestPollAcrossCounterBoundaries(t *testing.T) {
	const opOwnAt, counterAt = 63, 60
	for _, start := range []uint32{0, 1<<16 - 2, 1<<24 - 2, 1<<31 - 2, 1<<32 - 2} {
		for wide := range uint32(2) {
			c := testCQ(wide)
			c.consumed = start
			for i := range uint32(11) {
				index, size := start+i, uint32(c.entrySize())
				entry := c.memory.ring[index%4*size+size-cqeSize:]
				binary.BigEndian.PutUint16(entry[counterAt:], uint16(i))
				entry[opOwnAt] = byte(index / 4 % 2)
				var wcs [3]driver.Completion
				if n := c.Poll(wcs[:]); n != 1 || wcs[0].ID != uint64(i) {
					t.Fatalf("at %#x: polled %d, the first with ticket %d; want only %d", index, n, wcs[0].ID, i)
				}
				if got, want := binary.BigEndian.Uint32(abi.Bytes(c.memory.record)), (index+1)%(1<<24); got != want {
					t.Fatalf("at %#x the record is %#x, want %#x", index, got, want)
				}
			}
		}
	}
}

// The model refuses such a message itself, which an adapter need not do.
func TestScatteredPayloadStaysInItsReceive(t *testing.T) {
	const lengthAt, opOwnAt = 44, 63
	q, c := testQP(t, driver.RC), testCQ(0)
	q.recv.stride = 4
	c.scatterers.addQP(q, driver.QPConfig{})
	memory := abi.Aligned(16, 8)
	q.recv.segments[2].setData(8, 0, abi.Address(memory[8:]))
	q.PostRecv([]driver.RecvWR{{Local: driver.Slice{Addr: abi.Address(memory), Len: 4, Region: &driver.Region{}}}}, false)
	copy(c.memory.ring, "too long")
	binary.BigEndian.PutUint32(c.memory.ring[lengthAt:], 8)
	c.memory.ring[opOwnAt] = byte(kindRecv)<<4 | byte(scatteredWithin)
	var wcs [1]driver.Completion
	if n := c.Poll(wcs[:]); n != 1 || wcs[0].Status != driver.StatusLocalLength || string(memory) != "too "+strings.Repeat("\x00", 12) {
		t.Errorf("polled %d: %+v, with %q in memory", n, wcs[0], memory)
	}
	// The adapter has not failed the QP, so it must hear of that, once.
	commands := 0
	for range 2 {
		_, _ = q.Modify(driver.Change{Move: driver.Move{From: driver.StateError, To: driver.StateError}},
			func(kernel.DriverData) (driver.Reply, error) { commands++; return driver.Reply{}, nil })
	}
	if commands != 1 {
		t.Errorf("%d commands went to the kernel, want 1", commands)
	}
}

// The model declines to do so, as libmlx5 would look in the wrong place.
func TestResultsScatteredToWideEntries(t *testing.T) {
	const opOwnAt = 63
	for _, test := range []struct {
		op       driver.Opcode
		length   int
		where    trailer
		startsAt int
	}{
		{driver.OpRead, 64, scatteredBefore, 0},
		{driver.OpRead, 32, scatteredWithin, cqeSize},
		{driver.OpFetchAdd, 8, scatteredWithin, cqeSize},
	} {
		q, c := testQP(t, driver.RC), testCQ(1)
		c.scatterers.addQP(q, driver.QPConfig{})
		memory, result := abi.Aligned(test.length+1, 8), strings.Repeat("fetched!", test.length/8)
		_ = q.PostSend([]driver.SendWR{{Op: test.op, Local: driver.Slice{Addr: abi.Address(memory), Len: uint64(test.length), Region: &driver.Region{}}}}, false)
		copy(c.memory.ring[test.startsAt:], result)
		c.memory.ring[cqeSize+opOwnAt] = byte(kindSend)<<4 | byte(test.where)
		var wcs [1]driver.Completion
		if n := c.Poll(wcs[:]); n != 1 || wcs[0].Status != driver.StatusSuccess || string(memory) != result+"\x00" {
			t.Errorf("%+v: polled %d: %+v, with %q in memory", test, n, wcs[0], memory)
		}
	}
}

func TestRegistersOfALargePage(t *testing.T) {
	const pageSize = 64 << 10
	mapping := plainMapping(t, pageSize)
	u := uars{perPage: pageSize / uarSize, registerSize: 512}
	u.addRegisters(mapping, 100)
	got := u.blueFlame[5]
	want := [2]mmio.Register{mapping.Register(0x2a00, 256), mapping.Register(0x2b00, 256)}
	if len(u.blueFlame) != 32 || got.uar != 102 || got.halves != want {
		t.Fatalf("%d registers, the sixth on UAR %d at %v; want 32, 102 and %v", len(u.blueFlame), got.uar, got.halves, want)
	}
}

func TestCyclesToTime(t *testing.T) {
	// 156.25 MHz is 6.4 ns a cycle, and the counter has 41 bits.
	info := abi.Mlx5ClockInfo{Nsec: 1e12, Cycles: 1<<41 - 1000, Mult: 53687091, Shift: 23, Mask: 1<<41 - 1}
	for cycles, want := range map[uint64]time.Duration{
		info.Cycles: 0, info.Cycles - 156250: -time.Millisecond, 155250: time.Millisecond, 1<<60 + 155250: time.Millisecond,
		6*1e10*15625/1e3 - 1000: 6 * 1000 * time.Second,
	} {
		if got := cyclesToTime(info, cycles).Sub(time.Unix(1000, 0)); (got - want).Abs() > 1+want.Abs()/1e8 {
			t.Errorf("%d cycles are %v from the last reading, want %v", cycles, got, want)
		}
	}
}

// FuzzCompletionRing lets the adapter write anything.
func FuzzCompletionRing(f *testing.F) {
	for _, opOwn := range []byte{0x00, 0x10, 0x20, 0x40, 0x50, 0xd0, 0xe0} {
		f.Add(append([]byte(strings.Repeat("\xff", cqeSize-1)), opOwn))
	}
	f.Fuzz(func(t *testing.T, entries []byte) {
		c := testCQ(0)
		copy(c.memory.ring, entries)
		wcs := make([]driver.Completion, 4)
		for _, wc := range wcs[:c.Poll(wcs)] {
			if wc.Len < 0 || wc.Op != driver.OpSend && wc.Op != driver.OpRecv && wc.Op != driver.OpRecvWrite {
				t.Fatalf("decoded %+v", wc)
			}
		}
	})
}

func FuzzClockPage(f *testing.F) {
	f.Add(uint64(1e12), uint64(1000), uint64(1<<41-1), uint32(53687091), uint32(23))
	f.Add(uint64(1<<63), uint64(0), uint64(0), uint32(0), uint32(200))
	f.Fuzz(func(t *testing.T, nsec, cycles, mask uint64, mult, shift uint32) {
		info := abi.Mlx5ClockInfo{Nsec: nsec, Cycles: cycles, Mask: mask, Mult: mult, Shift: shift}
		cyclesToTime(info, ^cycles)
		if got := cyclesToTime(info, cycles).UnixNano(); got != int64(nsec) {
			t.Fatalf("the kernel's own reading, %d, became %d", nsec, got)
		}
	})
}
