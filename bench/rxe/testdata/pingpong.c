// Prints the nanoseconds that some round trips take. It mirrors ../pingpong.
#include <err.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 64, DEPTH = 16, WARM_UP = 200 };

#define check(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

// One end of the connection. It sleeps if it has a channel.
struct end {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	bool armed;
	uint64_t sent, received;
	struct ibv_wc wcs[2];
	uint64_t outbox[SIZE / sizeof(uint64_t)], inbox[SIZE / sizeof(uint64_t)];
};

static void post_recv(struct end *e)
{
	struct ibv_sge sge = {(uintptr_t)e->inbox, SIZE, e->mr->lkey};
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
	check(!ibv_post_recv(e->qp, &wr, &bad));
}

static struct end *new_end(bool sleeps)
{
	struct end *e = calloc(1, sizeof *e);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_pd *pd;
	check(e && devices && devices[0]);
	check(e->context = ibv_open_device(devices[0]));
	check(pd = ibv_alloc_pd(e->context));
	check(e->mr = ibv_reg_mr(pd, e, sizeof *e, IBV_ACCESS_LOCAL_WRITE));
	if (sleeps)
		check(e->channel = ibv_create_comp_channel(e->context));
	check(e->cq = ibv_create_cq(e->context, 2 * DEPTH, NULL, e->channel, 0));
	struct ibv_qp_init_attr config = {
		.qp_type = IBV_QPT_RC,
		.send_cq = e->cq,
		.recv_cq = e->cq,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = SIZE},
	};
	check(e->qp = ibv_create_qp(pd, &config));
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	check(!ibv_modify_qp(e->qp, &init, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	for (int i = 0; i < DEPTH; i++)
		post_recv(e);
	return e;
}

// Connects to a QP of the same port, with the address and timers that goverbs chooses.
static void connect_to(struct end *e, uint32_t peer)
{
	struct ibv_port_attr port;
	check(!ibv_query_port(e->context, 1, &port));
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = port.active_mtu,
		.dest_qp_num = peer,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64},
		.max_rd_atomic = 16,
		.max_dest_rd_atomic = 16,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	for (struct ibv_global_route *grh = &attr.ah_attr.grh;; grh->sgid_index++) {
		check(!ibv_query_gid(e->context, 1, grh->sgid_index, &grh->dgid));
		if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&grh->dgid))
			break;
	}
	check(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	check(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static uint32_t swap(int fd, uint32_t word)
{
	check(write(fd, &word, sizeof word) == sizeof word && read(fd, &word, sizeof word) == sizeof word);
	return word;
}

// Connects to the end in another process, and waits until that is ready too.
static void meet(struct end *e, int fd)
{
	connect_to(e, swap(fd, e->qp->qp_num));
	swap(fd, 0);
}

static void send_trip(struct end *e, uint64_t trip)
{
	struct ibv_sge sge = {(uintptr_t)e->outbox, SIZE, e->mr->lkey};
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED, .sg_list = &sge, .num_sge = 1}, *bad;
	e->outbox[0] = trip;
	check(!ibv_post_send(e->qp, &wr, &bad));
}

static int next(struct end *e)
{
	for (;;) {
		int n = ibv_poll_cq(e->cq, 2, e->wcs);
		check(n >= 0);
		if (n > 0)
			return n;
		if (!e->channel) {
			sched_yield();
		} else if (!e->armed) {
			check(!ibv_req_notify_cq(e->cq, 0));
			e->armed = true;
		} else {
			struct ibv_cq *cq;
			void *context;
			check(!ibv_get_cq_event(e->channel, &cq, &context));
			ibv_ack_cq_events(cq, 1);
			e->armed = false;
		}
	}
}

// Handles completions until there have been so many.
static void await(struct end *e, uint64_t sent, uint64_t received)
{
	while (e->sent < sent || e->received < received) {
		for (int i = 0, n = next(e); i < n; i++) {
			struct ibv_wc *wc = &e->wcs[i];
			check(wc->status == IBV_WC_SUCCESS);
			if (wc->opcode == IBV_WC_SEND) {
				e->sent++;
				continue;
			}
			e->received++;
			check(wc->byte_len == SIZE && e->inbox[0] == e->received);
			post_recv(e);
		}
	}
}

static void answer(struct end *e, uint64_t trip)
{
	await(e, trip - 1, trip);
	send_trip(e, trip);
}

static int64_t now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

// Drives the server too, unless that is NULL.
static void measure(struct end *client, struct end *server, uint64_t trips)
{
	int64_t start = 0;
	for (uint64_t trip = 1; trip <= WARM_UP + trips; trip++) {
		if (trip == WARM_UP + 1)
			start = now();
		send_trip(client, trip);
		if (server)
			answer(server, trip);
		await(client, trip, trip);
	}
	printf("%" PRId64 "\n", now() - start);
}

int main(int argc, char **argv)
{
	if (argc != 3 || (strcmp(argv[1], "poll") && strcmp(argv[1], "wait")))
		errx(2, "usage: pingpong poll|wait TRIPS");
	uint64_t trips = strtoul(argv[2], NULL, 10);
	if (!strcmp(argv[1], "poll")) {
		struct end *client = new_end(false), *server = new_end(false);
		connect_to(client, server->qp->qp_num);
		connect_to(server, client->qp->qp_num);
		measure(client, server, trips);
		return 0;
	}
	int fds[2], status;
	check(!socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
	pid_t child = fork();
	check(child >= 0);
	bool serving = child == 0;
	close(fds[!serving]);
	struct end *e = new_end(true);
	meet(e, fds[serving]);
	if (serving) {
		for (uint64_t trip = 1; trip <= WARM_UP + trips; trip++)
			answer(e, trip);
		await(e, WARM_UP + trips, 0);
		return 0;
	}
	measure(e, NULL, trips);
	check(wait(&status) == child && status == 0);
}
