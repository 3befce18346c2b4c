// Does a job for each line of its input, and answers with an empty line. It mirrors
// ../count/work.go.
#include <err.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH = 32, OPERATIONS = 2 * DEPTH, SLOT_SIZE = 2048, QKEY = 0x1234, GRH = 40 };
enum { REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

#define check(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

struct job {
	bool datagrams, shared, inlined, signal_all;
	enum ibv_wr_opcode op;
	int size, batch;
};

struct end {
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	char slots[DEPTH][SLOT_SIZE];
};

static struct ibv_pd *pd;
static struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64};

static struct end *new_end(const struct job *j)
{
	struct end *e = calloc(1, sizeof *e);
	check(e);
	check(e->mr = ibv_reg_mr(pd, e->slots, j->batch * SLOT_SIZE, IBV_ACCESS_LOCAL_WRITE | REMOTE));
	check(e->cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0));
	if (j->shared)
		check(e->srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = DEPTH, .max_sge = 1}}));
	struct ibv_qp_init_attr config = {
		.qp_type = j->datagrams ? IBV_QPT_UD : IBV_QPT_RC,
		.send_cq = e->cq,
		.recv_cq = e->cq,
		.srq = e->srq,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1,
			.max_inline_data = j->inlined ? j->size : 0},
		// Only with this does libmlx5 scatter what a read or an atomic fetches to the CQE.
		.sq_sig_all = j->signal_all,
	};
	check(e->qp = ibv_create_qp(pd, &config));
	return e;
}

static void close_end(struct end *e)
{
	check(!ibv_destroy_qp(e->qp));
	check(!e->srq || !ibv_destroy_srq(e->srq));
	check(!ibv_destroy_cq(e->cq));
	check(!ibv_dereg_mr(e->mr));
	free(e);
}

static void connect_to(const struct job *j, struct end *e, struct end *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = REMOTE, .path_mtu = IBV_MTU_1024, .ah_attr = path,
		.dest_qp_num = peer->qp->qp_num, .max_rd_atomic = 16, .max_dest_rd_atomic = 16,
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	const struct { int state, both, ud, rc; } steps[] = {
		{IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX, IBV_QP_QKEY, IBV_QP_ACCESS_FLAGS},
		{IBV_QPS_RTR, 0, 0,
		 IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
		{IBV_QPS_RTS, IBV_QP_SQ_PSN, 0, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC},
	};
	for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
		attr.qp_state = steps[i].state;
		check(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | steps[i].both | (j->datagrams ? steps[i].ud : steps[i].rc)));
	}
}

static void receive(struct end *e, int i)
{
	struct ibv_sge sge = {(uintptr_t)e->slots[i], SLOT_SIZE, e->mr->lkey};
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
	check(!(e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad)));
}

static void await(struct end *e, int n)
{
	while (n > 0) {
		struct ibv_wc wc;
		int got = ibv_poll_cq(e->cq, 1, &wc);
		check(got == 0 || (got == 1 && wc.status == IBV_WC_SUCCESS));
		n -= got;
	}
}

// Posts one batch, in which each request moves the payload, and checks that it arrived.
static void exchange(const struct job *j, struct end *a, struct end *b, struct ibv_ah *ah, const char *payload)
{
	bool sends = j->op == IBV_WR_SEND, pushes = sends || j->op == IBV_WR_RDMA_WRITE;
	struct end *source = pushes ? a : b, *sink = pushes ? b : a;
	struct ibv_sge sges[DEPTH];
	struct ibv_send_wr wrs[DEPTH], *bad;
	int signalled = 0;
	for (int i = 0; i < j->batch; i++) {
		bool last = i == j->batch - 1;
		struct ibv_send_wr *wr = &wrs[i];
		memcpy(source->slots[i], payload, j->size);
		sges[i] = (struct ibv_sge){(uintptr_t)a->slots[i], j->size, a->mr->lkey};
		*wr = (struct ibv_send_wr){
			.opcode = j->op, .sg_list = &sges[i], .num_sge = 1, .next = last ? NULL : wr + 1,
			.send_flags = j->inlined ? IBV_SEND_INLINE : 0,
		};
		if (sends) {
			receive(b, i);
			wr->wr.ud = (typeof(wr->wr.ud)){ah, b->qp->qp_num, QKEY};
		} else if (j->op == IBV_WR_RDMA_WRITE || j->op == IBV_WR_RDMA_READ) {
			wr->wr.rdma = (typeof(wr->wr.rdma)){(uintptr_t)b->slots[i], b->mr->rkey};
		} else {
			wr->wr.atomic = (typeof(wr->wr.atomic)){.remote_addr = (uintptr_t)b->slots[i], .rkey = b->mr->rkey};
		}
		if (j->op == IBV_WR_ATOMIC_CMP_AND_SWP)
			memcpy(&wr->wr.atomic.compare_add, payload, sizeof(uint64_t));
		if (j->signal_all || last) {
			wr->send_flags |= IBV_SEND_SIGNALED;
			signalled++;
		}
	}
	check(!ibv_post_send(a->qp, wrs, &bad));
	await(a, signalled);
	if (sends)
		await(b, j->batch);
	for (int i = 0; i < j->batch; i++)
		check(!memcmp(sink->slots[i] + (j->datagrams ? GRH : 0), payload, j->size));
}

static void work(const struct job *j)
{
	struct end *a = new_end(j), *b = new_end(j);
	struct ibv_ah *ah = NULL;
	connect_to(j, a, b);
	connect_to(j, b, a);
	if (j->datagrams)
		check(ah = ibv_create_ah(pd, &path));
	for (int round = 0; round < OPERATIONS / j->batch; round++) {
		char payload[SLOT_SIZE];
		exchange(j, a, b, ah, memset(payload, round + 1, j->size));
	}
	close_end(a);
	close_end(b);
	check(!ah || !ibv_destroy_ah(ah));
}

static enum ibv_wr_opcode opcode(const char *name)
{
	static const char *const names[] = {
		[IBV_WR_SEND] = "SEND", [IBV_WR_RDMA_WRITE] = "WRITE", [IBV_WR_RDMA_READ] = "READ",
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = "FETCH_ADD", [IBV_WR_ATOMIC_CMP_AND_SWP] = "CMP_SWAP",
	};
	for (size_t op = 0; op < sizeof names / sizeof *names; op++)
		if (names[op] && !strcmp(names[op], name))
			return op;
	errx(2, "no operation named %s", name);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	check(devices && devices[0]);
	check(context = ibv_open_device(devices[0]));
	check(pd = ibv_alloc_pd(context));
	for (struct ibv_global_route *grh = &path.grh;; grh->sgid_index++) {
		check(!ibv_query_gid(context, 1, grh->sgid_index, &grh->dgid));
		if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&grh->dgid))
			break;
	}
	struct job j;
	char queues[16], op[16], inlined[16], signal_all[16];
	while (scanf("%15s %15s %d %15s %d %15s", queues, op, &j.size, inlined, &j.batch, signal_all) == 6) {
		j.datagrams = !strcmp(queues, "UD");
		j.shared = !strcmp(queues, "SRQ");
		j.op = opcode(op);
		j.inlined = !strcmp(inlined, "true");
		j.signal_all = !strcmp(signal_all, "true");
		work(&j);
		check(puts("") >= 0 && !fflush(stdout));
	}
}
