/* Error completions and events of the ConnectX model, as libmlx5 reports them. */
#include "model_common.h"

static void fails_locally(struct request r, enum ibv_wc_status status)
{
	post(&a, r);
	EXPECT(&a, status);
	EQUAL(state_of(&a), IBV_QPS_ERR);
	EQUAL(state_of(&b), IBV_QPS_RTS);
	EQUAL(b.buf[0], 0);
}

static void local_key(void)
{
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_RDMA_WRITE, 64);
	r.sge.lkey ^= 1;
	fails_locally(r, IBV_WC_LOC_PROT_ERR);
}

static void local_bounds(void)
{
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_RDMA_WRITE, 64);
	r.sge.addr += SIZE - 63;
	fails_locally(r, IBV_WC_LOC_PROT_ERR);
}

static void local_domain(void)
{
	pair(IBV_QPT_RC);
	a.mr = region(ibv_alloc_pd(ctx), a.buf, ALL);
	fails_locally(request(IBV_WR_RDMA_WRITE, 64), IBV_WC_LOC_PROT_ERR);
}

static void local_access(void)
{
	pair(IBV_QPT_RC);
	a.mr = region(pd, a.buf, 0);
	fails_locally(request(IBV_WR_RDMA_READ, 64), IBV_WC_LOC_PROT_ERR);
}

static void fails_remotely(struct request r, enum ibv_wc_status status, enum ibv_event_type event)
{
	receive(&b, 7);
	post(&a, r);
	EXPECT(&a, status);
	EQUAL(EXPECT(&b, IBV_WC_WR_FLUSH_ERR).wr_id, 7);
	EVENT(event, qp, b.qp);
	EQUAL(state_of(&a), IBV_QPS_ERR);
	EQUAL(state_of(&b), IBV_QPS_ERR);
	EQUAL(b.buf[0] | b.buf[SIZE - 1], 0);
}

static void denied(struct request r) { fails_remotely(r, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR); }

static void invalid(struct request r) { fails_remotely(r, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR); }

static void remote_key(void)
{
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_RDMA_WRITE, 64);
	r.wr.wr.rdma.rkey ^= 1;
	denied(r);
}

static void remote_key_deregistered(void)
{
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_RDMA_WRITE, 64);
	struct ibv_mr *gone = region(pd, b.buf, ALL);
	r.wr.wr.rdma.rkey = gone->rkey;
	EQUAL(ibv_dereg_mr(gone), 0);
	denied(r);
}

static void remote_bounds(void)
{
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_RDMA_WRITE, 64);
	r.wr.wr.rdma.remote_addr += SIZE - 63;
	denied(r);
}

static void remote_domain(void)
{
	pair(IBV_QPT_RC);
	b.mr = region(ibv_alloc_pd(ctx), b.buf, ALL);
	denied(request(IBV_WR_RDMA_READ, 64));
}

static void remote_access(void)
{
	pair(IBV_QPT_RC);
	b.mr = region(pd, b.buf, ALL & ~IBV_ACCESS_REMOTE_WRITE);
	denied(request(IBV_WR_RDMA_WRITE, 64));
}

static void qp_access(void)
{
	knobs.qp_access_flags = IBV_ACCESS_REMOTE_READ;
	pair(IBV_QPT_RC);
	invalid(request(IBV_WR_RDMA_WRITE, 64));
}

static void atomic_alignment(void)
{
	skip_unless(device.atomic_cap, "atomics");
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	r.wr.wr.atomic.remote_addr += 4;
	invalid(r);
}

static void write_immediate_key(void)
{
	pair(IBV_QPT_RC);
	receive(&b, 1);
	struct request r = request(IBV_WR_RDMA_WRITE_WITH_IMM, 64);
	r.wr.wr.rdma.rkey ^= 1;
	post(&a, r);
	EXPECT(&a, IBV_WC_REM_ACCESS_ERR);
	EXPECT(&b, IBV_WC_LOC_ACCESS_ERR);
}

static void receive_length(void)
{
	pair(IBV_QPT_RC);
	receive_with(&b, 1, 99, b.mr->lkey);
	post(&a, request(IBV_WR_SEND, 100));
	EXPECT(&a, IBV_WC_REM_INV_REQ_ERR);
	EXPECT(&b, IBV_WC_LOC_LEN_ERR);
}

static void receive_key(void)
{
	pair(IBV_QPT_RC);
	receive_with(&b, 1, SIZE, b.mr->lkey ^ 1);
	post(&a, request(IBV_WR_SEND, 100));
	EXPECT(&a, IBV_WC_REM_OP_ERR);
	EXPECT(&b, IBV_WC_LOC_PROT_ERR);
}

static void rnr_exceeded(void)
{
	knobs.rnr_retry = 3;
	pair(IBV_QPT_RC);
	post(&a, request(IBV_WR_SEND, 8));
	EXPECT(&a, IBV_WC_RNR_RETRY_EXC_ERR);
	EQUAL(state_of(&b), IBV_QPS_RTS);
}

static void rnr_for_ever(void)
{
	pair(IBV_QPT_RC);
	post(&a, request(IBV_WR_SEND, 8));
	usleep(100000); /* ten thousand RNR timeouts */
	QUIET(&a);
	receive(&b, 1);
	EXPECT(&a, IBV_WC_SUCCESS);
	EXPECT(&b, IBV_WC_SUCCESS);
}

static void goes_unanswered(void)
{
	post(&a, request(IBV_WR_RDMA_WRITE, 8));
	EXPECT(&a, IBV_WC_RETRY_EXC_ERR);
	EQUAL(b.buf[0], 0);
}

static void peer_destroyed(void)
{
	knobs.timeout = 8;
	pair(IBV_QPT_RC);
	EQUAL(ibv_destroy_qp(b.qp), 0);
	goes_unanswered();
}

static void peer_not_ready(void)
{
	knobs.timeout = 8;
	make(&a, IBV_QPT_RC);
	make(&b, IBV_QPT_RC);
	to_rtr(&a, &b);
	to_rts(&a);
	goes_unanswered();
}

static void peer_late(void)
{
	knobs.timeout = 0;
	make(&a, IBV_QPT_RC);
	make(&b, IBV_QPT_RC);
	to_rtr(&a, &b);
	to_rts(&a);
	post(&a, request(IBV_WR_RDMA_WRITE, 8));
	QUIET(&a);
	to_rtr(&b, &a);
	EXPECT(&a, IBV_WC_SUCCESS);
	EVENT(IBV_EVENT_COMM_EST, qp, b.qp);
}

static void wrong_psn(void)
{
	knobs.timeout = 8;
	knobs.sq_psn = 5;
	pair(IBV_QPT_RC);
	goes_unanswered();
}

static void wrong_partition(void)
{
	skip_unless(!ethernet(), "InfiniBand");
	knobs.timeout = 8;
	b.pkey_index = 1;
	pair(IBV_QPT_RC);
	goes_unanswered();
}

static void flush(void)
{
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_SEND, 8);
	r.wr.send_flags = 0;
	for (r.wr.wr_id = 0; r.wr.wr_id < 3; r.wr.wr_id++)
		post(&a, r); /* these wait, since b has no receive */
	receive(&a, 3);
	move(&a, IBV_QPS_ERR, 0);
	for (int id = 0; id < 4; id++)
		EQUAL(EXPECT(&a, IBV_WC_WR_FLUSH_ERR).wr_id, id);

	post(&a, r);
	EQUAL(EXPECT(&a, IBV_WC_WR_FLUSH_ERR).wr_id, r.wr.wr_id);
	receive(&a, 9);
	EQUAL(EXPECT(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 9);
}

static void reset_and_reuse(void)
{
	remote_key();
	move(&a, IBV_QPS_RESET, 0);
	move(&b, IBV_QPS_RESET, 0);
	to_init(&a);
	to_init(&b);
	join(&a, &b);
	receive(&b, 1);
	SUCCEED(&a, request(IBV_WR_SEND, 100));
	EQUAL(EXPECT(&b, IBV_WC_SUCCESS).byte_len, 100);
}

static void uc_drops(void)
{
	pair(IBV_QPT_UC);
	SUCCEED(&a, request(IBV_WR_SEND, 8));
	struct request r = request(IBV_WR_RDMA_WRITE, 8);
	r.wr.wr.rdma.rkey ^= 1;
	SUCCEED(&a, r);
	EQUAL(b.buf[0], 0);
	receive(&b, 1);
	SUCCEED(&a, request(IBV_WR_SEND, 100));
	EQUAL(EXPECT(&b, IBV_WC_SUCCESS).byte_len, 100);
}

static void ud_qkey(void)
{
	pair(IBV_QPT_UD);
	receive(&b, 1);
	struct request r = request(IBV_WR_SEND, 8);
	r.wr.wr.ud.remote_qkey = QKEY + 1;
	SUCCEED(&a, r);
	QUIET(&b);
	r.wr.wr.ud.remote_qkey = 0x80000000; /* the QP's own */
	SUCCEED(&a, r);
	EXPECT(&b, IBV_WC_SUCCESS);
}

static void ud_send_error(void)
{
	pair(IBV_QPT_UD);
	post(&a, request(IBV_WR_SEND, 4097));
	EXPECT(&a, IBV_WC_LOC_LEN_ERR);
	EQUAL(state_of(&a), IBV_QPS_SQE);
	post(&a, request(IBV_WR_SEND, 8));
	EXPECT(&a, IBV_WC_WR_FLUSH_ERR);
	knobs.cur_qp_state = IBV_QPS_SQE;
	move(&a, IBV_QPS_RTS, IBV_QP_CUR_STATE);
	receive(&b, 1);
	SUCCEED(&a, request(IBV_WR_SEND, 8));
	EXPECT(&b, IBV_WC_SUCCESS);
}

static void ud_receive_length(void)
{
	pair(IBV_QPT_UD);
	receive_with(&b, 1, GRH + 7, b.mr->lkey);
	SUCCEED(&a, request(IBV_WR_SEND, 8));
	EXPECT(&b, IBV_WC_LOC_LEN_ERR);
}

static void cq_overrun(void)
{
	CHECK(a.cq = ibv_create_cq(ctx, 3, NULL, NULL, 0));
	pair(IBV_QPT_RC);
	for (int i = 0; i < 5; i++)
		post(&a, request(IBV_WR_RDMA_WRITE, 8));
	/* The kernel hands the two over by different routes, in either order. */
	unsigned seen = 1 << next_event().event_type;
	seen |= 1 << next_event().event_type;
	EQUAL(seen, 1 << IBV_EVENT_CQ_ERR | 1 << IBV_EVENT_QP_FATAL);
	EQUAL(state_of(&a), IBV_QPS_ERR);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(local_key), CASE(local_bounds), CASE(local_domain), CASE(local_access),
		CASE(remote_key), CASE(remote_key_deregistered), CASE(remote_bounds), CASE(remote_domain),
		CASE(remote_access), CASE(qp_access), CASE(atomic_alignment), CASE(write_immediate_key),
		CASE(receive_length), CASE(receive_key), CASE(rnr_exceeded), CASE(rnr_for_ever),
		CASE(peer_destroyed), CASE(peer_not_ready), CASE(peer_late), CASE(wrong_psn), CASE(wrong_partition),
		CASE(flush), CASE(reset_and_reuse), CASE(uc_drops), CASE(ud_qkey), CASE(ud_send_error),
		CASE(ud_receive_length), CASE(cq_overrun),
	};
	return run_case(argc, argv, cases, COUNT(cases));
}
