package plainmlx5

import (
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// The limits of a ConnectX-5.
const (
	qpCount, maxQPDepth, maxCQDepth = 1 << 18, 1 << 15, 1<<22 - 1
	maxSGEs, maxReadDepth           = 30, 16
	uarSize                         = 4096
)

// call is an encoded ioctl.
type call []byte

func (c call) attr(id uint16) *abi.Attr {
	attrs := abi.ViewAll[abi.Attr](c[abi.Size[abi.IoctlHdr]():])
	for i := range abi.View[abi.IoctlHdr](c).NumAttrs {
		if attrs[i].AttrID == id {
			return &attrs[i]
		}
	}
	return nil
}

// pointed returns the bytes at the address in an attribute.
func (c call) pointed(a *abi.Attr) []byte { return c[a.Data-abi.Address(c):][:a.Len] }

func input[T any](c call, id uint16) (value T) {
	if a := c.attr(id); int(a.Len) <= abi.Size[uint64]() {
		copy(abi.Bytes(&value), abi.Bytes(&a.Data))
	} else {
		copy(abi.Bytes(&value), c.pointed(a))
	}
	return value
}

func output[T any](c call, id uint16, value T) { copy(c.pointed(c.attr(id)), abi.Bytes(&value)) }

func (c call) object(id uint16) uint32 { return uint32(c.attr(id).Data) }

func (n *node) newNumber() uint32 {
	n.last++
	return n.last
}

func (n *node) newObject(c call, id uint16) uint32 {
	c.attr(id).Data = uint64(n.newNumber())
	return n.last
}

func method(object, id uint16) ioctl.Method { return ioctl.Method{Object: object, ID: id} }

func (n *node) Ioctl(message []byte) (err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	c, header := call(message), abi.View[abi.IoctlHdr](message)
	switch method(header.ObjectID, header.MethodID) {
	case method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE):
		return n.write(c)
	case method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT):
		getContext(c)
	case method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT):
		queryPort(c)
	case method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE):
		output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, abi.GIDEntry{GID: [2]uint64{1, 1}, PortNum: 1})
		output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(1))
	case method(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC):
		c.attr(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE).Data, err = n.newEventFile()
	case method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC):
		n.newObject(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)
		output(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32(os.Getpagesize()))
	case method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE):
		n.createCQ(c)
	case method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE):
		n.createQP(c)
	case method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY):
		delete(n.cqs, c.object(abi.UVERBS_ATTR_DESTROY_CQ_HANDLE))
	case method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY):
		delete(n.qps, c.object(abi.UVERBS_ATTR_DESTROY_QP_HANDLE))
	case method(abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY),
		method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY),
		method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY):
	default:
		return syscall.EOPNOTSUPP
	}
	return err
}

// write answers the commands that have no method of their own.
func (n *node) write(c call) error {
	const in, out = abi.UVERBS_ATTR_CORE_IN, abi.UVERBS_ATTR_CORE_OUT
	switch input[uint64](c, abi.UVERBS_ATTR_WRITE_CMD) {
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		const atomicHCA = 1 // enum ib_atomic_cap
		output(c, out, abi.QueryDeviceResp{
			MaxMRSize: 1<<64 - 1, MaxQP: qpCount, MaxQPWR: maxQPDepth, MaxCQE: maxCQDepth, MaxSGE: maxSGEs, MaxSGERd: maxSGEs,
			MaxQPRdAtom: maxReadDepth, MaxQPInitRdAtom: maxReadDepth, AtomicCap: atomicHCA, PhysPortCnt: 1,
		})
	case abi.IB_USER_VERBS_CMD_ALLOC_PD:
		output(c, out, abi.AllocPDResp{PDHandle: n.newNumber()})
	case abi.IB_USER_VERBS_CMD_REG_MR:
		key := n.newNumber()
		output(c, out, abi.RegMRResp{MRHandle: key, Lkey: key, Rkey: key})
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		fd, err := n.newEventFile()
		output(c, out, abi.CreateCompChannelResp{FD: uint32(fd)})
		return err
	case abi.IB_USER_VERBS_CMD_MODIFY_QP:
		const stateReset = 0
		request := input[abi.ModifyQP](c, in)
		q := n.qps[request.QPHandle]
		if q.state = request.QPState; q.state == stateReset {
			q.sent, q.received = 0, 0
		}
	case abi.IB_USER_VERBS_CMD_QUERY_QP:
		output(c, out, abi.QueryQPResp{QPState: n.qps[input[abi.QueryQP](c, in).QPHandle].state})
	default:
		return syscall.EOPNOTSUPP
	}
	return nil
}

func getContext(c call) {
	output(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(1))
	output(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5AllocUcontextResp{
		QPTabSize: qpCount, MaxSendWqebb: maxQPDepth, MaxRecvWR: maxQPDepth, MaxSQDescSz: 1024, MaxRQDescSz: 512,
		BfRegSize: 512, CacheLineSize: 64, NumPorts: 1, CQEVersion: 1, NumUarsPerPage: uint32(os.Getpagesize() / uarSize),
	})
}

func queryPort(c call) {
	const active, linkUp, mtu4096, infiniBand = 4, 5, 5, 1 // include/rdma/ib_verbs.h
	output(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortResp{
		State: active, PhysState: linkUp, MaxMTU: mtu4096, ActiveMTU: mtu4096, LinkLayer: infiniBand,
		MaxMsgSz: 1 << 30, GIDTblLen: 1, PkeyTblLen: 1, LID: 1,
	})
}

func (n *node) createCQ(c call) {
	request := input[abi.Mlx5CreateCQ](c, abi.UVERBS_ATTR_UHW_IN)
	entries := driver.CeilPow2(int(input[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)) + 1)
	number := n.newObject(c, abi.UVERBS_ATTR_CREATE_CQ_HANDLE)
	n.cqs[number] = &CQ{
		Ring:    Ring{request.BufAddr, entries, int(request.CQESize)},
		Record:  request.DBAddr,
		channel: n.events[c.attr(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL).Data],
		token:   input[uint64](c, abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
	}
	output(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, uint32(entries-1))
	output(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5CreateCQResp{CQN: number})
}

func (n *node) createQP(c call) {
	request := input[abi.Mlx5CreateQP](c, abi.UVERBS_ATTR_UHW_IN)
	recv := Ring{request.BufAddr, int(request.RQWQECount), 1 << request.RQWQEShift}
	number := n.newObject(c, abi.UVERBS_ATTR_CREATE_QP_HANDLE)
	n.qps[number] = &QP{
		Number: number, Index: request.Uidx, Record: request.DBAddr,
		RecvRing: recv, SendRing: Ring{recv.Addr + uint64(recv.Size()), int(request.SQWQECount), blockSize},
		SendCQ: n.cqs[c.object(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)],
		RecvCQ: n.cqs[c.object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)],
	}
	output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, number)
}
