package driver_test

import (
	"context"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// anyOrder is a transport of datagrams that complete in any order.
const anyOrder = 200

func init() {
	transport := *driver.Transports[driver.UD]
	transport.Name, transport.Order, transport.Header = "any-order", driver.Slotted, 0
	driver.Transports[anyOrder] = &transport
}

// shuffler is a kernel and a provider as unlike the real ones as the contract allows.
// It has no LIDs, inline data or immediates, and moves no bytes: it holds each request
// until a test has it completed. It fails the test if a region or an address handle
// is destroyed under a request.
type shuffler struct {
	driver.Plain
	t testing.TB
	// control is held during a move.
	control sync.Mutex

	mu sync.Mutex
	// alive has the kernel's objects. A region's handle is also its key.
	alive map[uint32]bool
	last  uint32
	held  []request
	ready []driver.Completion
	// doorbell is what posting a send returns.
	doorbell   error
	signalsAll bool
	moves      []driver.Move
	lastID     uint64
}

type request struct {
	driver.Completion
	// queue is nil if the request may complete before earlier ones.
	queue   *uint32
	objects []uint32
	silent  bool
}

func newShuffler(t testing.TB) (*shuffler, *uverbs.Device) {
	s := &shuffler{t: t, alive: map[uint32]bool{}}
	t.Cleanup(driver.AddVirtual(t.Name(), driver.Virtual{
		Ports: 1, Open: func() (kernel.Node, error) { return shufflerNode{s: s}, nil },
		Provider: func(_ driver.Config, start driver.Command) (driver.Device, error) { return s, start.Bare() },
	}))
	dev := rdmatest.Must(uverbs.Open(t.Name()))(t)
	t.Cleanup(func() { rdmatest.Check(t, dev.Close()) })
	return s, dev
}

// complete ends up to n requests, chosen at random among those that may end next.
// Only slotted ones fail. It returns their completions, the silent ones too.
func (s *shuffler) complete(random *rand.Rand, n int) (ended []request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; n > 0 && len(s.held) > 0; n-- {
		i := random.IntN(len(s.held))
		if queue := s.held[i].queue; queue != nil {
			i = slices.IndexFunc(s.held, func(r request) bool { return r.queue == queue })
		} else if s.held[i].Op == driver.OpSend && random.IntN(8) == 0 {
			s.held[i].Status = driver.StatusRNRRetryExceeded
		}
		r := s.held[i]
		s.held, ended = slices.Delete(s.held, i, i+1), append(ended, r)
		if !r.silent {
			s.ready = append(s.ready, r.Completion)
		}
	}
	return ended
}

func (s *shuffler) isAlive(object uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.alive[object]
}

type shufflerNode struct {
	kernel.Node
	s *shuffler
}

// quietFile never has an event.
type quietFile struct {
	open context.Context
	end  func()
}

func (f quietFile) Close() error {
	f.end()
	return nil
}

func (f quietFile) Read([]byte) (int, error) {
	<-f.open.Done()
	return 0, os.ErrClosed
}

func (shufflerNode) Events(sys.FD, string) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(context.Background())
	return quietFile{ctx, cancel}, nil
}

func (shufflerNode) Close() error { return nil }

func (n shufflerNode) Ioctl(message []byte) error {
	const active, mtu4096, atomicHCA, plenty = 4, 5, 1, 1 << 10
	s, c := n.s, ioctl.Call(message)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last++
	s.alive[s.last] = true
	is := func(object, id uint16) bool { return c.Method() == ioctl.Method{Object: object, ID: id} }
	writes := func(command uint64) bool {
		return is(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE) && ioctl.Input[uint64](c, abi.UVERBS_ATTR_WRITE_CMD) == command
	}
	switch {
	case is(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT):
		ioctl.Output(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(1))
	case is(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT):
		ioctl.Output(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortResp{State: active, ActiveMTU: mtu4096, MaxMsgSz: plenty, GIDTblLen: 1})
	case is(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE):
		ioctl.Output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, abi.GIDEntry{GID: [2]uint64{1, 1}, PortNum: 1})
		ioctl.Output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(1))
	case writes(abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE):
		ioctl.Output(c, abi.UVERBS_ATTR_CORE_OUT, abi.QueryDeviceResp{
			MaxMRSize: plenty, MaxQPWR: plenty, MaxCQE: plenty, MaxSGE: plenty, MaxSRQ: plenty, MaxSRQWR: plenty, MaxSRQSGE: plenty,
			MaxQPRdAtom: 1, MaxQPInitRdAtom: 1, AtomicCap: atomicHCA,
		})
	case writes(abi.IB_USER_VERBS_CMD_REG_MR):
		ioctl.Output(c, abi.UVERBS_ATTR_CORE_OUT, abi.RegMRResp{MRHandle: s.last, Lkey: s.last})
	case writes(abi.IB_USER_VERBS_CMD_CREATE_AH):
		ioctl.Output(c, abi.UVERBS_ATTR_CORE_OUT, abi.CreateAHResp{AHHandle: s.last})
	case is(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE):
		ioctl.Output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, s.last)
	case is(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY), is(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY):
		// Requests end here, before the provider closes the queue. A test posts to only one of each kind.
		shared := c.Method().Object == abi.UVERBS_OBJECT_SRQ
		s.held = slices.DeleteFunc(s.held, func(r request) bool {
			index, _ := driver.SplitTicket(r.ID)
			return (index >= driver.FirstSRQ) == shared
		})
	case is(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY), is(abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY):
		object := uint32(c.Object(abi.UVERBS_ATTR_DESTROY_MR_HANDLE))
		if slices.ContainsFunc(s.held, func(r request) bool { return slices.Contains(r.objects, object) }) {
			s.t.Errorf("object %d was destroyed while the device had a request that uses it", object)
		}
		delete(s.alive, object)
	}
	return nil
}

func (*shuffler) Query(query driver.Command) (driver.Capabilities, error) {
	sends := driver.OperationsOf(driver.OpSend)
	return driver.Capabilities{
		Transports: map[driver.QPType]driver.Operations{driver.RC: sends, anyOrder: sends},
		Features:   driver.Classic | driver.FeatureSRQ,
		Lackers:    map[driver.Features]driver.Lacker{driver.FeatureWindowType1: driver.KernelBefore("9.9")},
	}, query.Bare()
}

func (*shuffler) NewAH(_ driver.AHConfig, create driver.Command) (driver.Address, error) {
	reply, err := create(kernel.DriverData{})
	return driver.Address{uint64(reply.Handle)}, err
}

// shufflerCQ stands for every CQ, so a test makes only one.
type shufflerCQ struct {
	driver.CQ
	s *shuffler
}

func (s *shuffler) NewCQ(config driver.CQConfig, create driver.Command) (driver.CQ, int, error) {
	return shufflerCQ{s: s}, config.Depth, create.Bare()
}

func (c shufflerCQ) Poll(wcs []driver.Completion) int {
	c.s.mu.Lock()
	defer c.s.mu.Unlock()
	n := copy(wcs, c.s.ready)
	c.s.ready = c.s.ready[n:]
	return n
}

func (shufflerCQ) PollOne(*driver.Completion) (_ driver.Index, _, _ uint32, _ uint64, op driver.Opcode) {
	return 0, 0, 0, 0, driver.Unusual
}

func (shufflerCQ) Arm(uint32, bool) error { return nil }
func (shufflerCQ) Close()                 {}

// shufflerQueue is one of a QP's, or an SRQ.
type shufflerQueue struct {
	s      *shuffler
	index  driver.Index
	slots  driver.Slots
	posted uint32
}

// post runs under the device's lock.
func (q *shufflerQueue) post(op driver.Opcode, id uint64, local driver.Slice, sgl []driver.Slice) *request {
	r := request{Completion: driver.Completion{ID: driver.Ticket(q.index, q.posted), Op: op}, queue: &q.posted}
	if q.slots != nil {
		r.ID, r.queue = driver.Ticket(q.index, q.slots.Of(q.posted)), nil
	}
	// The library passes a timestamp on untouched, so a test can hold it to the ID.
	r.Timestamp = id
	for _, slice := range append([]driver.Slice{local}, sgl...) {
		if slice.Len != 0 {
			r.objects = append(r.objects, slice.Region.LKey)
		}
	}
	q.posted++
	q.s.held = append(q.s.held, r)
	return &q.s.held[len(q.s.held)-1]
}

func (q *shufflerQueue) PostRecv(wrs []driver.RecvWR) {
	q.s.mu.Lock()
	defer q.s.mu.Unlock()
	for _, wr := range wrs {
		q.post(driver.OpRecv, wr.ID, wr.Local, wr.SGL)
	}
}

// PostOneRecv is not told the ID, so the test leaves it in lastID.
func (q *shufflerQueue) PostOneRecv(_ uint64, length, lkey uint32) {
	q.PostRecv([]driver.RecvWR{{ID: q.s.lastID, Local: driver.Slice{Len: uint64(length), Region: &driver.Region{LKey: lkey}}}})
}

func (q *shufflerQP) PostOneRecv(addr uint64, length, lkey uint32) {
	q.recv.PostOneRecv(addr, length, lkey)
}

func (q *shufflerQP) PostOne(op driver.Opcode, _ uint64, length, lkey uint32, _ uint64, _ uint32) error {
	local := driver.Slice{Len: uint64(length), Region: &driver.Region{LKey: lkey}}
	return q.PostSend([]driver.SendWR{{ID: q.send.s.lastID, Op: op, Local: local}}, false)
}

func (*shufflerQueue) Repost(uint32) {}

func (*shufflerQueue) Modify(modify driver.Command) error { return modify.Bare() }

func (q *shufflerQueue) Close() {
	q.s.mu.Lock()
	defer q.s.mu.Unlock()
	q.posted = 0
	q.s.held = slices.DeleteFunc(q.s.held, func(r request) bool {
		index, _ := driver.SplitTicket(r.ID)
		return index == q.index
	})
}

// shufflerSGEs is all that a queue is granted, though the kernel reports more.
const shufflerSGEs = 3

func (s *shuffler) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, driver.Sizes, error) {
	granted := driver.Sizes{RecvDepth: config.RecvDepth, RecvSGEs: shufflerSGEs}
	return &shufflerQueue{s: s, index: config.Index, slots: config.Slots}, granted, create.Bare()
}

type shufflerQP struct {
	driver.QP
	send, recv shufflerQueue
}

// shufflerDepth is the most that a QP's queues are granted.
const shufflerDepth = 20

func (s *shuffler) NewQP(config driver.QPConfig, create driver.Command) (driver.QP, driver.QPInfo, error) {
	q := &shufflerQP{
		send: shufflerQueue{s: s, index: config.Index, slots: config.SendSlots},
		recv: shufflerQueue{s: s, index: config.Index, slots: config.RecvSlots},
	}
	granted := driver.Sizes{SendDepth: shufflerDepth, RecvDepth: shufflerDepth, SendSGEs: shufflerSGEs, RecvSGEs: shufflerSGEs}
	return q, driver.QPInfo{Granted: granted, Fast: driver.OperationsOf(driver.OpSend), SignalsAll: s.signalsAll}, create.Bare()
}

func (q *shufflerQP) PostSend(wrs []driver.SendWR, signalLast bool) error {
	s := q.send.s
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, wr := range wrs {
		r := q.send.post(driver.OpSend, wr.ID, wr.Local, wr.SGL)
		r.silent = wr.Flags&driver.Unsignaled != 0 && r.queue != nil && !s.signalsAll && (!signalLast || i < len(wrs)-1)
		if wr.To.AH != nil {
			r.objects = append(r.objects, uint32(wr.To.AH[0]))
		}
	}
	return s.doorbell
}

func (q *shufflerQP) PostFast(wrs []driver.SendWR, signalLast bool) error {
	return q.PostSend(wrs, signalLast)
}

func (q *shufflerQP) PostSlot(wr *driver.SendWR, _ uint32) error {
	return q.PostSend([]driver.SendWR{*wr}, true)
}

func (q *shufflerQP) PostRecv(wrs []driver.RecvWR, _ bool) { q.recv.PostRecv(wrs) }

func (q *shufflerQP) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	if change.To == driver.StateReset {
		q.Close()
	}
	s := q.send.s
	s.control.Lock()
	defer s.control.Unlock()
	s.mu.Lock()
	s.moves = append(s.moves, change.Move)
	s.mu.Unlock()
	return driver.Moved{}, modify.Bare()
}

func (q *shufflerQP) Close() {
	q.send.Close()
	q.recv.Close()
}
