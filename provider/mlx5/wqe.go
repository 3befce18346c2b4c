package mlx5

import "github.com/goverbs/goverbs/internal/driver"

// A work queue entry is a run of big-endian segments, and on a send ring starts
// at a block. The authority is the kernel's include/linux/mlx5/qp.h.
const (
	segmentSize      = 16
	blockSize        = 64
	segmentsPerBlock = blockSize / segmentSize
)

type segment [2]uint64

func (s *segment) set(first, second uint64) { s[0], s[1] = be64(first), be64(second) }

// join makes one big-endian word of two.
func join(first, second uint32) uint64 { return uint64(first)<<32 | uint64(second) }

type opcode uint8

const (
	opNop            opcode = 0x00
	opSendInvalidate opcode = 0x01
	opWrite          opcode = 0x08
	opWriteImm       opcode = 0x09
	opSend           opcode = 0x0a
	opSendImm        opcode = 0x0b
	opRead           opcode = 0x10
	opCompareSwap    opcode = 0x11
	opFetchAdd       opcode = 0x12
	opUMR            opcode = 0x25
)

type controlFlags uint8

const (
	controlSolicited  controlFlags = 0x02
	controlSignaled   controlFlags = 0x08
	controlSmallFence controlFlags = 0x20
	controlFence      controlFlags = 0x80
)

// controlFlagsFor converts the three flags of a request that the adapter has.
var controlFlagsFor = [8]controlFlags{
	0:                                    controlSignaled,
	driver.Solicited:                     controlSignaled | controlSolicited,
	driver.Fence:                         controlSignaled | controlFence,
	driver.Solicited | driver.Fence:      controlSignaled | controlSolicited | controlFence,
	driver.Unsignaled:                    0,
	driver.Unsignaled | driver.Solicited: controlSolicited,
	driver.Unsignaled | driver.Fence:     controlFence,
	driver.Unsignaled | driver.Solicited | driver.Fence: controlSolicited | controlFence,
}

// The control segment comes first in every send entry. Its first word has the
// entry's position in blocks, the opcode, the QP and the number of segments; its
// second has the flags, and the immediate value or the key to change.

func controlHead(op opcode, qpn, segments uint32) uint64 { return join(uint32(op), qpn<<8|segments) }
func controlPosition(position uint32) uint64             { return uint64(uint16(position)) << 40 }

func (s *segment) setControl(head uint64, flags controlFlags, operand uint32) {
	s.set(head, join(uint32(flags), operand))
}

func (s *segment) setRemote(r *driver.Remote) { s.set(r.Addr, join(r.Key, 0)) }

// setSRQ names the receiver of an XRC request.
func (s *segment) setSRQ(number uint32) { s.set(join(number, 0), 0) }

func (s *segment) control() (op opcode, segments uint32) {
	head := be64(s[0])
	return opcode(head >> 32), uint32(head) & 0x3f
}

func (s *segment) setAtomic(wr *driver.SendWR) {
	compare := wr.Compare
	if wr.Op == driver.OpFetchAdd {
		compare = 0
	}
	s.set(wr.Value, compare)
}

func (s *segment) data() (length, key uint32, addr uint64) {
	first := be64(s[0])
	return uint32(first >> 32), uint32(first), be64(s[1])
}

// setData points at registered memory. The adapter takes a length of zero for 2 GiB.
func (s *segment) setData(length, key uint32, addr uint64) { s.set(join(length, key), addr) }

func (s *segment) setSlice(slice *driver.Slice) {
	s.setData(uint32(slice.Len), slice.Region.LKey, slice.Addr)
}

// setEnd ends a receive that has fewer entries than it has room for.
func (s *segment) setEnd() {
	const terminateKey = 0x100
	s.setData(0, terminateKey, 0)
}

// setNext links an entry of a shared receive queue to the one after it.
func (s *segment) setNext(slot uint32) { s.set(join(slot, 0), 0) }

// Inline data follows a length that has its top bit set.
const (
	inlineHeaderSize = 4
	inlineBit        = 1 << 31
)

func inlineHeader(length int) uint32 { return be32(inlineBit | uint32(length)) }

func inlineSegments(length int) int {
	return (inlineHeaderSize + length + segmentSize - 1) / segmentSize
}

// encodeRecv fills entry, which has a segment for each possible slice.
func encodeRecv(entry []segment, wr *driver.RecvWR) {
	used := 0
	if wr.Local.Len != 0 {
		entry[0].setSlice(&wr.Local)
		used++
	}
	for i := range wr.SGL {
		if slice := &wr.SGL[i]; slice.Len != 0 {
			entry[used].setSlice(slice)
			used++
		}
	}
	if used < len(entry) {
		entry[used].setEnd()
	}
}
