package efa

import (
	"encoding/binary"
	"math"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/mmio"
)

// completion is struct efa_io_rx_cdesc_ex. A send's has only the first two fields.
type completion struct {
	// head has the request's ID, the status, and then the bits below.
	head                     uint32
	qp, length, ah, sourceQP uint16
	imm                      uint32
	// tail has the upper half of a write's length, or the GID of a sender that has no handle.
	tail [16]byte
}

const (
	statusShift, kindShift = 16, 28

	completionPhase, ofSend, ofReceive, hasImm = 1 << 24, 1 << 25, 1 << 26, 1 << 27
	kindMask                                   = 7
	noHandle                                   = 0xffff

	// The heads of everyday entries in the first lap, and the bits that tell them.
	goodSend, goodMessage = completionPhase | ofSend, completionPhase | ofReceive
	sendMask              = 0xff<<statusShift | completionPhase | ofSend | ofReceive
	messageMask           = sendMask | hasImm | kindMask<<kindShift
)

// statuses follows enum efa_io_comp_status, whose number is also the vendor error.
var statuses = [...]driver.Status{
	0: driver.StatusSuccess, 1: driver.StatusFlushed,
	2: driver.StatusLocalOperation, 3: driver.StatusLocalOperation, 4: driver.StatusLocalOperation,
	5: driver.StatusLocalProtection, 6: driver.StatusLocalLength, 7: driver.StatusRemoteAccess, 8: driver.StatusRemoteAborted,
	9: driver.StatusRemoteInvalidRequest, 10: driver.StatusRNRRetryExceeded, 11: driver.StatusRemoteInvalidRequest,
	12: driver.StatusBadResponse, 13: driver.StatusResponseTimeout, 14: driver.StatusRemoteOperation, 15: driver.StatusResponseTimeout,
	16: driver.StatusGeneral,
}

// completionRing is one of a CQ's, among which the adapter divides the queues.
type completionRing struct {
	entries []completion
	next    int
	// stale is the phase bit of the entries of the last lap.
	stale uint32
	after *completionRing
}

type cq struct {
	rings []completionRing
	// turn is the ring to look at first, so that none starves.
	turn     *completionRing
	consumed uint32
	fenced   bool
	qps      *driver.Table[qp]
	peers    *driver.Table[peer]
	events   *atomic.Uint32
	bell     mmio.Doorbell
	device   *device
	memory   mappings
}

func (d *device) NewCQ(config driver.CQConfig, create driver.Command) (driver.CQ, int, error) {
	*config.Asked = driver.CeilPow2(config.Depth)
	request := abi.EFAIbvCreateCQ{
		CQEntrySize: uint32(abi.Size[completion]()), NumSubCqs: d.context.SubCqsPerCQ, Flags: abi.EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL,
	}
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID) {
		request.Flags |= abi.EFA_CREATE_CQ_WITH_SGID
	}
	var response abi.EFAIbvCreateCQResp
	reply, err := create(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&response)})
	if err != nil {
		return nil, 0, err
	}
	if response.CompMask&abi.EFA_CREATE_CQ_RESP_DB_OFF == 0 {
		return nil, 0, driver.TheDevice.Lacks("a doorbell for its CQs")
	}
	c := &cq{
		device: d, events: config.Events, memory: mappings{kernel: d.kernel},
		fenced: d.conservative, qps: &d.qps.byNumber, peers: &d.peers.byNumber, rings: make([]completionRing, request.NumSubCqs),
	}
	entries := abi.ViewAll[completion](c.memory.add(response.QMmapKey, 0, int(response.QMmapSize), sys.Read))
	c.bell = c.memory.doorbell(response.DBMmapKey, response.DBOff)
	if err := c.memory.err; err != nil {
		c.Close()
		return nil, 0, err
	}
	for i := range c.rings {
		c.rings[i] = completionRing{entries: entries[i*reply.Depth:][:reply.Depth], after: &c.rings[(i+1)%len(c.rings)]}
	}
	c.turn = &c.rings[0]
	return c, reply.Depth, nil
}

// ready reports whether the adapter has written the entry with that head in this lap.
func (r *completionRing) ready(head uint32) bool {
	return head&completionPhase != r.stale && head&(ofSend|ofReceive) != 0
}

// consume passes entries that do not cross the end of the ring.
func (r *completionRing) consume(n int) {
	if r.next += n; r.next == len(r.entries) {
		r.next, r.stale = 0, r.stale^completionPhase
	}
}

// acquire orders the load of a head that is ready before those of the rest of its entry.
func (c *cq) acquire() {
	if mmio.Acquire(); c.fenced {
		mmio.LoadFence()
	}
}

// PollOne leaves a CQ whose next ring is empty to Poll, which tries the others.
func (c *cq) PollOne(wc *driver.Completion) (owner driver.Index, position, length uint32, timestamp uint64, op driver.Opcode) {
	r := c.turn
	entry := &r.entries[r.next]
	head := atomic.LoadUint32(&entry.head) ^ r.stale
	if head&completionPhase == 0 {
		if r.after == r {
			return 0, 0, 0, 0, 0
		}
		return 0, 0, 0, 0, driver.Unusual
	}
	mmio.Acquire()
	q := c.qps.At(driver.Index(entry.qp))
	if q == nil || c.fenced {
		return 0, 0, 0, 0, driver.Unusual
	}
	if head&sendMask == goodSend {
		*wc, op = driver.Completion{}, driver.OpSend
	} else {
		sender := c.peers.At(driver.Index(entry.ah))
		if head&messageMask != goodMessage || sender == nil || sender.pd != q.pd {
			return 0, 0, 0, 0, driver.Unusual
		}
		length, op = uint32(entry.length), driver.OpRecv
		entry.decodeMessage(wc, sender)
	}
	r.consume(1)
	if r.after != r {
		c.turn = r.after
	}
	c.consumed++
	c.ring(c.events.Load(), 0)
	return q.index, uint32(uint16(head)), length, 0, op
}

func (entry *completion) decodeMessage(wc *driver.Completion, sender *peer) {
	*wc = driver.Completion{}
	wc.Op, wc.Len, wc.SourceQP = driver.OpRecv, int(entry.length), uint32(entry.sourceQP)
	wc.SourceGID = sender.gid
}

func (c *cq) Poll(wcs []driver.Completion) (n int) {
	before := c.consumed
	for range c.rings {
		r := c.turn
		c.turn = r.after
		for n < len(wcs) {
			n += c.takeRun(r, wcs[n:])
			if n == len(wcs) {
				break
			}
			entry := &r.entries[r.next]
			head := atomic.LoadUint32(&entry.head)
			if !r.ready(head) {
				break
			}
			c.acquire()
			if q := c.qps.At(driver.Index(entry.qp)); q != nil {
				c.decode(&wcs[n], entry, head, q)
				n++
			}
			r.consume(1)
			c.consumed++
		}
		if n == len(wcs) {
			break
		}
	}
	if c.consumed != before {
		c.ring(c.events.Load(), 0)
	}
	return n
}

// takeRun decodes one QP's successful sends, or its plain messages from known senders,
// in a loop that makes no calls. It stops at the end of the ring, and at all else.
func (c *cq) takeRun(r *completionRing, wcs []driver.Completion) (n int) {
	entries := r.entries[r.next:]
	entry := &entries[0]
	head := atomic.LoadUint32(&entry.head) ^ r.stale
	if head&completionPhase == 0 || c.fenced {
		return 0
	}
	mmio.Acquire()
	number := entry.qp
	q := c.qps.At(driver.Index(number))
	if q == nil {
		return 0
	}
	ticket, count := driver.Ticket(q.index, 0), min(len(entries), len(wcs))
	if head&sendMask == goodSend {
		for want := goodSend ^ r.stale; n < count; n++ {
			entry, wc := &entries[n], &wcs[n]
			head := atomic.LoadUint32(&entry.head)
			if mmio.Acquire(); head&sendMask != want || entry.qp != number {
				break
			}
			*wc = driver.Completion{}
			wc.ID, wc.Op = ticket|uint64(uint16(head)), driver.OpSend
		}
	} else {
		for want := goodMessage ^ r.stale; n < count; n++ {
			entry, wc := &entries[n], &wcs[n]
			head := atomic.LoadUint32(&entry.head)
			if mmio.Acquire(); head&messageMask != want || entry.qp != number {
				break
			}
			sender := c.peers.At(driver.Index(entry.ah))
			if sender == nil || sender.pd != q.pd {
				break
			}
			entry.decodeMessage(wc, sender)
			wc.ID = ticket | uint64(uint16(head))
		}
	}
	r.consume(n)
	c.consumed += uint32(n)
	return n
}

func (c *cq) decode(wc *driver.Completion, entry *completion, head uint32, q *qp) {
	status := uint8(head >> statusShift)
	*wc = driver.Completion{
		ID: driver.Ticket(q.index, uint32(uint16(head))), Op: driver.OpSend,
		Status: statuses[min(int(status), len(statuses)-1)], VendorError: status,
	}
	if head&ofReceive == 0 {
		return
	}
	if wc.Op = driver.OpRecv; status != 0 {
		return
	}
	wc.Len, wc.SourceQP = int(entry.length), uint32(entry.sourceQP)
	if head&hasImm != 0 {
		wc.Flags, wc.Imm = driver.HasImm, entry.imm
	}
	switch {
	case entry.ah != noHandle:
		wc.SourceGID = c.device.peers.gid(q.pd, entry.ah)
	case c.device.has(abi.EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID):
		wc.SourceGID = entry.tail
	}
	if head>>kindShift&kindMask == opWrite {
		wc.Op = driver.OpRecvWrite
		wc.Len |= int(binary.LittleEndian.Uint16(entry.tail[:])) << 16
	}
}

// ring tells the adapter how far the CQ has been read, as efa_io_regs_defs.h lays it out.
func (c *cq) ring(events, flags uint32) {
	c.bell.Ring(c.consumed&math.MaxUint16 | events&3<<29 | flags)
}

// Arm asks for any completion, since no message can be solicited.
func (c *cq) Arm(events uint32, _ bool) error {
	const arm = 1 << 31
	c.ring(events, arm)
	return nil
}

func (*cq) Resize(int, driver.Command) ([]driver.Completion, int, error) {
	return nil, 0, driver.TheDevice.Lacks("resizing")
}

func (c *cq) Close() { c.memory.free() }
