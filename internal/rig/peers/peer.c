/* One QP on libibverbs, which does what its standard input says. That is a; XRC
 * and DC receive through a second, b.
 *
 * Usage: peer DEVICE GID serve
 *
 * A command is a word and its arguments, with numbers in hexadecimal. Each
 * function below reads its own, in order. An answer is a line that starts with
 * "="; any other output is a failure's last words. test/interop is the client.
 */
#include "model_common.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>

enum {
	MAX_BATCH = 64,
	MAX_SGES = 32,
	VENDOR_RXE = 0xffffff,
	ACCESS_FLUSH_GLOBAL = 1 << 8, /* the kernel's; libibverbs 44 only passes it on */
	DC_INITIATOR = 128, /* the client's numbers for the kinds of IBV_QPT_DRIVER */
	DC_TARGET,
	SRD,
	RESOLVE_MS = 60000,
	WINDOW_LIST = 3,
};

enum memory { PINNED, ON_DEMAND, IMPLICIT, REREGISTERED };

static uint64_t base; /* the region's address */
static size_t size;
static int b_is_opened;
static struct ibv_ah *ah;
static struct ibv_xrcd *domain;
static struct ibv_flow *flow;
static struct mlx5dv_mkey *list_key;
static uint32_t peer_qpn, peer_qkey, peer_srq;
static uint64_t peer_dc_key;
static struct rdma_event_channel *events;
static struct rdma_cm_id *listener, *connection;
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
	{"bind", MLX5DV_WC_UMR},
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
	flags |= number() ? IBV_SEND_IP_CSUM : 0;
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

/* open_domain takes a file's name, or "-" for a domain of its own. */
static void open_domain(void)
{
	struct ibv_xrcd_init_attr init = {.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT};
	char name[256];

	EQUAL(scanf("%255s", name), 1);
	CHECK(!strcmp(name, "-") || (init.fd = open(name, O_RDONLY)) >= 0);
	CHECK(domain = ibv_open_xrcd(ctx, &init));
	CHECK(init.fd < 0 || !close(init.fd));
}

static void create_srq(void)
{
	struct ibv_srq_init_attr_ex init = {
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = domain, .cq = a.cq,
	};
	uint32_t srq_number = 0;

	init.attr.max_wr = number();
	init.attr.max_sge = number();
	CHECK(a.srq = domain ? ibv_create_srq_ex(ctx, &init) : ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = init.attr}));
	CHECK(!domain || !ibv_get_srq_num(a.srq, &srq_number));
	printf("= %x\n", srq_number);
}

static void create_mr(void)
{
	size = number();
	int access = IBV_ACCESS_LOCAL_WRITE | (device.max_mw ? IBV_ACCESS_MW_BIND : 0) | knobs.qp_access_flags;
	/* An IOVA would not do: libmlx5 copies small results to a request's address. */
	void *place = (void *)number();

	a.buf = mmap(place, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED_NOREPLACE : 0), -1, 0);
	CHECK(a.buf != MAP_FAILED);
	base = (uintptr_t)a.buf;
	access |= number() ? IBV_ACCESS_RELAXED_ORDERING : 0;
	enum memory kind = number();
	if (kind == REREGISTERED) {
		CHECK(a.mr = ibv_reg_mr(pd, &device, sizeof(device), 0));
		EQUAL(ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS, NULL, a.buf, size, access), 0);
	} else {
		access |= kind == PINNED ? 0 : IBV_ACCESS_ON_DEMAND;
		CHECK(a.mr = kind == IMPLICIT ? ibv_reg_mr(pd, NULL, SIZE_MAX, access) : ibv_reg_mr(pd, a.buf, size, access));
	}
	printf("= %lx %x\n", base, a.mr->rkey);
}

static void allow_flush(void) { knobs.qp_access_flags |= ACCESS_FLUSH_GLOBAL; }

enum {
	LOCAL = IBV_QP_PORT | IBV_QP_PKEY_INDEX,
	SERVING = LOCAL | IBV_QP_ACCESS_FLAGS,
	ROUTE = IBV_QP_AV | IBV_QP_PATH_MTU,
	CONNECTION = ROUTE | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
	RESPONDER = CONNECTION | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	REQUESTER = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

/* The attributes that take each type of QP to each state. */
static const struct { int init, rtr, rts; } moves[] = {
	[IBV_QPT_RC] = {SERVING, RESPONDER, REQUESTER},
	[IBV_QPT_UC] = {SERVING, CONNECTION, IBV_QP_SQ_PSN},
	[IBV_QPT_UD] = {LOCAL | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN},
	[IBV_QPT_RAW_PACKET] = {IBV_QP_PORT},
	[IBV_QPT_XRC_SEND] = {SERVING, CONNECTION, REQUESTER},
	[IBV_QPT_XRC_RECV] = {SERVING, RESPONDER, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT},
	[DC_INITIATOR] = {LOCAL, ROUTE, REQUESTER},
	[DC_TARGET] = {SERVING, ROUTE | IBV_QP_MIN_RNR_TIMER},
	[SRD] = {LOCAL | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY},
};

/* create_srd asks for writes too, unless this libefa is too old for them. */
static struct ibv_qp *create_srd(struct ibv_qp_init_attr_ex init)
{
	struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
	const uint64_t writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;

	init.qp_type = IBV_QPT_DRIVER;
	init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	init.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ | writes;
	struct ibv_qp *qp = efadv_create_qp_ex(ctx, &init, &srd, sizeof(srd));

	init.send_ops_flags &= ~writes;
	return qp ?: efadv_create_qp_ex(ctx, &init, &srd, sizeof(srd));
}

static struct end *either(void) { return number() ? &b : &a; }

static void create_qp(void)
{
	struct ibv_qp_init_attr_ex init = {.send_cq = a.cq, .recv_cq = a.cq, .pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD};
	struct mlx5dv_qp_init_attr extra = {};
	struct end *e = either();
	int type = number();

	CHECK(type < COUNT(moves));
	init.qp_type = e->type = type;
	init.srq = number() ? a.srq : NULL;
	init.cap.max_send_wr = number();
	init.cap.max_recv_wr = number();
	init.cap.max_send_sge = number();
	init.cap.max_recv_sge = number();
	init.cap.max_inline_data = number();
	knobs.qkey = number();
	uint64_t dc_key = number(), lists = number();
	init.send_ops_flags = number() ? IBV_QP_EX_WITH_ATOMIC_WRITE : 0;

	if (type == IBV_QPT_XRC_RECV)
		init = (struct ibv_qp_init_attr_ex){.qp_type = type, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
	if (type == DC_INITIATOR || type == DC_TARGET) {
		init.qp_type = IBV_QPT_DRIVER;
		extra.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
		extra.dc_init_attr.dc_type = type == DC_TARGET ? MLX5DV_DCTYPE_DCT : MLX5DV_DCTYPE_DCI;
		extra.dc_init_attr.dct_access_key = dc_key;
	}
	if (lists) {
		extra.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
		extra.send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST;
	}
	/* libmlx5 sizes entries for the largest of these. */
	if (lists || type == DC_INITIATOR)
		init.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | (device.atomic_cap ? IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD : 0);
	if (init.send_ops_flags)
		init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	if (type == SRD)
		CHECK(e->qp = create_srd(init));
	else
		CHECK(e->qp = extra.comp_mask ? mlx5dv_create_qp(ctx, &init, &extra) : ibv_create_qp_ex(ctx, &init));
	if (type == IBV_QPT_UC)
		knobs.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	e->port = 1;
	move(e, IBV_QPS_INIT, moves[type].init);

	union ibv_gid gid;
	EQUAL(ibv_query_gid(ctx, e->port, gid_index, &gid), 0);
	printf("= %x %x ", e->qp->qp_num, port_of(e->port).lid);
	for (size_t i = 0; i < sizeof(gid); i++)
		printf("%02x", gid.raw[i]);
	puts("");
}

/* hold_qp lets go of b, and opens another process's in its place unless the number is zero. */
static void hold_qp(void)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = number(), .xrcd = domain, .qp_type = IBV_QPT_XRC_RECV,
	};

	EQUAL(ibv_destroy_qp(b.qp), 0);
	b.qp = NULL;
	b_is_opened = attr.qp_num != 0;
	CHECK(!b_is_opened || (b.qp = ibv_open_qp(ctx, &attr)));
	puts("=");
}

/* connect_qp answers with the QP's number, which a DC target gets only now. */
static void connect_qp(void)
{
	struct end *e = either();
	struct ibv_ah_attr to = {.port_num = e->port, .grh.sgid_index = gid_index};

	knobs.dest_qp_num = number();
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
	knobs.ah_attr = to;
	knobs.path_mtu = port_of(e->port).active_mtu;
	knobs.max_rd_atomic = knobs.max_dest_rd_atomic = 16;
	knobs.min_rnr_timer = 12;
	move(e, IBV_QPS_RTR, moves[e->type].rtr);
	if ((int)e->type != DC_TARGET)
		move(e, IBV_QPS_RTS, moves[e->type].rts);
	if (!ah && (e->type == IBV_QPT_UD || (int)e->type == DC_INITIATOR || (int)e->type == SRD))
		CHECK(ah = ibv_create_ah(pd, &to));
	printf("= %x\n", e->qp->qp_num);
}

static struct sockaddr_in new_id(struct rdma_cm_id **id)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htobe16(number())};

	bytes(&at.sin_addr, sizeof(at.sin_addr));
	CHECK(events = events ?: rdma_create_event_channel());
	EQUAL(rdma_create_id(events, id, NULL, RDMA_PS_TCP), 0);
	return at;
}

static struct rdma_cm_id *hear(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	EQUAL(rdma_get_cm_event(events, &event), 0);
	EQUAL(event->event, type);
	struct rdma_cm_id *id = event->id;

	EQUAL(rdma_ack_cm_event(event), 0);
	return id;
}

static void shake(int (*step)(struct rdma_cm_id *, struct rdma_conn_param *))
{
	EQUAL(step(connection, &(struct rdma_conn_param){.qp_num = a.qp->qp_num, .initiator_depth = 16, .responder_resources = 16}), 0);
	hear(RDMA_CM_EVENT_ESTABLISHED);
	puts("=");
}

/* dial and pick_up connect a QP on iWARP, where only librdmacm can. */
static void dial(void)
{
	struct sockaddr_in to = new_id(&connection);

	EQUAL(rdma_resolve_addr(connection, NULL, (void *)&to, RESOLVE_MS), 0);
	hear(RDMA_CM_EVENT_ADDR_RESOLVED);
	EQUAL(rdma_resolve_route(connection, RESOLVE_MS), 0);
	hear(RDMA_CM_EVENT_ROUTE_RESOLVED);
	shake(rdma_connect);
}

/* pick_up answers with its port, and again once it has accepted a connection. */
static void pick_up(void)
{
	struct sockaddr_in at = new_id(&listener);

	EQUAL(rdma_bind_addr(listener, (void *)&at), 0);
	EQUAL(rdma_listen(listener, 1), 0);
	printf("= %x\n", be16toh(rdma_get_src_port(listener)));
	connection = hear(RDMA_CM_EVENT_CONNECT_REQUEST);
	shake(rdma_accept);
}

/* aim sets what requests name, on the transports where they do. */
static void aim(void)
{
	peer_qpn = number();
	peer_qkey = number();
	peer_srq = number();
	peer_dc_key = number();
}

/* create_flow matches a destination MAC, an IPv4 source prefix and a UDP destination port. */
static void create_flow(void)
{
	struct __attribute__((packed, aligned(4))) {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_eth eth;
		struct ibv_flow_spec_ipv4 ip;
		struct ibv_flow_spec_tcp_udp udp;
	} rule = {
		{.size = sizeof(rule), .num_of_specs = 3, .port = a.port},
		{.type = IBV_FLOW_SPEC_ETH, .size = sizeof(rule.eth)},
		{.type = IBV_FLOW_SPEC_IPV4, .size = sizeof(rule.ip)},
		{.type = IBV_FLOW_SPEC_UDP, .size = sizeof(rule.udp), .mask.dst_port = 0xffff},
	};

	rule.udp.val.dst_port = htobe16(number());
	rule.ip.mask.src_ip = htobe32(~0u << (32 - number()));
	bytes(&rule.ip.val.src_ip, sizeof(rule.ip.val.src_ip));
	bytes(rule.eth.val.dst_mac, sizeof(rule.eth.val.dst_mac));
	memset(rule.eth.mask.dst_mac, 0xff, sizeof(rule.eth.mask.dst_mac));
	CHECK(flow = ibv_create_flow(a.qp, &rule.attr));
	puts("=");
}

static void store(void)
{
	bytes(a.buf, size);
	puts("=");
}

static void load(void)
{
	puts("=");
	EQUAL(fwrite(a.buf, 1, size, stdout), size);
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

	wr->qp_type.xrc.remote_srqn = peer_srq;
	wr->num_sge = slices(wr->sg_list);
	size_t length = number();
	CHECK(length <= room);
	bytes(inline_data, length);
	if (length) {
		wr->sg_list[wr->num_sge++] = (struct ibv_sge){(uintptr_t)inline_data, length};
		wr->send_flags |= IBV_SEND_INLINE;
	}
}

/* post_built posts a list through the builders, which alone can address DC and SRD. */
static int post_built(struct ibv_send_wr *wr)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	for (ibv_wr_start(qp); wr; wr = wr->next) {
		typeof(wr->wr.rdma) to = wr->wr.rdma;
		typeof(wr->wr.atomic) word = wr->wr.atomic;

		qp->wr_id = wr->wr_id;
		qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
		switch (wr->opcode) {
		case IBV_WR_SEND: ibv_wr_send(qp); break;
		case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(qp, wr->imm_data); break;
		case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, to.rkey, to.remote_addr); break;
		case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, to.rkey, to.remote_addr, wr->imm_data); break;
		case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, to.rkey, to.remote_addr); break;
		case IBV_WR_ATOMIC_CMP_AND_SWP: ibv_wr_atomic_cmp_swp(qp, word.rkey, word.remote_addr, word.compare_add, word.swap); break;
		case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(qp, word.rkey, word.remote_addr, word.compare_add); break;
		default: return EINVAL;
		}
		if ((int)a.type == SRD)
			ibv_wr_set_ud_addr(qp, ah, peer_qpn, peer_qkey);
		else
			mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), ah, peer_qpn, peer_dc_key);
		if (wr->send_flags & IBV_SEND_INLINE)
			ibv_wr_set_inline_data(qp, (void *)wr->sg_list->addr, wr->sg_list->length);
		else
			ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
	}
	return ibv_wr_complete(qp);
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
	EQUAL((int)a.type >= DC_INITIATOR ? post_built(wrs) : ibv_post_send(a.qp, wrs, &bad), 0);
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

static void bind_list(struct ibv_mw_bind *bind, int count, struct ibv_sge *list)
{
	struct mlx5dv_mkey_init_attr init = {
		.pd = pd, .max_entries = MAX_SGES,
		.create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE,
	};
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	int access = bind->bind_info.mw_access_flags;

	if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC))
		access |= IBV_ACCESS_LOCAL_WRITE; /* as for any region */
	CHECK(list_key = list_key ?: mlx5dv_create_mkey(&init));
	ibv_wr_start(qp);
	qp->wr_id = bind->wr_id;
	qp->wr_flags = bind->send_flags | IBV_SEND_INLINE;
	mlx5dv_wr_mr_list(mlx5dv_qp_ex_from_ibv_qp_ex(qp), list_key, access, count, list);
	EQUAL(ibv_wr_complete(qp), 0);
	printf("= 0 %x\n", list_key->rkey);
}

/* bind_window binds the one window of a type, and creates it first if need be. */
static void bind_window(void)
{
	int type = number();
	struct ibv_sge list[MAX_SGES];
	struct ibv_mw_bind bind = {.wr_id = number(), .bind_info.mr = a.mr};

	bind.send_flags = send_flags();
	int count = slices(list);
	bind.bind_info.addr = list[0].addr;
	bind.bind_info.length = list[0].length;
	bind.bind_info.mw_access_flags = number() ? IBV_ACCESS_REMOTE_READ : 0;
	bind.bind_info.mw_access_flags |= number() ? IBV_ACCESS_REMOTE_WRITE : 0;
	bind.bind_info.mw_access_flags |= number() ? IBV_ACCESS_REMOTE_ATOMIC : 0;
	if (type == WINDOW_LIST)
		return bind_list(&bind, count, list);

	CHECK(type < COUNT(windows) && count == 1);
	struct ibv_mw *mw = windows[type] = windows[type] ?: ibv_alloc_mw(pd, type);
	CHECK(mw);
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
		int checked = a.type == IBV_QPT_RAW_PACKET && wc.wc_flags & IBV_WC_IP_CSUM_OK;

		printf("= %lx %x %s %x %x %x %x %x %x %x %x %x %x %x\n", wc.wr_id, wc.status, name_of(results, wc.opcode), wc.qp_num,
		       wc.byte_len, imm, invalidated, !!(wc.wc_flags & IBV_WC_GRH), checked, imm ? be32toh(wc.imm_data) : 0,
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

static void moderate_cq(void)
{
	struct ibv_modify_cq_attr attr = {.attr_mask = IBV_CQ_ATTR_MODERATE};

	attr.moderate.cq_count = number();
	attr.moderate.cq_period = number();
	EQUAL(ibv_modify_cq(a.cq, &attr), 0);
}

static void restart_qp(void)
{
	struct end *e = either();

	move(e, IBV_QPS_ERR, 0);
	move(e, IBV_QPS_RESET, 0);
	move(e, IBV_QPS_INIT, moves[e->type].init);
}

/* destroy returns to the state before the first command. */
static void destroy(void)
{
	/* libmlx5 crashes in destroying an opened QP, whose doorbell record it frees though there is none. */
	if (b_is_opened) {
		puts("=");
		exit(0);
	}
	for (size_t type = 0; type < COUNT(windows); type++) {
		CHECK(!windows[type] || !ibv_dealloc_mw(windows[type]));
		windows[type] = NULL;
	}
	CHECK(!list_key || !mlx5dv_destroy_mkey(list_key));
	CHECK(!connection || !rdma_destroy_id(connection));
	CHECK(!listener || !rdma_destroy_id(listener));
	CHECK(!flow || !ibv_destroy_flow(flow));
	EQUAL(ibv_destroy_qp(a.qp), 0);
	CHECK(!b.qp || !ibv_destroy_qp(b.qp));
	CHECK(!ah || !ibv_destroy_ah(ah));
	CHECK(!a.srq || !ibv_destroy_srq(a.srq));
	CHECK(!domain || !ibv_close_xrcd(domain));
	EQUAL(ibv_destroy_cq(a.cq), 0);
	EQUAL(ibv_destroy_comp_channel(a.channel), 0);
	EQUAL(ibv_dereg_mr(a.mr), 0);
	EQUAL(munmap(a.buf, size), 0);
	a = b = (struct end){};
	ah = NULL;
	domain = NULL;
	flow = NULL;
	connection = listener = NULL;
	list_key = NULL;
	knobs.qp_access_flags = device.atomic_cap ? REMOTE : REMOTE & ~IBV_ACCESS_REMOTE_ATOMIC;
	puts("=");
}

static const struct test_case commands[] = {
	CASE(create_cq), CASE(open_domain), CASE(create_srq), CASE(create_mr), CASE(allow_flush), CASE(create_qp), CASE(hold_qp),
	CASE(connect_qp), CASE(dial), CASE(pick_up), CASE(aim), CASE(create_flow), CASE(store), CASE(load), CASE(post_send),
	CASE(post_recv), CASE(atomic_write), CASE(bind_window), CASE(await), CASE(arm), CASE(wake), CASE(resize_cq),
	CASE(limit_srq), CASE(moderate_cq), CASE(restart_qp), CASE(destroy),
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
