/* libefa between two adapters: a on the first, and b on GOVERBS_TEST_DEVICE2. The cases
 * named write... need the libraries of a newer rdma-core than Debian 12's.
 */
#include "model_common.h"
#include <arpa/inet.h>
#include <infiniband/efadv.h>

enum { DEPTH = 64, MTU = 8928, IMMEDIATE = 0x01020304, UNKNOWN_AH = 0xffff };

#define SRD IBV_QPT_DRIVER
#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static uint64_t srd_operations = IBV_QP_EX_WITH_RDMA_READ;
static struct ibv_ah *to_b;
static struct ibv_cq_ex *b_cq;

static union ibv_gid gid_of(struct end *e)
{
	union ibv_gid gid;

	EQUAL(ibv_query_gid(e->qp->context, 1, 0, &gid), 0);
	return gid;
}

static struct ibv_ah *handle_for(struct end *from, union ibv_gid gid)
{
	return ibv_create_ah(from->qp->pd, &(struct ibv_ah_attr){.port_num = 1, .is_global = 1, .grh.dgid = gid});
}

static int number_of(struct ibv_ah *ah)
{
	struct efadv_ah_attr attr;

	CHECK(ah);
	EQUAL(efadv_query_ah(ah, &attr, sizeof(attr)), 0);
	return attr.ahn;
}

static void make_ready(struct end *e)
{
	move(e, IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY);
	move(e, IBV_QPS_RTR, 0);
	move(e, IBV_QPS_RTS, IBV_QP_SQ_PSN | (e->type == SRD ? IBV_QP_RNR_RETRY : 0));
}

static struct ibv_cq_ex *make_end(struct end *e, struct ibv_pd *in, enum ibv_qp_type type)
{
	CHECK(in);
	CHECK(e->channel = ibv_create_comp_channel(in->context));
	struct ibv_cq_init_attr_ex cq_attr = {.cqe = DEPTH, .channel = e->channel, .wc_flags = IBV_WC_STANDARD_FLAGS};
	struct efadv_cq_init_attr sources = {.wc_flags = EFADV_WC_EX_WITH_SGID};
	struct ibv_cq_ex *cq = efadv_create_cq(in->context, &cq_attr, &sources, sizeof(sources));

	CHECK(e->cq = ibv_cq_ex_to_cq(cq));
	struct ibv_qp_init_attr_ex init = {
		.qp_type = type, .send_cq = e->cq, .recv_cq = e->cq, .pd = in, .sq_sig_all = 1,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 2, .max_recv_sge = 3, .max_inline_data = 32},
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | (type == SRD ? srd_operations : 0),
	};
	struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};

	CHECK(e->qp = type == SRD ? efadv_create_qp_ex(in->context, &init, &srd, sizeof(srd)) : ibv_create_qp_ex(in->context, &init));
	CHECK(e->buf = aligned_alloc(4096, SIZE));
	for (int i = 0; i < SIZE; i++)
		e->buf[i] = e == &a ? 1 + i % 251 : 0;
	e->mr = region(in, e->buf, RIGHTS);
	e->type = type;
	e->port = 1;
	make_ready(e);
	return cq;
}

static void both_ends(enum ibv_qp_type type)
{
	struct ibv_context *second = NULL;

	for (struct ibv_device **d = ibv_get_device_list(NULL); *d; d++)
		if (!strcmp(ibv_get_device_name(*d), getenv("GOVERBS_TEST_DEVICE2") ?: ""))
			second = ibv_open_device(*d);
	skip_unless(second != NULL, "two devices");
	make_end(&a, pd, type);
	b_cq = make_end(&b, ibv_alloc_pd(second), type);
	CHECK(to_b = handle_for(&a, gid_of(&b)));
}

static struct ibv_qp_ex *begin(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	ibv_wr_start(qp);
	return qp;
}

/* aim completes a request with the start of a's buffer, and addresses it to b. */
static void aim(struct ibv_qp_ex *qp, int length)
{
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buf, length);
	ibv_wr_set_ud_addr(qp, to_b, b.qp->qp_num, QKEY);
}

static void send_bytes(int length)
{
	struct ibv_qp_ex *qp = begin();

	ibv_wr_send(qp);
	aim(qp, length);
	EQUAL(ibv_wr_complete(qp), 0);
}

static void sends(enum ibv_qp_type type)
{
	int header = type == SRD ? 0 : GRH;

	both_ends(type);
	uintptr_t from = (uintptr_t)a.buf, to = (uintptr_t)b.buf;
	struct ibv_sge gather[] = {{from, 5000, a.mr->lkey}, {from + 5000, MTU - 5000, a.mr->lkey}};
	struct ibv_sge scatter[] = {{to, 7, b.mr->lkey}, {to + 7, 4993, b.mr->lkey}, {to + 5000, 5000, b.mr->lkey}};
	struct ibv_recv_wr wr = {.wr_id = 9, .sg_list = scatter, .num_sge = 3}, *bad;
	struct ibv_qp_ex *qp = begin();

	EQUAL(ibv_post_recv(b.qp, &wr, &bad), 0);
	qp->wr_id = 8;
	ibv_wr_send_imm(qp, htonl(IMMEDIATE));
	ibv_wr_set_sge_list(qp, 2, gather);
	ibv_wr_set_ud_addr(qp, to_b, b.qp->qp_num, QKEY);
	EQUAL(ibv_wr_complete(qp), 0);
	EQUAL(EXPECT(&a, IBV_WC_SUCCESS).wr_id, 8);
	struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);

	EQUAL(wc.wr_id, 9);
	EQUAL(wc.opcode, IBV_WC_RECV);
	EQUAL(wc.byte_len, header + MTU);
	EQUAL(wc.wc_flags, IBV_WC_WITH_IMM);
	EQUAL(ntohl(wc.imm_data), IMMEDIATE);
	EQUAL(memcmp(b.buf + header, a.buf, MTU), 0);
	EQUAL(b.buf[header + MTU], 0);

	receive(&b, 0);
	ibv_wr_send(begin());
	ibv_wr_set_inline_data(qp, a.buf + 100, 32);
	ibv_wr_set_ud_addr(qp, to_b, b.qp->qp_num, QKEY);
	EQUAL(ibv_wr_complete(qp), 0);
	EXPECT(&a, IBV_WC_SUCCESS);
	wc = EXPECT(&b, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, header + 32);
	EQUAL(wc.wc_flags, 0);
	EQUAL(memcmp(b.buf + header, a.buf + 100, 32), 0);
}

static void ud_send(void) { sends(IBV_QPT_UD); }
static void srd_send(void) { sends(SRD); }

/* overtaken sends full queues, round the rings, and counts the messages that came after a later one. */
static int overtaken(enum ibv_qp_type type)
{
	int count = 0;

	both_ends(type);
	for (int lap = 0; lap < 3; lap++) {
		uint64_t arrived = 0, completed = 0;
		struct ibv_qp_ex *qp = begin();

		for (int i = 0; i < DEPTH; i++) {
			receive(&b, i);
			qp->wr_id = i;
			ibv_wr_send_imm(qp, htonl(i));
			aim(qp, 1);
		}
		EQUAL(ibv_wr_complete(qp), 0);
		for (int i = 0; i < DEPTH; i++) {
			struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);

			EQUAL(wc.wr_id, i);
			count += arrived >> ntohl(wc.imm_data) != 0;
			arrived |= 1ULL << ntohl(wc.imm_data);
			completed |= 1ULL << EXPECT(&a, IBV_WC_SUCCESS).wr_id;
		}
		EQUAL(arrived, UINT64_MAX);
		EQUAL(completed, UINT64_MAX);
	}
	return count;
}

static void ud_in_order(void) { EQUAL(overtaken(IBV_QPT_UD), 0); }
static void srd_out_of_order(void) { CHECK(overtaken(SRD) > 0); }

static void sources(void)
{
	union ibv_gid got;

	both_ends(SRD);
	/* The first QP and the first handle are both zero, as a field that was never set is. */
	CHECK(handle_for(&b, gid_of(&b)));
	make_end(&a, pd, SRD);
	union ibv_gid want = gid_of(&a);

	receive(&b, 0);
	send_bytes(1);
	while (ibv_start_poll(b_cq, &(struct ibv_poll_cq_attr){0}) == ENOENT)
		usleep(200);
	EQUAL(ibv_wc_read_slid(b_cq), UNKNOWN_AH);
	EQUAL(ibv_wc_read_src_qp(b_cq), a.qp->qp_num);
	EQUAL(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(b_cq), &got), 0);
	ibv_end_poll(b_cq);
	EQUAL(memcmp(&got, &want, sizeof(got)), 0);

	int number = number_of(handle_for(&b, got));

	EQUAL(number_of(handle_for(&b, got)), number);
	receive(&b, 0);
	send_bytes(1);
	EQUAL(EXPECT(&b, IBV_WC_SUCCESS).slid, number);

	got.raw[15] ^= 0x80;
	CHECK(!handle_for(&b, got) && errno == EINVAL);
}

static void await_event(struct end *e)
{
	struct ibv_cq *cq;
	void *unused;

	EQUAL(ibv_get_cq_event(e->channel, &cq, &unused), 0);
	ibv_ack_cq_events(cq, 1);
}

/* There are more rounds than sequence numbers. */
static void events(void)
{
	both_ends(SRD);
	for (int i = 0; i < 6; i++) {
		receive(&b, 0);
		EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
		EQUAL(poll(&(struct pollfd){b.channel->fd, POLLIN}, 1, 0), 0);
		send_bytes(1);
		await_event(&b);
		/* What has not been polled answers an arm at once. */
		EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
		await_event(&b);
		EXPECT(&b, IBV_WC_SUCCESS);
	}
}

static void rdma(void (*operation)(struct ibv_qp_ex *, uint32_t, uint64_t), uint32_t key, int offset, enum ibv_wc_status want)
{
	struct ibv_qp_ex *qp = begin();

	operation(qp, key, (uintptr_t)b.buf + offset);
	aim(qp, SIZE - 1);
	EQUAL(ibv_wr_complete(qp), 0);
	EXPECT(&a, want);
}

static void rdma_read(void)
{
	both_ends(SRD);
	CHECK(handle_for(&b, gid_of(&a)));
	memcpy(b.buf, a.buf, SIZE);
	rdma(ibv_wr_rdma_read, b.mr->rkey, 1, IBV_WC_SUCCESS);
	EQUAL(memcmp(a.buf, b.buf + 1, SIZE - 1), 0);
}

static void write_plain(void)
{
	srd_operations = IBV_QP_EX_WITH_RDMA_WRITE;
	both_ends(SRD);
	rdma(ibv_wr_rdma_write, b.mr->rkey, 1, IBV_WC_REM_OP_ERR);
	CHECK(handle_for(&b, gid_of(&a)));
	rdma(ibv_wr_rdma_write, b.mr->rkey, 2, IBV_WC_REM_ACCESS_ERR);
	rdma(ibv_wr_rdma_write, region(b.qp->pd, b.buf, IBV_ACCESS_LOCAL_WRITE)->rkey, 1, IBV_WC_REM_ACCESS_ERR);
	EQUAL(b.buf[2], 0);
	rdma(ibv_wr_rdma_write, b.mr->rkey, 1, IBV_WC_SUCCESS);
	EQUAL(memcmp(b.buf + 1, a.buf, SIZE - 1), 0);
	EQUAL(b.buf[0], 0);
}

/* The length needs more than 16 bits, and the regions more pages than a command holds. */
static void write_immediate(void)
{
	enum { LONG = 0x12345 };

	srd_operations = IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	both_ends(SRD);
	CHECK(handle_for(&b, gid_of(&a)));
	CHECK(a.mr = ibv_reg_mr(pd, a.buf = malloc(LONG), LONG, 0));
	CHECK(b.mr = ibv_reg_mr_iova(b.qp->pd, b.buf = aligned_alloc(4096, 0x20000), LONG, 0x7000, RIGHTS));
	for (int i = 0; i < LONG; i++)
		a.buf[i] = 1 + i % 251;
	struct ibv_qp_ex *qp = begin();

	ibv_wr_rdma_write_imm(qp, b.mr->rkey, 0x7000, htonl(IMMEDIATE));
	aim(qp, LONG);
	EQUAL(ibv_wr_complete(qp), 0);
	receive_with(&b, 7, 0, b.mr->lkey);
	EQUAL(EXPECT(&a, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
	struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);

	EQUAL(wc.wr_id, 7);
	EQUAL(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	EQUAL(wc.byte_len, LONG);
	EQUAL(ntohl(wc.imm_data), IMMEDIATE);
	EQUAL(memcmp(b.buf, a.buf, LONG), 0);
}

/* None of these fails a QP. */
static void errors(void)
{
	knobs.rnr_retry = 1;
	both_ends(SRD);
	send_bytes(1);
	EXPECT(&a, IBV_WC_RNR_RETRY_EXC_ERR);
	send_bytes(MTU + 1);
	EXPECT(&a, IBV_WC_LOC_LEN_ERR);
	send_bytes(SIZE + 1);
	EXPECT(&a, IBV_WC_LOC_PROT_ERR);
	receive_with(&b, 0, 1, b.mr->lkey);
	send_bytes(2);
	EXPECT(&a, IBV_WC_REM_INV_REQ_ERR);
	EXPECT(&b, IBV_WC_LOC_LEN_ERR);
	EQUAL(state_of(&a), IBV_QPS_RTS);
	EQUAL(state_of(&b), IBV_QPS_RTS);

	receive(&b, 5);
	move(&b, IBV_QPS_ERR, 0);
	EQUAL(EXPECT(&b, IBV_WC_WR_FLUSH_ERR).wr_id, 5);
	send_bytes(1);
	EXPECT(&a, IBV_WC_REM_INV_RD_REQ_ERR);
}

/* After an odd number of laps, libefa keeps its phase through a reset. */
static void reuse_after_reset(void)
{
	overtaken(SRD);
	move(&a, IBV_QPS_RESET, 0);
	move(&b, IBV_QPS_RESET, 0);
	make_ready(&a);
	make_ready(&b);
	receive(&b, 0);
	send_bytes(3);
	EXPECT(&a, IBV_WC_SUCCESS);
	EQUAL(EXPECT(&b, IBV_WC_SUCCESS).byte_len, 3);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(ud_send), CASE(srd_send), CASE(ud_in_order), CASE(srd_out_of_order), CASE(sources), CASE(events),
		CASE(rdma_read), CASE(write_plain), CASE(write_immediate), CASE(errors), CASE(reuse_after_reset),
	};

	return run_case(argc, argv, cases, COUNT(cases));
}
