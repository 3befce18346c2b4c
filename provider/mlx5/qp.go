package mlx5

import (
	"math/bits"
	"os"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/mmio"
)

type qp struct {
	send sendRing
	// The padding keeps senders and receivers off each other's cache line.
	_      [64]byte
	recv   recvRing
	memory queueMemory
	device *device
	index  driver.Index
	// negotiates says that the QP takes part in enhanced connection establishment.
	negotiates bool
	// frames says that it is a raw packet QP.
	frames bool
	// refused is for the QP's scatterer.
	refused atomic.Bool
}

type recvRing struct {
	segments []segment
	// stride is the number of segments in an entry, a power of two.
	stride uint32
	posted uint32
	record *uint32
}

func (d *device) NewQP(config driver.QPConfig, create driver.Command) (driver.QP, driver.QPInfo, error) {
	s := services[config.Type]
	negotiates := d.has(abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE)
	request := abi.Mlx5CreateQP{Flags: s.flags, Uidx: newUserIndex(config.Index, s.entries)}
	if negotiates {
		request.ECEOptions = eceVersion1
	}
	var response abi.Mlx5CreateQPResp
	data := kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&response)}
	if config.SendDepth == 0 {
		request.SQBufAddr = config.DCKey // The two share a union.
		_, err := create(data)
		return &target{negotiates: negotiates}, driver.QPInfo{ECE: driver.ECE{Vendor: mellanox, Options: response.ECEOptions}}, err
	}

	g, err := d.measure(config)
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	recvSize := g.recvEntries * g.recvStride * segmentSize
	sendStart := recvSize
	if config.Transport.Addressing == driver.Frame {
		// The adapter has two queues for it, whose rings the kernel pins apart.
		sendStart += -recvSize & (os.Getpagesize() - 1)
	}
	memory, err := d.newQueueMemory(sendStart + g.sendBlocks*blockSize)
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	bell := d.uars.forQP()
	request.SQWQECount, request.RQWQECount, request.BfregIndex = uint32(g.sendBlocks), uint32(g.recvEntries), bell.uar
	request.Flags |= abi.MLX5_QP_FLAG_UAR_PAGE_INDEX
	request.BufAddr, request.DBAddr = memory.addresses()
	if config.Transport.Addressing == driver.Frame {
		request.SQBufAddr = request.BufAddr + uint64(sendStart)
	}
	if g.recvEntries != 0 {
		request.RQWQEShift = uint32(bits.TrailingZeros(uint(g.recvStride * segmentSize)))
	}
	if config.ScatterToCQE = config.ScatterToCQE && s.scatters; config.ScatterToCQE {
		request.Flags |= abi.MLX5_QP_FLAG_SCATTER_CQE | abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE
	}
	reply, err := create(data)
	if err != nil {
		d.uars.put(bell)
		return nil, driver.QPInfo{}, memory.refused(err)
	}

	q := &qp{memory: memory, device: d, index: config.Index, negotiates: negotiates, frames: config.Transport.Addressing == driver.Frame}
	q.recv = recvRing{segments: abi.ViewAll[segment](memory.ring[:recvSize]), stride: uint32(g.recvStride), record: &memory.record[recordRecv]}
	q.send = newSendRing(memory.ring[sendStart:], &memory.record[recordSend], bell, reply.QPN, config.Type, scatterLimit(config))
	if q.frames && d.limits.EthMinInline != abi.MLX5_USER_INLINE_MODE_NONE {
		q.send.headers = &d.scatterers
	}
	if config.ScatterToCQE {
		d.scatterers.addQP(q, config)
	}
	if g.entryBlocks > 1 {
		q.send.requests = make([]uint16, g.sendBlocks)
	}
	return q.withFastPath(), driver.QPInfo{
		Granted: g.sizes(s), Fast: q.send.fastOperations(), Requests: q.send.requests,
		ECE: driver.ECE{Vendor: mellanox, Options: response.ECEOptions},
	}, nil
}

// target is a QP that has no rings: XRC's receiving end, or a DC target.
type target struct {
	driver.QP  // It is never posted to.
	negotiates bool
}

func (t *target) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	return move(change, modify, t.negotiates, true)
}

func (*target) Close() {}

// Enhanced connection establishment names the vendor by its PCI number. A QP takes
// part if it is created with a version of the options' format.
const (
	mellanox    = 0x15b3
	eceVersion1 = 1 << 28
)

func move(change driver.Change, modify driver.Command, negotiates, isTarget bool) (moved driver.Moved, err error) {
	var data kernel.DriverData
	var response abi.Mlx5ModifyQPResp
	negotiates = negotiates && change.Offer.Vendor == mellanox && change.Offer.Options != 0
	if negotiates {
		data.In = abi.Bytes(&abi.Mlx5ModifyQP{ECEOptions: change.Offer.Options})
	}
	if negotiates || isTarget {
		data.Out = abi.Bytes(&response)
	}
	_, err = modify(data)
	if moved.Number = driver.QPN(response.Dctn); negotiates {
		moved.Taken = response.ECEOptions
	}
	return moved, err
}

func (q *qp) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	if q.frames && change.To == driver.StateError && change.From >= driver.StateSQE {
		// The two queues fail apart. The kernel moves the receiving one, and then reports
		// that the other cannot go where it is already.
		_ = modify.Bare()
		return driver.Moved{}, nil
	}
	// The adapter watches the record of a failed QP, so late receives need no help.
	refused := q.refused.Swap(false)
	if change.Move == (driver.Move{From: driver.StateError, To: driver.StateError}) && !refused {
		return driver.Moved{}, nil
	}
	moved, err := move(change, modify, q.negotiates, false)
	if err == nil && change.To == driver.StateReset {
		q.send.position, q.send.posted, q.send.fence, q.recv.posted = 0, 0, 0, 0
		*q.memory.record = record{}
	}
	return moved, err
}

func (q *qp) PostRecv(wrs []driver.RecvWR, fast bool) {
	r := &q.recv
	if !fast {
		r.postAny(wrs)
		return
	}
	segments, stride := r.segments, uint(r.stride)
	at := uint(r.posted) * stride
	for i := range wrs {
		at &= uint(len(segments) - 1)
		segments[at].setSlice(&wrs[i].Local)
		if stride > 1 {
			segments[at+1].setEnd()
		}
		at += stride
	}
	r.publish(len(wrs))
}

func (r *recvRing) postAny(wrs []driver.RecvWR) {
	for i := range wrs {
		encodeRecv(r.segments[(r.posted+uint32(i))*r.stride&uint32(len(r.segments)-1):][:r.stride], &wrs[i])
	}
	r.publish(len(wrs))
}

func (r *recvRing) publish(n int) {
	r.posted += uint32(n)
	mmio.Publish(r.record, counter(r.posted))
}

// counter returns a count as a work queue's record holds it.
func counter(count uint32) uint32 { return be32(uint32(uint16(count))) }

// Unfinished is never called: the adapter has a no-op to ask with.
func (*qp) Unfinished() uint32 { return 0 }

func (q *qp) Close() {
	if q.send.scatterLimit != 0 {
		q.device.scatterers.qps.Set(q.index, nil)
	}
	q.device.uars.put(q.send.bell)
	q.memory.free()
}
