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
	fence      controlFlags
	addressing driver.Addressing
	// dynamic says that a destination has a DC key, in place of a Q_Key.
	dynamic bool
	// latest is the position of the last entry with an address.
	latest uint32
	// scatterLimit is the longest result that may be scattered to its CQE, or zero.
	scatterLimit uint64
	// requests is nil if every entry is one block.
	requests []uint16
	record   *uint32
	bell     *doorbell
	forms    [driver.Opcodes]form
	// headers is set if the adapter needs each frame's header in its entry, and finds the frame's memory.
	headers *scatterers
}

func newSendRing(memory []byte, record *uint32, bell *doorbell, number driver.QPN, t driver.QPType, scatterLimit uint64) sendRing {
	return sendRing{
		forms:    newForms(uint32(number), t, scatterLimit != 0),
		segments: abi.ViewAll[segment](memory), blocks: abi.ViewAll[mmio.Block](memory), bytes: memory,
		addressing: driver.Transports[t].Addressing, dynamic: t == driver.DCInitiator,
		qpn: uint32(number), scatterLimit: scatterLimit, record: record, bell: bell,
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
		if r.addressing == driver.Frame {
			segments = r.encodeFrame(wr)
		} else {
			segments, operand = r.encodeHeader(wr)
			segments = r.encodeData(segments, wr, 0)
		}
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
	n := r.encodeAddress(wr)
	switch wr.Op {
	case driver.OpWrite, driver.OpWriteImm, driver.OpRead:
		r.at(n).setRemote(&wr.Remote)
		return n + 1, operand
	case driver.OpCompareSwap, driver.OpFetchAdd:
		r.at(n).setRemote(&wr.Remote)
		r.at(n + 1).setAtomic(wr)
		return n + 2, operand
	case driver.OpLocalInvalidate:
		return r.encodeUMR(&driver.Bind{Type2: true}, nil), operand
	default:
		return n, operand
	}
}

// encodeAddress writes where a request goes, and returns the number of segments so far.
func (r *sendRing) encodeAddress(wr *driver.SendWR) uint32 {
	mask, segments := uint32(len(r.blocks)-1), uint32(1+addressSegments)
	block := &r.blocks[r.position&mask]
	if r.addressing == driver.ConnectedToSRQ {
		segments = 2
	}
	switch {
	case r.addressing == driver.Connected, wr.Op == driver.OpNop && r.addressing == driver.Datagram && !r.dynamic:
		return 1
	case wr.Op == driver.OpNop:
		// It goes where the requests before it went, and so needs no new connection.
		copy(block[2:2*segments], r.blocks[r.latest&mask][2:])
	case r.addressing == driver.ConnectedToSRQ:
		(*segment)(block[2:]).setSRQ(wr.SRQ)
	default:
		r.setDestination(block, &wr.To)
	}
	r.latest = r.position
	return segments
}

// encodeData appends a request's inline bytes or slices to an entry of n segments, less
// the first skip bytes.
func (r *sendRing) encodeData(n uint32, wr *driver.SendWR, skip uint64) uint32 {
	if len(wr.Inline) > int(skip) {
		inline := wr.Inline[skip:]
		binary.NativeEndian.PutUint32(abi.Bytes(r.at(n)), inlineHeader(len(inline)))
		offset := (r.position*blockSize+n*segmentSize)&uint32(len(r.bytes)-1) + inlineHeaderSize
		if copied := copy(r.bytes[offset:], inline); copied < len(inline) {
			copy(r.bytes, inline[copied:])
		}
		return n + uint32(inlineSegments(len(inline)))
	}
	for i, slice := 0, &wr.Local; ; i, slice = i+1, &wr.SGL[i] {
		if slice.Len > skip {
			r.at(n).setData(uint32(slice.Len-skip), slice.Region.LKey, slice.Addr+skip)
			n++
		}
		if i == len(wr.SGL) {
			return n
		}
		skip -= min(skip, slice.Len)
	}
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
