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
}

func newForms(qpn uint32) [driver.Opcodes]form {
	return [driver.Opcodes]form{
		driver.OpSend:     {controlHead(opSend, qpn, 2), false, false},
		driver.OpSendImm:  {controlHead(opSendImm, qpn, 2), true, false},
		driver.OpWrite:    {controlHead(opWrite, qpn, 3), false, true},
		driver.OpWriteImm: {controlHead(opWriteImm, qpn, 3), true, true},
		driver.OpRead:     {controlHead(opRead, qpn, 3), false, true},
	}
}

func (r *sendRing) fastOperations() (set driver.Operations) {
	for op, f := range r.forms {
		if f.head != 0 && !r.datagram {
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

// PostFast writes entries of one block, which cannot wrap, in a loop that makes
// no calls. It leaves anything else to the general encoder; a test holds the two
// to the same bytes.
func (q *qp) PostFast(wrs []driver.SendWR, signalLast bool) error {
	r := &q.send
	if signalLast || r.fence != 0 {
		return r.post(wrs, signalLast, len(wrs) == 1)
	}
	var block *mmio.Block
	for i := range wrs {
		wr := &wrs[i]
		n := len(wr.Inline)
		if n > shortInline {
			return r.post(wrs[i:], false, len(wrs) == 1)
		}
		position, f := r.position, &r.forms[wr.Op]
		r.position++
		index := uint(position) & uint(len(r.blocks)-1)
		block = &r.blocks[index]
		if index < uint(len(r.requests)) {
			r.requests[index] = uint16(r.posted)
			r.posted++
		}
		block[0], block[1] = be64(f.head|controlPosition(position)), flagWords[wr.Flags%8]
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
		if n > segmentSize-inlineHeaderSize {
			block[0] += be64(controlHead(0, 0, 1))
		}
		room := abi.Bytes(data)
		binary.NativeEndian.PutUint32(room, inlineHeader(n))
		// Moves that may overlap cover any length, and spare a call.
		switch to, from := room[inlineHeaderSize:], wr.Inline; {
		case n >= 16:
			copy8(to, from)
			copy8(to[8:], from[8:])
			if n > 16 {
				copy8(to[n-16:], from[n-16:])
				copy8(to[n-8:], from[n-8:])
			}
		case n >= 8:
			copy8(to, from)
			copy8(to[n-8:], from[n-8:])
		default:
			for j, b := range from { //nolint:staticcheck // copy would be a call
				to[j] = b
			}
		}
	}

	bell := r.bell
	if len(wrs) != 1 || !bell.own {
		r.ring((r.position-1)&uint32(len(r.blocks)-1), segmentsPerBlock, len(wrs) == 1)
		return nil
	}
	race.ToDevice()
	half := &bell.halves[bell.turn&1]
	bell.turn ^= 1
	half.BurstOne(r.record, counter(r.position), block)
	return nil
}

func copy8(to, from []byte) { binary.NativeEndian.PutUint64(to, binary.NativeEndian.Uint64(from)) }
