/* Indirect keys on the ConnectX model, through libmlx5. */
#include "model_common.h"

static struct ibv_qp_ex *builder;
static struct mlx5dv_qp_ex *dv;

/* blank connects a to b, whose QP can fill keys and whose region has no remote rights. */
static struct mlx5dv_mkey *blank(void)
{
	struct mlx5dv_mkey *key = mlx5dv_create_mkey(
		&(struct mlx5dv_mkey_init_attr){.pd = pd, .create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, .max_entries = 4});

	skip_unless(key || device.atomic_cap, "another device profile");
	CHECK(key);
	make(&a, IBV_QPT_RC);
	make(&b, IBV_QPT_RC);
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_RC, .send_cq = b.cq, .recv_cq = b.cq, .pd = pd, .cap = {.max_send_wr = 4, .max_inline_data = 64},
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_LOCAL_INV,
	};
	struct mlx5dv_qp_init_attr extra = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
		.send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MR_INTERLEAVED,
	};
	CHECK(b.qp = mlx5dv_create_qp(ctx, &init, &extra));
	to_init(&b);
	join(&a, &b);
	b.mr = region(pd, b.buf, IBV_ACCESS_LOCAL_WRITE);
	builder = ibv_qp_to_qp_ex(b.qp);
	dv = mlx5dv_qp_ex_from_ibv_qp_ex(builder);
	ibv_wr_start(builder);
	builder->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
	return key;
}

static enum ibv_wc_status write_at(struct mlx5dv_mkey *key, uint64_t offset, int length)
{
	struct request r = request(IBV_WR_RDMA_WRITE, length);

	r.wr.wr.rdma.rkey = key->rkey;
	r.wr.wr.rdma.remote_addr = offset;
	post(&a, r);
	return next(&a).status;
}

static void scatter_list(void)
{
	struct mlx5dv_mkey *key = blank();
	struct ibv_sge list[] = {{(uintptr_t)b.buf + 5000, 10, b.mr->lkey}, {(uintptr_t)b.buf + 100, 20, b.mr->lkey}};
	unsigned char want[SIZE] = {0};

	mlx5dv_wr_mr_list(dv, key, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, COUNT(list), list);
	EQUAL(ibv_wr_complete(builder), 0);
	EXPECT(&b, IBV_WC_SUCCESS);
	EQUAL(write_at(key, 4, 26), IBV_WC_SUCCESS);
	memcpy(want + 5004, a.buf, 6);
	memcpy(want + 100, a.buf + 6, 20);
	CHECK(!memcmp(b.buf, want, SIZE));
	EQUAL(write_at(key, 4, 27), IBV_WC_REM_ACCESS_ERR);
}

static void interleaved(void)
{
	struct mlx5dv_mkey *key = blank();
	struct mlx5dv_mr_interleaved pattern[] = {{(uintptr_t)b.buf, 3, 7, b.mr->lkey}, {(uintptr_t)b.buf + 100, 2, 0, b.mr->lkey}};
	const int places[] = {101, 10, 11, 12, 102, 103, 20, 21};
	unsigned char want[SIZE] = {0};

	mlx5dv_wr_mr_interleaved(dv, key, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, 3, COUNT(pattern), pattern);
	EQUAL(ibv_wr_complete(builder), 0);
	EXPECT(&b, IBV_WC_SUCCESS);
	EQUAL(write_at(key, 4, COUNT(places)), IBV_WC_SUCCESS);
	for (size_t i = 0; i < COUNT(places); i++)
		want[places[i]] = a.buf[i];
	CHECK(!memcmp(b.buf, want, SIZE));
	EQUAL(write_at(key, 15, 1), IBV_WC_REM_ACCESS_ERR);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {CASE(scatter_list), CASE(interleaved)};
	return run_case(argc, argv, cases, COUNT(cases));
}
