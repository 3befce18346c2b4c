package simkernel

import (
	"math"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

const (
	maxObjects, maxKeys = 1 << engine.LogMaxObjects, 1 << engine.LogMaxKeys
	maxQueueDepth       = 1 << engine.LogMaxQueueSize
	// maxUARs is as many as a CQ's request can name.
	maxUARs     = math.MaxUint16
	segmentSize = 16
	// maxSGEs leaves room for a control and an address segment, as the kernel does.
	maxSGEs = engine.MaxReceiveWQE/segmentSize - 2
	vectors = 4
)

func (n *node) getContext(c ioctl.Call) error {
	const cacheLine, cqeVersion = 64, 1
	ioctl.Output(c, abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32(vectors))
	ioctl.Output(c, driverOut, abi.Mlx5AllocUcontextResp{
		QPTabSize: maxObjects, MaxSendWqebb: maxQueueDepth, MaxRecvWR: maxQueueDepth, MaxSRQRecvWR: maxQueueDepth,
		MaxSQDescSz: engine.MaxSendWQE, MaxRQDescSz: engine.MaxReceiveWQE,
		BfRegSize: 1 << engine.LogRegisterSize, NumUarsPerPage: 1, CacheLineSize: cacheLine, NumPorts: 1, CQEVersion: cqeVersion,
		CompMask: abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS, ClockInfoVersions: 1 << abi.MLX5_IB_CLOCK_INFO_V1,
	})
	return nil
}

func (n *node) queryDevice(c ioctl.Call) error {
	const atomicHCA = 1 // enum ib_atomic_cap
	// As on a ConnectX, RC and XRC can wait for any page, UD for those that it sends, and UC for none.
	const explicitAndImplicit, pagesAll, pagesSent = 0b11, 0b111111, 0b1
	paging := abi.ODPCaps{GeneralCaps: explicitAndImplicit}
	copy(paging.PerTransportCaps[:], abi.Bytes(&[...]uint32{pagesAll, 0, pagesSent}))
	ioctl.Output(c, coreOut, abi.ExQueryDeviceResp{
		Base: abi.QueryDeviceResp{
			NodeGUID: n.guid, SysImageGUID: n.guid, PhysPortCnt: 1, MaxPkeys: uint16(len(n.port.PKeys)),
			MaxMRSize: math.MaxUint64, PageSizeCap: 1 << pageShift, MaxMR: maxKeys, MaxMW: maxKeys,
			MaxPD: math.MaxInt32, MaxAH: math.MaxInt32, MaxQP: maxObjects, MaxCQ: maxObjects, MaxSRQ: maxObjects,
			MaxQPWR: maxQueueDepth, MaxSRQWR: maxQueueDepth - 1, MaxCQE: 1<<engine.LogMaxCQSize - 1,
			MaxSGE: maxSGEs, MaxSGERd: maxSGEs, MaxSRQSGE: maxSGEs + 1,
			MaxQPRdAtom: 1 << engine.LogMaxReads, MaxQPInitRdAtom: 1 << engine.LogMaxReads, AtomicCap: atomicHCA,
			MaxMcastGrp: 1 << engine.LogMaxGroups, MaxMcastQPAttach: engine.MaxGroupMembers,
		},
		DeviceCapFlagsEx: abi.IB_UVERBS_DEVICE_MEM_WINDOW | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B | abi.IB_UVERBS_DEVICE_XRC | abi.IB_UVERBS_DEVICE_RAW_IP_CSUM,
		ODPCaps:          paging, XRCODPCaps: pagesAll,
		CQModerationCaps: abi.CQModerationCaps{MaxCQModerationCount: 1<<16 - 1, MaxCQModerationPeriod: 1<<12 - 1},
		TimestampMask:    math.MaxUint64, HCACoreClock: engine.ClockKHz,
	})
	return nil
}

// queryFirmware answers QUERY_HCA_CAP. Of its general capabilities, it has DC.
func (*node) queryFirmware(c ioctl.Call) error {
	const groupAt, headerSize, dcBit = 7, 0x10, 0x21a
	if ioctl.Input[[groupAt + 1]byte](c, abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_IN)[groupAt]>>1 == 0 {
		c.Room(abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT)[headerSize+dcBit/8] = 0x80 >> (dcBit % 8)
	}
	return nil
}

// From include/rdma/ib_verbs.h.
const (
	portDown, portActive, linkDisabled, linkUp = 1, 4, 3, 5
	fourLanes, edr                             = 2, 32
)

func (n *node) queryPort(c ioctl.Call) error {
	const infiniBand, ethernet = 1, 2 // enum rdma_link_layer
	port := abi.QueryPortResp{
		State: portActive, PhysState: linkUp, LinkLayer: infiniBand, LID: n.port.LID, ActiveWidth: fourLanes, ActiveSpeed: edr,
		MaxMTU: mtuCode(portMTU), ActiveMTU: mtuCode(portMTU), MaxMsgSz: 1 << engine.LogMaxMessage,
		GIDTblLen: engine.GIDTableSize, PkeyTblLen: uint16(len(n.port.PKeys)),
	}
	if n.port.Ethernet {
		port.LinkLayer, port.Flags = ethernet, abi.IB_UVERBS_QPF_GRH_REQUIRED
	}
	if !n.engine.LinkUp(Port) {
		port.State, port.PhysState = portDown, linkDisabled
	}
	ioctl.Output(c, abi.UVERBS_ATTR_QUERY_PORT_RESP, port)
	return nil
}

func (n *node) queryGIDs(c ioctl.Call) error {
	entries := abi.ViewAll[abi.GIDEntry](c.Room(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES))
	if len(entries) < len(n.port.GIDs) {
		return syscall.EINVAL
	}
	for i, gid := range n.port.GIDs {
		entry := &entries[i]
		*entry = abi.GIDEntry{GIDIndex: uint32(i), PortNum: Port, GIDType: abi.IB_UVERBS_GID_TYPE_IB}
		copy(abi.Bytes(&entry.GID), gid.Address[:])
		if gid.UDP {
			entry.GIDType = abi.IB_UVERBS_GID_TYPE_ROCE_V2
		} else if n.port.Ethernet {
			entry.GIDType = abi.IB_UVERBS_GID_TYPE_ROCE_V1
		}
	}
	ioctl.Output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(len(n.port.GIDs)))
	return nil
}

// clockPage relates the engine's ticks to the time of day. They never wrap, so
// it needs no updating.
func (n *node) clockPage() []byte {
	const shift, nanosPerMilli = 29, 1_000_000
	return abi.Bytes(&abi.Mlx5ClockInfo{
		Nsec: uint64(time.Now().UnixNano()), Cycles: n.engine.Ticks(), Mask: math.MaxUint64,
		Mult: nanosPerMilli << shift / engine.ClockKHz, Shift: shift,
	})
}
