//go:build linux && cgo

#include <pthread.h>

#include "libmlx5.h"

// With one operation alone, an entry is as short as ours.
static const struct {
	enum ibv_qp_type type;
	enum ibv_wr_opcode opcode;
	enum ibv_qp_create_send_ops_flags flag;
} operations[] = {
	[WORK_WRITE] = {IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
	[WORK_INLINE] = {IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
	[WORK_RECV] = {IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
	[WORK_DATAGRAM] = {IBV_QPT_UD, IBV_WR_SEND, IBV_QP_EX_WITH_SEND},
	[WORK_SHARED_RECV] = {IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
	[WORK_FETCH_ADD] = {IBV_QPT_RC, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD},
	[WORK_XRC] = {IBV_QPT_XRC_SEND, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
	[WORK_DC] = {IBV_QPT_DRIVER, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
};

static void build_batch(struct rig *r)
{
	r->sge = (struct ibv_sge){.addr = (uintptr_t)r->message, .length = r->work == WORK_FETCH_ADD ? WORD : MESSAGE, .lkey = LOCAL_KEY};
	struct ibv_send_wr send = {
		.opcode = operations[r->work].opcode,
		.send_flags = IBV_SEND_SIGNALED | (r->work == WORK_INLINE ? IBV_SEND_INLINE : 0),
		.sg_list = &r->sge,
		.num_sge = 1,
		.qp_type.xrc.remote_srqn = REMOTE_SRQ,
	};
	if (r->work == WORK_DATAGRAM)
		send.wr.ud = (typeof(send.wr.ud)){.ah = r->ah, .remote_qpn = REMOTE_QP, .remote_qkey = REMOTE_QKEY};
	else if (r->work == WORK_FETCH_ADD)
		send.wr.atomic = (typeof(send.wr.atomic)){.remote_addr = REMOTE_ADDR, .rkey = REMOTE_KEY, .compare_add = ADDEND};
	else
		send.wr.rdma = (typeof(send.wr.rdma)){.remote_addr = REMOTE_ADDR, .rkey = REMOTE_KEY};
	for (int i = 0; i < r->batch; i++) {
		bool last = i == r->batch - 1;
		r->recvs[i] = (struct ibv_recv_wr){.next = last ? NULL : &r->recvs[i + 1], .sg_list = &r->sge, .num_sge = 1};
		r->sends[i] = send;
		r->sends[i].next = last ? NULL : &r->sends[i + 1];
	}
}

const char *rig_open(struct rig *r)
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
	struct ibv_cq_init_attr_ex config = {
		.cqe = DEPTH,
		.wc_flags = r->timestamps ? IBV_WC_EX_WITH_COMPLETION_TIMESTAMP : 0,
		// This spares ibv_start_poll even the check that MLX5_SINGLE_THREADED leaves.
		.flags = r->single_owner ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
	};
	if (!(r->cqx = ibv_create_cq_ex(r->context, &config)))
		return "ibv_create_cq_ex";
	r->cq = ibv_cq_ex_to_cq(r->cqx);
	bool addressed = r->work == WORK_DATAGRAM || r->work == WORK_DC;
	if (addressed && !(r->ah = ibv_create_ah(r->pd, &(struct ibv_ah_attr){.dlid = REMOTE_LID, .port_num = 1})))
		return "ibv_create_ah";
	if (r->work == WORK_SHARED_RECV && !(r->srq = ibv_create_srq(r->pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}})))
		return "ibv_create_srq";
	build_batch(r);
	struct mlx5dv_obj raw = {.cq = {r->cq, &r->raw_cq}, .srq = {r->srq, &r->raw_srq}};
	return mlx5dv_init_obj(&raw, MLX5DV_OBJ_CQ | (r->srq ? MLX5DV_OBJ_SRQ : 0)) ? "mlx5dv_init_obj" : NULL;
}

const char *rig_add_qp(struct rig *r, struct ibv_qp_cap sizes)
{
	struct ibv_qp_init_attr_ex config = {
		.qp_context = r->qp,
		.qp_type = operations[r->work].type,
		.pd = r->pd,
		.send_cq = r->cq,
		.recv_cq = r->cq,
		.srq = r->srq,
		.cap = sizes,
		.send_ops_flags = operations[r->work].flag,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	struct mlx5dv_qp_init_attr initiator = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};
	struct ibv_qp *qp = r->work == WORK_DC ? mlx5dv_create_qp(r->context, &config, &initiator) : ibv_create_qp_ex(r->context, &config);
	if (!qp)
		return "ibv_create_qp_ex";
	r->qp = qp;
	r->qpx = ibv_qp_to_qp_ex(qp);
	r->index = created_index;
	for (struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT}; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE))
			return "ibv_modify_qp";
	return mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &r->raw_qp}}, MLX5DV_OBJ_QP) ? "mlx5dv_init_obj" : NULL;
}

void rig_close(struct rig *r)
{
	for (struct ibv_qp *qp; (qp = r->qp);) {
		r->qp = qp->qp_context;
		ibv_destroy_qp(qp);
	}
	if (r->ah)
		ibv_destroy_ah(r->ah);
	if (r->srq)
		ibv_destroy_srq(r->srq);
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

// now is package sidebyside's.
int64_t now(void);

int64_t time_post(struct rig *r)
{
	struct ibv_qp *qp = r->qp;
	struct ibv_srq *srq = r->srq;
	int batch = r->batch;
	int64_t start = now();
	if (r->work == WORK_RECV) {
		for (int n = 0; n < DEPTH; n += batch)
			if (ibv_post_recv(qp, r->recvs, &r->bad_recv))
				return -1;
	} else if (r->work == WORK_SHARED_RECV) {
		for (int n = 0; n < DEPTH; n += batch)
			if (ibv_post_srq_recv(srq, r->recvs, &r->bad_recv))
				return -1;
	} else {
		for (int n = 0; n < DEPTH; n += batch)
			if (ibv_post_send(qp, r->sends, &r->bad_send))
				return -1;
	}
	return now() - start;
}

// The compiler makes one loop of this for each kind of work.
static inline __attribute__((always_inline)) int64_t time_wr_loop(struct rig *r, enum work work)
{
	struct ibv_qp_ex *qp = r->qpx;
	struct mlx5dv_qp_ex *dv = mlx5dv_qp_ex_from_ibv_qp_ex(qp);
	int batch = r->batch;
	uint64_t first_id = r->first_id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		ibv_wr_start(qp);
		for (int i = 0; i < batch; i++) {
			qp->wr_id = first_id + i;
			if (work == WORK_DATAGRAM) {
				ibv_wr_send(qp);
				ibv_wr_set_ud_addr(qp, r->ah, REMOTE_QP, REMOTE_QKEY);
			} else if (work == WORK_FETCH_ADD) {
				ibv_wr_atomic_fetch_add(qp, REMOTE_KEY, REMOTE_ADDR, ADDEND);
			} else {
				ibv_wr_rdma_write(qp, REMOTE_KEY, REMOTE_ADDR);
			}
			if (work == WORK_XRC)
				ibv_wr_set_xrc_srqn(qp, REMOTE_SRQ);
			if (work == WORK_DC)
				mlx5dv_wr_set_dc_addr(dv, r->ah, REMOTE_QP, REMOTE_DC_KEY);
			if (work == WORK_INLINE)
				ibv_wr_set_inline_data(qp, r->message, MESSAGE);
			else
				ibv_wr_set_sge(qp, LOCAL_KEY, (uintptr_t)r->message, work == WORK_FETCH_ADD ? WORD : MESSAGE);
		}
		if (ibv_wr_complete(qp))
			return -1;
	}
	return now() - start;
}

int64_t time_wr(struct rig *r)
{
	switch (r->work) {
	case WORK_INLINE:
		return time_wr_loop(r, WORK_INLINE);
	case WORK_DATAGRAM:
		return time_wr_loop(r, WORK_DATAGRAM);
	case WORK_FETCH_ADD:
		return time_wr_loop(r, WORK_FETCH_ADD);
	case WORK_XRC:
		return time_wr_loop(r, WORK_XRC);
	case WORK_DC:
		return time_wr_loop(r, WORK_DC);
	default:
		return time_wr_loop(r, WORK_WRITE);
	}
}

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

static inline __attribute__((always_inline)) int64_t time_start_poll_loop(struct rig *r, bool timestamps)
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
		while (cq->status == IBV_WC_SUCCESS && cq->wr_id == first_id + good &&
		       (!timestamps || ibv_wc_read_completion_ts(cq) == TIMESTAMP) && ++good < batch && !ibv_next_poll(cq))
			;
		ibv_end_poll(cq);
		if (good != batch)
			return -1;
	}
	return now() - start;
}

int64_t time_start_poll(struct rig *r) { return r->timestamps ? time_start_poll_loop(r, true) : time_start_poll_loop(r, false); }

int64_t time_burst(struct rig *r)
{
	struct ibv_cq *cq = r->cq;
	int batch = r->batch;
	int64_t start = now();
	for (int n = 0; n < BURST; n += batch)
		if (ibv_poll_cq(cq, batch, &r->wcs[n]) != batch)
			return -1;
	return now() - start;
}

int64_t time_spinlock(void)
{
	pthread_spinlock_t lock;
	pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE);
	int64_t start = now();
	for (int n = 0; n < DEPTH; n++) {
		pthread_spin_lock(&lock);
		pthread_spin_unlock(&lock);
	}
	return now() - start;
}
