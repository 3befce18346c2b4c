package rxe

import (
	"errors"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

type qp struct {
	send, recv ring
	index      driver.Index
	handle     kernel.Handle
	device     *device
	// posted counts the sends since the last reset, and never wraps.
	posted   uint64
	datagram bool
	doorbell kernel.Hint
	// flush is the poster's move to the error state.
	flush kernel.Prepared
}

func (d *device) NewQP(config driver.QPConfig, create driver.Command) (driver.QP, driver.QPInfo, error) {
	var response abi.RxeCreateQPResp
	reply, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	q := &qp{device: d, handle: reply.Handle, index: config.Index, datagram: config.Transport.Addressing == driver.Datagram}
	var errs [4]error
	q.doorbell, errs[0] = d.kernel.PrepareDoorbell(q.handle)
	q.flush, errs[3] = d.kernel.PrepareError(q.handle)
	payload := max(config.SendSGEs*abi.Size[abi.RxeSGE](), config.MaxInline)
	q.send, errs[1] = d.mapRing(response.SQMI, config.SendDepth, abi.Size[abi.RxeSendWQE]()+payload)
	if config.RecvDepth != 0 {
		q.recv, errs[2] = d.mapRing(response.RQMI, config.RecvDepth, recvSize(config.RecvSGEs))
	}
	if err := errors.Join(errs[:]...); err != nil {
		q.Close()
		return nil, driver.QPInfo{}, err
	}
	return q, driver.QPInfo{Granted: reply.Sizes, Fast: encoded}, nil
}

func (q *qp) PostRecv(wrs []driver.RecvWR, _ bool) {
	for i := range wrs {
		encodeRecv(q.recv.next(), &wrs[i], driver.Ticket(q.index, 0))
	}
	q.recv.produced()
}

// Unfinished looks at the last entry that the kernel has consumed too, because it
// records a failure there, then consumes the entry, and only then reports it.
func (q *qp) Unfinished() uint32 {
	n := q.send.unconsumed()
	if q.sendBefore(n).Status != 0 {
		n++
	}
	return n
}

// Modify passes on a move from the error state to itself, which is the only thing
// that makes the kernel look at the receive ring of a failed QP.
func (q *qp) Modify(change driver.Change, modify driver.Command) (moved driver.Moved, err error) {
	if err := modify.Bare(); err != nil {
		return moved, err
	}
	switch {
	case change.Move == driver.Move{From: driver.StateSQD, To: driver.StateRTS}:
		// The kernel does not look at the ring by itself. A post may be using q.doorbell.
		doorbell, err := q.device.kernel.PrepareDoorbell(q.handle)
		if err != nil {
			return moved, err
		}
		return moved, doorbell.RunLong()
	case change.To == driver.StateReset && q.posted != 0:
		// The kernel leaves the rings' indexes alone. It rewinds its sender before it
		// drops the outstanding entries, and would send their zeroed slots on the next
		// connection; a second reset rewinds it past them.
		q.posted = 0
		return moved, modify.Bare()
	}
	return moved, nil
}

func (q *qp) Close() {
	q.device.kernel.Unmap(q.send.memory)
	q.device.kernel.Unmap(q.recv.memory)
}

func recvSize(sges int) int { return abi.Size[abi.RxeRecvWQE]() + sges*abi.Size[abi.RxeSGE]() }

func encodeRecv(slot []byte, wr *driver.RecvWR, ticket uint64) {
	*abi.View[abi.RxeRecvWQE](slot) = abi.RxeRecvWQE{
		WRID: ticket | receiveBit,
		DMA:  encodeSlices(slot[abi.Size[abi.RxeRecvWQE]():], &wr.Local, wr.SGL),
	}
}

// encodeSlices writes the entries that are not empty to payload.
func encodeSlices(payload []byte, local *driver.Slice, sgl []driver.Slice) (dma abi.RxeDMAInfo) {
	entries := abi.ViewAll[abi.RxeSGE](payload)
	for i, s := 0, local; ; i, s = i+1, &sgl[i] {
		if s.Len != 0 {
			entries[dma.NumSGE] = abi.RxeSGE{Addr: s.Addr, Length: uint32(s.Len), Lkey: s.Region.LKey}
			dma.NumSGE++
			dma.Length += uint32(s.Len)
		}
		if i == len(sgl) {
			dma.Resid = dma.Length
			return dma
		}
	}
}
