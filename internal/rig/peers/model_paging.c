/* On-demand paging on the ConnectX model, through libmlx5 and the kernel's fault handler. */
#include "model_common.h"

#include <sys/mman.h>

static unsigned char *untouched(size_t size)
{
	unsigned char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

/* on_demand replaces an end's memory with pages that are not present. */
static void on_demand(struct end *e)
{
	e->buf = untouched(SIZE);
	e->mr = region(pd, e->buf, ALL | IBV_ACCESS_ON_DEMAND);
}

static void follows_the_mapping(void)
{
	pair(IBV_QPT_RC);
	on_demand(&b);
	/* Reading maps the shared page of zeros, which a write must not reach. */
	for (int i = 0; i < SIZE; i++)
		EQUAL(b.buf[i], 0);
	b.mr = region(pd, b.buf, ALL | IBV_ACCESS_ON_DEMAND);
	for (int round = 0; round < 2; round++) {
		SUCCEED(&a, request(IBV_WR_RDMA_WRITE, SIZE));
		CHECK(!memcmp(b.buf, a.buf, SIZE));
		EQUAL(madvise(b.buf, SIZE, MADV_DONTNEED), 0);
	}
	SUCCEED(&a, request(IBV_WR_RDMA_READ, SIZE));
	CHECK(!memcmp(a.buf, untouched(SIZE), SIZE));

	EQUAL(munmap(b.buf + 4096, 4096), 0);
	post(&a, request(IBV_WR_RDMA_WRITE, SIZE));
	EXPECT(&a, IBV_WC_REM_ACCESS_ERR);
}

static void unmapped_source(void)
{
	pair(IBV_QPT_RC);
	on_demand(&a);
	EQUAL(mprotect(a.buf, SIZE, PROT_NONE), 0);
	post(&a, request(IBV_WR_RDMA_WRITE, 1));
	EXPECT(&a, IBV_WC_LOC_PROT_ERR);
}

/* libmlx5 posts the SRQ's only receive again, and hides its first completion. */
static void fault_in_an_srq(void)
{
	CHECK(b.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 4, .max_sge = 1}}));
	pair(IBV_QPT_RC);
	on_demand(&b);
	receive(&b, 7);
	post(&a, request(IBV_WR_SEND, SIZE));
	EQUAL(EXPECT(&b, IBV_WC_SUCCESS).wr_id, 7);
	EXPECT(&a, IBV_WC_SUCCESS);
	CHECK(!memcmp(b.buf, a.buf, SIZE));
}

/* A responder's fault costs an RNR retry, so with none only prefetched pages can be written. */
static void prefetch(void)
{
	knobs.rnr_retry = 0;
	pair(IBV_QPT_RC);
	on_demand(&b);
	struct ibv_sge page = {(uintptr_t)b.buf, 4096, b.mr->lkey};

	EQUAL(ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &page, 1), 0);
	SUCCEED(&a, request(IBV_WR_RDMA_WRITE, 4096));
	post(&a, request(IBV_WR_RDMA_WRITE, 4097));
	EXPECT(&a, IBV_WC_RNR_RETRY_EXC_ERR);
}

/* The kernel divides an implicit region into gibibytes. */
static void implicit_across_a_gibibyte(void)
{
	const uintptr_t gibibyte = 1 << 30;

	pair(IBV_QPT_RC);
	b.buf = (unsigned char *)(((uintptr_t)untouched(gibibyte + 2 * SIZE) + SIZE + gibibyte - 1) & -gibibyte) - 5000;
	CHECK(b.mr = ibv_reg_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ON_DEMAND));
	SUCCEED(&a, request(IBV_WR_RDMA_WRITE, SIZE));
	CHECK(!memcmp(b.buf, a.buf, SIZE));
}

static void beneath_a_window(void)
{
	struct ibv_mw *mw;

	pair(IBV_QPT_RC);
	on_demand(&b);
	CHECK(mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = {b.mr, (uintptr_t)b.buf + 4000, 200, IBV_ACCESS_REMOTE_WRITE}};
	EQUAL(ibv_bind_mw(b.qp, mw, &bind), 0);
	EXPECT(&b, IBV_WC_SUCCESS);

	struct request r = request(IBV_WR_RDMA_WRITE, 200);
	r.wr.wr.rdma.rkey = mw->rkey;
	r.wr.wr.rdma.remote_addr += 4000;
	SUCCEED(&a, r);
	CHECK(!memcmp(b.buf + 4000, a.buf, 200));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(follows_the_mapping), CASE(unmapped_source), CASE(fault_in_an_srq), CASE(prefetch),
		CASE(implicit_across_a_gibibyte), CASE(beneath_a_window),
	};
	return run_case(argc, argv, cases, COUNT(cases));
}
