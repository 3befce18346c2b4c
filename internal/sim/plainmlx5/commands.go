package plainmlx5

import (
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/sim/plainkernel"
)

// The limits of a ConnectX-5.
const (
	qpCount, maxQPDepth, maxCQDepth = 1 << 18, 1 << 15, 1<<22 - 1
	maxSGEs, maxReadDepth           = 30, 16
	uarSize                         = 4096
)

func (n *node) Ioctl(message []byte) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch c := ioctl.Call(message); c.Method() {
	case plainkernel.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE):
		return n.write(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT):
		getContext(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT):
		queryPort(c)
	case plainkernel.Method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC):
		n.NewObject(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)
		ioctl.Output(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32(os.Getpagesize()))
	case plainkernel.Method(abi.MLX5_IB_OBJECT_DEVX, abi.MLX5_IB_METHOD_DEVX_OTHER):
		return queryCapabilities(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE):
		n.createCQ(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE):
		n.createSRQ(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE):
		n.createQP(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY):
		delete(n.cqs, uint32(c.Object(abi.UVERBS_ATTR_DESTROY_CQ_HANDLE)))
	case plainkernel.Method(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY):
		delete(n.srqs, uint32(c.Object(abi.UVERBS_ATTR_DESTROY_SRQ_HANDLE)))
	case plainkernel.Method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY):
		delete(n.qps, uint32(c.Object(abi.UVERBS_ATTR_DESTROY_QP_HANDLE)))
	case plainkernel.Method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY):
	default:
		return n.Node.Ioctl(message)
	}
	return nil
}

// write answers the commands that have no method of their own.
func (n *node) write(c ioctl.Call) error {
	const in, out = abi.UVERBS_ATTR_CORE_IN, abi.UVERBS_ATTR_CORE_OUT
	switch ioctl.Input[uint64](c, abi.UVERBS_ATTR_WRITE_CMD) {
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		const atomicHCA = 1 // enum ib_atomic_cap
		ioctl.Output(c, out, abi.ExQueryDeviceResp{DeviceCapFlagsEx: abi.IB_UVERBS_DEVICE_XRC, Base: abi.QueryDeviceResp{
			MaxMRSize: 1<<64 - 1, MaxQP: qpCount, MaxQPWR: maxQPDepth, MaxCQE: maxCQDepth, MaxSGE: maxSGEs, MaxSGERd: maxSGEs,
			MaxQPRdAtom: maxReadDepth, MaxQPInitRdAtom: maxReadDepth, AtomicCap: atomicHCA, PhysPortCnt: 1,
			MaxSRQ: qpCount, MaxSRQWR: maxQPDepth - 1, MaxSRQSGE: maxSGEs,
		}})
	case abi.IB_USER_VERBS_CMD_MODIFY_QP:
		const stateReset = 0
		request := ioctl.Input[abi.ModifyQP](c, in)
		q := n.qps[request.QPHandle]
		q.state = request.QPState
		if q.state == stateReset {
			q.sent, q.received = 0, 0
		}
	case abi.IB_USER_VERBS_CMD_QUERY_QP:
		ioctl.Output(c, out, abi.QueryQPResp{QPState: n.qps[ioctl.Input[abi.QueryQP](c, in).QPHandle].state})
	default:
		return n.Node.Ioctl(c)
	}
	return nil
}

func getContext(c ioctl.Call) {
	ioctl.Output(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(1))
	ioctl.Output(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5AllocUcontextResp{
		QPTabSize: qpCount, MaxSendWqebb: maxQPDepth, MaxRecvWR: maxQPDepth, MaxSQDescSz: 1024, MaxRQDescSz: 512,
		BfRegSize: 512, CacheLineSize: 64, NumPorts: 1, CQEVersion: 1, NumUarsPerPage: uint32(os.Getpagesize() / uarSize),
		CompMask: abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS,
	})
}

// queryCapabilities answers the firmware's QUERY_HCA_CAP for the general group, with DC alone.
func queryCapabilities(c ioctl.Call) error {
	const dcByte, dcBit = 0x10 + 0x43, 1 << 5 // include/linux/mlx5/mlx5_ifc.h
	if ioctl.Input[[8]byte](c, abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_IN) != [8]byte{0: 1, 7: 1} {
		return syscall.EOPNOTSUPP
	}
	ioctl.Output(c, abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT, [...]byte{dcByte: dcBit})
	return nil
}

func queryPort(c ioctl.Call) {
	const active, linkUp, mtu4096, infiniBand = 4, 5, 5, 1 // include/rdma/ib_verbs.h
	ioctl.Output(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortResp{
		State: active, PhysState: linkUp, MaxMTU: mtu4096, ActiveMTU: mtu4096, LinkLayer: infiniBand,
		MaxMsgSz: 1 << 30, GIDTblLen: 1, PkeyTblLen: 1, LID: 1,
	})
}

func (n *node) createCQ(c ioctl.Call) {
	request := ioctl.Input[abi.Mlx5CreateCQ](c, abi.UVERBS_ATTR_UHW_IN)
	entries := driver.CeilPow2(int(ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)) + 1)
	number := n.NewObject(c, abi.UVERBS_ATTR_CREATE_CQ_HANDLE)
	n.cqs[number] = &CQ{
		Ring:    Ring{request.BufAddr, entries, int(request.CQESize)},
		Record:  request.DBAddr,
		channel: n.Writers[uint64(c.Object(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL))],
		token:   ioctl.Input[uint64](c, abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
	}
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, uint32(entries-1))
	ioctl.Output(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5CreateCQResp{CQN: number})
}

// createSRQ works out the ring's shape as hw/mlx5/srq.c does.
func (n *node) createSRQ(c ioctl.Call) {
	request := ioctl.Input[abi.Mlx5CreateSRQ](c, abi.UVERBS_ATTR_UHW_IN)
	entries := driver.CeilPow2(int(ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR)) + 1)
	segments := driver.CeilPow2(int(ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE)) + 1)
	number := n.NewObject(c, abi.UVERBS_ATTR_CREATE_SRQ_HANDLE)
	n.srqs[number] = &SRQ{Ring: Ring{request.BufAddr, entries, segments * segmentSize}, Record: request.DBAddr}
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, uint32(entries-1))
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, uint32(segments-1))
}

func (n *node) createQP(c ioctl.Call) {
	request := ioctl.Input[abi.Mlx5CreateQP](c, abi.UVERBS_ATTR_UHW_IN)
	recv := Ring{request.BufAddr, int(request.RQWQECount), 1 << request.RQWQEShift}
	number := n.NewObject(c, abi.UVERBS_ATTR_CREATE_QP_HANDLE)
	n.qps[number] = &QP{
		Number: number, Index: request.Uidx, Record: request.DBAddr,
		RecvRing: recv, SendRing: Ring{recv.Addr + uint64(recv.Size()), int(request.SQWQECount), blockSize},
		SendCQ: n.cqs[uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE))],
		RecvCQ: n.cqs[uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE))],
	}
	if c.Has(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE) {
		n.qps[number].SRQ = n.srqs[uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE))]
	}
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, number)
}
