/* Completion queues on the ConnectX model, through libmlx5. */
#include "model_common.h"

#include <time.h>

static void notified(struct end *e)
{
	struct ibv_cq *cq;
	void *unused;

	EQUAL(ibv_get_cq_event(e->channel, &cq, &unused), 0);
	CHECK(cq == e->cq);
	ibv_ack_cq_events(cq, 1);
}

/* An event of a's passes through the same queue after any of b's, so once it is
 * here, so would b's be.
 */
static void b_not_notified(void)
{
	EQUAL(ibv_req_notify_cq(a.cq, 0), 0);
	post(&a, request(IBV_WR_RDMA_WRITE, 0));
	notified(&a);
	EXPECT(&a, IBV_WC_SUCCESS);
	EQUAL(poll(&(struct pollfd){.fd = b.channel->fd, .events = POLLIN}, 1, 0), 0);
}

static void with_channels(void)
{
	CHECK(a.channel = ibv_create_comp_channel(ctx));
	CHECK(b.channel = ibv_create_comp_channel(ctx));
	pair(IBV_QPT_RC);
}

static void send_one(int flags)
{
	struct request r = request(IBV_WR_SEND, 100);

	r.wr.send_flags |= flags;
	receive(&b, 1);
	SUCCEED(&a, r);
}

static void solicited_only(void)
{
	with_channels();
	EQUAL(ibv_req_notify_cq(b.cq, 1), 0);
	send_one(0);
	b_not_notified();
	send_one(IBV_SEND_SOLICITED);
	notified(&b);
	EXPECT(&b, IBV_WC_SUCCESS);
	EXPECT(&b, IBV_WC_SUCCESS);

	EQUAL(ibv_req_notify_cq(b.cq, 1), 0);
	receive(&b, 1);
	b_not_notified();
	move(&b, IBV_QPS_ERR, 0); /* an error counts as solicited */
	notified(&b);
}

static void arm_sequence(void)
{
	with_channels();
	for (int i = 0; i < 6; i++) {
		send_one(0);
		EQUAL(ibv_req_notify_cq(b.cq, 0), 0); /* fires, for the entry that is waiting */
		EQUAL(ibv_req_notify_cq(b.cq, 0), 0); /* repeats the sequence number */
		notified(&b);
		b_not_notified();
		EXPECT(&b, IBV_WC_SUCCESS);
	}
}

static void vectors(void)
{
	skip_unless(ctx->num_comp_vectors > 1, "two CPUs or two ports");
	for (int vector = 0; vector < ctx->num_comp_vectors; vector++) {
		CHECK(b.channel = ibv_create_comp_channel(ctx));
		CHECK(b.cq = ibv_create_cq(ctx, 7, NULL, b.channel, vector));
		pair(IBV_QPT_RC);
		EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
		send_one(0);
		notified(&b);
	}
}

static void resize(void)
{
	static const int depths[] = {100, 7, 1000, 15};
	uint64_t posted = 0, polled = 0;

	CHECK(a.cq = ibv_create_cq(ctx, 15, NULL, NULL, 0));
	pair(IBV_QPT_RC);
	struct request r = request(IBV_WR_RDMA_WRITE, 8);
	for (int i = 0; i < 3 * COUNT(depths); i++) {
		for (int n = 0; n < 7; n++) {
			if (n == 5) {
				EQUAL(ibv_resize_cq(a.cq, 3), EINVAL);
				EQUAL(ibv_resize_cq(a.cq, depths[i % COUNT(depths)]), 0);
			}
			r.wr.wr_id = posted++;
			post(&a, r);
		}
		while (polled < posted)
			EQUAL(EXPECT(&a, IBV_WC_SUCCESS).wr_id, polled++);
	}
}

static uint64_t ticks(void)
{
	struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};

	EQUAL(ibv_query_rt_values_ex(ctx, &values), 0);
	return values.raw_clock.tv_nsec;
}

static void free_running_clock(void)
{
	struct ibv_cq_ex *cq = stamping(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);

	pair(IBV_QPT_RC);
	uint64_t before = ticks();
	post(&a, request(IBV_WR_RDMA_WRITE, 8));
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), 0);
	CHECK(before < ibv_wc_read_completion_ts(cq));
	CHECK(ibv_wc_read_completion_ts(cq) < ticks());
}

/* The model keeps the host's time, which the guest's cannot fall behind by half. */
static void moderation(void)
{
	enum { MICROSECONDS = 4000 };
	struct ibv_modify_cq_attr attr = {.attr_mask = IBV_CQ_ATTR_MODERATE, .moderate = {.cq_count = 8, .cq_period = MICROSECONDS}};
	struct timespec before, after;
	struct ibv_cq *cq;
	void *unused;

	CHECK(a.channel = ibv_create_comp_channel(ctx));
	pair(IBV_QPT_RC);
	EQUAL(ibv_modify_cq(a.cq, &attr), 0);
	EQUAL(ibv_req_notify_cq(a.cq, 0), 0);
	clock_gettime(CLOCK_MONOTONIC, &before);
	post(&a, request(IBV_WR_RDMA_WRITE, 1));
	EQUAL(ibv_get_cq_event(a.channel, &cq, &unused), 0);
	clock_gettime(CLOCK_MONOTONIC, &after);
	CHECK((after.tv_sec - before.tv_sec) * 1000000 + (after.tv_nsec - before.tv_nsec) / 1000 > MICROSECONDS / 2);
	EXPECT(&a, IBV_WC_SUCCESS);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(moderation),
		CASE(solicited_only), CASE(arm_sequence), CASE(vectors), CASE(resize), CASE(free_running_clock),
	};
	return run_case(argc, argv, cases, COUNT(cases));
}
