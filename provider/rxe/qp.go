package rxe

import (
	"errors"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

type qp struct {
	send, recv ring
	index      driver.QPIndex
	number     driver.QPN
	handle     kernel.Handle
	device     *device
	// posted counts the sends since the last reset, and never wraps.
	posted            uint64
	datagram          bool
	doorbell, toError kernel.Prepared
}

func (d *device) NewQP(config driver.QPConfig, create func(kernel.DriverData) (kernel.Handle, driver.QPN, error)) (driver.QP, driver.QPInfo, error) {
	var response abi.RxeCreateQPResp
	handle, number, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	q := &qp{device: d, handle: handle, number: number, index: config.Index, datagram: config.Type == driver.UD}
	var errs [4]error
	q.doorbell, errs[0] = d.kernel.PrepareDoorbell(handle)
	q.toError, errs[1] = d.kernel.PrepareError(handle)
	payload := max(config.SendSGEs*abi.Size[abi.RxeSGE](), config.MaxInline)
	q.send, errs[2] = d.mapRing(response.SQMI, config.SendDepth, abi.Size[abi.RxeSendWQE]()+payload)
	if config.RecvDepth != 0 {
		q.recv, errs[3] = d.mapRing(response.RQMI, config.RecvDepth, recvSize(config.RecvSGEs))
	} else {
		d.addSharer(q)
	}
	if err := errors.Join(errs[:]...); err != nil {
		q.Close()
		return nil, driver.QPInfo{}, err
	}
	return q, driver.QPInfo{}, nil
}

func (q *qp) PostRecv(wrs []driver.RecvWR, _ bool) {
	for i := range wrs {
		encodeRecv(q.recv.next(), &wrs[i], driver.Ticket(q.index, 0))
	}
	q.recv.produced()
}

// FlushReceives repeats the move to the error state, which is the only thing that
// makes the kernel look at the receive ring of a failed QP. It can fail only for
// a QP that is being reset or destroyed, which drops the receives anyway.
func (q *qp) FlushReceives() { _ = q.toError.Run() }

// Unfinished looks at the last entry that the kernel has consumed too, because it
// records a failure there, then consumes the entry, and only then reports it.
func (q *qp) Unfinished() uint32 {
	n := q.send.unconsumed()
	if abi.View[abi.RxeSendWQE](q.send.slot(q.send.index-n-1)).Status != 0 {
		n++
	}
	return n
}

// Resume rings the doorbell, since the kernel does not look at the ring by itself.
func (q *qp) Resume() error { return q.doorbell.Run() }

// Reset leaves the rings' indexes alone, as the kernel does. The kernel rewinds
// its sender before it drops the outstanding entries, and would send their zeroed
// slots on the next connection; a second reset rewinds it past them.
func (q *qp) Reset() {
	if q.posted == 0 {
		return
	}
	// It cannot fail where the first did not, unless the device is gone.
	_ = q.device.kernel.ModifyQP(q.handle, kernel.AttrState, abi.ModifyQP{}, kernel.DriverData{})
	q.posted = 0
}

func (q *qp) Close() {
	q.device.kernel.Unmap(q.send.memory)
	q.device.kernel.Unmap(q.recv.memory)
	q.device.removeSharer(q)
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
