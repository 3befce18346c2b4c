package engine

import "slices"

// The layouts of drivers/infiniband/hw/efa/efa_io_defs.h, all little-endian.

// Sizes of the entries of queues.
const (
	SendEntrySize  = 64
	DescriptorSize = 16 // of a receive queue
	ShortCQE       = 16
	LongCQE        = 32
)

type opcode uint8

const (
	opSend opcode = iota
	opRead
	opWrite
)

// status is enum efa_io_comp_status.
type status uint8

const (
	success           status = 0
	flushed           status = 1
	unsupportedOp     status = 3
	invalidAH         status = 4
	invalidLocalKey   status = 5
	localBadLength    status = 6
	remoteBadAddress  status = 7
	remoteAbort       status = 8
	remoteBadQP       status = 9
	remoteNotReady    status = 10
	remoteBadLength   status = 11
	unresponsive      status = 13
	remoteUnknownPeer status = 14
	unreachable       status = 15
)

const localKeyMask = 1<<24 - 1

// sendEntry is struct efa_io_tx_wqe.
type sendEntry [SendEntrySize]byte

// Its two control bytes, as one word.
const (
	sendOpcode     = 0x000f
	sendImmediate  = 0x0010
	sendInline     = 0x0020
	sendMeta       = 0x0080
	sendPhase      = 0x0100
	sendFirst      = 0x0400
	sendLast       = 0x0800
	sendCompletion = 0x1000

	sendRequired = sendMeta | sendFirst | sendLast | sendCompletion
	sendChosen   = sendOpcode | sendImmediate | sendInline | sendPhase
)

const sendDataOffset, bufferSize = 32, 16

func (e *sendEntry) id() uint16          { return le.Uint16(e[0:]) }
func (e *sendEntry) control() uint16     { return le.Uint16(e[2:]) }
func (e *sendEntry) has(f uint16) bool   { return e.control()&f != 0 }
func (e *sendEntry) opcode() opcode      { return opcode(e.control() & sendOpcode) }
func (e *sendEntry) destination() uint32 { return uint32(le.Uint16(e[4:])) }
func (e *sendEntry) immediate() uint32   { return le.Uint32(e[8:]) }
func (e *sendEntry) ah() uint32          { return uint32(le.Uint16(e[12:])) }
func (e *sendEntry) qkey() uint32        { return le.Uint32(e[16:]) }
func (e *sendEntry) data() []byte        { return e[sendDataOffset:] }

// count is of inline bytes, or else of local buffers.
func (e *sendEntry) count() int { return int(le.Uint16(e[6:])) }

// buffer returns one of the two in the entry. A read or write has the remote one first.
func (e *sendEntry) buffer(i int) buffer {
	b := e.data()[i*bufferSize:]
	return buffer{length: le.Uint32(b), key: le.Uint32(b[4:]), address: le.Uint64(b[8:])}
}

// usesReserved reports whether a bit is set that must be zero.
func (e *sendEntry) usesReserved() bool {
	const hints = 0x3 // which a newer libefa can set, and which change no result
	if le.Uint16(e[14:])&^hints != 0 || slices.Max(e[20:sendDataOffset]) != 0 {
		return true
	}
	first := 0
	if e.opcode() != opSend {
		first = 1
	}
	for i := first; i < min(first+e.count(), MaxSendSlices) && !e.has(sendInline); i++ {
		if e.buffer(i).key&^localKeyMask != 0 {
			return true
		}
	}
	return false
}

// descriptor is struct efa_io_rx_desc.
type descriptor [DescriptorSize]byte

const (
	receiveFirst = 1 << 30
	receiveLast  = 1 << 31
)

func (d *descriptor) id() uint16    { return le.Uint16(d[8:]) }
func (d *descriptor) flags() uint32 { return le.Uint32(d[12:]) &^ localKeyMask }

func (d *descriptor) buffer() buffer {
	return buffer{address: le.Uint64(d[0:]), length: uint32(le.Uint16(d[10:])), key: le.Uint32(d[12:]) & localKeyMask}
}

// completion is struct efa_io_rx_cdesc_ex. That of a send has only the first four fields.
type completion struct {
	id     uint16
	status status
	opcode opcode
	qp     uint32

	receive      bool
	length       int
	ah, sourceQP uint32
	hasImmediate bool
	immediate    uint32
	source       *GID
}

const (
	completionPhaseByte = 3

	inSendQueue    = 1 << 1
	inReceiveQueue = 2 << 1
	withImmediate  = 1 << 3
	opcodeShift    = 4
	opcodeBits     = 7

	// unknownAH is what a receive has if its domain has no handle for the sender.
	unknownAH = 0xffff

	// junk fills what the device does not define, so that relying on it shows.
	junk = 0xa5
)

func (c *completion) encode() (b [LongCQE]byte) {
	flags := inSendQueue | byte(c.opcode&opcodeBits)<<opcodeShift
	if c.receive {
		flags ^= inSendQueue | inReceiveQueue
		copy(b[:], junkHeader)
		le.PutUint16(b[6:], uint16(c.length))
		le.PutUint16(b[8:], uint16(c.ah))
		le.PutUint16(b[10:], uint16(c.sourceQP))
	}
	if c.hasImmediate {
		flags |= withImmediate
		le.PutUint32(b[12:], c.immediate)
	}
	switch {
	case c.receive && c.opcode == opWrite:
		le.PutUint16(b[ShortCQE:], uint16(c.length>>16))
	case c.source != nil:
		copy(b[ShortCQE:], c.source[:])
	}
	le.PutUint16(b[0:], c.id)
	b[2], b[completionPhaseByte] = byte(c.status), flags
	le.PutUint16(b[4:], uint16(c.qp))
	return b
}

// junkHeader takes the place of a GRH, for which a UD receive leaves room.
var junkHeader = slices.Repeat([]byte{junk}, 40)

// A CQ's doorbell: providers/efa/efa_io_regs_defs.h in rdma-core.
const (
	cqConsumed      = 0xffff
	cqSequenceShift = 29
	cqSequenceBits  = 3
	cqArm           = 1 << 31
)
