package driver

import "sync/atomic"

// Clock is the source of a CQ's timestamps.
type Clock uint8

// The clocks.
const (
	NoClock Clock = iota
	FreeRunningClock
	RealTimeClock
)

// CQConfig describes a completion queue.
type CQConfig struct {
	Depth int
	Wide  bool
	// Ethernet says that the device's ports are RoCE.
	Ethernet bool
	Clock    Clock
	// Asked is the depth in the kernel's command, which the provider may change first.
	Asked *int
	// Events counts those that have been read.
	Events *atomic.Uint32
	// Wake takes the place of an event, for completions that the provider makes itself.
	Wake func()
}

// CQ is a ring of completions.
type CQ interface {
	// Poll decodes and consumes up to len(wcs) entries.
	Poll(wcs []Completion) int
	// PollOne consumes the next entry if it is a successful send, or a connection's
	// successful receive with no flags. Otherwise op is zero if there is no entry, or
	// [Unusual] to have Poll called, which is always allowed. A [Capabilities.Slotted]
	// device takes datagrams too: it clears wc, and gives a receive's its Op, Len and sender.
	// The halves of the [Ticket] come apart, so that neither waits for the other's loads.
	PollOne(wc *Completion) (owner Index, position, length uint32, timestamp uint64, op Opcode)
	// Arm asks for an event at the next completion, or at the next solicited
	// one. It is told how many events have been read so far.
	Arm(events uint32, solicitedOnly bool) error
	// Resize replaces the ring. It returns any entries that the old one still
	// held. After an error that matches [ErrRingLost], Poll finds nothing more.
	Resize(depth int, resize Command) (left []Completion, granted int, err error)
	// Close frees the ring, after the kernel's object is gone.
	Close()
}

// Unusual is what [CQ.PollOne] returns for an entry that it leaves to Poll.
const Unusual = Opcodes

// Index is a small number by which completions name a QP or an SRQ.
type Index uint32

const (
	// MaxIndex is the largest index of a QP.
	MaxIndex Index = 1<<22 - 2
	// FirstSRQ is the smallest index of an SRQ.
	FirstSRQ Index = 1 << 24
)

// QPN is a queue pair number.
type QPN uint32

// Sizes are those of a QP's queues. An SRQ has only RecvDepth and RecvSGEs. A
// queue that a QP lacks has a depth of zero, and is never posted to.
type Sizes struct {
	SendDepth, RecvDepth int
	SendSGEs, RecvSGEs   int
	MaxInline            int
}

// QPConfig describes a queue pair.
type QPConfig struct {
	Sizes
	// Asked has the sizes in the kernel's command, which the provider may change first.
	Asked     *Sizes
	PD        PD
	Index     Index
	Type      QPType
	Transport *Transport
	// BindSGEs is the most slices of a bind, or zero for a QP that binds no windows.
	BindSGEs int
	// DCKey is a DC target's.
	DCKey uint64
	// SendCQ and RecvCQ are the provider's own, if the QP has queues.
	SendCQ, RecvCQ CQ
	// SRQ is the index of the QP's, or zero.
	SRQ Index
	// ScatterToCQE says that the CPU can write all that the QP receives or reads into.
	ScatterToCQE bool
	WideSendCQ   bool
	// SendSlots and RecvSlots are set if the transport is [Slotted].
	SendSlots, RecvSlots Slots
}

// ECE is an offer in enhanced connection establishment.
type ECE struct{ Vendor, Options uint32 }

// QPInfo is what uverbs needs to know of a provider's queue pair.
type QPInfo struct {
	// Granted may be more or less than was asked for. Less is the user's error,
	// unless the size was a default.
	Granted Sizes
	// Fast has the operations that [QP.PostFast] takes.
	Fast Operations
	// SignalsAll says that every send has a completion, whatever its flags. On a
	// [Slotted] transport, that goes without saying.
	SignalsAll bool
	// Requests, if not nil, holds the number of the request at each position of
	// the send ring. Its length is a power of two, and the provider keeps it current.
	Requests []uint16
	// ECE is what the QP offers.
	ECE ECE
}

// Change is a QP's move between states. One from the error state to itself also
// follows receives that were posted to a QP that has failed, or may have. That one
// must not allocate, and its command takes no driver's part.
type Change struct {
	Move
	// Offer is the peer's, or zero.
	Offer ECE
}

// Moved is what a provider has learned from a move.
type Moved struct {
	// Taken has the options of the offer that the device took.
	Taken uint32
	// Number is set for a QP that has had none so far.
	Number QPN
}

// QP is a send ring and a receive ring. Batches are never empty, and always fit.
type QP interface {
	// PostSend posts a batch with one doorbell. If signalLast is set, the last
	// request completes visibly whatever its flags. Even after an error, the
	// batch counts as posted.
	PostSend(wrs []SendWR, signalLast bool) error
	// PostFast is PostSend for the operations in [QPInfo.Fast], where each request
	// has either inline bytes or a Local that is not empty, and no SGL.
	PostFast(wrs []SendWR, signalLast bool) error
	// PostOne and PostInline are PostFast for one signalled send, write or read on a
	// connection. Their arguments stay in registers.
	PostOne(op Opcode, addr uint64, length, lkey uint32, remote uint64, rkey uint32) error
	PostInline(op Opcode, data []byte, remote uint64, rkey uint32) error
	// PostBind takes slices that are not empty: one, or none to unbind, unless it is for a list.
	PostBind(bind Bind, slices []Slice) error
	// PostRecv is told whether each request has just a Local that is not empty.
	PostRecv(wrs []RecvWR, fast bool)
	PostOneRecv(addr uint64, length, lkey uint32)
	// Unfinished returns how many posted sends the device still works on. A failed
	// one whose completion may not have been written yet counts too. It is called
	// only on a QP that has silent sends and lacks [OpNop].
	Unfinished() uint32
	// Modify may have posts run beside it, except in a move to the reset state, after
	// which requests are counted from zero again.
	Modify(change Change, modify Command) (Moved, error)
	// Close frees the rings, after the kernel's object is gone.
	Close()
}

// SlottedQP is what the QPs of a [Slotted] transport also are.
type SlottedQP interface {
	// PostSlot is PostFast for one request, which has that slot.
	PostSlot(wr *SendWR, slot uint32) error
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Sizes
	PD    PD
	Index Index
	Slots Slots
	// XRC says that the queue is in an XRC domain, so no QP of ours stands for it in completions.
	XRC bool
}

// SRQ is a receive ring whose requests complete in any order.
type SRQ interface {
	PostRecv(wrs []RecvWR)
	PostOneRecv(addr uint64, length, lkey uint32)
	// Repost posts a copy of the receive in a slot, which has ended with [StatusFaulted].
	Repost(slot uint32)
	// Modify sets the limit.
	Modify(modify Command) error
	// Close frees the ring, after the kernel's object is gone.
	Close()
}

// Slots tells which slot each request of a slotted queue has. The number of slots
// is a power of two above the depth, so a provider may also ask about the request
// after its batch. It is a ring of twice that length, which uverbs fills.
type Slots []uint32

// Count returns the number of slots.
func (s Slots) Count() int { return len(s) / 2 }

// Of returns the slot of the request with that number, which is at most Count
// behind the next one.
func (s Slots) Of(request uint32) uint32 { return s[uint(request)&uint(len(s)-1)] }
