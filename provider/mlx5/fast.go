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
	// special leaves the entry to another encoder.
	special bool
}

func newForms(qpn uint32, t driver.QPType, scatters bool) (forms [driver.Opcodes]form) {
	transport := driver.Transports[t]
	if transport.Addressing == driver.Frame {
		return forms
	}
	for op, f := range map[driver.Opcode]form{
		driver.OpSend: {}, driver.OpSendImm: {imm: true},
		driver.OpWrite: {remote: true}, driver.OpWriteImm: {remote: true, imm: true}, driver.OpRead: {remote: true, special: scatters},
		driver.OpCompareSwap: {remote: true, special: true}, driver.OpFetchAdd: {remote: true, special: true},
	} {
		segments := uint32(2 + services[t].address)
		if f.remote {
			segments++
		}
		if op == driver.OpCompareSwap || op == driver.OpFetchAdd {
			segments++
		}
		if f.head = controlHead(opcodes[op], qpn, segments); transport.Operations.Has(op) {
			forms[op] = f
		}
	}
	return forms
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

// number notes which request begins at a block, unless every entry is one block.
func (r *sendRing) number(block uint) {
	if block < uint(len(r.requests)) {
		r.requests[block] = uint16(r.posted)
		r.posted++
	}
}

// begin writes the control segment of the next entry, and steps past its first block.
func (r *sendRing) begin(f *form, flags uint64) *mmio.Block {
	index := uint(r.position) & uint(len(r.blocks)-1)
	r.number(index)
	block := &r.blocks[index]
	block[0], block[1] = be64(f.head|controlPosition(r.position)), flags
	r.position++
	return block
}

// beginAt is begin for a loop that keeps the ring and its position in registers.
func (r *sendRing) beginAt(blocks []mmio.Block, position uint32, f *form, flags driver.SendFlags) *mmio.Block {
	index := uint(position) & uint(len(blocks)-1)
	r.number(index)
	block := &blocks[index]
	block[0], block[1] = be64(f.head|controlPosition(position)), flagWords[flags%8]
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
	if r.addressing == driver.ConnectedToSRQ {
		return r.postToSRQs(wrs)
	}
	blocks, position := r.blocks, r.position
	block := &blocks[0]
	for i := range wrs {
		wr := &wrs[i]
		inline := wr.Inline
		n, f := len(inline), &r.forms[wr.Op]
		if n > shortInline || f.special {
			r.position = position
			return r.postAtomics(wrs[i:], len(wrs) == 1)
		}
		block = r.beginAt(blocks, position, f, wr.Flags)
		position++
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
		to := beginInline(block, data, n)
		if n >= 8 {
			copyEnds(to, inline)
			copyMiddle(to, inline)
		} else {
			copyBytes(to, inline)
		}
	}
	r.position = position
	if bell := r.bell; bell.own && len(wrs) == 1 {
		race.ToDevice()
		bell.nextHalf().BurstOne(r.record, counter(r.position), block)
		return nil
	}
	r.ringLast(len(wrs) == 1)
	return nil
}

// postAtomics goes on up to the first request that is not one.
func (r *sendRing) postAtomics(wrs []driver.SendWR, lone bool) error {
	var block *mmio.Block
	for i := range wrs {
		wr := &wrs[i]
		if wr.Op != driver.OpFetchAdd && wr.Op != driver.OpCompareSwap {
			return r.post(wrs[i:], false, lone)
		}
		block = r.begin(&r.forms[wr.Op], flagWords[r.flagsOf(wr)%8])
		(*segment)(block[2:]).setRemote(&wr.Remote)
		(*segment)(block[4:]).setAtomic(wr)
		(*segment)(block[6:]).setSlice(&wr.Local)
	}
	if bell := r.bell; bell.own && lone {
		race.ToDevice()
		bell.nextHalf().BurstOne(r.record, counter(r.position), block)
		return nil
	}
	r.ringLast(lone)
	return nil
}

func blockAt(blocks []mmio.Block, position uint32) *mmio.Block {
	return &blocks[uint(position)&uint(len(blocks)-1)]
}

// datagramQP is a UD QP or a DC initiator. A type of its own spares each post a call.
type datagramQP struct{ *qp }

// withFastPath returns q with the PostFast for its addressing.
func (q *qp) withFastPath() driver.QP {
	if q.send.addressing == driver.Datagram {
		return datagramQP{q}
	}
	return q
}

// PostFast writes entries of two blocks: the address, and then the rest. Pointers
// that are carried round the loop take one register each, where elements would take two.
func (q datagramQP) PostFast(wrs []driver.SendWR, signalLast bool) error {
	const size = 2
	r := &q.send
	if signalLast || r.fence != 0 {
		return r.post(wrs, signalLast, len(wrs) == 1)
	}
	blocks, position := r.blocks, r.position
	wr, block := &wrs[0], blockAt(blocks, position)
	for i := 1; ; i++ {
		f := &r.forms[wr.Op]
		if len(wr.Inline) != 0 || f.special {
			r.position = position
			return r.post(wrs[i-1:len(wrs):len(wrs)], false, len(wrs) == 1)
		}
		r.number(uint(position) & uint(len(blocks)-1))
		block[0], block[1] = be64(f.head|controlPosition(position)), flagWords[wr.Flags%8]
		if f.imm {
			block[1] |= be64(join(0, wr.Imm))
		}
		r.setDestination(block, &wr.To)
		block = blockAt(blocks, position+1)
		if f.remote {
			(*segment)(block[0:]).setRemote(&wr.Remote)
			(*segment)(block[2:]).setSlice(&wr.Local)
		} else {
			(*segment)(block[0:]).setSlice(&wr.Local)
		}
		position += size
		if uint(i) >= uint(len(wrs)) {
			break
		}
		wr, block = &wrs[i], blockAt(blocks, position)
	}
	r.position, r.latest = position, position-size
	last := uint(r.latest) & uint(len(blocks)-1)
	if bell := r.bell; bell.own && len(wrs) == 1 && bell.burstBlocks >= size {
		race.ToDevice()
		bell.nextHalf().Burst(r.record, counter(position), r.blocks, int(last), size)
		return nil
	}
	r.ring(uint32(last), size*segmentsPerBlock, len(wrs) == 1)
	return nil
}

// postToSRQs writes XRC's entries of one block.
func (r *sendRing) postToSRQs(wrs []driver.SendWR) error {
	blocks, position := r.blocks, r.position
	block := &blocks[0]
	for i := range wrs {
		wr := &wrs[i]
		f := &r.forms[wr.Op]
		if len(wr.Inline) != 0 || f.special {
			r.position = position
			return r.post(wrs[i:], false, len(wrs) == 1)
		}
		block = r.beginAt(blocks, position, f, wr.Flags)
		position++
		if f.imm {
			block[1] |= be64(join(0, wr.Imm))
		}
		(*segment)(block[2:]).setSRQ(wr.SRQ)
		if f.remote {
			(*segment)(block[4:]).setRemote(&wr.Remote)
			(*segment)(block[6:]).setSlice(&wr.Local)
		} else {
			(*segment)(block[4:]).setSlice(&wr.Local)
		}
	}
	r.position, r.latest = position, position-1
	if bell := r.bell; bell.own && len(wrs) == 1 {
		race.ToDevice()
		bell.nextHalf().BurstOne(r.record, counter(position), block)
		return nil
	}
	r.ringLast(len(wrs) == 1)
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
	*(*[8]byte)(to[:]) = [8]byte(from)
	*(*[8]byte)(to[n-8 : n]) = [8]byte(from[n-8 : n])
}

func copyMiddle(to *[shortInline]byte, from []byte) {
	if n := len(from); n > 16 {
		*(*[8]byte)(to[8:16]) = [8]byte(from[8:16])
		*(*[8]byte)(to[n-16 : n-8]) = [8]byte(from[n-16 : n-8])
	}
}

func copyBytes(to *[shortInline]byte, from []byte) {
	for i, b := range from { //nolint:staticcheck // copy would be a call
		to[i] = b
	}
}
