package efa

import (
	"encoding/binary"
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
	statusShift, phaseShift, kindShift = 16, 24, 28

	ofSend, ofReceive, hasImm = 1 << 25, 1 << 26, 1 << 27
	kindMask                  = 7
	noHandle                  = 0xffff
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
	// phase is that of the entries of the last lap.
	phase uint32
}

type cq struct {
	rings []completionRing
	// turn is the ring to look at first, so that none starves.
	turn     int
	consumed uint16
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
	c := &cq{device: d, events: config.Events, memory: mappings{kernel: d.kernel}}
	entries := abi.ViewAll[completion](c.memory.add(response.QMmapKey, 0, int(response.QMmapSize), sys.Read))
	c.bell = c.memory.doorbell(response.DBMmapKey, response.DBOff)
	if err := c.memory.err; err != nil {
		c.Close()
		return nil, 0, err
	}
	for i := range int(request.NumSubCqs) {
		c.rings = append(c.rings, completionRing{entries: entries[i*reply.Depth:][:reply.Depth]})
	}
	return c, reply.Depth, nil
}

func (c *cq) Poll(wcs []driver.Completion) (n int) {
	before := c.consumed
	for empty := 0; n < len(wcs) && empty < len(c.rings); {
		r := &c.rings[c.turn]
		if c.turn++; c.turn == len(c.rings) {
			c.turn = 0
		}
		entry := &r.entries[r.next]
		head := atomic.LoadUint32(&entry.head)
		if head>>phaseShift&1 == r.phase || head&(ofSend|ofReceive) == 0 {
			empty++
			continue
		}
		if mmio.Acquire(); c.device.conservative {
			mmio.LoadFence()
		}
		if q := c.device.qps.byNumber.At(driver.Index(entry.qp)); q != nil {
			c.decode(&wcs[n], entry, head, q)
			n++
		}
		if r.next++; r.next == len(r.entries) {
			r.next, r.phase = 0, r.phase^1
		}
		c.consumed, empty = c.consumed+1, 0
	}
	if n != 0 || c.consumed != before { // The count may have gone all the way round.
		c.ring(c.events.Load(), 0)
	}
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

func (*cq) PollOne() (ticket, timestamp uint64, length uint32, op driver.Opcode) {
	return 0, 0, 0, driver.Unusual
}

// ring tells the adapter how far the CQ has been read, as efa_io_regs_defs.h lays it out.
func (c *cq) ring(events, flags uint32) { c.bell.Ring(uint32(c.consumed) | events&3<<29 | flags) }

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
