package main

var headers = []string{
	"rdma/ib_user_verbs.h",
	"rdma/ib_user_ioctl_cmds.h",
	"rdma/ib_user_ioctl_verbs.h",
	"rdma/rdma_user_ioctl_cmds.h",
	"rdma/rdma_netlink.h",
	"rdma/rdma_user_cm.h",
	"rdma/rdma_user_rxe.h",
	"rdma/efa-abi.h",
	"rdma/siw-abi.h",
	"rdma/mlx5-abi.h",
	"rdma/mlx5_user_ioctl_cmds.h",
}

// structures are the C structs to generate. One that they contain but that
// is not listed becomes plain bytes.
var structures = []string{
	"ib_uverbs_ioctl_hdr", "ib_uverbs_attr",
	"ib_uverbs_async_event_desc", "ib_uverbs_comp_event_desc",
	"ib_uverbs_ex_query_device", "ib_uverbs_query_device_resp", "ib_uverbs_odp_caps",
	"ib_uverbs_cq_moderation_caps", "ib_uverbs_ex_query_device_resp",
	"ib_uverbs_query_port_resp", "ib_uverbs_query_port_resp_ex", "ib_uverbs_gid_entry",
	"ib_uverbs_alloc_pd", "ib_uverbs_alloc_pd_resp",
	"ib_uverbs_reg_mr", "ib_uverbs_reg_mr_resp", "ib_uverbs_rereg_mr", "ib_uverbs_rereg_mr_resp", "ib_uverbs_sge",
	"ib_uverbs_alloc_mw", "ib_uverbs_alloc_mw_resp",
	"ib_uverbs_create_comp_channel", "ib_uverbs_create_comp_channel_resp",
	"ib_uverbs_resize_cq", "ib_uverbs_resize_cq_resp", "ib_uverbs_req_notify_cq", "ib_uverbs_cmd_hdr",
	"ib_uverbs_destroy_cq_resp", "ib_uverbs_wc", "ib_uverbs_cq_moderation", "ib_uverbs_ex_modify_cq",
	"ib_uverbs_qp_cap", "ib_uverbs_qp_dest", "ib_uverbs_modify_qp",
	"ib_uverbs_query_qp", "ib_uverbs_query_qp_resp", "ib_uverbs_destroy_qp_resp",
	"ib_uverbs_send_wr", "ib_uverbs_post_send", "ib_uverbs_post_send_resp",
	"ib_uverbs_global_route", "ib_uverbs_ah_attr", "ib_uverbs_create_ah", "ib_uverbs_create_ah_resp",
	"ib_uverbs_attach_mcast",
	"ib_uverbs_open_xrcd", "ib_uverbs_open_xrcd_resp", "ib_uverbs_open_qp", "ib_uverbs_create_qp_resp",
	"ib_uverbs_flow_attr", "ib_uverbs_create_flow", "ib_uverbs_create_flow_resp", "ib_uverbs_flow_spec_hdr",
	"ib_uverbs_flow_eth_filter", "ib_uverbs_flow_ipv4_filter", "ib_uverbs_flow_ipv6_filter", "ib_uverbs_flow_tcp_udp_filter",
	"ib_uverbs_modify_srq", "ib_uverbs_query_srq", "ib_uverbs_query_srq_resp", "ib_uverbs_destroy_srq_resp",

	"ib_uverbs_qp_attr", "rdma_ucm_cmd_hdr", "rdma_ucm_create_id", "rdma_ucm_create_id_resp", "rdma_ucm_destroy_id",
	"rdma_ucm_migrate_id", "rdma_ucm_set_option", "rdma_ucm_bind_ip", "rdma_ucm_listen",
	"rdma_ucm_resolve_ip", "rdma_ucm_resolve_route", "rdma_ucm_query", "rdma_ucm_query_route_resp", "rdma_ucm_init_qp_attr",
	"rdma_ucm_conn_param", "rdma_ucm_ud_param", "rdma_ucm_ece", "rdma_ucm_connect", "rdma_ucm_accept", "rdma_ucm_reject",
	"rdma_ucm_disconnect", "rdma_ucm_join_mcast", "rdma_ucm_get_event", "rdma_ucm_event_resp",

	"mminfo", "rxe_queue_buf", "rxe_sge", "rxe_dma_info", "rxe_send_wr", "rxe_send_wqe", "rxe_recv_wqe",
	"rxe_create_ah_resp", "rxe_create_cq_resp", "rxe_resize_cq_resp", "rxe_create_qp_resp",
	"rxe_create_srq_resp", "rxe_modify_srq_cmd",

	"siw_uresp_alloc_ctx", "siw_ureq_reg_mr", "siw_uresp_reg_mr", "siw_uresp_create_cq", "siw_uresp_create_qp", "siw_uresp_create_srq",
	"siw_sge", "siw_sqe", "siw_rqe", "siw_cqe", "siw_cq_ctrl",

	"efa_ibv_alloc_ucontext_cmd", "efa_ibv_alloc_ucontext_resp", "efa_ibv_ex_query_device_resp",
	"efa_ibv_create_cq", "efa_ibv_create_cq_resp", "efa_ibv_create_qp", "efa_ibv_create_qp_resp", "efa_ibv_create_ah_resp",

	"mlx5_ib_alloc_ucontext_req_v2", "mlx5_ib_alloc_ucontext_resp", "mlx5_ib_alloc_pd_resp",
	"mlx5_ib_create_cq", "mlx5_ib_create_cq_resp", "mlx5_ib_resize_cq",
	"mlx5_ib_create_qp", "mlx5_ib_create_qp_resp", "mlx5_ib_modify_qp", "mlx5_ib_modify_qp_resp",
	"mlx5_ib_create_srq", "mlx5_ib_create_srq_resp",
	"mlx5_ib_create_ah_resp", "mlx5_ib_alloc_mw", "mlx5_ib_clock_info",
}

// enumerators are the prefixes of the enum values to generate.
var enumerators = []string{
	"UVERBS_OBJECT_", "UVERBS_METHOD_", "UVERBS_ATTR_",
	"IB_USER_VERBS_", "IB_UVERBS_", "IB_FLUSH_",
	"RDMA_DRIVER_", "RDMA_NL_", "RDMA_NLDEV_",
	"RDMA_USER_CM_CMD_", "RDMA_PS_", "RDMA_OPTION_I", "RDMA_USER_CM_QUERY_PATH", "RDMA_MC_JOIN_FLAG_",
	"SIW_OP_", "SIW_WQE_", "SIW_WC_", "SIW_NOTIFY_",
	"EFA_ALLOC_UCONTEXT_", "EFA_CREATE_CQ_", "EFA_QP_DRIVER_", "EFA_QUERY_DEVICE_CAPS_",
	"MLX5_LIB_CAP_", "MLX5_QP_FLAG_", "MLX5_USER_CMDS_", "MLX5_USER_INLINE_MODE_", "MLX5_IB_ALLOC_UCONTEXT_RESP_",
	"MLX5_IB_CREATE_CQ_", "MLX5_IB_ATTR_CREATE_CQ_", "MLX5_IB_MMAP_", "MLX5_IB_CLOCK_INFO_",
	"MLX5_IB_OBJECT_UAR", "MLX5_IB_METHOD_UAR_", "MLX5_IB_ATTR_UAR_", "MLX5_IB_UAPI_UAR_",
	"MLX5_IB_OBJECT_DEVX", "MLX5_IB_METHOD_DEVX_OTHER", "MLX5_IB_ATTR_DEVX_OTHER_",
}

// macros are the #defines to generate.
var macros = []string{
	"RDMA_VERBS_IOCTL", "IB_USER_VERBS_CMD_FLAG_EXTENDED", "MLX5_IB_UVERBS_ABI_VERSION", "EFA_UVERBS_ABI_VERSION",
	"SIW_ABI_VERSION", "SIW_MAX_SGE",
}

// initialisms are the parts of C names that Go spells in capitals.
var initialisms = []string{
	"ah", "av", "cq", "cqe", "cqn", "db", "dgid", "dlid", "dma", "ece", "efa", "fd", "gid", "grh", "guid", "id",
	"hca", "iova", "ip", "mac", "lid", "llq", "lmc", "mi", "mlid", "mr", "mtu", "mw", "odp", "pd", "ps", "psn", "qp", "qpn", "rdma", "rnr",
	"rq", "rqe", "sge", "sgid", "siw", "sl", "slid", "sm", "sq", "sqe", "srq", "tcp", "uar", "ucm", "ud", "udp", "uid", "va", "wc", "wqe", "wr", "xrc", "xrcd",
}

// targets are Go's Linux architectures with clang's name for each. Clang 14
// has no LoongArch, whose layout rules are those of riscv64.
var targets = map[string]string{
	"386": "i386-linux-gnu", "amd64": "x86_64-linux-gnu",
	"arm": "arm-linux-gnueabihf", "arm64": "aarch64-linux-gnu",
	"mips": "mips-linux-gnu", "mipsle": "mipsel-linux-gnu",
	"mips64": "mips64-linux-gnuabi64", "mips64le": "mips64el-linux-gnuabi64",
	"ppc64": "powerpc64-linux-gnu", "ppc64le": "powerpc64le-linux-gnu",
	"riscv64": "riscv64-linux-gnu", "s390x": "s390x-linux-gnu",
}
