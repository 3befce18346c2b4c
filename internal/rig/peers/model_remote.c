/* Scenarios for tests that record or disturb the ConnectX model while they run. */
#include "model_common.h"

static void one_of_each(void)
{
	pair(IBV_QPT_RC);
	receive(&b, 1);
	EQUAL(ibv_req_notify_cq(b.cq, 1), 0);
	struct request r = request(IBV_WR_SEND, 5);
	r.wr.send_flags |= IBV_SEND_INLINE;
	SUCCEED(&a, r);
	EXPECT(&b, IBV_WC_SUCCESS);
}

static void many_writes(void)
{
	pair(IBV_QPT_RC);
	for (int i = 0; i < 2000; i++)
		SUCCEED(&a, request(IBV_WR_RDMA_WRITE, 8));
}

/* three_writes prints how each ended, and how many of its bytes are wrong. */
static void three_writes(void)
{
	knobs.timeout = 8;
	knobs.retry_cnt = 2;
	pair(IBV_QPT_RC);
	for (int i = 0; i < 3; i++) {
		int wrong = 0;

		memset(b.buf, 0, SIZE);
		post(&a, request(IBV_WR_RDMA_WRITE, 100));
		enum ibv_wc_status status = next(&a).status;
		for (int at = 0; at < 100; at++)
			wrong += a.buf[at] != b.buf[at];
		printf("%d/%d ", status, wrong);
	}
}

/* link_flap says when it wants the link down, and when up again. */
static void link_flap(void)
{
	knobs.timeout = 8;
	pair(IBV_QPT_RC);
	puts("down");
	EVENT(IBV_EVENT_PORT_ERR, port_num, 1);
	EQUAL(port_of(1).state, IBV_PORT_DOWN);
	post(&a, request(IBV_WR_RDMA_WRITE, 8));
	EXPECT(&a, IBV_WC_RETRY_EXC_ERR);
	puts("up");
	while (next_event().event_type != IBV_EVENT_PORT_ACTIVE)
		;
	pair(IBV_QPT_RC);
	SUCCEED(&a, request(IBV_WR_RDMA_WRITE, 8));
}

/* count_uars prints how many UARs it gets beyond the one that opening takes, up to 32. */
static void count_uars(void)
{
	int count = 0;

	/* Each thread domain takes one of a UAR's two BlueFlame registers. */
	while (count < 64 && ibv_alloc_td(ctx, &(struct ibv_td_init_attr){0}))
		count++;
	printf("%d", count / 2);
}

static void needs_grh(void)
{
	printf("%d", !ibv_create_ah(pd, &(struct ibv_ah_attr){.port_num = 1, .dlid = 1}));
}

static void bus_atomics(void)
{
	struct ibv_device_attr_ex attr;

	EQUAL(ibv_query_device_ex(ctx, NULL, &attr), 0);
	printf("%d", !!(attr.pci_atomic_caps.fetch_add & attr.pci_atomic_caps.compare_swap & IBV_PCI_ATOMIC_OPERATION_8_BYTE_SIZE_SUP));
}

/* wall_clock prints a completion's time as libmlx5 gives it. */
static void wall_clock(void)
{
	struct ibv_cq_ex *cq = stamping(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);

	pair(IBV_QPT_RC);
	post(&a, request(IBV_WR_RDMA_WRITE, 8));
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), 0);
	printf("%llu", (unsigned long long)ibv_wc_read_completion_wallclock_ns(cq));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(one_of_each), CASE(many_writes), CASE(three_writes), CASE(link_flap), CASE(count_uars),
		CASE(needs_grh), CASE(bus_atomics), CASE(wall_clock),
	};
	return run_case(argc, argv, cases, COUNT(cases));
}
