#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

enum { DEPTH = 256, MAX_BATCH = 16, MESSAGE = 16 };
enum { LOCAL_KEY = 0x77, REMOTE_KEY = 0x99, REMOTE_ADDR = 0x10000 };
enum work { WORK_WRITE, WORK_INLINE, WORK_RECV };

// rig is a QP of libmlx5 on its own CQ, with a batch of requests built.
struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cqx;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct mlx5dv_cq raw_cq;
	struct mlx5dv_qp raw_qp;
	uint32_t index;

	enum work work;
	int batch;
	uint64_t first_id;
	struct ibv_sge sge;
	struct ibv_send_wr sends[MAX_BATCH], *bad_send;
	struct ibv_recv_wr recvs[MAX_BATCH], *bad_recv;
	struct ibv_wc wcs[MAX_BATCH];
	uint8_t message[MESSAGE];
};

// The user index in the latest command that created a QP.
extern uint32_t created_index;

// rig_open returns the name of the call that failed, or NULL.
const char *rig_open(struct rig *r, enum work work, int batch);
void rig_close(struct rig *r);
void rig_number(struct rig *r, uint64_t first_id);

// These handle DEPTH requests. They return nanoseconds, or -1 after a fault.
int64_t time_post(struct rig *r);
int64_t time_wr(struct rig *r);
int64_t time_poll(struct rig *r);
int64_t time_start_poll(struct rig *r);
int64_t time_nothing(void);
