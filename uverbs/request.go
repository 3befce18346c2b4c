package uverbs

import "github.com/goverbs/goverbs/internal/driver"

// Opcode is an operation that a request asks for, or that a completion reports.
// The numbers are not those of libibverbs.
type Opcode uint8

// The operations of a [SendWR], with the transports that have them. XRC and DC have
// RC's sends, writes, reads and two atomics. [SRD] has sends, writes and reads, and [RawPacket] OpSend.
const (
	// OpSend delivers a message to the peer's next receive. RC, UC, UD.
	OpSend Opcode = Opcode(driver.OpSend)
	// OpSendImm is OpSend with Imm. RC, UC, UD.
	OpSendImm Opcode = Opcode(driver.OpSendImm)
	// OpSendInvalidate is OpSend, and unbinds the peer's type 2 window whose key is Invalidate. RC.
	OpSendInvalidate Opcode = Opcode(driver.OpSendInvalidate)
	// OpWrite writes to Remote. The peer gets no completion. RC, UC.
	OpWrite Opcode = Opcode(driver.OpWrite)
	// OpWriteImm is OpWrite, and completes the peer's next receive with Imm. RC, UC.
	OpWriteImm Opcode = Opcode(driver.OpWriteImm)
	// OpRead reads from Remote. RC.
	OpRead Opcode = Opcode(driver.OpRead)
	// OpCompareSwap stores Value in the aligned word at Remote if that equals
	// Compare. Local, of eight bytes, gets the old word in this CPU's byte order. RC.
	OpCompareSwap Opcode = Opcode(driver.OpCompareSwap)
	// OpFetchAdd adds Value to the aligned word at Remote. Local is as for OpCompareSwap. RC.
	OpFetchAdd Opcode = Opcode(driver.OpFetchAdd)
	// OpAtomicWrite stores Value in the aligned word at Remote, all at once, in
	// this CPU's byte order. RC.
	OpAtomicWrite Opcode = Opcode(driver.OpAtomicWrite)
	// OpFlush completes when earlier writes to Remote are visible at the peer. RC.
	OpFlush Opcode = Opcode(driver.OpFlush)
	// OpLocalInvalidate unbinds our own type 2 window whose key is Invalidate.
	// It needs [QPConfig.Windows]. RC, and UC except on rxe.
	OpLocalInvalidate Opcode = Opcode(driver.OpLocalInvalidate)
)

// The operations that only completions report.
const (
	// OpBind is the result of [QP.Bind].
	OpBind Opcode = Opcode(driver.OpBind)
	// OpRecv is a receive that took a message, or that failed.
	OpRecv Opcode = Opcode(driver.OpRecv)
	// OpRecvWrite is a receive that a peer's OpWriteImm used up. Its buffer is untouched.
	OpRecvWrite Opcode = Opcode(driver.OpRecvWrite)
)

const opNop = Opcode(driver.OpNop)

var opcodeNames = []string{
	OpSend: "send", OpSendImm: "send with immediate", OpSendInvalidate: "send with invalidate",
	OpWrite: "write", OpWriteImm: "write with immediate", OpRead: "read",
	OpCompareSwap: "compare and swap", OpFetchAdd: "fetch and add", OpAtomicWrite: "atomic write", OpFlush: "flush",
	OpLocalInvalidate: "local invalidate", OpBind: "bind", OpRecv: "receive", OpRecvWrite: "receive of write",
}

func (o Opcode) String() string { return nameOf(opcodeNames, "Opcode", o) }

// SendFlags modify a request.
type SendFlags uint16

// The flags of a request.
const (
	// Unsignaled makes success silent; a failure is always reported. The request
	// holds its memory until a later one's completion is polled, or [QP.Drain]
	// returns. The library asks for completions as needed and hides them, so a
	// queue of nothing but these works, if its CQ is polled; see also [QP.WaitRoom].
	// On a device with [FeatureSRD], a later completion says nothing of it, so only Drain does.
	Unsignaled SendFlags = SendFlags(driver.Unsignaled)
	// Solicited wakes a receiver that is in [CQ.WaitSolicited].
	Solicited SendFlags = SendFlags(driver.Solicited)
	// Fence delays the request until earlier reads and atomics have completed.
	Fence SendFlags = SendFlags(driver.Fence)
	// FlushPersistent makes OpFlush wait until the writes would survive a power failure.
	FlushPersistent SendFlags = SendFlags(driver.FlushPersistent)
	// FlushRegion makes OpFlush cover the whole region that Remote lies in.
	FlushRegion SendFlags = SendFlags(driver.FlushRegion)
	// Checksum has the adapter fill in a raw frame's IPv4 checksum, and its TCP or UDP one.
	Checksum SendFlags = SendFlags(driver.Checksum)
)

var sendFlagNames = []flagName[SendFlags]{
	{Unsignaled, "Unsignaled"}, {Solicited, "Solicited"}, {Fence, "Fence"},
	{FlushPersistent, "FlushPersistent"}, {FlushRegion, "FlushRegion"}, {Checksum, "Checksum"},
}

func (f SendFlags) String() string { return flagNames(sendFlagNames, f) }

// SendWR is a work request for a send queue. The library keeps no reference to a
// request, nor to its SGL or Inline.
type SendWR struct {
	_ struct{}
	// ID comes back in the request's completion.
	ID    uint64
	Op    Opcode
	Flags SendFlags
	// Imm is the immediate value, as the peer's completion will show it.
	Imm uint32

	// Local, followed by the entries of SGL, is the data to send or write, or
	// the room for the result of a read or an atomic. Empty entries are skipped.
	Local Slice
	SGL   []Slice
	// Inline is data to send or write instead of Local and SGL. It needs no
	// registration, and is copied before the post returns. For a string, use
	// []byte(s), which does not allocate here.
	Inline []byte

	// Remote is the peer's memory. The request covers as many bytes as it has
	// locally, from Remote's start; OpFlush covers all of Remote.
	Remote Remote
	// Compare and Value are the operands of the atomics.
	Compare, Value uint64
	// Invalidate is the key of the window to unbind.
	Invalidate RKey
	// SRQ is the receiver on an XRC connection. Every operation needs one, whose PD must have the Remote.
	SRQ SRQN
	// To is the destination on a UD or SRD QP, or a DC initiator.
	To Destination
}

// RecvWR is a work request for a receive queue: room for one message. The library
// keeps no reference to a request, nor to its SGL.
type RecvWR struct {
	_ struct{}
	// ID comes back in the request's completion.
	ID uint64
	// Local, followed by the entries of SGL, is the room. Empty entries are
	// skipped. On a UD QP the first [GRHLen] bytes are for the network header.
	Local Slice
	SGL   []Slice
}
