//go:build linux && cgo

// What is particular to mlx5 in package sidebyside's pretended kernel.
#include <rdma/mlx5-abi.h>

#include "libmlx5.h"

uint32_t created_index;

// libmlx5 takes no lock on the last four registers.
enum { REGISTERS = 16, OWN_REGISTER = 24 };

static void get_context(struct ib_uverbs_get_context_resp *response)
{
	struct mlx5_ib_alloc_ucontext_resp *limits = (void *)response->driver_data;
	limits->qp_tab_size = 1 << 18;
	limits->max_send_wqebb = limits->max_recv_wr = limits->max_srq_recv_wr = 1 << 15;
	limits->max_sq_desc_sz = 1024;
	limits->max_rq_desc_sz = limits->bf_reg_size = 512;
	limits->tot_bfregs = REGISTERS;
	limits->cache_line_size = 64;
	limits->num_ports = limits->cqe_version = 1;
}

static void create_qp(const struct ib_uverbs_create_qp *request, struct ib_uverbs_create_qp_resp *response)
{
	created_index = ((const struct mlx5_ib_create_qp *)request->driver_data)->uidx;
	static uint32_t last;
	response->qpn = ++last;
	((struct mlx5_ib_create_qp_resp *)response->driver_data)->bfreg_index = OWN_REGISTER;
}

bool answer(uint32_t command, const void *request, void *response)
{
	switch (command) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		get_context(response);
		return true;
	case IB_USER_VERBS_CMD_QUERY_DEVICE:
		((struct ib_uverbs_query_device_resp *)response)->atomic_cap = IBV_ATOMIC_HCA;
		return true;
	case IB_USER_VERBS_CMD_CREATE_CQ:
		((struct ib_uverbs_create_cq_resp *)response)->cqe = ((const struct ib_uverbs_create_cq *)request)->cqe;
		return true;
	// Only a CQ with timestamps needs an extended command.
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ:
		((struct ib_uverbs_ex_create_cq_resp *)response)->base.cqe = ((const struct ib_uverbs_ex_create_cq *)request)->cqe;
		return true;
	case IB_USER_VERBS_CMD_CREATE_QP:
		create_qp(request, response);
		return true;
	}
	return false;
}
