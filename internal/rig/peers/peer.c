/* One QP on libibverbs, which does what its standard input says.
 *
 * Usage: peer DEVICE GID serve
 *
 * A command is a word and its arguments, with numbers in hexadecimal. Each
 * function below reads its own, in order. An answer is a line that starts with
 * "="; any other output is a failure's last words. test/interop is the client.
 */
#include "model_common.h"

#include <sys/mman.h>

enum {
	MAX_BATCH = 64,
	MAX_SGES = 32,
	VENDOR_RXE = 0xffffff,
	ACCESS_FLUSH_GLOBAL = 1 << 8, /* the kernel's; libibverbs 44 only passes it on */
};

static uint64_t base; /* the region's address */
static struct ibv_ah *ah;
static uint32_t peer_qpn, peer_qkey;
static struct ibv_mw *windows[IBV_MW_TYPE_2 + 1];

static uint64_t number(void)
{
	unsigned long long value;

	EQUAL(scanf("%llx", &value), 1);
	return value;
}

struct name {
	const char *word;
	int value;
};

static const struct name requests[] = {
	{"send", IBV_WR_SEND},
	{"send_imm", IBV_WR_SEND_WITH_IMM},
	{"send_inv", IBV_WR_SEND_WITH_INV},
	{"write", IBV_WR_RDMA_WRITE},
	{"write_imm", IBV_WR_RDMA_WRITE_WITH_IMM},
	{"read", IBV_WR_RDMA_READ},
	{"compare_swap", IBV_WR_ATOMIC_CMP_AND_SWP},
	{"fetch_add", IBV_WR_ATOMIC_FETCH_AND_ADD},
	{"local_inv", IBV_WR_LOCAL_INV},
	{},
};

static const struct name results[] = {
	{"send", IBV_WC_SEND},
	{"write", IBV_WC_RDMA_WRITE},
	{"read", IBV_WC_RDMA_READ},
	{"compare_swap", IBV_WC_COMP_SWAP},
	{"fetch_add", IBV_WC_FETCH_ADD},
	{"atomic_write", IBV_WC_ATOMIC_WRITE},
	{"local_inv", IBV_WC_LOCAL_INV},
	{"bind", IBV_WC_BIND_MW},
	{"recv", IBV_WC_RECV},
	{"recv_write", IBV_WC_RECV_RDMA_WITH_IMM},
	{},
};

static int named(const struct name *names)
{
	char word[16];

	EQUAL(scanf("%15s", word), 1);
	while (names->word && strcmp(names->word, word))
		names++;
	CHECK(names->word);
	return names->value;
}

static const char *name_of(const struct name *names, int value)
{
	while (names->word && names->value != value)
		names++;
	return names->word ?: "unknown";
}

/* bytes reads the raw bytes that follow one separator. */
static void bytes(void *into, size_t length)
{
	getchar();
	EQUAL(fread(into, 1, length, stdin), length);
}

static int send_flags(void)
{
	int flags = number() ? IBV_SEND_SIGNALED : 0;

	flags |= number() ? IBV_SEND_SOLICITED : 0;
	return flags | (number() ? IBV_SEND_FENCE : 0);
}

static int slices(struct ibv_sge *list)
{
	int count = number();

	CHECK(count <= MAX_SGES);
	for (int i = 0; i < count; i++) {
		list[i].addr = base + number();
		list[i].length = number();
		list[i].lkey = a.mr->lkey;
	}
	return count;
}

static void create_cq(void)
{
	struct ibv_cq_init_attr_ex attr = {.wc_flags = IBV_WC_STANDARD_FLAGS};
	struct mlx5dv_cq_init_attr wide = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 128};

	CHECK(attr.channel = a.channel = ibv_create_comp_channel(ctx));
	attr.cqe = number();
	if (number())
		CHECK(a.cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(ctx, &attr, &wide)));
	else
		CHECK(a.cq = ibv_create_cq(ctx, attr.cqe, NULL, a.channel, 0));
}

static void create_srq(void)
{
	struct ibv_srq_init_attr init = {};

	init.attr.max_wr = number();
	init.attr.max_sge = number();
	CHECK(a.srq = ibv_create_srq(pd, &init));
}

static void create_mr(void)
{
	size_t size = number();
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | knobs.qp_access_flags;
	/* An IOVA would not do: libmlx5 copies small results to a request's address. */
	void *place = (void *)number();

	a.buf = mmap(place, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED_NOREPLACE : 0), -1, 0);
	CHECK(a.buf != MAP_FAILED);
	base = (uintptr_t)a.buf;
	access |= number() ? IBV_ACCESS_RELAXED_ORDERING : 0;
	CHECK(a.mr = ibv_reg_mr(pd, a.buf, size, access));
	printf("= %lx %x\n", base, a.mr->rkey);
}

static void allow_flush(void) { knobs.qp_access_flags |= ACCESS_FLUSH_GLOBAL; }

static void create_qp(void)
{
	struct ibv_qp_init_attr_ex init = {.send_cq = a.cq, .recv_cq = a.cq, .srq = a.srq, .pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD};

	init.qp_type = a.type = number();
	init.cap.max_send_wr = number();
	init.cap.max_recv_wr = number();
	init.cap.max_send_sge = number();
	init.cap.max_recv_sge = number();
	init.cap.max_inline_data = number();
	knobs.qkey = number();
	if (number()) {
		init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		init.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE;
	}
	CHECK(a.qp = ibv_create_qp_ex(ctx, &init));
	if (a.type == IBV_QPT_UC)
		knobs.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	a.port = 1;
	to_init(&a);

	union ibv_gid gid;
	EQUAL(ibv_query_gid(ctx, a.port, gid_index, &gid), 0);
	printf("= %x %x ", a.qp->qp_num, port_of(a.port).lid);
	for (size_t i = 0; i < sizeof(gid); i++)
		printf("%02x", gid.raw[i]);
	puts("");
}

static void connect_qp(void)
{
	struct ibv_ah_attr to = {.port_num = a.port, .grh.sgid_index = gid_index};

	peer_qpn = number();
	peer_qkey = number();
	knobs.rq_psn = number();
	knobs.sq_psn = number();
	to.dlid = number();
	to.sl = number();
	if ((to.is_global = number())) {
		to.grh.traffic_class = number();
		to.grh.flow_label = number();
		to.grh.hop_limit = number();
		bytes(&to.grh.dgid, sizeof(to.grh.dgid));
	}
	knobs.path_mtu = port_of(a.port).active_mtu;
	knobs.max_rd_atomic = knobs.max_dest_rd_atomic = 16;
	knobs.min_rnr_timer = 12;
	to_rtr_along(&a, to, peer_qpn);
	to_rts(&a);
	if (a.type == IBV_QPT_UD)
		CHECK(ah = ibv_create_ah(pd, &to));
	puts("=");
}

static void store(void)
{
	bytes(a.buf, a.mr->length);
	puts("=");
}

static void load(void)
{
	puts("=");
	EQUAL(fwrite(a.buf, 1, a.mr->length, stdout), a.mr->length);
}

static void read_send(struct ibv_send_wr *wr, unsigned char *inline_data, size_t room)
{
	wr->wr_id = number();
	wr->opcode = named(requests);
	wr->send_flags = send_flags();
	uint32_t imm = number(), invalidate = number();
	uint64_t addr = number(), rkey = number(), compare = number(), value = number();

	if (wr->opcode == IBV_WR_SEND_WITH_INV || wr->opcode == IBV_WR_LOCAL_INV)
		wr->invalidate_rkey = invalidate;
	else
		wr->imm_data = htobe32(imm);
	if (a.type == IBV_QPT_UD)
		wr->wr.ud = (typeof(wr->wr.ud)){ah, peer_qpn, peer_qkey};
	else if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		wr->wr.atomic = (typeof(wr->wr.atomic)){.remote_addr = addr, .rkey = rkey, .compare_add = compare, .swap = value};
	else if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr->wr.atomic = (typeof(wr->wr.atomic)){.remote_addr = addr, .rkey = rkey, .compare_add = value};
	else
		wr->wr.rdma = (typeof(wr->wr.rdma)){addr, rkey};

	wr->num_sge = slices(wr->sg_list);
	size_t length = number();
	CHECK(length <= room);
	bytes(inline_data, length);
	if (length) {
		wr->sg_list[wr->num_sge++] = (struct ibv_sge){(uintptr_t)inline_data, length};
		wr->send_flags |= IBV_SEND_INLINE;
	}
}

static void post_send(void)
{
	static struct ibv_sge lists[MAX_BATCH][MAX_SGES + 1];
	static unsigned char inline_data[MAX_BATCH][1024];
	struct ibv_send_wr wrs[MAX_BATCH], *bad;
	int count = number();

	CHECK(count > 0 && count <= MAX_BATCH);
	for (int i = 0; i < count; i++) {
		wrs[i] = (struct ibv_send_wr){.sg_list = lists[i], .next = i + 1 < count ? &wrs[i + 1] : NULL};
		read_send(&wrs[i], inline_data[i], sizeof(inline_data[i]));
	}
	EQUAL(ibv_post_send(a.qp, wrs, &bad), 0);
	puts("=");
}

static void post_recv(void)
{
	static struct ibv_sge lists[MAX_BATCH][MAX_SGES];
	struct ibv_recv_wr wrs[MAX_BATCH], *bad;
	int count = number();

	CHECK(count > 0 && count <= MAX_BATCH);
	for (int i = 0; i < count; i++) {
		wrs[i] = (struct ibv_recv_wr){.wr_id = number(), .sg_list = lists[i], .next = i + 1 < count ? &wrs[i + 1] : NULL};
		wrs[i].num_sge = slices(lists[i]);
	}
	EQUAL(a.srq ? ibv_post_srq_recv(a.srq, wrs, &bad) : ibv_post_recv(a.qp, wrs, &bad), 0);
	puts("=");
}

static void atomic_write(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	CHECK(qp);
	ibv_wr_start(qp);
	qp->wr_id = number();
	qp->wr_flags = IBV_SEND_SIGNALED;
	uint64_t addr = number(), rkey = number(), value = number();
	ibv_wr_atomic_write(qp, rkey, addr, &value);
	EQUAL(ibv_wr_complete(qp), 0);
	puts("=");
}

/* bind_window binds the one window of a type, and creates it first if need be. */
static void bind_window(void)
{
	enum ibv_mw_type type = number();
	struct ibv_mw_bind bind = {.bind_info.mr = a.mr};

	CHECK(type < COUNT(windows));
	struct ibv_mw *mw = windows[type] = windows[type] ?: ibv_alloc_mw(pd, type);
	CHECK(mw);
	bind.wr_id = number();
	bind.send_flags = send_flags();
	bind.bind_info.addr = base + number();
	bind.bind_info.length = number();
	bind.bind_info.mw_access_flags = number() ? IBV_ACCESS_REMOTE_READ : 0;
	bind.bind_info.mw_access_flags |= number() ? IBV_ACCESS_REMOTE_WRITE : 0;
	bind.bind_info.mw_access_flags |= number() ? IBV_ACCESS_REMOTE_ATOMIC : 0;
	if (type == IBV_MW_TYPE_1) {
		EQUAL(ibv_bind_mw(a.qp, mw, &bind), 0);
	} else {
		struct ibv_send_wr *bad, wr = {
			.wr_id = bind.wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind.send_flags,
			.bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind.bind_info},
		};

		EQUAL(ibv_post_send(a.qp, &wr, &bad), 0);
		mw->rkey = wr.bind_mw.rkey;
	}
	printf("= %lx %x\n", bind.bind_info.addr, mw->rkey);
}

static void await(void)
{
	/* rxe passes on the kernel's IB_WC_WITH_INVALIDATE, which is another flag here. */
	int with_invalidate = device.vendor_id == VENDOR_RXE ? IBV_WC_IP_CSUM_OK : IBV_WC_WITH_INV;

	for (int count = number(); count > 0; count--) {
		struct ibv_wc wc = next(&a);
		int imm = !!(wc.wc_flags & IBV_WC_WITH_IMM), invalidated = !!(wc.wc_flags & with_invalidate);

		printf("= %lx %x %s %x %x %x %x %x %x %x %x %x %x\n", wc.wr_id, wc.status, name_of(results, wc.opcode), wc.qp_num,
		       wc.byte_len, imm, invalidated, !!(wc.wc_flags & IBV_WC_GRH), imm ? be32toh(wc.imm_data) : 0,
		       invalidated ? wc.invalidated_rkey : 0, wc.src_qp, wc.slid, wc.sl);
	}
}

static void arm(void) { EQUAL(ibv_req_notify_cq(a.cq, number()), 0); }

static void wake(void)
{
	struct ibv_cq *cq;
	void *context;

	EQUAL(ibv_get_cq_event(a.channel, &cq, &context), 0);
	ibv_ack_cq_events(cq, 1);
}

static void resize_cq(void) { EQUAL(ibv_resize_cq(a.cq, number()), 0); }

static void limit_srq(void) { EQUAL(ibv_modify_srq(a.srq, &(struct ibv_srq_attr){.srq_limit = number()}, IBV_SRQ_LIMIT), 0); }

static void fail_qp(void) { move(&a, IBV_QPS_ERR, 0); }

static void reset_qp(void)
{
	move(&a, IBV_QPS_RESET, 0);
	to_init(&a);
}

/* destroy returns to the state before the first command. */
static void destroy(void)
{
	for (size_t type = 0; type < COUNT(windows); type++) {
		CHECK(!windows[type] || !ibv_dealloc_mw(windows[type]));
		windows[type] = NULL;
	}
	EQUAL(ibv_destroy_qp(a.qp), 0);
	CHECK(!ah || !ibv_destroy_ah(ah));
	CHECK(!a.srq || !ibv_destroy_srq(a.srq));
	EQUAL(ibv_destroy_cq(a.cq), 0);
	EQUAL(ibv_destroy_comp_channel(a.channel), 0);
	size_t size = a.mr->length;
	EQUAL(ibv_dereg_mr(a.mr), 0);
	EQUAL(munmap(a.buf, size), 0);
	a = (struct end){};
	ah = NULL;
	knobs.qp_access_flags = device.atomic_cap ? REMOTE : REMOTE & ~IBV_ACCESS_REMOTE_ATOMIC;
	puts("=");
}

static const struct test_case commands[] = {
	CASE(create_cq), CASE(create_srq), CASE(create_mr), CASE(allow_flush), CASE(create_qp), CASE(connect_qp),
	CASE(store), CASE(load), CASE(post_send), CASE(post_recv), CASE(atomic_write), CASE(bind_window), CASE(await),
	CASE(arm), CASE(wake), CASE(resize_cq), CASE(limit_srq), CASE(fail_qp), CASE(reset_qp), CASE(destroy),
};

static void serve(void)
{
	char word[16];

	alarm(0); /* the client ends a hang */
	while (scanf("%15s", word) == 1) {
		size_t i = 0;

		while (i < COUNT(commands) && strcmp(commands[i].name, word))
			i++;
		CHECK(i < COUNT(commands));
		commands[i].run();
		fflush(stdout);
	}
}

int main(int argc, char **argv) { return run_case(argc, argv, &(struct test_case)CASE(serve), 1); }
