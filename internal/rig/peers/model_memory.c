/* Regions and windows on the ConnectX model, through libmlx5. */
#include "model_common.h"

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

enum { OFFSET = 4000, LENGTH = 200 }; /* a window across two pages */

static enum ibv_wc_status write_through(uint32_t rkey, uint64_t address, int length)
{
	struct request r = request(IBV_WR_RDMA_WRITE, length);

	r.wr.wr.rdma.rkey = rkey;
	r.wr.wr.rdma.remote_addr = address;
	post(&a, r);
	return next(&a).status;
}

static void is_open(struct ibv_mw *mw)
{
	memset(b.buf, 0, SIZE);
	EQUAL(write_through(mw->rkey, (uintptr_t)b.buf + OFFSET, LENGTH), IBV_WC_SUCCESS);
	CHECK(!memcmp(b.buf + OFFSET, a.buf, LENGTH));
}

static void is_shut(struct ibv_mw *mw)
{
	EQUAL(write_through(mw->rkey, (uintptr_t)b.buf + OFFSET, 1), IBV_WC_REM_ACCESS_ERR);
}

static enum ibv_wc_status bind_window(struct ibv_mw *mw, int length, int access)
{
	struct ibv_mw_bind_info info = {b.mr, (uintptr_t)b.buf + OFFSET, length, IBV_ACCESS_REMOTE_WRITE | access};

	if (mw->type == IBV_MW_TYPE_1) {
		EQUAL(ibv_bind_mw(b.qp, mw, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info = info}), 0);
	} else {
		struct request r = request(IBV_WR_BIND_MW, 0);

		r.wr.bind_mw.mw = mw;
		r.wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
		r.wr.bind_mw.bind_info = info;
		post(&b, r);
		mw->rkey = r.wr.bind_mw.rkey;
	}
	struct ibv_wc wc = next(&b);
	CHECK(wc.status || wc.opcode == IBV_WC_BIND_MW);
	return wc.status;
}

/* window gives b a region with no remote rights, and a window that has one. */
static struct ibv_mw *window(enum ibv_mw_type type)
{
	struct ibv_mw *mw;

	pair(IBV_QPT_RC);
	b.mr = region(pd, b.buf, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	CHECK(mw = ibv_alloc_mw(pd, type));
	EQUAL(bind_window(mw, LENGTH, 0), IBV_WC_SUCCESS);
	is_open(mw);
	return mw;
}

static void window_bounds(void)
{
	uint32_t rkey = window(IBV_MW_TYPE_2)->rkey;

	EQUAL(write_through(rkey, (uintptr_t)b.buf + OFFSET + 1, LENGTH), IBV_WC_REM_ACCESS_ERR);
}

static void window_access(void)
{
	uint32_t rkey = window(IBV_MW_TYPE_2)->rkey;
	struct request r = request(IBV_WR_RDMA_READ, 1);

	r.wr.wr.rdma.rkey = rkey;
	r.wr.wr.rdma.remote_addr += OFFSET;
	post(&a, r);
	EXPECT(&a, IBV_WC_REM_ACCESS_ERR);
}

static void type1_rebind(void)
{
	struct ibv_mw *mw = window(IBV_MW_TYPE_1), old = *mw;

	EQUAL(bind_window(mw, LENGTH, 0), IBV_WC_SUCCESS);
	is_open(mw);
	is_shut(&old);
}

static void type1_unbind(void)
{
	struct ibv_mw *mw = window(IBV_MW_TYPE_1);

	EQUAL(bind_window(mw, 0, 0), IBV_WC_SUCCESS);
	is_shut(mw);
}

static void type2_bound_twice(void)
{
	EQUAL(bind_window(window(IBV_MW_TYPE_2), LENGTH, 0), IBV_WC_MW_BIND_ERR);
}

static void type2_other_qp(void)
{
	struct ibv_mw *mw = window(IBV_MW_TYPE_2);
	unsigned char *buf = b.buf;

	pair(IBV_QPT_RC);
	b.buf = buf;
	is_shut(mw);
}

static void invalidate_locally(struct ibv_mw *mw)
{
	struct request r = request(IBV_WR_LOCAL_INV, 0);

	r.wr.invalidate_rkey = mw->rkey;
	EQUAL(SUCCEED(&b, r).opcode, IBV_WC_LOCAL_INV);
}

static void local_invalidate(void)
{
	struct ibv_mw *mw = window(IBV_MW_TYPE_2);

	invalidate_locally(mw);
	EQUAL(bind_window(mw, LENGTH, IBV_ACCESS_ZERO_BASED), IBV_WC_SUCCESS);
	EQUAL(write_through(mw->rkey, 10, 1), IBV_WC_SUCCESS);
	EQUAL(b.buf[OFFSET + 10], a.buf[0]);
	invalidate_locally(mw);
	EQUAL(write_through(mw->rkey, 10, 1), IBV_WC_REM_ACCESS_ERR);
}

static void invalidate_remotely(uint32_t rkey)
{
	struct request r = request(IBV_WR_SEND_WITH_INV, 100);

	r.wr.invalidate_rkey = rkey;
	receive(&b, 1);
	post(&a, r);
}

static void send_with_invalidate(void)
{
	struct ibv_mw *mw = window(IBV_MW_TYPE_2);

	invalidate_remotely(mw->rkey);
	EXPECT(&a, IBV_WC_SUCCESS);
	struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);
	CHECK(wc.wc_flags & IBV_WC_WITH_INV);
	EQUAL(wc.invalidated_rkey, mw->rkey);
	is_shut(mw);
}

static void send_with_invalidate_type1(void)
{
	invalidate_remotely(window(IBV_MW_TYPE_1)->rkey);
	EXPECT(&a, IBV_WC_REM_ACCESS_ERR);
	EXPECT(&b, IBV_WC_LOC_ACCESS_ERR);
}

static void iova(void)
{
	const uint64_t start = 0x700000000000 + 100;
	struct ibv_mr *mr;

	pair(IBV_QPT_RC);
	CHECK(mr = ibv_reg_mr_iova2(pd, b.buf + 100, SIZE - 100, start,
				    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING));
	EQUAL(write_through(mr->rkey, start + 1, 5000), IBV_WC_SUCCESS);
	CHECK(!memcmp(b.buf + 101, a.buf, 5000));
	EQUAL(write_through(mr->rkey, (uintptr_t)b.buf + 100, 1), IBV_WC_REM_ACCESS_ERR);
}

static void large_region(void)
{
	const size_t size = 32 << 20;
	unsigned char *buf = malloc(size);
	struct ibv_mr *mr;

	pair(IBV_QPT_RC);
	CHECK(mr = ibv_reg_mr(pd, buf, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	EQUAL(write_through(mr->rkey, (uintptr_t)buf + size - SIZE, SIZE), IBV_WC_SUCCESS);
	CHECK(!memcmp(buf + size - SIZE, a.buf, SIZE));
}

static void dmabuf(void)
{
	const uint64_t start = 0x10000;
	int driver = open("/dev/udmabuf", O_RDWR), memory = memfd_create("dmabuf", MFD_ALLOW_SEALING), fd;
	struct udmabuf_create create = {.memfd = memory, .size = 4096 + SIZE};
	struct ibv_mr *mr;

	CHECK(driver >= 0);
	EQUAL(ftruncate(memory, create.size), 0);
	EQUAL(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK), 0);
	CHECK((fd = ioctl(driver, UDMABUF_CREATE, &create)) >= 0);
	unsigned char *view = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, memory, 4096);
	CHECK(view != MAP_FAILED);

	pair(IBV_QPT_RC);
	CHECK(mr = ibv_reg_dmabuf_mr(pd, 4096, SIZE, start, fd, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	EQUAL(write_through(mr->rkey, start, SIZE), IBV_WC_SUCCESS);
	CHECK(!memcmp(view, a.buf, SIZE));

	struct request r = request(IBV_WR_RDMA_WRITE, SIZE);
	r.sge = (struct ibv_sge){start, SIZE, mr->lkey};
	SUCCEED(&a, r);
	CHECK(!memcmp(b.buf, a.buf, SIZE));

	uint32_t rkey = mr->rkey;
	EQUAL(ibv_dereg_mr(mr), 0);
	EQUAL(write_through(rkey, start, 1), IBV_WC_REM_ACCESS_ERR);
}

/* moved writes to a region at the address that it has been moved to, and then at the one that it has left. */
static void moved(void)
{
	unsigned char *fresh = calloc(1, SIZE);

	pair(IBV_QPT_RC);
	EQUAL(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, fresh, LENGTH, 0), 0);
	EQUAL(write_through(b.mr->rkey, (uintptr_t)fresh, LENGTH), IBV_WC_SUCCESS);
	CHECK(!memcmp(fresh, a.buf, LENGTH));
	EQUAL(write_through(b.mr->rkey, (uintptr_t)b.buf, 1), IBV_WC_REM_ACCESS_ERR);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(window_bounds), CASE(window_access), CASE(type1_rebind), CASE(type1_unbind),
		CASE(type2_bound_twice), CASE(type2_other_qp), CASE(local_invalidate), CASE(send_with_invalidate),
		CASE(send_with_invalidate_type1), CASE(iova), CASE(large_region), CASE(dmabuf), CASE(moved),
	};
	return run_case(argc, argv, cases, COUNT(cases));
}
