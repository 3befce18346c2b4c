package efa

import (
	"math"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/mmio"
)

// maxDepth keeps a slot within the 16 bits of a request's ID.
const maxDepth = 1<<16 - 1

type qp struct {
	driver.QP // The rest is for connections and ordered queues.
	send      sendRing
	recv      recvRing
	device    *device
	pd        driver.PD
	index     driver.Index
	number    driver.QPN
	memory    mappings
}

var _ driver.SlottedQP = (*qp)(nil)

func (d *device) NewQP(config driver.QPConfig, create driver.Command) (driver.QP, driver.QPInfo, error) {
	granted := driver.Sizes{
		SendDepth: min(config.SendDepth, int(d.context.MaxLLQSize)/entrySize, maxDepth), SendSGEs: min(config.SendSGEs, maxSendSlices),
		RecvSGEs: min(config.RecvSGEs, int(d.limits.MaxRQSGE)), MaxInline: d.maxInline(),
	}
	entries, descriptors := driver.CeilPow2(max(granted.SendDepth, int(d.context.MinSQWR))), 0
	*config.Asked = driver.Sizes{SendDepth: entries, SendSGEs: granted.SendSGEs, RecvSGEs: granted.RecvSGEs, MaxInline: config.MaxInline}
	if config.RecvDepth != 0 {
		granted.RecvDepth = min(config.RecvDepth, int(d.limits.MaxRQWR)/granted.RecvSGEs, maxDepth)
		descriptors = driver.CeilPow2(granted.RecvDepth * granted.RecvSGEs)
		config.Asked.RecvDepth = descriptors / granted.RecvSGEs
	}
	sendSize, recvSize := entries*entrySize, descriptors*abi.Size[descriptor]()
	request := abi.EFAIbvCreateQP{SQRingSize: uint32(sendSize), RQRingSize: uint32(recvSize), DriverQPType: abi.EFA_QP_DRIVER_TYPE_SRD}
	var response abi.EFAIbvCreateQPResp
	reply, err := create(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&response)})
	if err != nil {
		return nil, driver.QPInfo{}, err
	}

	q := &qp{device: d, pd: config.PD, index: config.Index, number: reply.QPN, memory: mappings{kernel: d.kernel}}
	// The adapter cannot tell a doorbell for the whole ring from none.
	maxBatch := max(min(stagedEntries, entries-1), 1)
	if d.context.MaxTxBatch != 0 {
		maxBatch = min(maxBatch, int(d.context.MaxTxBatch))
	}
	q.send = sendRing{
		ring:  mmio.Plain(q.memory.add(response.LLQDescMmapKey, int(response.LLQDescOffset), sendSize, sys.Write)),
		bell:  q.memory.doorbell(response.SQDBMmapKey, response.SQDBOffset),
		slots: config.SendSlots, common: alwaysThere, mask: uint32(entries - 1), maxBatch: maxBatch,
	}
	if descriptors != 0 {
		q.recv = recvRing{
			descriptors: abi.ViewAll[descriptor](q.memory.add(response.RQMmapKey, 0, recvSize, sys.Read|sys.Write)),
			bell:        q.memory.doorbell(response.RQDBMmapKey, response.RQDBOffset), slots: config.RecvSlots,
		}
	}
	if err := q.memory.err; err != nil {
		q.memory.free()
		return nil, driver.QPInfo{}, err
	}
	d.qps.add(q)
	return q, driver.QPInfo{Granted: granted, Fast: encoded}, nil
}

// Modify leaves the phase as it is in a reset, as libefa does.
func (q *qp) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	err := modify.Bare()
	if err == nil && change.To == driver.StateReset {
		q.send.posted, q.recv.posted, q.recv.produced = 0, 0, 0
	}
	return driver.Moved{}, err
}

func (q *qp) Close() {
	q.device.qps.remove(q)
	q.memory.free()
}

// descriptor is struct efa_io_rx_desc: one slice of a receive.
type descriptor struct {
	addr       uint64
	id, length uint16
	key        uint32
}

// A key has 24 bits, and shares its word with these marks.
const keyMask, firstSlice, lastSlice = 1<<24 - 1, 1 << 30, 1 << 31

type recvRing struct {
	descriptors []descriptor
	bell        mmio.Doorbell
	slots       driver.Slots
	// posted counts receives, and produced their descriptors.
	posted, produced uint32
}

func (d *descriptor) set(addr uint64, id, length, key uint32) {
	// No message is as long as a descriptor can be, so the rest would stay unused anyway.
	d.addr, d.id, d.length, d.key = addr, uint16(id), uint16(min(length, math.MaxUint16)), key
}

func (r *recvRing) at(index uint32) *descriptor {
	return &r.descriptors[uint(index)&uint(len(r.descriptors)-1)]
}

func (q *qp) PostOneRecv(addr uint64, length, lkey uint32) {
	r := &q.recv
	r.at(r.produced).set(addr, r.slots.Of(r.posted), length, lkey&keyMask|firstSlice|lastSlice)
	r.posted++
	r.produced++
	r.bell.Ring(uint32(uint16(r.produced)))
}

func (q *qp) PostRecv(wrs []driver.RecvWR, fast bool) {
	r := &q.recv
	if fast {
		posted, produced := r.posted, r.produced
		for i := range wrs {
			s := &wrs[i].Local
			r.at(produced).set(s.Addr, r.slots.Of(posted), uint32(s.Len), s.Region.LKey&keyMask|firstSlice|lastSlice)
			posted, produced = posted+1, produced+1
		}
		r.posted, r.produced = posted, produced
	} else {
		r.scatter(wrs)
	}
	r.bell.Ring(uint32(uint16(r.produced)))
}

func (r *recvRing) scatter(wrs []driver.RecvWR) {
	for i := range wrs {
		wr, id, mark := &wrs[i], r.slots.Of(r.posted), uint32(firstSlice)
		var latest *descriptor
		for j, s := 0, &wr.Local; ; j, s = j+1, &wr.SGL[j] {
			if s.Len != 0 {
				latest = r.at(r.produced)
				latest.set(s.Addr, id, uint32(s.Len), s.Region.LKey&keyMask|mark)
				r.produced, mark = r.produced+1, 0
			}
			if j == len(wr.SGL) {
				break
			}
		}
		latest.key |= lastSlice
		r.posted++
	}
}
