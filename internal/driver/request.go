package driver

// The types in this file have the layout of their namesakes in package uverbs,
// which documents them, so that a provider reads requests where the caller put
// them and writes completions where the caller wants them. They may be on the
// caller's stack: a provider must not keep a pointer to or from them.

// Opcode is an operation.
type Opcode uint8

// The operations. Zero is left invalid, so that a forgotten one is noticed.
const (
	OpSend Opcode = iota + 1
	OpSendImm
	OpSendInvalidate
	OpWrite
	OpWriteImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpAtomicWrite
	OpFlush
	OpLocalInvalidate
	OpBind
	OpRecv
	OpRecvWrite
	// OpNop is never posted by users, nor shown to them.
	OpNop
	// Opcodes is above every Opcode.
	Opcodes
)

// Operations is a set of opcodes.
type Operations uint32

const _ = Operations(1) << (Opcodes - 1) // Every opcode must have a bit.

// OperationsOf returns the set of ops.
func OperationsOf(ops ...Opcode) (set Operations) {
	for _, op := range ops {
		set |= 1 << op
	}
	return set
}

// Has reports whether op is in the set.
func (s Operations) Has(op Opcode) bool { return s>>op&1 != 0 }

// SendFlags modify a send request.
type SendFlags uint16

// The flags of a send request.
const (
	Unsignaled SendFlags = 1 << iota
	Solicited
	Fence
	FlushPersistent
	FlushRegion
	Checksum
)

// Region is the start of a uverbs.MR.
type Region struct{ LKey uint32 }

// Slice is a range of registered memory. One of length zero may have no Region,
// and must not reach the device.
type Slice struct {
	Addr, Len uint64
	Region    *Region
}

// Remote is a range of a peer's memory.
type Remote struct {
	Addr, Len uint64
	Key       uint32
	Access    uint32
}

// Address is the start of a uverbs.AH: what a provider's work requests need to
// reach a destination, in a form of its choosing.
type Address [6]uint64

// Destination is where a datagram or a DC request goes.
type Destination struct {
	AH       *Address
	QP, QKey uint32
	DCKey    uint64
}

// SendWR is a valid send request. It has either Inline bytes or slices.
type SendWR struct {
	ID             uint64
	Op             Opcode
	Flags          SendFlags
	Imm            uint32
	Local          Slice
	SGL            []Slice
	Inline         []byte
	Remote         Remote
	Compare, Value uint64
	Invalidate     uint32
	SRQ            uint32
	To             Destination
}

// RecvWR is a valid receive request.
type RecvWR struct {
	ID    uint64
	Local Slice
	SGL   []Slice
}

// Bind is a valid request to bind a memory window. It is passed by value.
type Bind struct {
	Type2, List    bool
	Flags          SendFlags
	OldKey, NewKey uint32
	Access         uint32
}

// Status is the outcome of a request: enum ib_wc_status.
type Status uint8

// The statuses.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1
	StatusLocalOperation       Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusBind                 Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetryExceeded        Status = 12
	StatusRNRRetryExceeded     Status = 13
	StatusRemoteAborted        Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
	// StatusFaulted is a shared receive that the device gave up for an absent page.
	// The message will come again, and users never hear of it.
	StatusFaulted Status = 255
)

// CompletionFlags describe a received message.
type CompletionFlags uint8

// The flags of a completion.
const (
	HasImm CompletionFlags = 1 << iota
	HasInvalidated
	HasGRH
	ChecksumOK
)

// Completion is a decoded completion entry. A provider sets ID to a [Ticket], and
// gives Op as OpRecv or OpRecvWrite for a receive, even a failed one, and as OpSend
// for anything else. QP matters only if the ticket names an SRQ, and Len only for
// receives. Only datagrams say anything of their sender.
type Completion struct {
	ID           uint64
	Status       Status
	Op           Opcode
	Flags        CompletionFlags
	ServiceLevel uint8
	QP           uint32
	Len          int
	Imm          uint32
	Invalidated  uint32
	SourceQP     uint32
	SourceLID    uint16
	PathBits     uint8
	VendorError  uint8
	Timestamp    uint64
	SourceGID    [16]byte
}

// Ticket names the request that a completion is for. A shared receive's owner may
// be given as its SRQ or as the QP that took it.
//
// On a slotted queue, position is the slot. On an ordered send queue it counts
// requests since the last reset, or is an index into [QPInfo.Requests]. An ordered
// receive queue needs none.
func Ticket(owner Index, position uint32) uint64 { return uint64(owner)<<32 | uint64(position) }

// SplitTicket undoes Ticket.
func SplitTicket(ticket uint64) (owner Index, position uint32) {
	return Index(ticket >> 32), uint32(ticket)
}
