package mlx5

import (
	"math/bits"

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
	uars   *uars
}

type recvRing struct {
	segments []segment
	// stride is the number of segments in an entry, a power of two.
	stride uint32
	posted uint32
	record *uint32
}

// headerSegments is how many segments precede a transport's data.
func headerSegments(transport driver.QPType) int {
	if transport == driver.UD {
		return 1 + addressSegments
	}
	return 2
}

// maxSendSegments is the adapter's limit, or the most that a control segment counts.
func (d *device) maxSendSegments() int { return min(int(d.limits.MaxSQDescSz)/segmentSize, 63) }

func (d *device) maxInline(transport driver.QPType) int {
	return (d.maxSendSegments()-headerSegments(transport))*segmentSize - inlineHeaderSize
}

// geometry is the size of a QP's rings.
type geometry struct {
	// entryBlocks is the size of the largest send entry.
	entryBlocks, sendBlocks int
	recvEntries, recvStride int
}

func (d *device) measure(c driver.QPConfig) (g geometry, err error) {
	header := headerSegments(c.Type)
	switch maxSGEs, maxRecvSGEs := d.maxSendSegments()-header, int(d.limits.MaxRQDescSz)/segmentSize; {
	case c.SendSGEs > maxSGEs:
		return g, driver.LimitError("SendSGEs", c.SendSGEs, maxSGEs)
	case c.MaxInline > d.maxInline(c.Type):
		return g, driver.LimitError("MaxInline", c.MaxInline, d.maxInline(c.Type))
	case c.RecvSGEs > maxRecvSGEs:
		return g, driver.LimitError("RecvSGEs", c.RecvSGEs, maxRecvSGEs)
	case c.RecvDepth > int(d.limits.MaxRecvWR):
		return g, driver.LimitError("RecvDepth", c.RecvDepth, int(d.limits.MaxRecvWR))
	}
	// An atomic fills one block, which is the least in any case.
	g.entryBlocks = int(blocksFor(uint32(header + max(c.SendSGEs, inlineSegments(c.MaxInline)))))
	if c.Windows {
		g.entryBlocks = max(g.entryBlocks, bindSegments/segmentsPerBlock)
	}
	// Positions have 16 bits, and a full ring must not look like an empty one.
	if maxDepth := min(int(d.limits.MaxSendWqebb), 1<<15) / g.entryBlocks; c.SendDepth > maxDepth {
		return g, driver.LimitError("with these SendSGEs, MaxInline and Windows, SendDepth", c.SendDepth, maxDepth)
	}
	g.sendBlocks = driver.CeilPow2(c.SendDepth * g.entryBlocks)
	if c.RecvDepth != 0 {
		g.recvStride = driver.CeilPow2(c.RecvSGEs)
		// The send ring comes next, and must start at a block.
		g.recvEntries = driver.CeilPow2(max(c.RecvDepth, segmentsPerBlock/g.recvStride))
	}
	return g, nil
}

func blocksFor(segments uint32) uint32 { return (segments + segmentsPerBlock - 1) / segmentsPerBlock }

func (d *device) NewQP(config driver.QPConfig, create func(kernel.DriverData) (kernel.Handle, driver.QPN, error)) (driver.QP, driver.QPInfo, error) {
	g, err := d.measure(config)
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	recvSize := g.recvEntries * g.recvStride * segmentSize
	memory, err := d.newQueueMemory(recvSize + g.sendBlocks*blockSize)
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	bell := d.uars.forQP()
	request := abi.Mlx5CreateQP{
		SQWQECount: uint32(g.sendBlocks), RQWQECount: uint32(g.recvEntries),
		Flags: abi.MLX5_QP_FLAG_UAR_PAGE_INDEX, BfregIndex: bell.uar, Uidx: newUserIndex(config.Index, config.Type),
	}
	request.BufAddr, request.DBAddr = memory.addresses()
	if g.recvEntries != 0 {
		request.RQWQEShift = uint32(bits.TrailingZeros(uint(g.recvStride * segmentSize)))
	}
	info := driver.QPInfo{ECEVendor: mellanox}
	if d.has(abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE) {
		request.ECEOptions, info.Negotiate = eceVersion1, negotiate
	}
	var response abi.Mlx5CreateQPResp
	_, number, err := create(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&response)})
	if err != nil {
		d.uars.put(bell)
		return nil, driver.QPInfo{}, memory.refused(err)
	}

	q := &qp{memory: memory, uars: &d.uars}
	q.recv = recvRing{segments: abi.ViewAll[segment](memory.ring[:recvSize]), stride: uint32(g.recvStride), record: &memory.record[recordRecv]}
	q.send = newSendRing(memory.ring[recvSize:], &memory.record[recordSend], bell, number, config.Type)
	if g.entryBlocks > 1 {
		q.send.requests = make([]uint16, g.sendBlocks)
	}
	info.Requests, info.ECEOptions = q.send.requests, response.ECEOptions
	return q, info, nil
}

// Enhanced connection establishment names the vendor by its PCI number. A QP takes
// part if it is created with a version of the options' format.
const (
	mellanox    = 0x15b3
	eceVersion1 = 1 << 28
)

func negotiate(options uint32, modify driver.Command) (uint32, error) {
	var response abi.Mlx5ModifyQPResp
	err := modify(kernel.DriverData{In: abi.Bytes(&abi.Mlx5ModifyQP{ECEOptions: options}), Out: abi.Bytes(&response)})
	return response.ECEOptions, err
}

func (q *qp) PostRecv(wrs []driver.RecvWR, ordinary bool) {
	r := &q.recv
	if !ordinary {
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

// FlushReceives does nothing: the adapter watches the record of a failed QP.
func (*qp) FlushReceives() {}

// Unfinished is never called: the adapter has a no-op to ask with.
func (*qp) Unfinished() uint32 { return 0 }

func (*qp) Resume() error { return nil }

func (q *qp) Reset() {
	q.send.position, q.send.posted, q.send.fence, q.recv.posted = 0, 0, 0, 0
	*q.memory.record = record{}
}

func (q *qp) Close() {
	q.uars.put(q.send.bell)
	q.memory.free()
}
