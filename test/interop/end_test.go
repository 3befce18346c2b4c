package interop

import (
	"cmp"
	"os"
	"strings"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// An end is a QP with a CQ and a region of its own, in either library. For XRC
// and DC it has a second QP, and an SRQ, to receive through. Its methods fail the
// test instead of returning errors.
type end interface {
	endpoint() address
	remote() uverbs.Remote
	// connect also sets the destination of requests that name one.
	connect(peer address)
	// holdQP closes the XRCRecv QP, and opens another in its place unless number is zero.
	holdQP(number uverbs.QPN)
	// steer takes only a rule on DestinationMAC, an IPv4 Source and a UDP DestinationPort.
	steer(rule uverbs.FlowRule)
	// store and load copy the whole region.
	store(memory []byte)
	load() []byte
	send(batch ...request)
	recv(batch ...request)
	// bind uses one window of each type.
	bind(b binding) uverbs.Remote
	await(n int) []completion
	// sleep arms the CQ, calls cause, waits for the event, and then for n completions.
	sleep(solicited bool, cause func(), n int) []completion
	resizeCQ(depth int)
	moderateCQ(count int, period time.Duration)
	limitSRQ(limit int)
	// restart moves each QP but a DC target through the error and reset states to init.
	restart()
}

// address is the QP at which requests arrive, and the one from which they leave.
type address struct {
	uverbs.Endpoint
	sender uverbs.Endpoint
}

// receivers has the types that need another to receive through.
var receivers = map[uverbs.QPType]uverbs.QPType{uverbs.XRCSend: uverbs.XRCRecv, uverbs.DCInitiator: uverbs.DCTarget}

const regionSize = 64 << 10

// registration is how a region is made. The C peer has the same numbers.
type registration int

const (
	pinned registration = iota
	onDemand
	implicit
	// reregistered began with other memory and no rights.
	reregistered
)

// config describes an end.
type config struct {
	// qp lacks its queues. With srq, its receive sizes are the SRQ's.
	qp  uverbs.QPConfig
	cq  uverbs.CQConfig
	srq bool
	via route
	// domain is the file of an XRC domain, if that is shared.
	domain *os.File
	region registration
	// iova is the region's address; zero leaves it to chance.
	iova    uint64
	relaxed bool
	// flush and atomicWrite prepare for operations that few devices have.
	flush, atomicWrite bool
	// cDials says that libibverbs makes the connection on iWARP, and so is the first to send.
	cDials bool
	// psns are libibverbs' first sequence numbers, two for each connection: the
	// sender's and the receiver's. This library picks its own.
	psns []uverbs.PSN
}

// route is the part of a path that does not depend on the destination.
type route struct {
	global                               bool
	trafficClass, hopLimit, serviceLevel uint8
	flowLabel                            uint32
}

func (r route) hops() uint8 { return cmp.Or(r.hopLimit, 64) }

// span is a range of an end's region.
type span struct{ at, length int }

func (s span) of(memory []byte) []byte { return memory[s.at:][:s.length] }

// request is a send, or with only id and spans a receive.
type request struct {
	id             uint64
	op             uverbs.Opcode
	flags          uverbs.SendFlags
	spans          []span
	inline         []byte
	imm            uint32
	remote         uverbs.Remote
	compare, value uint64
	invalidate     uverbs.RKey
}

func (r request) length() int {
	n := len(r.inline)
	for _, s := range r.spans {
		n += s.length
	}
	return n
}

type binding struct {
	id     uint64
	kind   uverbs.WindowType
	flags  uverbs.SendFlags
	spans  []span
	access uverbs.Access
}

// completion is what both libraries can say of a request's end.
type completion struct {
	ID     uint64
	Status uverbs.Status
	// Op is libibverbs' kind of completion, which ignores immediates and invalidations.
	Op           string
	QP           uverbs.QPN
	Len          int
	Flags        uverbs.CompletionFlags
	Imm          uint32
	Invalidated  uverbs.RKey
	SourceQP     uverbs.QPN
	SourceLID    uverbs.LID
	ServiceLevel uint8
}

// opcodes has the peer's words for a request and for its completion.
var opcodes = map[uverbs.Opcode]struct{ request, completion string }{
	uverbs.OpSend:            {"send", "send"},
	uverbs.OpSendImm:         {"send_imm", "send"},
	uverbs.OpSendInvalidate:  {"send_inv", "send"},
	uverbs.OpWrite:           {"write", "write"},
	uverbs.OpWriteImm:        {"write_imm", "write"},
	uverbs.OpRead:            {"read", "read"},
	uverbs.OpCompareSwap:     {"compare_swap", "compare_swap"},
	uverbs.OpFetchAdd:        {"fetch_add", "fetch_add"},
	uverbs.OpLocalInvalidate: {"local_inv", "local_inv"},
	uverbs.OpAtomicWrite:     {completion: "atomic_write"},
	uverbs.OpFlush:           {completion: "flush"},
	uverbs.OpBind:            {completion: "bind"},
	uverbs.OpRecv:            {completion: "recv"},
	uverbs.OpRecvWrite:       {completion: "recv_write"},
}

// defined drops what ibv_poll_cq(3) leaves undefined.
func (c completion) defined(transport uverbs.QPType) completion {
	if c.Status != uverbs.StatusSuccess {
		return completion{ID: c.ID, Status: c.Status, QP: c.QP}
	}
	switch c.Op {
	case "recv", "recv_write", "read", "compare_swap", "fetch_add":
	default:
		c.Len, c.Flags, c.Imm = 0, 0, 0
	}
	if transport != uverbs.UD && transport != uverbs.SRD || !strings.HasPrefix(c.Op, "recv") {
		c.Flags &^= uverbs.HasGRH
		c.SourceQP, c.SourceLID, c.ServiceLevel = 0, 0, 0
	}
	return c
}
