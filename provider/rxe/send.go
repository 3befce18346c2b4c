package rxe

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
)

// From enum ib_send_flags, which the UAPI headers lack.
const (
	sendFence = 1 << iota
	sendSignaled
	sendSolicited
	sendInline
)

var opcodes = [driver.Opcodes]uint32{
	driver.OpSend:            abi.IB_UVERBS_WR_SEND,
	driver.OpSendImm:         abi.IB_UVERBS_WR_SEND_WITH_IMM,
	driver.OpSendInvalidate:  abi.IB_UVERBS_WR_SEND_WITH_INV,
	driver.OpWrite:           abi.IB_UVERBS_WR_RDMA_WRITE,
	driver.OpWriteImm:        abi.IB_UVERBS_WR_RDMA_WRITE_WITH_IMM,
	driver.OpRead:            abi.IB_UVERBS_WR_RDMA_READ,
	driver.OpCompareSwap:     abi.IB_UVERBS_WR_ATOMIC_CMP_AND_SWP,
	driver.OpFetchAdd:        abi.IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD,
	driver.OpAtomicWrite:     abi.IB_UVERBS_WR_ATOMIC_WRITE,
	driver.OpFlush:           abi.IB_UVERBS_WR_FLUSH,
	driver.OpLocalInvalidate: abi.IB_UVERBS_WR_LOCAL_INV,
	driver.OpBind:            abi.IB_UVERBS_WR_BIND_MW,
}

// encoded has the operations in opcodes, where a write's is zero.
var encoded = func() driver.Operations {
	set := driver.OperationsOf(driver.OpWrite)
	for op, code := range opcodes {
		if code != abi.IB_UVERBS_WR_RDMA_WRITE {
			set |= driver.OperationsOf(driver.Opcode(op))
		}
	}
	return set
}()

func (q *qp) PostSend(wrs []driver.SendWR, signalLast bool) error {
	var wqe *abi.RxeSendWQE
	var packets uint64
	for i := range wrs {
		wr := &wrs[i]
		var payload []byte
		wqe, payload = q.begin(wr.Op, wr.Flags)
		if len(wr.Inline) != 0 {
			wqe.WR.SendFlags |= sendInline
			setLength(wqe, uint32(copy(payload, wr.Inline)))
		} else {
			wqe.DMA = encodeSlices(payload, &wr.Local, wr.SGL)
		}
		packets += 1 + uint64(wqe.DMA.Length)/usualMTU
		encodeOperands(wqe, payload, wr)
		if q.datagram {
			ud := wqe.WR.UD()
			ud.RemoteQPN, ud.RemoteQkey, ud.AHNum = wr.To.QP, wr.To.QKey, ahNumber(wr.To.AH)
		}
	}
	if signalLast {
		wqe.WR.SendFlags |= sendSignaled
	}
	return q.ring(packets)
}

func (q *qp) PostFast(wrs []driver.SendWR, signalLast bool) error {
	return q.PostSend(wrs, signalLast)
}

func (q *qp) PostBind(bind driver.Bind, slices []driver.Slice) error {
	wqe, _ := q.begin(driver.OpBind, bind.Flags)
	mw := wqe.WR.MW()
	*mw = abi.RxeSendWRMW{MWRkey: bind.OldKey, Rkey: bind.NewKey, Access: bind.Access}
	if len(slices) != 0 {
		mw.Addr, mw.Length, mw.MRLkey = slices[0].Addr, slices[0].Len, slices[0].Region.LKey
	}
	return q.ring(0)
}

// Older kernels, such as 6.1, build and send a post's packets inside the doorbell's call.
const usualMTU, fewPackets = 1024, 128

// ring repeats the move to the error state if a doorbell has left entries in a failed QP. On older
// kernels, such as 6.1, a flush empties the ring but advances the sender's index by only one entry. A
// doorbell does nothing if the ring's end has come round to that index (rxe_requester).
func (q *qp) ring(packets uint64) (err error) {
	q.send.produced()
	if packets > fewPackets {
		err = q.doorbell.RunLong()
	} else {
		err = q.doorbell.Run()
	}
	if n := q.send.unconsumed(); err == nil && n != 0 && q.sendBefore(n).Status != 0 {
		return q.flush.Run()
	}
	return err
}

// sendBefore returns the entry before the last n, where the kernel has recorded any failure.
// A reset zeroes it.
func (q *qp) sendBefore(n uint32) *abi.RxeSendWQE {
	return abi.View[abi.RxeSendWQE](q.send.slot(q.send.index - n - 1))
}

// begin takes the next slot. The kernel keeps its own state in the header, so
// all of that is cleared.
func (q *qp) begin(op driver.Opcode, flags driver.SendFlags) (wqe *abi.RxeSendWQE, payload []byte) {
	slot := q.send.next()
	wqe = abi.View[abi.RxeSendWQE](slot)
	*wqe = abi.RxeSendWQE{}
	wqe.WR.WRID, wqe.WR.Opcode = driver.Ticket(q.index, uint32(q.posted)), opcodes[op]
	q.posted++
	if flags&driver.Unsignaled == 0 {
		wqe.WR.SendFlags |= sendSignaled
	}
	if flags&driver.Solicited != 0 {
		wqe.WR.SendFlags |= sendSolicited
	}
	if flags&driver.Fence != 0 {
		wqe.WR.SendFlags |= sendFence
	}
	return wqe, slot[abi.Size[abi.RxeSendWQE]():]
}

func setLength(wqe *abi.RxeSendWQE, length uint32) { wqe.DMA.Length, wqe.DMA.Resid = length, length }

func encodeOperands(wqe *abi.RxeSendWQE, payload []byte, wr *driver.SendWR) {
	remote := &wr.Remote
	switch wr.Op {
	case driver.OpSendImm, driver.OpWriteImm:
		binary.BigEndian.PutUint32(wqe.WR.Ex[:], wr.Imm)
	case driver.OpSendInvalidate, driver.OpLocalInvalidate:
		binary.NativeEndian.PutUint32(wqe.WR.Ex[:], wr.Invalidate)
	case driver.OpAtomicWrite:
		binary.NativeEndian.PutUint64(payload, wr.Value)
		setLength(wqe, uint32(abi.Size[uint64]()))
	default:
	}
	switch wr.Op {
	case driver.OpWrite, driver.OpWriteImm, driver.OpRead, driver.OpAtomicWrite:
		*wqe.WR.RDMA() = abi.RxeSendWRRDMA{RemoteAddr: remote.Addr, Rkey: remote.Key}
	case driver.OpCompareSwap:
		*wqe.WR.Atomic() = abi.RxeSendWRAtomic{RemoteAddr: remote.Addr, Rkey: remote.Key, CompareAdd: wr.Compare, Swap: wr.Value}
	case driver.OpFetchAdd:
		*wqe.WR.Atomic() = abi.RxeSendWRAtomic{RemoteAddr: remote.Addr, Rkey: remote.Key, CompareAdd: wr.Value}
	case driver.OpFlush:
		encodeFlush(wqe, wr)
	default:
		return
	}
	// The kernel sends the address from here, and advances it packet by packet.
	wqe.IOVA = remote.Addr
}

func encodeFlush(wqe *abi.RxeSendWQE, wr *driver.SendWR) {
	flush := wqe.WR.Flush()
	*flush = abi.RxeSendWRFlush{RemoteAddr: wr.Remote.Addr, Rkey: wr.Remote.Key, Type: abi.IB_FLUSH_GLOBAL, Level: abi.IB_FLUSH_RANGE}
	if wr.Flags&driver.FlushPersistent != 0 {
		flush.Type = abi.IB_FLUSH_PERSISTENT
	}
	if wr.Flags&driver.FlushRegion != 0 {
		flush.Level = abi.IB_FLUSH_MR
	}
	setLength(wqe, uint32(wr.Remote.Len))
}
