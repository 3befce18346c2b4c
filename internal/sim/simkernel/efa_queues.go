package simkernel

import (
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	efa "github.com/goverbs/goverbs/internal/sim/efa/engine"
)

// Nothing starts at the start of its page, so that ignoring an offset shows.
const efaBellOffset, efaReceiveBellOffset, efaRingOffset = 0x140, 0x280, 0x800

// pages returns whole pages that hold size bytes.
func pages(size int) []byte {
	page := os.Getpagesize()
	return abi.Aligned((size+page-1)/page*page, page)
}

// addQueue makes an object of a queue that the engine has created. Until it is destroyed,
// each of its memories can be mapped, with its address for a key.
func (n *efaNode) addQueue(q *efaQueue, s source, to route, destroy func(number uint32) error, memories ...[]byte) (handle kernel.Handle) {
	handle = n.add(func() error {
		if err := destroy(q.number); err != nil {
			return err
		}
		n.routes.remove(s)
		delete(n.queues, handle)
		for _, memory := range memories {
			delete(n.mappable, abi.Address(memory))
		}
		return nil
	})
	n.routes.add(s, to)
	n.queues[handle] = q
	for _, memory := range memories {
		n.mappable[abi.Address(memory)] = memory
	}
	return handle
}

func (n *efaNode) createCQ(c ioctl.Call) error {
	request, depth := ioctl.Input[abi.EFAIbvCreateCQ](c, driverIn), ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)
	if depth > efa.MaxCQDepth || request.NumSubCqs != efa.SubCQs {
		return syscall.EINVAL
	}
	rings, bells := pages(int(depth*request.CQEntrySize)*efa.SubCQs), pages(1)
	number, err := n.efa.CreateCQ(efa.CQConfig{
		Address: abi.Address(rings), Depth: int(depth), EntrySize: int(request.CQEntrySize),
		Sources: request.Flags&abi.EFA_CREATE_CQ_WITH_SGID != 0, Events: request.Flags&abi.EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL != 0,
	})
	if err != nil {
		return err
	}
	q := &efaQueue{number: number, bell: newEFABell(bells[efaBellOffset:], number, n.efa.RingCQ)}
	c.SetObject(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, n.addQueue(q, source{kindCQ, number}, n.cqRoute(c), n.efa.DestroyCQ, rings, bells))
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, depth)
	ioctl.Output(c, driverOut, abi.EFAIbvCreateCQResp{
		CompMask: abi.EFA_CREATE_CQ_RESP_DB_OFF, CQIdx: uint16(number),
		QMmapKey: abi.Address(rings), QMmapSize: uint64(len(rings)), DBMmapKey: abi.Address(bells), DBOff: efaBellOffset,
	})
	return nil
}

var efaTransports = map[uint64]efa.Transport{abi.IB_UVERBS_QPT_UD: efa.UD, abi.IB_UVERBS_QPT_DRIVER: efa.SRD}

func (n *efaNode) createQP(c ioctl.Call) error {
	request, sizes := ioctl.Input[abi.EFAIbvCreateQP](c, driverIn), ioctl.Input[abi.QPCap](c, abi.UVERBS_ATTR_CREATE_QP_CAP)
	if sizes.MaxSendSGE > efa.MaxSendSlices || sizes.MaxRecvSGE > efa.MaxReceiveSlices || sizes.MaxInlineData > efa.MaxInline {
		return syscall.EINVAL // efa_qp_validate_cap
	}
	sends, receives, bells := pages(efaRingOffset+int(request.SQRingSize)), pages(int(request.RQRingSize)), pages(1)
	info, err := n.efa.CreateQP(efa.QPConfig{
		Transport: efaTransports[ioctl.Input[uint64](c, abi.UVERBS_ATTR_CREATE_QP_TYPE)],
		PD:        n.pds[c.Object(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE)],
		SendCQ:    n.queues[c.Object(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)].number,
		ReceiveCQ: n.queues[c.Object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)].number,
		SendRing:  int(request.SQRingSize), SendDepth: int(sizes.MaxSendWR),
		ReceiveRing: int(request.RQRingSize), ReceiveDepth: int(sizes.MaxRecvWR), ReceiveAddress: abi.Address(receives),
	})
	if err != nil {
		return err
	}
	q := &efaQueue{
		number: info.Number, device: n.efa, sends: sends[efaRingOffset:][:request.SQRingSize],
		bell:        newEFABell(bells[efaBellOffset:], info.Number, n.efa.RingSend),
		receiveBell: newEFABell(bells[efaReceiveBellOffset:], info.Number, n.efa.RingReceive),
	}
	c.SetObject(abi.UVERBS_ATTR_CREATE_QP_HANDLE, n.addQueue(q, source{kindQP, q.number}, qpRoute(c), n.efa.DestroyQP, sends, receives, bells))
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, q.number)
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, sizes)
	ioctl.Output(c, driverOut, abi.EFAIbvCreateQPResp{
		LLQDescMmapKey: abi.Address(sends), LLQDescOffset: efaRingOffset, RQMmapKey: abi.Address(receives), RQMmapSize: uint64(len(receives)),
		SQDBMmapKey: abi.Address(bells), SQDBOffset: efaBellOffset, RQDBMmapKey: abi.Address(bells), RQDBOffset: efaReceiveBellOffset,
		SendSubCQIdx: uint16(info.SendSubCQ), RecvSubCQIdx: uint16(info.ReceiveSubCQ),
	})
	return nil
}

// ifSet returns value if mask has attr, and otherwise nil.
func ifSet[T any](mask uint32, attr kernel.AttrMask, value T) *T {
	if kernel.AttrMask(mask)&attr == 0 {
		return nil
	}
	return &value
}

// modifyQP passes states on as they are: the adapter numbers them as the kernel does.
func (n *efaNode) modifyQP(c ioctl.Call) error {
	r := ioctl.Input[abi.ModifyQP](c, coreIn)
	return n.efa.ModifyQP(n.queues[kernel.Handle(r.QPHandle)].number, efa.Change{
		To: ifSet(r.AttrMask, kernel.AttrState, efa.State(r.QPState)), QKey: ifSet(r.AttrMask, kernel.AttrQKey, r.Qkey),
		PSN: ifSet(r.AttrMask, kernel.AttrSendPSN, r.SQPSN), RNRRetry: ifSet(r.AttrMask, kernel.AttrRNRRetries, r.RNRRetry),
	})
}

func (n *efaNode) queryQP(c ioctl.Call) error {
	attr, err := n.efa.QueryQP(n.queues[kernel.Handle(ioctl.Input[abi.QueryQP](c, coreIn).QPHandle)].number)
	ioctl.Output(c, coreOut, abi.QueryQPResp{QPState: uint8(attr.State), PortNum: Port, Qkey: attr.QKey, SQPSN: attr.PSN, RNRRetry: attr.RNRRetry})
	return err
}
