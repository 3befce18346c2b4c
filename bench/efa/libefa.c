//go:build linux && cgo

#include <errno.h>

#include "libefa.h"

static void build_batch(struct rig *r)
{
	r->sge = (struct ibv_sge){.addr = (uintptr_t)r->message, .length = MESSAGE, .lkey = LOCAL_KEY};
	for (int i = 0; i < r->batch; i++) {
		bool last = i == r->batch - 1;
		r->recvs[i] = (struct ibv_recv_wr){.next = last ? NULL : &r->recvs[i + 1], .sg_list = &r->sge, .num_sge = 1};
		r->sends[i] = (struct ibv_send_wr){
			.next = last ? NULL : &r->sends[i + 1],
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (r->work == WORK_INLINE ? IBV_SEND_INLINE : 0),
			.sg_list = &r->sge,
			.num_sge = 1,
			.wr.ud = {.ah = r->ah, .remote_qpn = REMOTE_QP, .remote_qkey = REMOTE_QKEY},
		};
	}
}

// open_cq gives a single owner a thread domain, whose queues take no locks, if the release has those.
static const char *open_cq(struct rig *r)
{
	struct ibv_cq_init_attr_ex config = {.cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN};
	if (r->single_owner && !(r->td = ibv_alloc_td(r->context, &(struct ibv_td_init_attr){0})) && errno != EOPNOTSUPP)
		return "ibv_alloc_td";
	if (r->td) {
		if (!(r->parent = ibv_alloc_parent_domain(r->context, &(struct ibv_parent_domain_init_attr){.pd = r->pd, .td = r->td})))
			return "ibv_alloc_parent_domain";
		config.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD;
		config.parent_domain = r->parent;
	}
	return (r->cq = ibv_create_cq_ex(r->context, &config)) ? NULL : "ibv_create_cq_ex";
}

static const char *open_qp(struct rig *r)
{
	struct ibv_qp_init_attr_ex config = {
		.qp_type = r->work == WORK_UD ? IBV_QPT_UD : IBV_QPT_DRIVER,
		.pd = r->parent ? r->parent : r->pd,
		.send_cq = ibv_cq_ex_to_cq(r->cq),
		.recv_cq = ibv_cq_ex_to_cq(r->cq),
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = MESSAGE},
		.send_ops_flags = r->work == WORK_READ ? IBV_QP_EX_WITH_RDMA_READ : r->work == WORK_WRITE ? IBV_QP_EX_WITH_RDMA_WRITE : IBV_QP_EX_WITH_SEND,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
	r->qp = r->work == WORK_UD ? ibv_create_qp_ex(r->context, &config) : efadv_create_qp_ex(r->context, &config, &srd, sizeof(srd));
	if (!r->qp)
		return "ibv_create_qp_ex";
	for (struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT}; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(r->qp, &attr, IBV_QP_STATE))
			return "ibv_modify_qp";
	return NULL;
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
	if (!(r->ah = ibv_create_ah(r->pd, &(struct ibv_ah_attr){.is_global = 1, .port_num = 1})))
		return "ibv_create_ah";
	build_batch(r);
	const char *failed = open_cq(r);
	return failed ? failed : open_qp(r);
}

void rig_close(struct rig *r)
{
	if (r->qp)
		ibv_destroy_qp(r->qp);
	if (r->cq)
		ibv_destroy_cq(ibv_cq_ex_to_cq(r->cq));
	if (r->ah)
		ibv_destroy_ah(r->ah);
	if (r->parent)
		ibv_dealloc_pd(r->parent);
	if (r->td)
		ibv_dealloc_td(r->td);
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

// The compiler makes one loop of each of these for each kind of work.
#define SPECIALIZED static inline __attribute__((always_inline))

SPECIALIZED int64_t time_wr_loop(struct rig *r, enum work work)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(r->qp);
	struct ibv_ah *ah = r->ah;
	int batch = r->batch;
	uint64_t first_id = r->first_id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		ibv_wr_start(qp);
		for (int i = 0; i < batch; i++) {
			qp->wr_id = first_id + i;
			if (work == WORK_READ)
				ibv_wr_rdma_read(qp, REMOTE_KEY, REMOTE_ADDR);
			else if (work == WORK_WRITE)
				ibv_wr_rdma_write(qp, REMOTE_KEY, REMOTE_ADDR);
			else
				ibv_wr_send(qp);
			if (work == WORK_INLINE)
				ibv_wr_set_inline_data(qp, r->message, MESSAGE);
			else
				ibv_wr_set_sge(qp, LOCAL_KEY, (uintptr_t)r->message, MESSAGE);
			ibv_wr_set_ud_addr(qp, ah, REMOTE_QP, REMOTE_QKEY);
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
	case WORK_READ:
		return time_wr_loop(r, WORK_READ);
	case WORK_WRITE:
		return time_wr_loop(r, WORK_WRITE);
	default:
		return time_wr_loop(r, WORK_SEND);
	}
}

SPECIALIZED int64_t time_poll_loop(struct rig *r, bool receives)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(r->cq);
	struct ibv_wc *wcs = r->wcs;
	int batch = r->batch, shuffle = SHUFFLE % batch;
	uint64_t first_id = r->first_id;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		if (ibv_poll_cq(cq, batch, wcs) != batch)
			return -1;
		for (int i = 0; i < batch; i++)
			if (wcs[i].status != IBV_WC_SUCCESS || wcs[i].wr_id != first_id + (i ^ shuffle) || (receives && wcs[i].byte_len != MESSAGE))
				return -1;
	}
	return now() - start;
}

int64_t time_poll(struct rig *r) { return r->work == WORK_RECV ? time_poll_loop(r, true) : time_poll_loop(r, false); }

SPECIALIZED int64_t time_start_poll_loop(struct rig *r, bool receives)
{
	struct ibv_cq_ex *cq = r->cq;
	struct ibv_poll_cq_attr attr = {0};
	int batch = r->batch, shuffle = SHUFFLE % batch;
	uint64_t first_id = r->first_id;
	int64_t start = now();
	for (int n = 0; n < DEPTH; n += batch) {
		if (ibv_start_poll(cq, &attr))
			return -1;
		int good = 0;
		while (cq->status == IBV_WC_SUCCESS && cq->wr_id == first_id + (good ^ shuffle) &&
		       (!receives || ibv_wc_read_byte_len(cq) == MESSAGE) && ++good < batch && !ibv_next_poll(cq))
			;
		ibv_end_poll(cq);
		if (good != batch)
			return -1;
	}
	return now() - start;
}

int64_t time_start_poll(struct rig *r) { return r->work == WORK_RECV ? time_start_poll_loop(r, true) : time_start_poll_loop(r, false); }
