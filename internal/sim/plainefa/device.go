// Package plainefa is an EFA device in plain memory, for benchmarks and tests of the
// data path. It plays the kernel inside this process, so that packages uverbs and efa
// run unchanged; the caller plays the adapter, by taking requests from a [QP] and
// completing them in any order.
//
// Nothing happens by itself: no data moves, and commands are not validated. Package
// efa beside this one is the faithful model.
package plainefa

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/plainkernel"
	"github.com/goverbs/goverbs/internal/sys"
)

// The limits of the model.
const (
	maxBatch, maxInline, maxMessage     = 16, 32, 8928
	qpCount, maxSendDepth, maxCQDepth   = 256, 2048, 1 << 16
	minSendDepth, maxDescriptors        = 32, 1 << 15
	sendSlices, recvSlices, maxTransfer = 2, 3, 1 << 30
)

// Device has one active port. It is safe for concurrent use.
type Device struct {
	name   string
	remove func()
	rings  int

	mu      sync.Mutex
	numbers plainkernel.Numbers
	cqs     map[uint32]*CQ
	qps     map[uint32]*QP
	// places has, by its key, where each mapping is to be noted once it is made.
	places map[uint64]*[]byte
}

var devices atomic.Uint32

// New makes a device whose CQs have so many rings. uverbs.Open finds it by its name, until it is closed.
func New(rings int) *Device {
	d := &Device{
		name: fmt.Sprint("plainefa_", devices.Add(1)), rings: rings,
		cqs: map[uint32]*CQ{}, qps: map[uint32]*QP{}, places: map[uint64]*[]byte{},
	}
	d.remove = driver.AddVirtual(d.name, driver.Virtual{Driver: abi.RDMA_DRIVER_EFA, ABI: abi.EFA_UVERBS_ABI_VERSION, Ports: 1, Open: d.open})
	return d
}

// Name returns the name by which the device opens.
func (d *Device) Name() string { return d.name }

// Close withdraws the name. Whoever has the device open may go on using it.
func (d *Device) Close() { d.remove() }

// QP returns the adapter's side of the queue pair with that number, or nil. It
// must not be used once the queue pair is closed or reset.
func (d *Device) QP(number uint32) *QP {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[number]
}

// node is one opening of the device.
type node struct {
	*plainkernel.Node
	*Device
}

func (d *Device) open() (kernel.Node, error) {
	common, err := plainkernel.Open(&d.numbers)
	return &node{common, d}, err
}

func (n *node) Close() error { return n.Node.Close() }

func (n *node) keyFor(place *[]byte) uint64 {
	key := uint64(n.Next()) * uint64(os.Getpagesize())
	n.places[key] = place
	return key
}

// Map gives memory that the adapter can read and write, whatever the provider asks for.
func (n *node) Map(key uint64, length int, _ sys.Protection) (memory []byte, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	*n.places[key], err = n.Node.Map(0, length, sys.Read|sys.Write)
	return *n.places[key], err
}

const driverIn, driverOut = abi.UVERBS_ATTR_UHW_IN, abi.UVERBS_ATTR_UHW_OUT

func (n *node) Ioctl(message []byte) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch c := ioctl.Call(message); c.Method() {
	case plainkernel.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE):
		return n.write(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT):
		ioctl.Output(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(1))
		ioctl.Output(c, driverOut, abi.EFAIbvAllocUcontextResp{
			SubCqsPerCQ: uint16(n.rings), InlineBufSize: maxInline, MaxLLQSize: maxSendDepth * SendSize, MaxTxBatch: maxBatch, MinSQWR: minSendDepth,
		})
	case plainkernel.Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT):
		const active, linkUp, mtu4096 = 4, 5, 5 // include/rdma/ib_verbs.h
		ioctl.Output(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortResp{
			State: active, PhysState: linkUp, MaxMTU: mtu4096, ActiveMTU: mtu4096, MaxMsgSz: maxMessage, GIDTblLen: 1, PkeyTblLen: 1,
		})
	case plainkernel.Method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE):
		n.createCQ(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE):
		n.createQP(c)
	case plainkernel.Method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY), plainkernel.Method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY),
		plainkernel.Method(abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY):
	default:
		return n.Node.Ioctl(c)
	}
	return nil
}

// write answers the commands that have no method of their own.
func (n *node) write(c ioctl.Call) error {
	const out = abi.UVERBS_ATTR_CORE_OUT
	switch ioctl.Input[uint64](c, abi.UVERBS_ATTR_WRITE_CMD) {
	case abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		ioctl.Output(c, out, abi.ExQueryDeviceResp{Base: abi.QueryDeviceResp{
			MaxMRSize: 1<<64 - 1, MaxQP: qpCount, MaxQPWR: maxSendDepth, MaxCQE: maxCQDepth, MaxSGE: sendSlices, MaxSGERd: 1, PhysPortCnt: 1,
		}})
		ioctl.Output(c, driverOut, abi.EFAIbvExQueryDeviceResp{
			MaxSQWR: maxSendDepth, MaxRQWR: maxDescriptors, MaxSQSGE: sendSlices, MaxRQSGE: recvSlices, MaxRDMASize: maxTransfer,
			DeviceCaps: abi.EFA_QUERY_DEVICE_CAPS_RDMA_READ | abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE | abi.EFA_QUERY_DEVICE_CAPS_RNR_RETRY |
				abi.EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS | abi.EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID,
		})
	case abi.IB_USER_VERBS_CMD_CREATE_AH:
		ioctl.Output(c, out, abi.CreateAHResp{AHHandle: n.Next()})
		// The adapter's number is the GID's last byte.
		gid := ioctl.Input[abi.CreateAH](c, abi.UVERBS_ATTR_CORE_IN).Attr.GRH.DGID
		ioctl.Output(c, driverOut, abi.EFAIbvCreateAHResp{EFAAddressHandle: uint16(gid[len(gid)-1])})
	case abi.IB_USER_VERBS_CMD_MODIFY_QP:
	default:
		return n.Node.Ioctl(c)
	}
	return nil
}

func (n *node) createCQ(c ioctl.Call) {
	entries := ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE)
	cq := NewCQ(n.rings, int(entries), int(ioctl.Input[abi.EFAIbvCreateCQ](c, driverIn).CQEntrySize))
	n.cqs[n.NewObject(c, abi.UVERBS_ATTR_CREATE_CQ_HANDLE)] = cq
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, entries)
	ioctl.Output(c, driverOut, abi.EFAIbvCreateCQResp{
		CompMask: abi.EFA_CREATE_CQ_RESP_DB_OFF, QMmapKey: n.keyFor(&cq.Memory), QMmapSize: uint64(n.rings * cq.entries * cq.entrySize),
		DBMmapKey: n.keyFor(&cq.Doorbell),
	})
}

func (n *node) createQP(c ioctl.Call) {
	request := ioctl.Input[abi.EFAIbvCreateQP](c, driverIn)
	number := n.NewObject(c, abi.UVERBS_ATTR_CREATE_QP_HANDLE)
	q := &QP{
		Number: uint16(number),
		Send:   Queue{Size: int(request.SQRingSize), CQ: n.cqs[uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE))]},
		Recv:   Queue{Size: int(request.RQRingSize), CQ: n.cqs[uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE))]},
	}
	n.qps[number] = q
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, number)
	ioctl.Output(c, driverOut, abi.EFAIbvCreateQPResp{
		LLQDescMmapKey: n.keyFor(&q.Send.Memory), SQDBMmapKey: n.keyFor(&q.Send.Doorbell),
		RQMmapKey: n.keyFor(&q.Recv.Memory), RQDBMmapKey: n.keyFor(&q.Recv.Doorbell), RQMmapSize: uint64(request.RQRingSize),
	})
}
