/* What the test programs on libibverbs have in common.
 *
 * Usage: PROGRAM                      lists the cases
 *        PROGRAM DEVICE GID CASE      runs one; a GID index of -1 means no GRH
 */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(x) \
	do { \
		if (!(x)) { \
			printf("%s:%d: not true: %s (errno %d)\n", __FILE__, __LINE__, #x, errno); \
			exit(1); \
		} \
	} while (0)

#define EQUAL(got, want) \
	do { \
		unsigned long long g_ = (got), w_ = (want); \
		if (g_ != w_) { \
			printf("%s:%d: %s is %#llx, want %#llx\n", __FILE__, __LINE__, #got, g_, w_); \
			exit(1); \
		} \
	} while (0)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum {
	SKIPPED = 77,
	HANG_SECONDS = 60, /* only ends a hang */
	SIZE = 3 * 4096,
	QKEY = 0x1234,
	GRH = 40,
	REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
	ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE,
};

static struct ibv_context *ctx;
static struct ibv_pd *pd;
static struct ibv_device_attr device;
static int gid_index;

/* One end of a connection. Fields set before make() are used as they are. */
struct end {
	enum ibv_qp_type type;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	int port, pkey_index, signal_all;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	unsigned char *buf;
};

static struct end a, b;

/* What later transitions use; a case may change it first. */
static struct ibv_qp_attr knobs = {
	.path_mtu = IBV_MTU_1024, .min_rnr_timer = 1, .rnr_retry = 7, .retry_cnt = 7, .timeout = 14,
	.max_rd_atomic = 4, .max_dest_rd_atomic = 4, .qkey = QKEY, .sq_psn = 0xfffffe, .rq_psn = 0xfffffe,
	.qp_access_flags = REMOTE,
};

static inline void skip_unless(int condition, const char *need)
{
	if (!condition) {
		printf("needs %s\n", need);
		exit(SKIPPED);
	}
}

static inline struct ibv_port_attr port_of(int port)
{
	struct ibv_port_attr attr;

	EQUAL(ibv_query_port(ctx, port, &attr), 0);
	return attr;
}

static inline int ethernet(void) { return port_of(1).link_layer == IBV_LINK_LAYER_ETHERNET; }

static inline struct ibv_ah_attr path(struct end *from, struct end *to)
{
	struct ibv_ah_attr ah = {.port_num = from->port, .dlid = port_of(to->port).lid};

	if (gid_index >= 0) {
		ah.is_global = 1;
		ah.grh.sgid_index = gid_index;
		ah.grh.hop_limit = 64;
		EQUAL(ibv_query_gid(ctx, to->port, gid_index, &ah.grh.dgid), 0);
	}
	return ah;
}

static inline void move(struct end *e, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = knobs;

	attr.qp_state = state;
	attr.port_num = e->port;
	attr.pkey_index = e->pkey_index;
	EQUAL(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | mask), 0);
}

static inline void to_init(struct end *e)
{
	move(e, IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | (e->type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
}

static inline void to_rtr_along(struct end *e, struct ibv_ah_attr ah, uint32_t peer_qpn)
{
	int mask = e->type == IBV_QPT_UD ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;

	if (e->type == IBV_QPT_RC)
		mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	knobs.ah_attr = ah;
	knobs.dest_qp_num = peer_qpn;
	move(e, IBV_QPS_RTR, mask);
}

static inline void to_rtr(struct end *e, struct end *peer) { to_rtr_along(e, path(e, peer), peer->qp->qp_num); }

static inline void to_rts(struct end *e)
{
	int reliable = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

	move(e, IBV_QPS_RTS, IBV_QP_SQ_PSN | (e->type == IBV_QPT_RC ? reliable : 0));
}

static inline struct ibv_mr *region(struct ibv_pd *in, void *buf, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(in, buf, SIZE, device.atomic_cap ? access : access & ~IBV_ACCESS_REMOTE_ATOMIC);

	CHECK(mr);
	return mr;
}

/* make leaves a QP in INIT. End a's buffer has no zero byte; any other is zeros. */
static inline void make(struct end *e, enum ibv_qp_type type)
{
	e->type = type;
	e->port = e->port ?: 1;
	CHECK(e->cq = e->cq ?: ibv_create_cq(ctx, 63, NULL, e->channel, 0));
	struct ibv_qp_init_attr init = {
		.qp_type = type, .send_cq = e->cq, .recv_cq = e->cq, .srq = e->srq, .sq_sig_all = e->signal_all,
		.cap = {.max_send_wr = 16, .max_recv_wr = 16, .max_send_sge = 2, .max_recv_sge = 2, .max_inline_data = 128},
	};
	CHECK(e->qp = ibv_create_qp(pd, &init));
	CHECK(e->buf = aligned_alloc(4096, SIZE));
	for (int i = 0; i < SIZE; i++)
		e->buf[i] = e == &a ? 1 + i % 251 : 0;
	e->mr = region(pd, e->buf, ALL);
	to_init(e);
}

static inline void join(struct end *x, struct end *y)
{
	to_rtr(x, y);
	to_rtr(y, x);
	to_rts(x);
	to_rts(y);
}

static inline void pair(enum ibv_qp_type type)
{
	make(&a, type);
	make(&b, type);
	join(&a, &b);
}

/* stamping gives a, before it is made, a CQ with timestamps. */
static inline struct ibv_cq_ex *stamping(uint64_t flags)
{
	struct ibv_cq_ex *cq = ibv_create_cq_ex(ctx, &(struct ibv_cq_init_attr_ex){.cqe = 7, .wc_flags = flags});

	CHECK(a.cq = ibv_cq_ex_to_cq(cq));
	return cq;
}

static inline enum ibv_qp_state state_of(struct end *e)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;

	EQUAL(ibv_query_qp(e->qp, &attr, IBV_QP_STATE, &init), 0);
	return attr.qp_state;
}

/* A request and its one segment. */
struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
};

/* request makes a signalled request from a to b, between the starts of their buffers. */
static inline struct request request(enum ibv_wr_opcode opcode, int length)
{
	struct request r = {
		.wr = {.opcode = opcode, .num_sge = length > 0, .send_flags = IBV_SEND_SIGNALED},
		.sge = {(uintptr_t)a.buf, length, a.mr->lkey},
	};

	if (a.type == IBV_QPT_UD) {
		struct ibv_ah_attr ah = path(&a, &b);

		CHECK(r.wr.wr.ud.ah = ibv_create_ah(pd, &ah));
		r.wr.wr.ud.remote_qpn = b.qp->qp_num;
		r.wr.wr.ud.remote_qkey = QKEY;
	} else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		r.wr.wr.atomic.remote_addr = (uintptr_t)b.buf;
		r.wr.wr.atomic.rkey = b.mr->rkey;
	} else {
		r.wr.wr.rdma.remote_addr = (uintptr_t)b.buf;
		r.wr.wr.rdma.rkey = b.mr->rkey;
	}
	return r;
}

static inline void post(struct end *e, struct request r)
{
	struct ibv_send_wr *bad;

	r.wr.sg_list = &r.sge;
	EQUAL(ibv_post_send(e->qp, &r.wr, &bad), 0);
}

static inline void receive_with(struct end *e, uint64_t id, int length, uint32_t lkey)
{
	struct ibv_sge sge = {(uintptr_t)e->buf, length, lkey};
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;

	EQUAL(e->srq ? ibv_post_srq_recv(e->srq, &wr, &bad) : ibv_post_recv(e->qp, &wr, &bad), 0);
}

static inline void receive(struct end *e, uint64_t id) { receive_with(e, id, SIZE, e->mr->lkey); }

static inline struct ibv_wc next(struct end *e)
{
	struct ibv_wc wc;
	int n;

	while ((n = ibv_poll_cq(e->cq, 1, &wc)) == 0)
		usleep(200);
	EQUAL(n, 1);
	return wc;
}

#define EXPECT(e, want) ({ struct ibv_wc wc_ = next(e); EQUAL(wc_.status, want); wc_; })
#define SUCCEED(e, r) ({ post(e, r); EXPECT(e, IBV_WC_SUCCESS); })

/* The model works inside the doorbell write, so what has not come yet is not coming. */
#define QUIET(e) EQUAL(ibv_poll_cq((e)->cq, 1, &(struct ibv_wc){0}), 0)

static inline struct ibv_async_event next_event(void)
{
	struct ibv_async_event event;

	EQUAL(ibv_get_async_event(ctx, &event), 0);
	ibv_ack_async_event(&event);
	return event;
}

#define EVENT(type, member, object) \
	do { \
		struct ibv_async_event e_ = next_event(); \
		EQUAL(e_.event_type, type); \
		CHECK(e_.element.member == (object)); \
	} while (0)

struct test_case {
	const char *name;
	void (*run)(void);
};

#define CASE(function) {#function, function}

static inline int run_case(int argc, char **argv, const struct test_case *cases, size_t count)
{
	if (argc != 4) {
		for (size_t i = 0; i < count; i++)
			puts(cases[i].name);
		return argc != 1;
	}
	alarm(HANG_SECONDS);
	setlinebuf(stdout);
	for (struct ibv_device **d = ibv_get_device_list(NULL); d && *d; d++)
		if (!strcmp(ibv_get_device_name(*d), argv[1]))
			ctx = ibv_open_device(*d);
	CHECK(ctx);
	CHECK(pd = ibv_alloc_pd(ctx));
	EQUAL(ibv_query_device(ctx, &device), 0);
	if (!device.atomic_cap)
		knobs.qp_access_flags &= ~IBV_ACCESS_REMOTE_ATOMIC;
	gid_index = atoi(argv[2]);
	for (size_t i = 0; i < count; i++)
		if (!strcmp(cases[i].name, argv[3])) {
			cases[i].run();
			return 0;
		}
	printf("no case named %s\n", argv[3]);
	return 1;
}
