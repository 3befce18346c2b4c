package interop

import (
	"cmp"

	"github.com/goverbs/goverbs/uverbs"
)

// An end is a QP with a CQ and a region of its own, in either library. Its
// methods fail the test instead of returning errors.
type end interface {
	endpoint() uverbs.Endpoint
	remote() uverbs.Remote
	// connect also gives a UD QP the destination of its sends.
	connect(peer uverbs.Endpoint, via route)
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
	limitSRQ(limit int)
	// restart moves the QP through the error and reset states to init.
	restart()
}

const regionSize = 64 << 10

// config describes an end.
type config struct {
	// qp lacks its queues. With srq, its receive sizes are the SRQ's.
	qp  uverbs.QPConfig
	cq  uverbs.CQConfig
	srq bool
	// iova is the region's address; zero leaves it to chance.
	iova    uint64
	relaxed bool
	// flush and atomicWrite prepare for operations that few devices have.
	flush, atomicWrite bool
	// psns are libibverbs' first sequence numbers, one for each connection. This
	// library picks its own.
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
	span   span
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
	if transport != uverbs.UD || c.Op != "recv" {
		c.Flags &^= uverbs.HasGRH
		c.SourceQP, c.SourceLID, c.ServiceLevel = 0, 0, 0
	}
	return c
}
