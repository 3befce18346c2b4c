#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

enum { DEPTH = 256, MAX_BATCH = 16, MESSAGE = 16 };
enum { LOCAL_KEY = 0x77, REMOTE_KEY = 0x99, REMOTE_ADDR = 0x10000, HANDLE = 0x22, REMOTE_QP = 0x55, REMOTE_QKEY = 0x66 };
enum work { WORK_SEND, WORK_INLINE, WORK_READ, WORK_WRITE, WORK_RECV, WORK_UD };

// The n-th completion of a round is that of request n ^ SHUFFLE, which is in the same batch of 16.
enum { SHUFFLE = 11 };

// The pages of the node at which the pretended kernel offers its mappings.
enum { PAGE_CQ, PAGE_CQ_BELL, PAGE_SEND, PAGE_SEND_BELL, PAGE_RECV, PAGE_RECV_BELL };

// The sizes in the latest commands that created a CQ and a QP.
extern struct sizes { uint32_t completions, completion, send_ring, recv_ring; } created;

// rig is a CQ and a QP of libefa, with a batch of requests.
struct rig {
	enum work work;
	int batch;
	bool single_owner;

	struct ibv_context *context;
	struct ibv_pd *pd, *parent;
	struct ibv_td *td;
	struct ibv_cq_ex *cq;
	struct ibv_ah *ah;
	struct ibv_qp *qp;

	uint64_t first_id;
	struct ibv_sge sge;
	struct ibv_send_wr sends[MAX_BATCH], *bad_send;
	struct ibv_recv_wr recvs[MAX_BATCH], *bad_recv;
	struct ibv_wc wcs[MAX_BATCH];
	uint8_t message[MESSAGE];
};

// rig_open returns the name of the call that failed, or NULL. Set the rig's first three fields before.
const char *rig_open(struct rig *r);
void rig_close(struct rig *r);
void rig_number(struct rig *r, uint64_t first_id);

// These handle DEPTH requests. They return nanoseconds, or -1 after a fault.
int64_t time_post(struct rig *r);
int64_t time_wr(struct rig *r);
int64_t time_poll(struct rig *r);
int64_t time_start_poll(struct rig *r);
