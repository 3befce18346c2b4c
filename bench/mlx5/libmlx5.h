#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

enum { DEPTH = 256, MAX_BATCH = 16, MESSAGE = 16, WORD = 8, ADDEND = 3, TIMESTAMP = 0x12345678 };
enum { LOCAL_KEY = 0x77, REMOTE_KEY = 0x99, REMOTE_ADDR = 0x10000 };
enum { REMOTE_LID = 2, REMOTE_QP = 0x55, REMOTE_QKEY = 0x66, REMOTE_SRQ = 0x44, REMOTE_DC_KEY = 0x33 };
enum work { WORK_WRITE, WORK_INLINE, WORK_RECV, WORK_DATAGRAM, WORK_SHARED_RECV, WORK_FETCH_ADD, WORK_XRC, WORK_DC };

// With many QPs, a burst of completions is polled at a stretch. One QP of the
// default depth can supply it.
enum { BURST = 128 };

// rig is a CQ of libmlx5, with a batch of requests built for its QPs.
struct rig {
	enum work work;
	int batch;
	bool single_owner, timestamps;

	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cqx;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	struct mlx5dv_cq raw_cq;
	struct mlx5dv_srq raw_srq;
	// These describe the latest QP, which points to the one before it with its qp_context.
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct mlx5dv_qp raw_qp;
	uint32_t index;

	uint64_t first_id;
	struct ibv_sge sge;
	struct ibv_send_wr sends[MAX_BATCH], *bad_send;
	struct ibv_recv_wr recvs[MAX_BATCH], *bad_recv;
	struct ibv_wc wcs[BURST];
	uint8_t message[MESSAGE];
};

// The user index in the latest command that created a QP.
extern uint32_t created_index;

// These return the name of the call that failed, or NULL. Set the rig's first four fields before.
const char *rig_open(struct rig *r);
const char *rig_add_qp(struct rig *r, struct ibv_qp_cap sizes);

void rig_close(struct rig *r);
void rig_number(struct rig *r, uint64_t first_id);

// These handle DEPTH requests. They return nanoseconds, or -1 after a fault.
int64_t time_post(struct rig *r);
int64_t time_wr(struct rig *r);
int64_t time_poll(struct rig *r);
int64_t time_start_poll(struct rig *r);

// time_burst polls BURST completions into wcs, a batch at a time.
int64_t time_burst(struct rig *r);
// time_spinlock locks and unlocks DEPTH times.
int64_t time_spinlock(void);
