//go:build linux && cgo

#include <time.h>

#include "libmlx5.h"

static const char *create_queues(struct rig *r)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	if (!devices)
		return "ibv_get_device_list";
	r->context = devices[0] ? ibv_open_device(devices[0]) : NULL;
	ibv_free_device_list(devices);
	if (!r->context)
		return "ibv_open_device";
	if (!(r->pd = ibv_alloc_pd(r->context)))
		return "ibv_alloc_pd";
	if (!(r->cqx = ibv_create_cq_ex(r->context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH})))
		return "ibv_create_cq_ex";
	r->cq = ibv_cq_ex_to_cq(r->cqx);
	struct ibv_qp_init_attr_ex config = {
		.qp_type = IBV_QPT_RC,
		.pd = r->pd,
		.send_cq = r->cq,
		.recv_cq = r->cq,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = MESSAGE},
		// With writes alone, an entry is one block, as ours is.
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	if (!(r->qp = ibv_create_qp_ex(r->context, &config)))
		return "ibv_create_qp_ex";
	r->qpx = ibv_qp_to_qp_ex(r->qp);
	r->index = created_index;
	for (struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT}; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(r->qp, &attr, IBV_QP_STATE))
			return "ibv_modify_qp";
	struct mlx5dv_obj raw = {.qp = {r->qp, &r->raw_qp}, .cq = {r->cq, &r->raw_cq}};
	return mlx5dv_init_obj(&raw, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) ? "mlx5dv_init_obj" : NULL;
}

const char *rig_open(struct rig *r, enum work work, int batch)
{
	r->work = work;
	r->batch = batch;
	r->sge = (struct ibv_sge){.addr = (uintptr_t)r->message, .length = MESSAGE, .lkey = LOCAL_KEY};
	for (int i = 0; i < batch; i++) {
		bool last = i == batch - 1;
		r->recvs[i] = (struct ibv_recv_wr){.next = last ? NULL : &r->recvs[i + 1], .sg_list = &r->sge, .num_sge = 1};
		r->sends[i] = (struct ibv_send_wr){
			.next = last ? NULL : &r->sends[i + 1],
			.opcode = IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED | (work == WORK_INLINE ? IBV_SEND_INLINE : 0),
			.sg_list = &r->sge,
			.num_sge = 1,
			.wr.rdma = {.remote_addr = REMOTE_ADDR, .rkey = REMOTE_KEY},
		};
	}
	return create_queues(r);
}

void rig_close(struct rig *r)
{
	if (r->qp)
		ibv_destroy_qp(r->qp);
	if (r->cq)
		ibv_destroy_cq(r->cq);
	if (r->pd)
		ibv_dealloc_pd(r->pd);
	if (r->context)
		ibv_close_device(r->context);
}

void rig_number(struct rig *r, uint64_t first_id)
{
	r->first_id = first_id;
	for (int i = 0; i < r->batch; i++)
		r->sends[i].wr_id = r->recvs[i].wr_id = first_id + i;
}

static int64_t now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

int64_t time_nothing(void)
{
	int64_t start = now();
	return now() - start;
}

int64_t time_post(struct rig *r)
{
	struct ibv_qp *qp = r->qp;
	int batch = r->batch;
	int64_t start = now();
	if (r->work == WORK_RECV) {
		for (int n = 0; n < DEPTH; n += batch)
			if (ibv_post_recv(qp, r->recvs, &r->bad_recv))
				return -1;
	} else {
		for (int n = 0; n < DEPTH; n += batch)
			if (ibv_post_send(qp, r->sends, &r->bad_send))
				return -1;
	}
	return now() - start;
}

// The compiler makes one loop of this for each value of inlined.
static inline __attribute__((always_inline)) int64_t time_wr_loop(struct rig *r, bool inlined)
{
	struct ibv_qp_ex *qp = r->qpx;
	int batch = r->batch;
	uint64_t first_id = r->first_id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		ibv_wr_start(qp);
		for (int i = 0; i < batch; i++) {
			qp->wr_id = first_id + i;
			ibv_wr_rdma_write(qp, REMOTE_KEY, REMOTE_ADDR);
			if (inlined)
				ibv_wr_set_inline_data(qp, r->message, MESSAGE);
			else
				ibv_wr_set_sge(qp, LOCAL_KEY, (uintptr_t)r->message, MESSAGE);
		}
		if (ibv_wr_complete(qp))
			return -1;
	}
	return now() - start;
}

int64_t time_wr(struct rig *r) { return r->work == WORK_INLINE ? time_wr_loop(r, true) : time_wr_loop(r, false); }

int64_t time_poll(struct rig *r)
{
	struct ibv_cq *cq = r->cq;
	int batch = r->batch;
	uint64_t first_id = r->first_id;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		if (ibv_poll_cq(cq, batch, r->wcs) != batch)
			return -1;
		for (int i = 0; i < batch; i++)
			if (r->wcs[i].status != IBV_WC_SUCCESS || r->wcs[i].wr_id != first_id + i)
				return -1;
	}
	return now() - start;
}

int64_t time_start_poll(struct rig *r)
{
	struct ibv_cq_ex *cq = r->cqx;
	struct ibv_poll_cq_attr attr = {0};
	int batch = r->batch;
	uint64_t first_id = r->first_id;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		if (ibv_start_poll(cq, &attr))
			return -1;
		int good = 0;
		while (cq->status == IBV_WC_SUCCESS && cq->wr_id == first_id + good && ++good < batch && !ibv_next_poll(cq))
			;
		ibv_end_poll(cq);
		if (good != batch)
			return -1;
	}
	return now() - start;
}
