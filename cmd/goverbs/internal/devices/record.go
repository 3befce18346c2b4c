package devices

import (
	"fmt"
	"strings"

	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// The keys are those of rdma -j where it has the field, or else of ibv_devinfo -v.
// What netlink and sysfs tell is always there; the rest takes an open device.

type device struct {
	Name            string               `json:"ifname"`
	Index           *netlink.DeviceIndex `json:"ifindex,omitempty"`
	NodeType        string               `json:"node_type"`
	Protocol        string               `json:"protocol,omitempty"`
	Driver          string               `json:"driver,omitempty"`
	Path            string               `json:"path,omitempty"`
	Firmware        string               `json:"fw,omitempty"`
	Board           string               `json:"board_id,omitempty"`
	NodeGUID        string               `json:"node_guid"`
	SystemImageGUID string               `json:"sys_image_guid"`
	PCIAddress      string               `json:"pci_address,omitempty"`
	NUMANode        *int                 `json:"numa_node,omitempty"`
	Error           string               `json:"error,omitempty"`
	*DeviceAttr
	Ports []port `json:"ports"`
}

// DeviceAttr is exported for encoding/json, which cannot otherwise fill an embedded pointer.
type DeviceAttr struct {
	VendorID           uint32   `json:"vendor_id" format:"%#x"`
	PartID             uint32   `json:"vendor_part_id"`
	HardwareVersion    uint32   `json:"hw_ver" format:"%#x"`
	Features           []string `json:"features"`
	MaxMRSize          uint64   `json:"max_mr_size" format:"%#x"`
	PageSizes          uint64   `json:"page_size_cap" format:"%#x"`
	MaxPDs             int      `json:"max_pd"`
	MaxMRs             int      `json:"max_mr"`
	MaxMWs             int      `json:"max_mw"`
	MaxAHs             int      `json:"max_ah"`
	MaxCQs             int      `json:"max_cq"`
	MaxCQDepth         int      `json:"max_cqe"`
	MaxQPs             int      `json:"max_qp"`
	MaxQPDepth         int      `json:"max_qp_wr"`
	MaxSGEs            int      `json:"max_sge"`
	MaxReadSGEs        int      `json:"max_sge_rd"`
	MaxInline          int      `json:"max_inline_data"`
	MaxBindSGEs        int      `json:"max_bind_sge,omitempty"`
	MaxReadDepth       int      `json:"max_qp_init_rd_atom"`
	MaxResponderDepth  int      `json:"max_qp_rd_atom"`
	MaxSRQs            int      `json:"max_srq"`
	MaxSRQDepth        int      `json:"max_srq_wr"`
	MaxSRQSGEs         int      `json:"max_srq_sge"`
	MaxMulticastGroups int      `json:"max_mcast_grp"`
	MaxQPsPerGroup     int      `json:"max_mcast_qp_attach"`
	Vectors            int      `json:"num_comp_vectors"`
	ClockKHz           uint64   `json:"hca_core_clock,omitempty" format:"%d kHz"`
	ModerationCount    int      `json:"max_cq_count,omitempty"`
	ModerationMicros   int64    `json:"max_cq_period,omitempty" format:"%d us"`
}

func newDeviceAttr(a uverbs.DeviceAttr) *DeviceAttr {
	features := []string{}
	if a.Features != 0 {
		features = strings.Split(a.Features.String(), "|")
	}
	return &DeviceAttr{
		VendorID: a.VendorID, PartID: a.PartID, HardwareVersion: a.HardwareVersion, Features: features,
		MaxMRSize: a.MaxMRSize, PageSizes: a.PageSizes,
		MaxPDs: a.MaxPDs, MaxMRs: a.MaxMRs, MaxMWs: a.MaxMWs, MaxAHs: a.MaxAHs,
		MaxCQs: a.MaxCQs, MaxCQDepth: a.MaxCQDepth, MaxQPs: a.MaxQPs, MaxQPDepth: a.MaxQPDepth,
		MaxSGEs: a.MaxSGEs, MaxReadSGEs: a.MaxReadSGEs, MaxInline: a.MaxInline, MaxBindSGEs: a.MaxBindSGEs,
		MaxReadDepth: a.MaxReadDepth, MaxResponderDepth: a.MaxResponderDepth,
		MaxSRQs: a.MaxSRQs, MaxSRQDepth: a.MaxSRQDepth, MaxSRQSGEs: a.MaxSRQSGEs,
		MaxMulticastGroups: a.MaxMulticastGroups, MaxQPsPerGroup: a.MaxQPsPerGroup,
		Vectors: a.Vectors, ClockKHz: a.ClockKHz,
		ModerationCount: a.MaxModerationCount, ModerationMicros: a.MaxModerationPeriod.Microseconds(),
	}
}

type port struct {
	Number        int          `json:"port"`
	State         string       `json:"state"`
	PhysicalState string       `json:"physical_state"`
	Netdev        string       `json:"netdev,omitempty"`
	NetdevIndex   int          `json:"netdev_index,omitempty"`
	SubnetPrefix  string       `json:"subnet_prefix,omitempty"`
	LID           *netlink.LID `json:"lid,omitempty"`
	ManagerLID    *netlink.LID `json:"sm_lid,omitempty"`
	LMC           *uint8       `json:"lmc,omitempty"`
	*PortAttr
}

func newPort(p netlink.Port) port {
	record := port{
		Number: p.Number, State: p.State.String(), PhysicalState: p.PhysicalState.String(),
		Netdev: p.Interface.Value.Name, NetdevIndex: p.Interface.Value.Index,
		LID: pointer(p.LID), ManagerLID: pointer(p.ManagerLID), LMC: pointer(p.LMC),
	}
	if p.SubnetPrefix.Valid {
		record.SubnetPrefix = p.SubnetPrefix.Value.String()
	}
	return record
}

func pointer[T any](o netlink.Optional[T]) *T {
	if !o.Valid {
		return nil
	}
	return &o.Value
}

// PortAttr is exported for the same reason as [DeviceAttr].
type PortAttr struct {
	LinkLayer      string     `json:"link_layer"`
	MTU            uverbs.MTU `json:"active_mtu"`
	MaxMTU         uverbs.MTU `json:"max_mtu"`
	Lanes          int        `json:"active_width,omitempty" format:"%dX"`
	LaneGbps       float64    `json:"active_speed,omitempty" format:"%g Gb/s"`
	MaxMessage     uint32     `json:"max_msg_sz" format:"%#x"`
	GRHRequired    bool       `json:"grh_required"`
	GIDTableLen    int        `json:"gid_tbl_len"`
	PKeyTableLen   int        `json:"pkey_tbl_len"`
	BadPKeys       uint32     `json:"bad_pkey_cntr"`
	QKeyViolations uint32     `json:"qkey_viol_cntr"`
	GIDs           []gid      `json:"gids"`
}

func newPortAttr(p uverbs.Port) *PortAttr {
	return &PortAttr{
		LinkLayer: p.LinkLayer.String(), MTU: p.MTU, MaxMTU: p.MaxMTU,
		Lanes: p.Lanes, LaneGbps: float64(p.LaneMbps) / 1000,
		MaxMessage: p.MaxMessage, GRHRequired: p.GRHRequired,
		GIDTableLen: p.GIDTableLen, PKeyTableLen: p.PKeyTableLen,
		BadPKeys: p.BadPKeys, QKeyViolations: p.QKeyViolations,
		GIDs: []gid{},
	}
}

// rate is empty if the port's width or speed is unknown.
func (p *PortAttr) rate() string {
	if gbps := float64(p.Lanes) * p.LaneGbps; gbps > 0 {
		return fmt.Sprintf("%g Gb/s", gbps)
	}
	return ""
}

type gid struct {
	Index       int        `json:"index"`
	GID         uverbs.GID `json:"gid"`
	Type        string     `json:"type"`
	Netdev      string     `json:"netdev,omitempty"`
	NetdevIndex int        `json:"netdev_index,omitempty"`
	// Default marks the entry that [uverbs.Device.SourceGID] picks for an unknown peer.
	Default bool `json:"default"`
}
