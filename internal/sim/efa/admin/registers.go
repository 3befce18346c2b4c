package admin

import "github.com/goverbs/goverbs/internal/sim/efa/engine"

// Registers: efa_regs_defs.h. An address takes two, the low half first.
const (
	registerSize = 4

	regVersion           = 0x00
	regControllerVersion = 0x04
	regCapabilities      = 0x08
	regCommandBase       = 0x10
	regCommandShape      = 0x18
	regReplyBase         = 0x20
	regReplyShape        = 0x28
	regCommandDoorbell   = 0x2c
	regNoticeShape       = 0x34 // the queue of asynchronous notices, which stays empty
	regNoticeBase        = 0x38
	regNoticeDoorbell    = 0x40
	regInterruptMask     = 0x4c
	regControl           = 0x54
	regStatus            = 0x58
	regRead              = 0x5c
	regReadReplyBase     = 0x60
	regEQDoorbell        = 0x68
	registersEnd         = 0x6c

	controlReset    = 0x1
	statusReady     = 0x1
	statusResetting = 0x8
	interruptMasked = 0x1

	addressWidth, addressWidthShift = 48, 8
	resetTimeout, resetTimeoutShift = 10, 1 // tenths of a second
)

// A shape is the register that describes one of the admin queues.
type shape uint32

func (s shape) depth() int     { return int(s & 0xffff) }
func (s shape) entrySize() int { return int(s >> 16 & 0xff) }
func (s shape) vector() int    { return int(s >> 24) }

func (a *Adapter) register(offset int) *uint32 { return &a.registers[offset/registerSize] }

func (a *Adapter) address(offset int) uint64 {
	return uint64(*a.register(offset + registerSize))<<32 | uint64(*a.register(offset))
}

func (a *Adapter) resetRegisters() {
	clear(a.registers[:])
	// The oldest versions that the driver accepts: 0.1 and 0.0.1.
	*a.register(regVersion), *a.register(regControllerVersion) = 1, 1
	*a.register(regCapabilities) = addressWidth<<addressWidthShift | resetTimeout<<resetTimeoutShift
	*a.register(regStatus) = statusReady
}

func (a *Adapter) writeRegister(offset int, value uint32) bool {
	switch offset {
	case regCommandBase, regCommandBase + registerSize, regCommandShape, regReplyBase, regReplyBase + registerSize,
		regNoticeShape, regNoticeBase, regNoticeBase + registerSize, regNoticeDoorbell,
		regInterruptMask, regReadReplyBase, regReadReplyBase + registerSize:
		*a.register(offset) = value
	case regReplyShape:
		*a.register(offset) = value
		a.openReplies(shape(value))
	case regCommandDoorbell:
		a.runCommands(uint16(value))
	case regControl:
		*a.register(regStatus) = statusReady
		if value&controlReset != 0 {
			a.Reset()
			*a.register(regStatus) |= statusResetting
		}
	case regRead:
		a.answerRead(value)
	case regEQDoorbell:
		a.ringEQ(value)
	default:
		return false
	}
	return true
}

// answerRead writes struct efa_admin_mmio_req_read_less_resp, which starts with the request.
func (a *Adapter) answerRead(request uint32) {
	offset := int(request >> 16)
	reply := a.config.Memory.Slice(a.address(regReadReplyBase), 2*registerSize)
	if reply == nil || offset >= registersEnd {
		a.faultf("read of register %#x into %#x", offset, a.address(regReadReplyBase))
		return
	}
	le.PutUint32(reply[registerSize:], *a.register(offset))
	le.PutUint32(reply, request)
}

func (a *Adapter) openReplies(s shape) {
	var err error
	a.replies, err = engine.NewRing(a.config.Memory, a.address(regReplyBase), s.depth(), entrySize, replyPhaseByte)
	if err != nil || s.entrySize() != entrySize || s.vector() >= Vectors {
		a.replies = nil
		a.faultf("admin completion queue %#x at %#x", s, a.address(regReplyBase))
	}
}

func (a *Adapter) runCommands(producer uint16) {
	s := shape(*a.register(regCommandShape))
	ring := a.config.Memory.Slice(a.address(regCommandBase), s.depth()*entrySize)
	if ring == nil || a.replies == nil || s.entrySize() != entrySize || int(producer-a.consumed) > s.depth() {
		a.faultf("admin doorbell %d after %d, for queue %#x at %#x", producer, a.consumed, s, a.address(regCommandBase))
		return
	}
	for a.consumed != producer {
		command := ring[int(a.consumed)%s.depth()*entrySize:][:entrySize]
		a.consumed++
		a.replies.Push(a.run(command))
	}
	if *a.register(regInterruptMask)&interruptMasked == 0 {
		a.config.Interrupt(shape(*a.register(regReplyShape)).vector())
	}
}
