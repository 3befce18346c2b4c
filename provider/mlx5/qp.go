package mlx5

import (
	"cmp"
	"math/bits"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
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

// headerSegments is how many segments precede the data.
func headerSegments(addressing driver.Addressing) int {
	if addressing == driver.Datagram {
		return 1 + addressSegments
	}
	return 2
}

// maxSendSegments is the adapter's limit, or the most that a control segment counts.
func (d *device) maxSendSegments() int { return min(int(d.limits.MaxSQDescSz)/segmentSize, 63) }

func (d *device) maxInline(addressing driver.Addressing) int {
	return (d.maxSendSegments()-headerSegments(addressing))*segmentSize - inlineHeaderSize
}

// geometry is the size of a QP's rings.
type geometry struct {
	// entryBlocks is the size of the largest send entry.
	entryBlocks, sendBlocks int
	recvEntries, recvStride int
}

func (d *device) measure(c driver.QPConfig) (g geometry, err error) {
	header := headerSegments(c.Transport.Addressing)
	if err := cmp.Or(
		invalid.Range("SendSGEs", c.SendSGEs, d.maxSendSegments()-header),
		invalid.Range("MaxInline", c.MaxInline, d.maxInline(c.Transport.Addressing)),
		invalid.Range("RecvSGEs", c.RecvSGEs, int(d.limits.MaxRQDescSz)/segmentSize),
		invalid.Range("RecvDepth", c.RecvDepth, int(d.limits.MaxRecvWR)),
	); err != nil {
		return g, err
	}
	// An atomic fills one block, which is the least in any case.
	g.entryBlocks = int(blocksFor(uint32(header + max(c.SendSGEs, inlineSegments(c.MaxInline)))))
	if c.Windows {
		g.entryBlocks = max(g.entryBlocks, bindSegments/segmentsPerBlock)
	}
	// Positions have 16 bits, and a full ring must not look like an empty one.
	maxDepth := min(int(d.limits.MaxSendWqebb), 1<<15) / g.entryBlocks
	if err := invalid.Range("with these SendSGEs, MaxInline and Windows, SendDepth", c.SendDepth, maxDepth); err != nil {
		return g, err
	}
	g.sendBlocks = driver.CeilPow2(c.SendDepth * g.entryBlocks)
	if c.RecvDepth != 0 {
		g.recvStride = driver.CeilPow2(c.RecvSGEs)
		// The send ring comes next, and must start at a block.
		g.recvEntries = driver.CeilPow2(max(c.RecvDepth, segmentsPerBlock/g.recvStride))
	}
	return g, nil
}

// sizes returns what the rings have room for.
func (g geometry) sizes(addressing driver.Addressing) driver.Sizes {
	data := g.entryBlocks*segmentsPerBlock - headerSegments(addressing)
	return driver.Sizes{
		SendDepth: g.sendBlocks / g.entryBlocks, SendSGEs: data, MaxInline: data*segmentSize - inlineHeaderSize,
		RecvDepth: g.recvEntries, RecvSGEs: g.recvStride,
	}
}

func blocksFor(segments uint32) uint32 { return (segments + segmentsPerBlock - 1) / segmentsPerBlock }

func (d *device) NewQP(config driver.QPConfig, create driver.Command) (driver.QP, driver.QPInfo, error) {
	g, err := d.measure(config)
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	recvSize := g.recvEntries * g.recvStride * segmentSize
	memory, err := d.newQueueMemory(recvSize + g.sendBlocks*blockSize)
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	bell, addressing := d.uars.forQP(), config.Transport.Addressing
	request := abi.Mlx5CreateQP{
		SQWQECount: uint32(g.sendBlocks), RQWQECount: uint32(g.recvEntries),
		Flags: abi.MLX5_QP_FLAG_UAR_PAGE_INDEX, BfregIndex: bell.uar, Uidx: newUserIndex(config.Index, addressing),
	}
	request.BufAddr, request.DBAddr = memory.addresses()
	if g.recvEntries != 0 {
		request.RQWQEShift = uint32(bits.TrailingZeros(uint(g.recvStride * segmentSize)))
	}
	if config.ScatterToCQE {
		request.Flags |= abi.MLX5_QP_FLAG_SCATTER_CQE | abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE
	}
	negotiates := d.has(abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE)
	if negotiates {
		request.ECEOptions = eceVersion1
	}
	var response abi.Mlx5CreateQPResp
	reply, err := create(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&response)})
	if err != nil {
		d.uars.put(bell)
		return nil, driver.QPInfo{}, memory.refused(err)
	}

	q := &qp{memory: memory, device: d, index: config.Index, negotiates: negotiates}
	q.recv = recvRing{segments: abi.ViewAll[segment](memory.ring[:recvSize]), stride: uint32(g.recvStride), record: &memory.record[recordRecv]}
	q.send = newSendRing(memory.ring[recvSize:], &memory.record[recordSend], bell, reply.QPN, addressing, scatterLimit(config))
	if config.ScatterToCQE {
		d.scatterers.addQP(q, config)
	}
	if g.entryBlocks > 1 {
		q.send.requests = make([]uint16, g.sendBlocks)
	}
	return q, driver.QPInfo{
		Granted: g.sizes(addressing), Fast: q.send.fastOperations(), Requests: q.send.requests,
		ECE: driver.ECE{Vendor: mellanox, Options: response.ECEOptions},
	}, nil
}

// Enhanced connection establishment names the vendor by its PCI number. A QP takes
// part if it is created with a version of the options' format.
const (
	mellanox    = 0x15b3
	eceVersion1 = 1 << 28
)

func (q *qp) Modify(change driver.Change, modify driver.Command) (taken uint32, err error) {
	// The adapter watches the record of a failed QP, so late receives need no help.
	refused := q.refused.Swap(false)
	if change.Move == (driver.Move{From: driver.StateError, To: driver.StateError}) && !refused {
		return 0, nil
	}
	var data kernel.DriverData
	var response abi.Mlx5ModifyQPResp
	if offer := change.Offer; q.negotiates && offer.Vendor == mellanox && offer.Options != 0 {
		data = kernel.DriverData{In: abi.Bytes(&abi.Mlx5ModifyQP{ECEOptions: offer.Options}), Out: abi.Bytes(&response)}
	}
	if _, err := modify(data); err != nil {
		return 0, err
	}
	if change.To == driver.StateReset {
		q.send.position, q.send.posted, q.send.fence, q.recv.posted = 0, 0, 0, 0
		*q.memory.record = record{}
	}
	return response.ECEOptions, nil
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
