package netlink

import (
	"context"
	"encoding/binary"
	"iter"
	"net/netip"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// Summary counts a device's resources.
type Summary struct {
	_                                         struct{}
	PDs, CQs, QPs, CMIDs, MRs, Contexts, SRQs Optional[int]
}

// Summary counts a device's resources, the kernel's own included.
func (c *Conn) Summary(ctx context.Context, device DeviceIndex) (Summary, error) {
	return get(ctx, c, request{what: "count the resources of", command: abi.RDMA_NLDEV_CMD_RES_GET, device: some(device)}, decodeSummary)
}

func decodeSummary(r record) Summary {
	r.require(abi.RDMA_NLDEV_ATTR_RES_SUMMARY)
	counts := map[string]Optional[int]{}
	for _, entry := range entries(r, abi.RDMA_NLDEV_ATTR_RES_SUMMARY, abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY, func(r record) record { return r }) {
		entry.require(abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR)
		counts[entry.text(abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME)] = u64[int](entry, abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR)
	}
	return Summary{
		PDs: counts["pd"], CQs: counts["cq"], QPs: counts["qp"], CMIDs: counts["cm_id"],
		MRs: counts["mr"], Contexts: counts["ctx"], SRQs: counts["srq"],
	}
}

// Context is one opening of a device by a process.
type Context struct {
	_     [0]func()
	ID    ResourceID
	Owner Owner
}

// Contexts lists who has a device open. It needs Linux 5.13.
func (c *Conn) Contexts(ctx context.Context, device DeviceIndex) iter.Seq2[Context, error] {
	r := request{what: "list the contexts of", command: abi.RDMA_NLDEV_CMD_RES_CTX_GET, device: some(device), since: "5.13"}
	return dump(ctx, c, r, decodeContexts)
}

func decodeContexts(r record) []Context {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_CTX, abi.RDMA_NLDEV_ATTR_RES_CTX_ENTRY, func(r record) Context {
		r.require(abi.RDMA_NLDEV_ATTR_RES_CTXN)
		return Context{ID: u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_CTXN).Value, Owner: decodeOwner(r)}
	})
}

// PD is a protection domain.
type PD struct {
	_  [0]func()
	ID ResourceID
	// Users is the number of resources in it.
	Users int
	// The keys are shown only with CAP_NET_ADMIN.
	DMALKey          Optional[LKey]
	UnsafeGlobalRKey Optional[RKey]
	// Context is the ID of its [Context].
	Context Optional[ResourceID]
	Owner   Owner
}

// PDs lists a device's protection domains.
func (c *Conn) PDs(ctx context.Context, device DeviceIndex) iter.Seq2[PD, error] {
	return dump(ctx, c, request{what: "list the PDs of", command: abi.RDMA_NLDEV_CMD_RES_PD_GET, device: some(device)}, decodePDs)
}

func decodePDs(r record) []PD {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_PD, abi.RDMA_NLDEV_ATTR_RES_PD_ENTRY, func(r record) PD {
		r.require(abi.RDMA_NLDEV_ATTR_RES_PDN, abi.RDMA_NLDEV_ATTR_RES_USECNT)
		return PD{
			ID:               u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_PDN).Value,
			Users:            u64[int](r, abi.RDMA_NLDEV_ATTR_RES_USECNT).Value,
			DMALKey:          u32[LKey](r, abi.RDMA_NLDEV_ATTR_RES_LOCAL_DMA_LKEY),
			UnsafeGlobalRKey: u32[RKey](r, abi.RDMA_NLDEV_ATTR_RES_UNSAFE_GLOBAL_RKEY),
			Context:          u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_CTXN),
			Owner:            decodeOwner(r),
		}
	})
}

// MR is a memory region.
type MR struct {
	_   struct{}
	ID  ResourceID
	Len uint64
	// The keys are shown only with CAP_NET_ADMIN.
	LKey Optional[LKey]
	RKey Optional[RKey]
	// PD is the ID of its [PD].
	PD      Optional[ResourceID]
	Owner   Owner
	Details []Detail
}

// MRs lists a device's memory regions.
func (c *Conn) MRs(ctx context.Context, device DeviceIndex) iter.Seq2[MR, error] {
	return dump(ctx, c, request{what: "list the MRs of", command: abi.RDMA_NLDEV_CMD_RES_MR_GET, device: some(device)}, decodeMRs)
}

func decodeMRs(r record) []MR {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_MR, abi.RDMA_NLDEV_ATTR_RES_MR_ENTRY, func(r record) MR {
		r.require(abi.RDMA_NLDEV_ATTR_RES_MRN, abi.RDMA_NLDEV_ATTR_RES_MRLEN)
		return MR{
			ID:      u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_MRN).Value,
			Len:     u64[uint64](r, abi.RDMA_NLDEV_ATTR_RES_MRLEN).Value,
			LKey:    u32[LKey](r, abi.RDMA_NLDEV_ATTR_RES_LKEY),
			RKey:    u32[RKey](r, abi.RDMA_NLDEV_ATTR_RES_RKEY),
			PD:      u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_PDN),
			Owner:   decodeOwner(r),
			Details: decodeDetails(r),
		}
	})
}

// CQ is a completion queue.
type CQ struct {
	_     struct{}
	ID    ResourceID
	Depth int
	// Users is the number of queues that complete on it.
	Users int
	// PollContext is reported for the kernel's own CQs.
	PollContext        Optional[PollContext]
	AdaptiveModeration Optional[bool]
	// Context is the ID of its [Context].
	Context Optional[ResourceID]
	Owner   Owner
	Details []Detail
}

// CQs lists a device's completion queues.
func (c *Conn) CQs(ctx context.Context, device DeviceIndex) iter.Seq2[CQ, error] {
	return dump(ctx, c, request{what: "list the CQs of", command: abi.RDMA_NLDEV_CMD_RES_CQ_GET, device: some(device)}, decodeCQs)
}

func decodeCQs(r record) []CQ {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_CQ, abi.RDMA_NLDEV_ATTR_RES_CQ_ENTRY, func(r record) CQ {
		r.require(abi.RDMA_NLDEV_ATTR_RES_CQN, abi.RDMA_NLDEV_ATTR_RES_CQE, abi.RDMA_NLDEV_ATTR_RES_USECNT)
		return CQ{
			ID:                 u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_CQN).Value,
			Depth:              u32[int](r, abi.RDMA_NLDEV_ATTR_RES_CQE).Value,
			Users:              u64[int](r, abi.RDMA_NLDEV_ATTR_RES_USECNT).Value,
			PollContext:        u8[PollContext](r, abi.RDMA_NLDEV_ATTR_RES_POLL_CTX),
			AdaptiveModeration: r.flag(abi.RDMA_NLDEV_ATTR_DEV_DIM),
			Context:            u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_CTXN),
			Owner:              decodeOwner(r),
			Details:            decodeDetails(r),
		}
	})
}

// QP is a queue pair.
type QP struct {
	_      struct{}
	Number QPN
	// Port is absent until the QP has been given one.
	Port Optional[int]
	Type QPType
	// Subtype is the driver's name for a QP of type [QPDriver].
	Subtype string
	State   QPState
	SendPSN PSN
	// PeerQP, RecvPSN and Migration are reported for connected types.
	PeerQP    Optional[QPN]
	RecvPSN   Optional[PSN]
	Migration Optional[MigrationState]
	// PD is the ID of its [PD].
	PD      Optional[ResourceID]
	Owner   Owner
	Details []Detail
}

// QPs lists a device's queue pairs, except those of a driver's own types.
func (c *Conn) QPs(ctx context.Context, device DeviceIndex) iter.Seq2[QP, error] {
	return dump(ctx, c, listQPs(device), decodeQPs)
}

// AllQPs is like [Conn.QPs], but includes a driver's own types if the kernel can.
func (c *Conn) AllQPs(ctx context.Context, device DeviceIndex) iter.Seq2[QP, error] {
	r := listQPs(device)
	r.attrs = func(attrs *netlink.AttributeEncoder) { attrs.Uint8(abi.RDMA_NLDEV_ATTR_DRIVER_DETAILS, 1) }
	return dump(ctx, c, r, decodeQPs)
}

func listQPs(device DeviceIndex) request {
	return request{what: "list the QPs of", command: abi.RDMA_NLDEV_CMD_RES_QP_GET, device: some(device)}
}

func decodeQPs(r record) []QP {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_QP, abi.RDMA_NLDEV_ATTR_RES_QP_ENTRY, func(r record) QP {
		r.require(abi.RDMA_NLDEV_ATTR_RES_LQPN, abi.RDMA_NLDEV_ATTR_RES_TYPE, abi.RDMA_NLDEV_ATTR_RES_STATE, abi.RDMA_NLDEV_ATTR_RES_SQ_PSN)
		return QP{
			Number:    u32[QPN](r, abi.RDMA_NLDEV_ATTR_RES_LQPN).Value,
			Port:      u32[int](r, abi.RDMA_NLDEV_ATTR_PORT_INDEX),
			Type:      u8[QPType](r, abi.RDMA_NLDEV_ATTR_RES_TYPE).Value,
			Subtype:   r.text(abi.RDMA_NLDEV_ATTR_RES_SUBTYPE),
			State:     u8[QPState](r, abi.RDMA_NLDEV_ATTR_RES_STATE).Value,
			SendPSN:   u32[PSN](r, abi.RDMA_NLDEV_ATTR_RES_SQ_PSN).Value,
			PeerQP:    u32[QPN](r, abi.RDMA_NLDEV_ATTR_RES_RQPN),
			RecvPSN:   u32[PSN](r, abi.RDMA_NLDEV_ATTR_RES_RQ_PSN),
			Migration: u8[MigrationState](r, abi.RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE),
			PD:        u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_PDN),
			Owner:     decodeOwner(r),
			Details:   decodeDetails(r),
		}
	})
}

// QPRange is the QP numbers from First to Last, both included.
type QPRange struct {
	_           struct{}
	First, Last QPN
}

// SRQ is a shared receive queue.
type SRQ struct {
	_    struct{}
	ID   ResourceID
	Type SRQType
	// QPs are those that receive from it.
	QPs []QPRange
	// PD is the ID of its [PD], and CQ that of its [CQ] if its type has one.
	PD, CQ  Optional[ResourceID]
	Owner   Owner
	Details []Detail
}

// SRQs lists a device's shared receive queues. It needs Linux 5.13.
func (c *Conn) SRQs(ctx context.Context, device DeviceIndex) iter.Seq2[SRQ, error] {
	r := request{what: "list the SRQs of", command: abi.RDMA_NLDEV_CMD_RES_SRQ_GET, device: some(device), since: "5.13"}
	return dump(ctx, c, r, decodeSRQs)
}

func decodeSRQs(r record) []SRQ {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_SRQ, abi.RDMA_NLDEV_ATTR_RES_SRQ_ENTRY, func(r record) SRQ {
		r.require(abi.RDMA_NLDEV_ATTR_RES_SRQN, abi.RDMA_NLDEV_ATTR_RES_TYPE)
		return SRQ{
			ID:      u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_SRQN).Value,
			Type:    u8[SRQType](r, abi.RDMA_NLDEV_ATTR_RES_TYPE).Value,
			QPs:     entries(r, abi.RDMA_NLDEV_ATTR_RES_QP, abi.RDMA_NLDEV_ATTR_RES_QP_ENTRY, decodeQPRange),
			PD:      u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_PDN),
			CQ:      u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_CQN),
			Owner:   decodeOwner(r),
			Details: decodeDetails(r),
		}
	})
}

func decodeQPRange(r record) QPRange {
	if only := u32[QPN](r, abi.RDMA_NLDEV_ATTR_RES_LQPN); only.Valid {
		return QPRange{First: only.Value, Last: only.Value}
	}
	r.require(abi.RDMA_NLDEV_ATTR_MIN_RANGE, abi.RDMA_NLDEV_ATTR_MAX_RANGE)
	return QPRange{First: u32[QPN](r, abi.RDMA_NLDEV_ATTR_MIN_RANGE).Value, Last: u32[QPN](r, abi.RDMA_NLDEV_ATTR_MAX_RANGE).Value}
}

// CMID is an endpoint of the connection manager.
type CMID struct {
	_         struct{}
	ID        ResourceID
	Port      Optional[int]
	State     CMState
	PortSpace PortSpace
	// QP is the number of its QP, once it has one.
	QP     Optional[QPN]
	QPType Optional[QPType]
	// Source and Destination are invalid if unset, or not IP addresses.
	Source, Destination netip.AddrPort
	Owner               Owner
	Details             []Detail
}

// CMIDs lists the connection manager's endpoints on a device.
func (c *Conn) CMIDs(ctx context.Context, device DeviceIndex) iter.Seq2[CMID, error] {
	return dump(ctx, c, request{what: "list the CM IDs of", command: abi.RDMA_NLDEV_CMD_RES_CM_ID_GET, device: some(device)}, decodeCMIDs)
}

func decodeCMIDs(r record) []CMID {
	return entries(r, abi.RDMA_NLDEV_ATTR_RES_CM_ID, abi.RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, func(r record) CMID {
		r.require(abi.RDMA_NLDEV_ATTR_RES_CM_IDN, abi.RDMA_NLDEV_ATTR_RES_STATE, abi.RDMA_NLDEV_ATTR_RES_PS)
		return CMID{
			ID:          u32[ResourceID](r, abi.RDMA_NLDEV_ATTR_RES_CM_IDN).Value,
			Port:        u32[int](r, abi.RDMA_NLDEV_ATTR_PORT_INDEX),
			State:       u8[CMState](r, abi.RDMA_NLDEV_ATTR_RES_STATE).Value,
			PortSpace:   u32[PortSpace](r, abi.RDMA_NLDEV_ATTR_RES_PS).Value,
			QP:          u32[QPN](r, abi.RDMA_NLDEV_ATTR_RES_LQPN),
			QPType:      u8[QPType](r, abi.RDMA_NLDEV_ATTR_RES_TYPE),
			Source:      r.address(abi.RDMA_NLDEV_ATTR_RES_SRC_ADDR),
			Destination: r.address(abi.RDMA_NLDEV_ATTR_RES_DST_ADDR),
			Owner:       decodeOwner(r),
			Details:     decodeDetails(r),
		}
	})
}

// address reads a struct sockaddr_storage.
func (r record) address(attr uint16) netip.AddrPort {
	data, ok := r.find(attr)
	if !ok {
		return netip.AddrPort{}
	}
	const inet, inet6 = 2, 10 // Linux's address families
	// This overlays sockaddr_in and sockaddr_in6, whose flow label is where IPv4 is.
	var socket struct {
		Family uint16
		Port   [2]byte
		IPv4   [4]byte
		IPv6   [16]byte
	}
	if _, err := binary.Decode(data, binary.NativeEndian, &socket); err != nil {
		r.fail("attribute %d is too short for an address", attr)
	}
	port := binary.BigEndian.Uint16(socket.Port[:])
	switch socket.Family {
	case inet:
		return netip.AddrPortFrom(netip.AddrFrom4(socket.IPv4), port)
	case inet6:
		return netip.AddrPortFrom(netip.AddrFrom16(socket.IPv6), port)
	}
	return netip.AddrPort{}
}
