//go:build linux && cgo

// What is particular to EFA in package sidebyside's pretended kernel. It answers as package plainefa does.
#include <rdma/efa-abi.h>
#include <rdma/ib_user_verbs.h>
#include <unistd.h>

#include "libefa.h"

struct sizes created;

// Older headers lack EFA_QUERY_DEVICE_CAPS_RDMA_WRITE.
enum { CAPS_RDMA_WRITE = 1 << 5 };

static uint64_t key(int page) { return (uint64_t)page * getpagesize(); }

static void get_context(struct efa_ibv_alloc_ucontext_resp *response)
{
	response->cmds_supp_udata_mask = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH;
	response->sub_cqs_per_cq = 1;
	response->inline_buf_size = response->min_sq_wr = 32;
	response->max_llq_size = 2048 * 64;
	response->max_tx_batch = MAX_BATCH;
}

static void query_device(struct ib_uverbs_ex_query_device_resp *response)
{
	response->response_length = sizeof(*response);
	response->base.max_qp = 256;
	response->base.max_sge_rd = 1;
	struct efa_ibv_ex_query_device_resp *limits = (void *)(response + 1);
	limits->max_sq_wr = 2048;
	limits->max_rq_wr = 1 << 15;
	limits->max_sq_sge = 2;
	limits->max_rq_sge = 3;
	limits->max_rdma_size = 1 << 30;
	limits->device_caps = EFA_QUERY_DEVICE_CAPS_RDMA_READ | CAPS_RDMA_WRITE | EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS;
}

static void create_cq(const struct ib_uverbs_create_cq *request, struct ib_uverbs_create_cq_resp *response)
{
	created.completions = response->cqe = request->cqe;
	const struct efa_ibv_create_cq *format = (const void *)(request + 1);
	created.completion = format->cq_entry_size;
	*(struct efa_ibv_create_cq_resp *)response->driver_data = (struct efa_ibv_create_cq_resp){
		.comp_mask = EFA_CREATE_CQ_RESP_DB_OFF,
		.q_mmap_key = key(PAGE_CQ),
		.q_mmap_size = created.completions * created.completion,
		.db_mmap_key = key(PAGE_CQ_BELL),
	};
}

static void create_qp(const struct ib_uverbs_create_qp *request, struct ib_uverbs_create_qp_resp *response)
{
	const struct efa_ibv_create_qp *rings = (const void *)request->driver_data;
	created.send_ring = rings->sq_ring_size;
	created.recv_ring = rings->rq_ring_size;
	*response = (struct ib_uverbs_create_qp_resp){.qpn = 1, .max_inline_data = request->max_inline_data};
	*(struct efa_ibv_create_qp_resp *)response->driver_data = (struct efa_ibv_create_qp_resp){
		.llq_desc_mmap_key = key(PAGE_SEND),
		.sq_db_mmap_key = key(PAGE_SEND_BELL),
		.rq_mmap_key = key(PAGE_RECV),
		.rq_db_mmap_key = key(PAGE_RECV_BELL),
		.rq_mmap_size = created.recv_ring,
	};
}

bool answer(uint32_t command, const void *request, void *response)
{
	switch (command) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		get_context((void *)((struct ib_uverbs_get_context_resp *)response)->driver_data);
		return true;
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		query_device(response);
		return true;
	case IB_USER_VERBS_CMD_CREATE_CQ:
		create_cq(request, response);
		return true;
	case IB_USER_VERBS_CMD_CREATE_QP:
		create_qp(request, response);
		return true;
	case IB_USER_VERBS_CMD_CREATE_AH:
		((struct efa_ibv_create_ah_resp *)((struct ib_uverbs_create_ah_resp *)response)->driver_data)->efa_address_handle = HANDLE;
		return true;
	}
	return false;
}
