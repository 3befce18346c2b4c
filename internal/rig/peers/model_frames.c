/* Raw packet QPs on the ConnectX model, through libmlx5. */
#include "model_common.h"

#include <arpa/inet.h>

enum { AT_IP_SUM = 24, AT_PORT = 36, AT_UDP_SUM = 40 };

/* Five bytes of UDP from 192.0.2.1:1000 to 192.0.2.2:2000. */
static const unsigned char frame[] = {
	2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x08, 0x00,
	0x45, 0, 0, 33, 0, 0, 0x40, 0, 64, 17, 0xb6, 0xc8, 192, 0, 2, 1, 192, 0, 2, 2,
	0x03, 0xe8, 0x07, 0xd0, 0, 13, 0x2c, 0x46, 'h', 'e', 'l', 'l', 'o',
};

static void make_raw(struct end *e)
{
	CHECK(e->cq = ibv_create_cq(ctx, 15, NULL, NULL, 0));
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RAW_PACKET, .send_cq = e->cq, .recv_cq = e->cq,
		.cap = {.max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1},
	};
	CHECK(e->qp = ibv_create_qp(pd, &init));
	CHECK(e->buf = calloc(1, SIZE));
	e->mr = region(pd, e->buf, IBV_ACCESS_LOCAL_WRITE);
	e->port = 1;
	move(e, IBV_QPS_INIT, IBV_QP_PORT);
	move(e, IBV_QPS_RTR, 0);
	move(e, IBV_QPS_RTS, 0);
}

static struct ibv_flow *listen_on(struct end *e, int port)
{
	struct {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_tcp_udp udp;
	} rule = {
		{.size = sizeof(rule), .num_of_specs = 1, .port = 1},
		{.type = IBV_FLOW_SPEC_UDP, .size = sizeof(rule.udp), .val.dst_port = htons(port), .mask.dst_port = 0xffff},
	};
	struct ibv_flow *flow = ibv_create_flow(e->qp, &rule.attr);

	CHECK(flow);
	return flow;
}

static void send_frame(int flags)
{
	struct request r = request(IBV_WR_SEND, sizeof(frame));

	r.wr.send_flags |= flags;
	SUCCEED(&a, r);
}

/* raw_pair opens the device again for b: a context does not hear its own frames. */
static struct ibv_flow *raw_pair(void)
{
	skip_unless(ethernet(), "RoCE");
	make_raw(&a);
	memcpy(a.buf, frame, sizeof(frame));
	CHECK(ctx = ibv_open_device(ctx->device));
	CHECK(pd = ibv_alloc_pd(ctx));
	make_raw(&b);
	receive(&b, 0);
	return listen_on(&b, 2000);
}

static void checksums(void)
{
	raw_pair();
	a.buf[AT_UDP_SUM]++;
	send_frame(0);
	EQUAL(EXPECT(&b, IBV_WC_SUCCESS).wc_flags & IBV_WC_IP_CSUM_OK, 0);

	a.buf[AT_IP_SUM]++;
	receive(&b, 0);
	send_frame(IBV_SEND_IP_CSUM);
	struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);
	CHECK(wc.wc_flags & IBV_WC_IP_CSUM_OK);
	EQUAL(wc.byte_len, sizeof(frame));
	CHECK(!memcmp(b.buf, frame, sizeof(frame)));
}

static void steering(void)
{
	struct ibv_flow *flow = raw_pair();

	listen_on(&a, 2001);
	receive(&a, 0);
	a.buf[AT_PORT + 1]++;
	send_frame(0);
	QUIET(&a);
	QUIET(&b);

	a.buf[AT_PORT + 1]--;
	send_frame(0);
	EXPECT(&b, IBV_WC_SUCCESS);

	receive(&b, 0);
	EQUAL(ibv_destroy_flow(flow), 0);
	send_frame(0);
	QUIET(&b);

	move(&b, IBV_QPS_ERR, 0);
	EXPECT(&b, IBV_WC_WR_FLUSH_ERR);
	EQUAL(state_of(&b), IBV_QPS_ERR);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {CASE(checksums), CASE(steering)};
	return run_case(argc, argv, cases, COUNT(cases));
}
