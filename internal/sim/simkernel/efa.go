package simkernel

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	efa "github.com/goverbs/goverbs/internal/sim/efa/engine"
	"github.com/goverbs/goverbs/internal/sys"
)

// efaDevice is the engine of an EFA, to which a link that is down is one more way to be cut off.
type efaDevice struct {
	*efa.Device
	isolated, down bool
}

func (d *efaDevice) SetIsolated(isolated bool) {
	d.isolated = isolated
	d.Device.SetIsolated(d.isolated || d.down)
}

func (d *efaDevice) setLink(up bool) {
	d.down = !up
	d.SetIsolated(d.isolated)
}

// attachEFA gives the fabric's n-th adapter its engine.
func (a *Adapter) attachEFA(n uint16) (driver.Virtual, cmid.Manager) {
	a.guid, a.port = newPort(n, a.addr, EFA)
	a.efa = &efaDevice{Device: a.fabric.efa.Attach(efa.Config{
		Memory: processMemory{}, GID: a.port.GIDs[0].Address, Seed: uint64(n),
		Event: func(cq, _ uint32) { a.routes.completed(cq) }, Fault: a.fault,
	})}
	a.hardware = a.efa
	return driver.Virtual{
		Driver: abi.RDMA_DRIVER_EFA, ABI: abi.EFA_UVERBS_ABI_VERSION, Ports: 1, Provider: tapped(abi.RDMA_DRIVER_EFA), Open: a.openEFA,
	}, noConnections
}

func noConnections(cmid.PortSpace) (cmid.ID, error) {
	return nil, fmt.Errorf("%w: the address is of a simulated EFA, which has no connections", errors.ErrUnsupported)
}

// efaNode is one opening of an EFA.
type efaNode struct {
	*node
	// pds has the engine's number for each.
	pds    map[kernel.Handle]uint32
	queues map[kernel.Handle]*efaQueue
	// mappable has the queues' memory by its key.
	mappable map[uint64][]byte
}

func (a *Adapter) openEFA() (kernel.Node, error) {
	return &efaNode{a.newNode(), map[kernel.Handle]uint32{}, map[kernel.Handle]*efaQueue{}, map[uint64][]byte{}}, nil
}

var efaDialect = dialect[*efaNode]{
	methods: map[ioctl.Method]func(*efaNode, ioctl.Call) error{
		method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT):            (*efaNode).getContext,
		method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT):             (*efaNode).queryPort,
		method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE):        (*efaNode).queryGIDs,
		method(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC): (*efaNode).openAsyncEvents,
		method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE):                  (*efaNode).createCQ,
		method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE):                  (*efaNode).createQP,

		method(abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY): (*efaNode).destroyObject,
		method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY): (*efaNode).destroyObject,
		method(abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY): (*efaNode).destroyObject,
		method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY): (*efaNode).destroyObject,
		method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY): (*efaNode).destroyObject,
	},
	writes: map[uint64]func(*efaNode, ioctl.Call) error{
		abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE: (*efaNode).queryDevice,

		abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: (*efaNode).createChannel,
		abi.IB_USER_VERBS_CMD_ALLOC_PD:            (*efaNode).allocPD,
		abi.IB_USER_VERBS_CMD_REG_MR:              (*efaNode).registerMR,
		abi.IB_USER_VERBS_CMD_CREATE_AH:           (*efaNode).createAH,
		abi.IB_USER_VERBS_CMD_MODIFY_QP:           (*efaNode).modifyQP,
		abi.IB_USER_VERBS_CMD_QUERY_QP:            (*efaNode).queryQP,
	},
	// efa_com_comp_status_to_errno
	errnos: map[error]syscall.Errno{
		efa.ErrParameter: syscall.EINVAL, efa.ErrNoObject: syscall.EINVAL, efa.ErrInUse: syscall.EINVAL, efa.ErrLimit: syscall.ENOMEM,
	},
}

func (n *efaNode) Ioctl(message []byte) error { return efaDialect.serve(n.Adapter, n, message) }

func (n *efaNode) Map(key uint64, length int, _ sys.Protection) ([]byte, error) {
	n.fabric.mu.Lock()
	defer n.fabric.mu.Unlock()
	if memory := n.mappable[key]; len(memory) == length {
		return memory, nil
	}
	return nil, syscall.EINVAL
}

func (*efaNode) getContext(c ioctl.Call) error {
	ioctl.Output(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(vectors))
	ioctl.Output(c, driverOut, abi.EFAIbvAllocUcontextResp{
		SubCqsPerCQ: efa.SubCQs, InlineBufSize: efa.MaxInline, MaxLLQSize: efa.MaxSendRing, MaxTxBatch: efa.MaxBatch, MinSQWR: efa.MinSendDepth,
	})
	return nil
}

func (n *efaNode) queryDevice(c ioctl.Call) error {
	ioctl.Output(c, coreOut, abi.ExQueryDeviceResp{Base: abi.QueryDeviceResp{
		NodeGUID: n.guid, PhysPortCnt: 1, MaxPkeys: 1, MaxMRSize: efa.MaxRegionPages * uint64(os.Getpagesize()), PageSizeCap: 1 << pageShift,
		MaxPD: efa.MaxPDs, MaxMR: efa.MaxRegions, MaxAH: efa.MaxAHs, MaxQP: efa.MaxQPs, MaxCQ: efa.MaxCQs, MaxCQE: efa.MaxCQDepth,
		MaxQPWR: efa.MaxSendDepth, MaxSGE: efa.MaxSendSlices, MaxSGERd: efa.MaxRDMASlices,
	}})
	ioctl.Output(c, driverOut, abi.EFAIbvExQueryDeviceResp{
		MaxSQWR: efa.MaxSendDepth, MaxRQWR: efa.MaxReceiveRing, MaxSQSGE: efa.MaxSendSlices, MaxRQSGE: efa.MaxReceiveSlices, MaxRDMASize: efa.MaxRDMA,
		DeviceCaps: abi.EFA_QUERY_DEVICE_CAPS_RDMA_READ | abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE | abi.EFA_QUERY_DEVICE_CAPS_RNR_RETRY |
			abi.EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS | abi.EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID,
	})
	return nil
}

// queryPort answers alike whatever has happened, as efa_query_port does.
func (*efaNode) queryPort(c ioctl.Call) error {
	ioctl.Output(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.QueryPortResp{
		State: portActive, PhysState: linkUp, LMC: 1, ActiveWidth: fourLanes, ActiveSpeed: edr,
		MaxMTU: mtuCode(portMTU), ActiveMTU: mtuCode(portMTU), MaxMsgSz: efa.MTU, GIDTblLen: 1, PkeyTblLen: 1,
	})
	return nil
}

func (n *efaNode) allocPD(c ioctl.Call) error {
	number, err := n.efa.AllocPD()
	if err != nil {
		return err
	}
	var handle kernel.Handle
	handle = n.add(func() error {
		err := n.efa.FreePD(number)
		if err == nil {
			delete(n.pds, handle)
		}
		return err
	})
	n.pds[handle] = number
	ioctl.Output(c, coreOut, abi.AllocPDResp{PDHandle: uint32(handle)})
	return nil
}

var efaRights = map[uint32]efa.Access{
	abi.IB_UVERBS_ACCESS_LOCAL_WRITE: efa.LocalWrite, abi.IB_UVERBS_ACCESS_REMOTE_WRITE: efa.RemoteWrite, abi.IB_UVERBS_ACCESS_REMOTE_READ: efa.RemoteRead,
}

func (n *efaNode) registerMR(c ioctl.Call) error {
	r := ioctl.Input[abi.RegMR](c, coreIn)
	region := efa.RegionConfig{PD: n.pds[kernel.Handle(r.PDHandle)], Start: r.HCAVA, Length: r.Length, PageShift: pageShift}
	unknown := r.AccessFlags &^ abi.IB_UVERBS_ACCESS_OPTIONAL_RANGE
	for flag, right := range efaRights {
		if unknown&flag != 0 {
			region.Access, unknown = region.Access|right, unknown&^flag
		}
	}
	if unknown != 0 {
		return syscall.EOPNOTSUPP
	}
	if err := checkPages(r.Start, r.Length, region.Access&efa.LocalWrite != 0); err != nil {
		return err
	}
	region.Pages = pagesOf(r)
	local, remote, err := n.efa.Register(region)
	if err == nil {
		handle := n.add(func() error { return n.efa.Deregister(local) })
		ioctl.Output(c, coreOut, abi.RegMRResp{MRHandle: uint32(handle), Lkey: local, Rkey: remote})
	}
	return err
}

func (n *efaNode) createAH(c ioctl.Call) error {
	r := ioctl.Input[abi.CreateAH](c, coreIn)
	pd := n.pds[kernel.Handle(r.PDHandle)]
	number, err := n.efa.CreateAH(pd, r.Attr.GRH.DGID)
	if err == nil {
		handle := n.add(func() error { return n.efa.DestroyAH(pd, number) })
		ioctl.Output(c, coreOut, abi.CreateAHResp{AHHandle: uint32(handle)})
		ioctl.Output(c, driverOut, abi.EFAIbvCreateAHResp{EFAAddressHandle: uint16(number)})
	}
	return err
}
