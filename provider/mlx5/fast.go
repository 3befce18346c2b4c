package mlx5

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
	"github.com/goverbs/goverbs/mmio"
)

// shortInline is the most inline data that fits one block after a remote address.
const shortInline = blockSize - 2*segmentSize - inlineHeaderSize

// form is how PostFast begins an operation's entry. It takes only those that have one.
type form struct {
	// head is the control segment's first word, for one segment of data.
	head        uint64
	imm, remote bool
	// special leaves the entry to postSpecial.
	special bool
}

func newForms(qpn uint32, datagram, scatters bool) [driver.Opcodes]form {
	if datagram {
		return [driver.Opcodes]form{
			driver.OpSend:    {head: controlHead(opSend, qpn, 2+addressSegments), special: true},
			driver.OpSendImm: {head: controlHead(opSendImm, qpn, 2+addressSegments), special: true, imm: true},
		}
	}
	return [driver.Opcodes]form{
		driver.OpSend:        {head: controlHead(opSend, qpn, 2)},
		driver.OpSendImm:     {head: controlHead(opSendImm, qpn, 2), imm: true},
		driver.OpWrite:       {head: controlHead(opWrite, qpn, 3), remote: true},
		driver.OpWriteImm:    {head: controlHead(opWriteImm, qpn, 3), remote: true, imm: true},
		driver.OpRead:        {head: controlHead(opRead, qpn, 3), remote: true, special: scatters},
		driver.OpCompareSwap: {head: controlHead(opCompareSwap, qpn, 4), remote: true, special: true},
		driver.OpFetchAdd:    {head: controlHead(opFetchAdd, qpn, 4), remote: true, special: true},
	}
}

func (r *sendRing) fastOperations() (set driver.Operations) {
	for op, f := range r.forms {
		if f.head != 0 {
			set |= driver.OperationsOf(driver.Opcode(op))
		}
	}
	return set
}

// flagWords has the control segment's second word for each of controlFlagsFor.
var flagWords = func() (words [len(controlFlagsFor)]uint64) {
	for i, flags := range controlFlagsFor {
		words[i] = be64(join(uint32(flags), 0))
	}
	return words
}()

// begin writes the control segment of the next entry, and steps past its first block.
func (r *sendRing) begin(f *form, flags uint64) *mmio.Block {
	index := uint(r.position) & uint(len(r.blocks)-1)
	if index < uint(len(r.requests)) {
		r.requests[index] = uint16(r.posted)
		r.posted++
	}
	block := &r.blocks[index]
	block[0], block[1] = be64(f.head|controlPosition(r.position)), flags
	r.position++
	return block
}

// PostFast writes entries of one block, which cannot wrap, in a loop that makes
// no calls. It leaves anything else to other encoders; a test holds them all to the
// same bytes.
func (q *qp) PostFast(wrs []driver.SendWR, signalLast bool) error {
	r := &q.send
	if signalLast || r.fence != 0 {
		return r.post(wrs, signalLast, len(wrs) == 1)
	}
	var block *mmio.Block
	for i := range wrs {
		wr := &wrs[i]
		n, f := len(wr.Inline), &r.forms[wr.Op]
		if n > shortInline || f.special {
			return r.postSpecial(wrs[i:], len(wrs) == 1)
		}
		block = r.begin(f, flagWords[wr.Flags%8])
		if f.imm {
			block[1] |= be64(join(0, wr.Imm))
		}
		data := (*[4]uint64)(block[2:])
		if f.remote {
			(*segment)(data[:]).setRemote(&wr.Remote)
			data = (*[4]uint64)(block[4:])
		}
		if n == 0 {
			(*segment)(data[:]).setSlice(&wr.Local)
			continue
		}
		if to := beginInline(block, data, n); n >= 8 {
			copyEnds(to, wr.Inline)
			copyMiddle(to, wr.Inline)
		} else {
			copyBytes(to, wr.Inline)
		}
	}
	if bell := r.bell; bell.own && len(wrs) == 1 {
		race.ToDevice()
		bell.nextHalf().BurstOne(r.record, counter(r.position), block)
		return nil
	}
	r.ringLast(len(wrs) == 1)
	return nil
}

// postSpecial writes datagrams of one slice and atomics, up to the first request
// that is neither.
func (r *sendRing) postSpecial(wrs []driver.SendWR, lone bool) error {
	var last, segments uint32
	for i := range wrs {
		wr := &wrs[i]
		f := &r.forms[wr.Op]
		if !f.special || len(wr.Inline) != 0 || wr.Op == driver.OpRead {
			return r.post(wrs[i:], false, lone)
		}
		last = r.position & uint32(len(r.blocks)-1)
		block := r.begin(f, flagWords[r.flagsOf(wr)%8])
		if r.datagram {
			if f.imm {
				block[1] |= be64(join(0, wr.Imm))
			}
			setDestination((*[2 * addressSegments]uint64)(block[2:]), &wr.To)
			r.at(0).setSlice(&wr.Local)
			r.position++
			segments = 2 + addressSegments
			continue
		}
		(*segment)(block[2:]).setRemote(&wr.Remote)
		(*segment)(block[4:]).setAtomic(wr)
		(*segment)(block[6:]).setSlice(&wr.Local)
		segments = segmentsPerBlock
	}
	r.ring(last, segments, lone)
	return nil
}

// ringLast announces the entries up to the last, which is one block.
func (r *sendRing) ringLast(lone bool) {
	r.ring((r.position-1)&uint32(len(r.blocks)-1), segmentsPerBlock, lone)
}

// beginInline makes data, the rest of block, ready for n bytes, and returns their place.
func beginInline(block *mmio.Block, data *[4]uint64, n int) *[shortInline]byte {
	if n > segmentSize-inlineHeaderSize {
		block[0] += be64(controlHead(0, 0, 1))
	}
	room := abi.Bytes(data)
	binary.NativeEndian.PutUint32(room, inlineHeader(n))
	return (*[shortInline]byte)(room[inlineHeaderSize:])
}

// copyEnds and copyMiddle cover 8 to 32 bytes with moves that may overlap. Each is
// small enough to be inlined, where copy would be a call.
func copyEnds(to *[shortInline]byte, from []byte) {
	n := len(from)
	copy8(to[:], from)
	copy8(to[n-8:], from[n-8:])
}

func copyMiddle(to *[shortInline]byte, from []byte) {
	if n := len(from); n > 16 {
		copy8(to[8:], from[8:])
		copy8(to[n-16:], from[n-16:])
	}
}

func copy8(to, from []byte) { *(*[8]byte)(to) = [8]byte(from) }

func copyBytes(to *[shortInline]byte, from []byte) {
	for i, b := range from { //nolint:staticcheck // copy would be a call
		to[i] = b
	}
}
