package firmware

import (
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
)

const capabilitiesSize = 0x1000

var (
	capabilityGroup = ifc.Bits(0x30, 15) // op_mod, but for its choice of maximum or current
	capabilityData  = ifc.Tail(0x80)
)

// enum mlx5_cap_type. Groups that are not listed read as zeros.
const (
	groupGeneral   = 0
	groupEthernet  = 1
	groupPaging    = 2
	groupAtomic    = 3
	groupRoCE      = 4
	groupFlowTable = 7
)

// capability is a field of a capability group, under its name in mlx5_ifc.h.
type capability struct {
	name          string
	offset, width int
	value         uint64
}

func encode(lists ...[]capability) []byte {
	b := make([]byte, capabilitiesSize)
	for _, list := range lists {
		for _, c := range list {
			ifc.Bits(c.offset, c.width).Set(b, c.value)
		}
	}
	return b
}

func when(condition bool, list ...capability) []capability {
	if condition {
		return list
	}
	return nil
}

// bothClocks is MLX5_TIMESTAMP_FORMAT_CAP_FREE_RUNNING_AND_REAL_TIME.
const bothClocks = 2

func (f *Firmware) generalCapabilities() []byte {
	p := f.config.Profile
	return encode([]capability{
		{"log_max_srq_sz", 0x80, 8, engine.LogMaxQueueSize},
		{"log_max_qp_sz", 0x88, 8, engine.LogMaxQueueSize},
		{"log_max_qp", 0x9b, 5, engine.LogMaxObjects},
		{"log_max_srq", 0xab, 5, engine.LogMaxObjects},
		{"log_max_cq_sz", 0xc8, 8, engine.LogMaxCQSize},
		{"relaxed_ordering_write_umr", 0xd0, 1, 1},
		{"relaxed_ordering_read_umr", 0xd1, 1, 1},
		{"log_max_cq", 0xdb, 5, engine.LogMaxObjects},
		{"log_max_eq_sz", 0xe0, 8, engine.LogMaxCQSize},
		{"relaxed_ordering_write", 0xe8, 1, 1},
		{"relaxed_ordering_read_pci_enabled", 0xe9, 1, 1},
		{"log_max_mkey", 0xea, 6, engine.LogMaxKeys},
		{"log_max_eq", 0xfc, 4, logMaxEQs},
		{"max_indirection", 0x100, 8, engine.MaxIndirection},
		{"fixed_buffer_size", 0x108, 1, 1},
		{"umr_extended_translation_offset", 0x118, 1, 1},
		{"null_mkey", 0x119, 1, 1},
		{"log_max_klm_list_size", 0x11a, 6, engine.LogMaxRanges},
		{"log_max_ra_req_dc", 0x12a, 6, engine.LogMaxReads},
		{"log_max_ra_res_dc", 0x13a, 6, engine.LogMaxReads},
		{"log_max_ra_req_qp", 0x14a, 6, engine.LogMaxReads},
		{"log_max_ra_res_qp", 0x15a, 6, engine.LogMaxReads},
		{"local_ca_ack_delay", 0x1ab, 5, 16},
		{"num_ports", 0x1b8, 8, uint64(f.portCount())},
		{"log_max_msg", 0x1c3, 5, engine.LogMaxMessage},
		{"cqe_version", 0x1fc, 4, 1},
		{"dc_req_scat_data_cqe", 0x20c, 1, 1},
		{"sctr_data_cqe", 0x215, 1, 1},
		{"dct", 0x21a, 1, 1},
		{"cq_resize", 0x221, 1, 1},
		{"cq_moderation", 0x222, 1, 1},
		{"pg", 0x227, 1, 1},
		{"block_lb_mc", 0x228, 1, 1},
		{"imaicl", 0x231, 1, 1}, // memory windows
		{"xrc", 0x23c, 1, 1},
		{"ud", 0x23d, 1, 1},
		{"uc", 0x23e, 1, 1},
		{"rc", 0x23f, 1, 1},
		{"log_pg_sz", 0x258, 8, pageShift},
		{"bf", 0x260, 1, 1},
		{"log_bf_reg_size", 0x26b, 5, engine.LogRegisterSize},
		{"max_wqe_sz_sq", 0x290, 16, engine.MaxSendWQE},
		{"max_wqe_sz_rq", 0x2b0, 16, engine.MaxReceiveWQE},
		{"max_wqe_sz_sq_dc", 0x2d0, 16, engine.MaxSendWQE},
		{"max_qp_mcg", 0x2e7, 25, engine.MaxGroupMembers},
		{"log_max_mcg", 0x318, 8, engine.LogMaxGroups},
		{"relaxed_ordering_read", 0x32a, 1, 1},
		{"log_max_pd", 0x32b, 5, 23},
		{"log_max_xrcd", 0x33b, 5, engine.LogMaxObjects},
		{"log_max_sq", 0x36b, 5, engine.LogMaxObjects},
		{"device_frequency_mhz", 0x4c0, 32, engine.ClockKHz / 1000},
		{"device_frequency_khz", 0x4e0, 32, engine.ClockKHz},
	}, when(!p.NoAtomics,
		capability{"atomic", 0x21e, 1, 1},
	), when(!p.NoDEVX,
		capability{"log_max_uctx", 0x463, 5, 15},
	), when(p.UAR4K,
		capability{"uar_4k", 0x240, 1, 1},
		capability{"num_of_uars_per_page", 0x520, 32, 1}, // guests have 4 KiB pages
	), when(p.RealTime,
		capability{"sq_ts_format", 0x440, 2, bothClocks},
		capability{"rq_ts_format", 0x442, 2, bothClocks},
	), when(p.ECE,
		capability{"ece_support", 0xa3, 1, 1},
	), when(p.InfiniBand,
		capability{"ib_virt", 0x1a2, 1, 1}, // ports are queried by command, not by MAD
	), when(!p.InfiniBand, ethernetGeneral...))
}

var ethernetGeneral = []capability{
	{"nic_flow_table", 0x1a6, 1, 1},
	{"port_type", 0x1b6, 2, 1},
	{"eth_net_offloads", 0x21c, 1, 1},
	{"roce", 0x21d, 1, 1},
	{"log_max_transport_domain", 0x323, 5, 16},
	{"log_max_rqt_size", 0x393, 5, 8},
	{"log_max_wq_sz", 0x3db, 5, engine.LogMaxQueueSize},
	{"log_max_vlan_list", 0x3eb, 5, 7},
	{"log_max_current_mc_list", 0x3f3, 5, 7},
	{"log_max_current_uc_list", 0x3fb, 5, 7},
}

// mlx5e refuses an adapter without these (mlx5e_check_required_hca_cap).
var ethernetOffloads = []capability{
	{"csum_cap", 0x0, 1, 1},
	{"vlan_cap", 0x1, 1, 1},
	{"self_lb_en_modifiable", 0x8, 1, 1},
	{"max_lso_cap", 0xb, 5, 16},
	{"rss_ind_tbl_cap", 0x14, 4, 8},
}

// These are in flow_table_properties_nic_receive.
var flowTables = []capability{
	{"ft_support", 0x200, 1, 1},
	{"flow_modify_en", 0x203, 1, 1},
	{"modify_root", 0x204, 1, 1},
	{"identified_miss_table_mode", 0x205, 1, 1},
	{"flow_table_modify", 0x206, 1, 1},
	{"log_max_ft_size", 0x222, 6, 16},
	{"max_ft_level", 0x238, 8, 63},
}

var atomics = []capability{
	{"atomic_req_8B_endianness_mode", 0x40, 2, 1}, // the host's
	{"supported_atomic_req_8B_endianness_mode_1", 0x46, 1, 1},
	{"atomic_operations", 0x90, 16, 0b11}, // compare-and-swap, fetch-and-add
	{"atomic_size_qp", 0xb0, 16, 8},
	{"atomic_size_dc", 0xd0, 16, 8},
}

// The bits stand for 4 and 8 bytes. Only rdma-core's mlx5_ifc.h has these fields.
var busAtomics = []capability{
	{"fetch_add_pci_atomic", 0x280, 16, 0b11},
	{"swap_pci_atomic", 0x290, 16, 0b11},
	{"compare_swap_pci_atomic", 0x2a0, 16, 0b11},
}

var roce = []capability{
	{"l3_type", 0x8c, 4, 0b111},      // GRH, IPv4, IPv6
	{"roce_version", 0x98, 8, 0b101}, // v1, v2
	{"r_roce_dest_udp_port", 0xb0, 16, 4791},
	{"r_roce_max_src_udp_port", 0xc0, 16, 0xffff},
	{"r_roce_min_src_udp_port", 0xd0, 16, 0xc000},
	{"roce_address_table_size", 0xf0, 16, engine.GIDTableSize},
}

func (f *Firmware) queryCapabilities(r request) error {
	var group []byte
	switch capabilityGroup.Get(r.in) {
	case groupGeneral:
		group = f.general
	case groupEthernet:
		group = encode(ethernetOffloads, when(!f.config.InlineHeaders, capability{"wqe_inline_mode", 0x12, 2, 2})) // not required
	case groupPaging:
		group = encode(onDemandPaging)
	case groupAtomic:
		group = encode(when(!f.config.NoAtomics, atomics...), when(f.config.BusAtomics, busAtomics...))
	case groupRoCE:
		group = encode(roce, when(f.config.RealTime, capability{"qp_ts_format", 0x1e, 2, bothClocks}))
	case groupFlowTable:
		group = encode(flowTables)
	}
	copy(capabilityData.Bytes(r.out), group)
	return nil
}

// setCapabilities keeps only the general group. The driver sends the others
// with zeros in place of the fields that it does not mean to change.
func (f *Firmware) setCapabilities(r request) error {
	if capabilityGroup.Get(r.in) == groupGeneral {
		copy(f.general, capabilityData.Bytes(r.in))
	}
	return nil
}

var (
	issiSupported = ifc.Bits(0x360, 32)
	adapterVendor = ifc.Bits(0x148, 24)
	adapterBoard  = ifc.Bits(0x800, 128)
)

// queryISSI offers step 1 of the interface, in which an SRQ is an RMP.
func (*Firmware) queryISSI(r request) error {
	issiSupported.Set(r.out, 1<<1)
	return nil
}

func (*Firmware) queryAdapter(r request) error {
	const mellanoxOUI = 0x0002c9
	adapterVendor.Set(r.out, mellanoxOUI)
	copy(adapterBoard.Bytes(r.out), remote.BoardID)
	return nil
}
