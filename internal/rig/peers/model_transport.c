/* Operations, addressing and QP attributes on the ConnectX model, through libmlx5. */
#include <arpa/inet.h>
#include <netinet/ip.h>

#include "model_common.h"

/* Sizes on each side of the limits of scatter-to-CQE, inlining, the MTU and a page. */
static const int sizes[] = {0, 1, 32, 33, 64, 65, 128, 1024, 1025, SIZE - 1};

static void arrived(int offset, int length)
{
	CHECK(!memcmp(b.buf + offset, a.buf, length));
	EQUAL(b.buf[offset + length], 0);
	memset(b.buf, 0, SIZE);
}

static void sends_and_writes(void)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
	};

	for (int o = 0; o < COUNT(opcodes); o++)
		for (int s = 0; s < 2 * COUNT(sizes); s++) {
			int size = sizes[s / 2], immediate = o % 2;
			struct request r = request(opcodes[o], size);

			r.wr.imm_data = htonl(0x01020300 + s);
			if (s % 2 && size <= 128)
				r.wr.send_flags |= IBV_SEND_INLINE;
			if (opcodes[o] != IBV_WR_RDMA_WRITE)
				receive(&b, s);
			SUCCEED(&a, r);
			if (opcodes[o] != IBV_WR_RDMA_WRITE) {
				struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);

				EQUAL(wc.wr_id, s);
				EQUAL(wc.byte_len, size);
				EQUAL(wc.opcode, opcodes[o] == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
				EQUAL(!!(wc.wc_flags & IBV_WC_WITH_IMM), immediate);
				CHECK(!immediate || wc.imm_data == r.wr.imm_data);
			}
			arrived(0, size);
		}
}

static void reads(void)
{
	memcpy(b.buf, a.buf, SIZE);
	for (int s = 0; s < COUNT(sizes); s++) {
		memset(a.buf, 0, SIZE);
		EQUAL(SUCCEED(&a, request(IBV_WR_RDMA_READ, sizes[s])).byte_len, sizes[s]);
		CHECK(!memcmp(a.buf, b.buf, sizes[s]));
		EQUAL(a.buf[sizes[s]], 0);
	}
}

static void rc(void)
{
	pair(IBV_QPT_RC);
	sends_and_writes();
	reads();
}

static void uc(void)
{
	pair(IBV_QPT_UC);
	sends_and_writes();
}

static void large_cqes(void)
{
	struct ibv_cq_init_attr_ex attr = {.cqe = 15};
	struct mlx5dv_cq_init_attr dv = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 128};

	CHECK(a.cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(ctx, &attr, &dv)));
	CHECK(b.cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(ctx, &attr, &dv)));
	a.signal_all = 1;
	rc();
}

/* A scattered payload reaches its buffer only when libmlx5 polls. */
static void scatter_to_cqe(void)
{
	a.signal_all = 1;
	pair(IBV_QPT_RC);
	receive(&b, 1);
	SUCCEED(&a, request(IBV_WR_SEND, 32));
	EQUAL(b.buf[0], 0);
	EXPECT(&b, IBV_WC_SUCCESS);
	arrived(0, 32);

	post(&a, request(IBV_WR_RDMA_READ, 1));
	EQUAL(a.buf[0], 1);
	EXPECT(&a, IBV_WC_SUCCESS);
	EQUAL(a.buf[0], 0);
	a.buf[0] = 1;
	reads();
}

static void atomics(void)
{
	const uint64_t first = 0x01020304050607ff, second = 0x1112131415161718;

	skip_unless(device.atomic_cap, "atomics");
	pair(IBV_QPT_RC);
	uint64_t *result = (uint64_t *)a.buf, *target = (uint64_t *)b.buf;
	*target = first;
	struct request r = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	r.wr.wr.atomic.compare_add = 2;
	EQUAL(SUCCEED(&a, r).opcode, IBV_WC_FETCH_ADD);
	EQUAL(*result, first);
	EQUAL(*target, first + 2);

	r = request(IBV_WR_ATOMIC_CMP_AND_SWP, 8);
	r.wr.wr.atomic.compare_add = first;
	r.wr.wr.atomic.swap = second;
	EQUAL(SUCCEED(&a, r).opcode, IBV_WC_COMP_SWAP);
	EQUAL(*result, first + 2);
	EQUAL(*target, first + 2);
	r.wr.wr.atomic.compare_add = first + 2;
	SUCCEED(&a, r);
	EQUAL(*result, first + 2);
	EQUAL(*target, second);
}

static void atomics_scattered(void)
{
	a.signal_all = 1;
	atomics();
}

static void check_header(struct ibv_ah_attr *ah)
{
	struct ibv_gid_entry gid;

	EQUAL(ibv_query_gid_ex(ctx, a.port, gid_index, &gid, 0), 0);
	if (gid.gid_type == IBV_GID_TYPE_ROCE_V2 && IN6_IS_ADDR_V4MAPPED((struct in6_addr *)gid.gid.raw)) {
		struct iphdr *ip = (struct iphdr *)(b.buf + 20);

		EQUAL(ip->version, 4);
		EQUAL(ip->tos, ah->grh.traffic_class);
		EQUAL(ip->ttl, ah->grh.hop_limit);
		EQUAL(ip->protocol, IPPROTO_UDP);
		CHECK(!memcmp(&ip->saddr, gid.gid.raw + 12, 4));
		return;
	}
	struct ibv_grh *grh = (struct ibv_grh *)b.buf;
	EQUAL(ntohl(grh->version_tclass_flow), 6 << 28 | ah->grh.traffic_class << 20 | ah->grh.flow_label);
	EQUAL(grh->hop_limit, ah->grh.hop_limit);
	EQUAL(grh->next_hdr, gid.gid_type == IBV_GID_TYPE_ROCE_V2 ? IPPROTO_UDP : 0x1b);
	CHECK(!memcmp(&grh->sgid, &gid.gid, 16));
	CHECK(!memcmp(&grh->dgid, &ah->grh.dgid, 16));
}

static void ud(void)
{
	pair(IBV_QPT_UD);
	struct ibv_ah_attr ah = path(&a, &b);
	ah.sl = 5;
	ah.grh.traffic_class = 0x68;
	ah.grh.flow_label = 0xabcde;
	ah.grh.hop_limit = 33;
	struct request r = request(IBV_WR_SEND_WITH_IMM, 100);
	CHECK(r.wr.wr.ud.ah = ibv_create_ah(pd, &ah));
	r.wr.imm_data = htonl(0x01020304);
	receive(&b, 1);
	SUCCEED(&a, r);

	struct ibv_wc wc = EXPECT(&b, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, GRH + 100);
	EQUAL(wc.src_qp, a.qp->qp_num);
	EQUAL(wc.imm_data, r.wr.imm_data);
	EQUAL(!!(wc.wc_flags & IBV_WC_GRH), ah.is_global);
	if (ah.is_global)
		check_header(&ah);
	if (!ethernet()) {
		EQUAL(wc.sl, ah.sl);
		EQUAL(wc.slid, port_of(a.port).lid);
	}

	/* libibverbs reads the header too, checksum included, to address the reply. */
	CHECK(r.wr.wr.ud.ah = ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)b.buf, b.port));
	arrived(GRH, 100);
	r.wr.wr.ud.remote_qpn = wc.src_qp;
	receive(&a, 2);
	SUCCEED(&b, r);
	EQUAL(EXPECT(&a, IBV_WC_SUCCESS).src_qp, b.qp->qp_num);
}

static void multicast(void)
{
	const int lid = 0xc001;
	union ibv_gid group = {.raw = {0xff, 0x0e, [15] = 0x42}};
	struct end c = {0};

	gid_index = 0; /* link-local, so that the group is of the same family */
	pair(IBV_QPT_UD);
	make(&c, IBV_QPT_UD);
	to_rtr(&c, &a);
	EQUAL(ibv_attach_mcast(b.qp, &group, lid), 0);
	EQUAL(ibv_attach_mcast(c.qp, &group, lid), 0);
	struct ibv_ah_attr ah = path(&a, &b);
	ah.dlid = lid;
	ah.grh.dgid = group;
	struct request r = request(IBV_WR_SEND, 100);
	CHECK(r.wr.wr.ud.ah = ibv_create_ah(pd, &ah));
	r.wr.wr.ud.remote_qpn = 0xffffff;

	for (int attached = 1; attached >= 0; attached--) {
		receive(&b, 1);
		receive(&c, 1);
		SUCCEED(&a, r);
		EXPECT(&b, IBV_WC_SUCCESS);
		check_header(&ah);
		arrived(GRH, 100);
		if (attached) {
			EXPECT(&c, IBV_WC_SUCCESS);
			EQUAL(ibv_detach_mcast(c.qp, &group, lid), 0);
		}
		QUIET(&c);
	}
}

static void limited_member(void)
{
	uint16_t pkey;

	skip_unless(!ethernet(), "InfiniBand");
	EQUAL(ibv_query_pkey(ctx, 1, 2, &pkey), 0);
	EQUAL(ntohs(pkey), 0x0001);
	a.pkey_index = b.pkey_index = 2;
	pair(IBV_QPT_UD);
	receive(&b, 1);
	SUCCEED(&a, request(IBV_WR_SEND, 8));
	QUIET(&b); /* two limited members cannot talk */

	a = (struct end){.pkey_index = 1};
	make(&a, IBV_QPT_UD);
	to_rtr(&a, &b);
	to_rts(&a);
	SUCCEED(&a, request(IBV_WR_SEND, 8));
	EXPECT(&b, IBV_WC_SUCCESS);
}

static void second_port(void)
{
	skip_unless(device.phys_port_cnt == 2, "two ports");
	CHECK(port_of(1).lid != port_of(2).lid);
	b.port = 2;
	rc();
	a = (struct end){.port = 2};
	b = (struct end){.port = 1};
	ud();
}

static void query(void)
{
	const int everything = 2 * IBV_QP_DEST_QPN - 1;
	struct ibv_qp_attr got;
	struct ibv_qp_init_attr init;

	knobs.retry_cnt = 5;
	knobs.rnr_retry = 6;
	knobs.timeout = 17;
	knobs.max_dest_rd_atomic = 8;
	knobs.rq_psn = knobs.sq_psn = 0x123456;
	make(&a, IBV_QPT_RC);
	make(&b, IBV_QPT_RC);
	EQUAL(state_of(&a), IBV_QPS_INIT);
	a.pkey_index = b.pkey_index = ethernet() ? 0 : 3;
	move(&a, IBV_QPS_INIT, IBV_QP_PKEY_INDEX);
	move(&b, IBV_QPS_INIT, IBV_QP_PKEY_INDEX);
	join(&b, &a);
	SUCCEED(&a, request(IBV_WR_RDMA_WRITE, 2049)); /* three packets */

	/* Only the attribute in the mask may change. */
	knobs.min_rnr_timer = 20;
	knobs.qp_access_flags = IBV_ACCESS_REMOTE_READ;
	move(&a, IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER);
	EQUAL(ibv_query_qp(a.qp, &got, everything, &init), 0);
	CHECK(got.qp_access_flags & IBV_ACCESS_REMOTE_WRITE);
	move(&a, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS);

	EQUAL(ibv_query_qp(a.qp, &got, everything, &init), 0);
	struct ibv_ah_attr ah = path(&a, &b);
	EQUAL(got.qp_state, IBV_QPS_RTS);
	EQUAL(got.qp_access_flags, IBV_ACCESS_REMOTE_READ);
	EQUAL(got.min_rnr_timer, 20);
	EQUAL(got.path_mtu, IBV_MTU_1024);
	EQUAL(got.dest_qp_num, b.qp->qp_num);
	EQUAL(got.sq_psn, 0x123456 + 3);
	EQUAL(got.rq_psn, 0x123456);
	EQUAL(got.retry_cnt, 5);
	EQUAL(got.rnr_retry, 6);
	EQUAL(got.timeout, 17);
	EQUAL(got.max_rd_atomic, 4);
	EQUAL(got.max_dest_rd_atomic, 8);
	EQUAL(got.pkey_index, a.pkey_index);
	EQUAL(got.port_num, 1);
	EQUAL(got.ah_attr.dlid, ah.dlid);
	EQUAL(got.ah_attr.is_global, ah.is_global);
	CHECK(!memcmp(&got.ah_attr.grh.dgid, &ah.grh.dgid, 16));
}

static void change_qkey(void)
{
	pair(IBV_QPT_UD);
	knobs.qkey = QKEY + 1;
	move(&b, IBV_QPS_RTS, IBV_QP_QKEY);
	receive(&b, 1);
	struct request r = request(IBV_WR_SEND, 8);
	SUCCEED(&a, r);
	QUIET(&b);
	r.wr.wr.ud.remote_qkey = QKEY + 1;
	SUCCEED(&a, r);
	EXPECT(&b, IBV_WC_SUCCESS);
}

static void srq(void)
{
	struct ibv_srq_init_attr init = {.attr = {.max_wr = 7, .max_sge = 2}};
	struct ibv_srq_attr attr = {.srq_limit = 2};

	CHECK(b.srq = ibv_create_srq(pd, &init));
	pair(IBV_QPT_RC);
	sends_and_writes();

	for (int id = 0; id < 3; id++)
		receive(&b, id);
	EQUAL(ibv_modify_srq(b.srq, &attr, IBV_SRQ_LIMIT), 0);
	for (int id = 0; id < 2; id++) {
		SUCCEED(&a, request(IBV_WR_SEND, 100));
		EQUAL(EXPECT(&b, IBV_WC_SUCCESS).wr_id, id);
		EQUAL(ibv_query_srq(b.srq, &attr), 0);
		EQUAL(attr.srq_limit, id == 0 ? 2 : 0);
	}
	EVENT(IBV_EVENT_SRQ_LIMIT_REACHED, srq, b.srq);

	move(&b, IBV_QPS_ERR, 0);
	EVENT(IBV_EVENT_QP_LAST_WQE_REACHED, qp, b.qp);
	QUIET(&b); /* the last receive stays for other QPs */
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(rc), CASE(uc), CASE(large_cqes), CASE(scatter_to_cqe), CASE(atomics), CASE(atomics_scattered),
		CASE(ud), CASE(multicast), CASE(limited_member), CASE(second_port), CASE(query), CASE(change_qkey), CASE(srq),
	};
	return run_case(argc, argv, cases, COUNT(cases));
}
