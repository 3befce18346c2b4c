package mlx5

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
	"github.com/goverbs/goverbs/mmio"
)

// sendRing is a ring of blocks. An entry may wrap around its end at any segment.
type sendRing struct {
	// segments, blocks and bytes are the same memory.
	segments []segment
	blocks   []mmio.Block
	bytes    []byte
	// position counts the blocks written, and posted the requests.
	position, posted uint32
	qpn              uint32
	// fence is owed by the next entry to a change of keys in the last.
	fence    controlFlags
	datagram bool
	// scatterLimit is the longest result that may be scattered to its CQE, or zero.
	scatterLimit uint64
	// requests is nil if every entry is one block.
	requests []uint16
	record   *uint32
	bell     *doorbell
	forms    [driver.Opcodes]form
}

func newSendRing(memory []byte, record *uint32, bell *doorbell, number driver.QPN, addressing driver.Addressing, scatterLimit uint64) sendRing {
	datagram := addressing == driver.Datagram
	return sendRing{
		forms:    newForms(uint32(number), datagram, scatterLimit != 0),
		segments: abi.ViewAll[segment](memory), blocks: abi.ViewAll[mmio.Block](memory), bytes: memory,
		qpn: uint32(number), datagram: datagram, scatterLimit: scatterLimit, record: record, bell: bell,
	}
}

// at returns the n-th segment of the entry being written.
func (r *sendRing) at(n uint32) *segment {
	return &r.segments[(r.position*segmentsPerBlock+n)&uint32(len(r.segments)-1)]
}

var opcodes = [driver.Opcodes]opcode{
	driver.OpSend: opSend, driver.OpSendImm: opSendImm, driver.OpSendInvalidate: opSendInvalidate,
	driver.OpWrite: opWrite, driver.OpWriteImm: opWriteImm, driver.OpRead: opRead,
	driver.OpCompareSwap: opCompareSwap, driver.OpFetchAdd: opFetchAdd,
	driver.OpLocalInvalidate: opUMR, driver.OpBind: opUMR, driver.OpNop: opNop,
}

// encoded has the operations in opcodes.
var encoded = func() driver.Operations {
	set := driver.OperationsOf(driver.OpNop)
	for op, code := range opcodes {
		if code != opNop {
			set |= driver.OperationsOf(driver.Opcode(op))
		}
	}
	return set
}()

func (q *qp) PostSend(wrs []driver.SendWR, signalLast bool) error {
	return q.send.post(wrs, signalLast, len(wrs) == 1)
}

func (r *sendRing) post(wrs []driver.SendWR, signalLast, lone bool) error {
	var last, segments uint32
	for i := range wrs {
		wr := &wrs[i]
		flags := r.flagsOf(wr)
		if signalLast && i == len(wrs)-1 {
			flags &^= driver.Unsignaled
		}
		var operand uint32
		segments, operand = r.encodeHeader(wr)
		segments = r.encodeData(segments, wr)
		last = r.finish(wr.Op, flags, segments, operand)
	}
	r.ring(last, segments, lone)
	return nil
}

// fetches has the operations whose result may be scattered to their CQE.
var fetches = driver.OperationsOf(driver.OpRead, driver.OpCompareSwap, driver.OpFetchAdd)

// flagsOf makes sure that such a result has a CQE to go to, which uverbs hides. On
// the bus, the CQE takes the place of the result's own write.
func (r *sendRing) flagsOf(wr *driver.SendWR) driver.SendFlags {
	if r.scatterLimit == 0 || !fetches.Has(wr.Op) {
		return wr.Flags
	}
	length := wr.Local.Len
	for i := range wr.SGL {
		length += wr.SGL[i].Len
	}
	if length > r.scatterLimit {
		return wr.Flags
	}
	return wr.Flags &^ driver.Unsignaled
}

// encodeHeader writes what comes between the control segment and the data. It
// returns the number of segments so far, and the control segment's operand.
func (r *sendRing) encodeHeader(wr *driver.SendWR) (segments, operand uint32) {
	switch wr.Op {
	case driver.OpSendImm, driver.OpWriteImm:
		operand = wr.Imm
	case driver.OpSendInvalidate, driver.OpLocalInvalidate:
		operand = wr.Invalidate
	default:
	}
	switch wr.Op {
	case driver.OpWrite, driver.OpWriteImm, driver.OpRead:
		r.at(1).setRemote(&wr.Remote)
		return 2, operand
	case driver.OpCompareSwap, driver.OpFetchAdd:
		r.at(1).setRemote(&wr.Remote)
		r.at(2).setAtomic(wr)
		return 3, operand
	case driver.OpLocalInvalidate:
		return r.encodeUMR(&driver.Bind{Type2: true}), operand
	case driver.OpSend, driver.OpSendImm:
		if r.datagram {
			block := &r.blocks[r.position&uint32(len(r.blocks)-1)]
			setDestination((*[2 * addressSegments]uint64)(block[2:]), &wr.To)
			return 1 + addressSegments, operand
		}
	default:
	}
	return 1, operand
}

// encodeData appends a request's inline bytes or slices to an entry of n segments.
func (r *sendRing) encodeData(n uint32, wr *driver.SendWR) uint32 {
	if len(wr.Inline) != 0 {
		binary.NativeEndian.PutUint32(abi.Bytes(r.at(n)), inlineHeader(len(wr.Inline)))
		offset := (r.position*blockSize+n*segmentSize)&uint32(len(r.bytes)-1) + inlineHeaderSize
		if copied := copy(r.bytes[offset:], wr.Inline); copied < len(wr.Inline) {
			copy(r.bytes, wr.Inline[copied:])
		}
		return n + uint32(inlineSegments(len(wr.Inline)))
	}
	if wr.Local.Len != 0 {
		r.at(n).setSlice(&wr.Local)
		n++
	}
	for i := range wr.SGL {
		if slice := &wr.SGL[i]; slice.Len != 0 {
			r.at(n).setSlice(slice)
			n++
		}
	}
	return n
}

// finish writes the control segment, steps past the entry, and returns its block.
func (r *sendRing) finish(op driver.Opcode, flags driver.SendFlags, segments, operand uint32) uint32 {
	control := controlFlagsFor[flags%8]
	if control&controlFence == 0 {
		control |= r.fence
	}
	r.at(0).setControl(controlHead(opcodes[op], r.qpn, segments)|controlPosition(r.position), control, operand)
	r.fence = 0
	if opcodes[op] == opUMR {
		r.fence = controlSmallFence
	}
	block := r.position & uint32(len(r.blocks)-1)
	if r.requests != nil {
		r.requests[block] = uint16(r.posted)
	}
	r.posted++
	r.position += blocksFor(segments)
	return block
}

// ring announces the entries up to the one at block. A lone entry that fits the
// register goes with the doorbell (BlueFlame), which spares the adapter a read.
func (r *sendRing) ring(block, segments uint32, lone bool) {
	race.ToDevice() // The poller reads requests.
	bell, count := r.bell, counter(r.position)
	if bell.burstBlocks == 0 {
		bell.halves[0].Ring(r.record, count, r.blocks[block][0])
		return
	}
	if bell.shared {
		bell.mu.Lock()
	}
	half := bell.nextHalf()
	if blocks := blocksFor(segments); lone && segments > 1 && blocks <= bell.burstBlocks {
		half.Burst(r.record, count, r.blocks, int(block), int(blocks))
	} else {
		half.Ring(r.record, count, r.blocks[block][0])
	}
	if bell.shared {
		bell.mu.Unlock()
	}
}
