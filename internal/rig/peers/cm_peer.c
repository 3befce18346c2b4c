// One end of a connection, a lookup or a multicast group, on librdmacm.
//
//	cm_peer connect|accept|reject|lookup|answer|join HOST PORT [NAME=VALUE...]
//
// It reports what it sees as one JSON object a line. A listener first reports its
// port. Once it can, each end receives one message and sends it back; the two that
// cannot know when their peer is ready, lookup and join, send a greeting instead.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { timeout_ms = 60000, grh_size = 40 };

static char **settings;
static struct rdma_event_channel *channel;
static char buffer[256];
static struct ibv_mr *mr;

#define CHECK(ok) \
	do { \
		if (!(ok)) { \
			perror(#ok); \
			exit(1); \
		} \
	} while (0)

static const char *text(const char *name)
{
	size_t n = strlen(name);

	for (char **s = settings; *s; s++)
		if (!strncmp(*s, name, n) && (*s)[n] == '=')
			return *s + n + 1;
	return "";
}

static uint32_t number(const char *name, uint32_t by_default)
{
	return *text(name) ? strtoul(text(name), NULL, 0) : by_default;
}

// No event is acknowledged, so each stays valid until the process exits.
static struct rdma_cm_event *next_event(void)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(channel, &event));
	return event;
}

static struct rdma_cm_event *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event();

	if (event->event != type) {
		fprintf(stderr, "got %s (%d), want %s\n", rdma_event_str(event->event), event->status, rdma_event_str(type));
		exit(1);
	}
	return event;
}

static void report(struct rdma_cm_event *event)
{
	struct rdma_conn_param *p = &event->param.conn;
	struct ibv_ece ece = {};

	// This fails, and leaves zeros, once the ID has a QP.
	rdma_get_remote_ece(event->id, &ece);
	printf("{\"Event\":\"%s\",\"Status\":%d,\"Data\":[", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status);
	for (int i = 0; i < p->private_data_len; i++)
		printf("%s%d", i ? "," : "", ((const uint8_t *)p->private_data)[i]);
	if (event->id->ps == RDMA_PS_UDP)
		printf("],\"QP\":%u,\"QKey\":%u}\n", event->param.ud.qp_num, event->param.ud.qkey);
	else
		printf("],\"QP\":%u,\"ReadDepth\":%d,\"ResponderDepth\":%d,\"Retries\":%d,\"RNRRetries\":%d,\"SRQ\":%d,"
		       "\"ECE\":{\"Vendor\":%u,\"Options\":%u}}\n", p->qp_num, p->initiator_depth, p->responder_resources,
		       p->retry_count, p->rnr_retry_count, p->srq, ece.vendor_id, ece.options);
}

static void report_qp(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	struct ibv_ece ece = {};

	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	ibv_query_ece(qp, &ece);
	printf("{\"Event\":\"QP\",\"QP\":%u,\"ReadDepth\":%d,\"ResponderDepth\":%d,\"Retries\":%d,\"RNRRetries\":%d,"
	       "\"TOS\":%d,\"MTU\":%d,\"AckTimeout\":%llu,\"ECE\":{\"Vendor\":%u,\"Options\":%u}}\n", qp->qp_num,
	       attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.retry_cnt, attr.rnr_retry, attr.ah_attr.grh.traffic_class,
	       128 << attr.path_mtu, 4096ull << attr.timeout, ece.vendor_id, ece.options);
}

static struct rdma_conn_param params(struct rdma_cm_id *id)
{
	return (struct rdma_conn_param){
		.private_data = text("data"),
		.private_data_len = strlen(text("data")),
		.initiator_depth = number("reads", RDMA_MAX_INIT_DEPTH),
		.responder_resources = number("serves", RDMA_MAX_RESP_RES),
		.retry_count = number("retries", 7),
		.rnr_retry_count = number("rnr", 7),
		.qp_num = id->qp->qp_num,
	};
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .cap = { 4, 4, 1, 1 }, .qp_type = id->qp_type, .sq_sig_all = 1 };

	CHECK(!rdma_create_qp(id, NULL, &attr));
	CHECK(mr = rdma_reg_msgs(id, buffer, sizeof(buffer)));
	CHECK(!rdma_post_recv(id, NULL, buffer, sizeof(buffer), mr));
}

// override_ece stands in for an adapter with other options. librdmacm takes them
// only from a program that manages its QP itself.
static void override_ece(struct rdma_cm_id *id)
{
	struct ibv_ece ece = { .vendor_id = number("vendor", 0), .options = number("options", 0) };
	struct ibv_qp *qp = id->qp;

	id->qp = NULL;
	CHECK(!ece.vendor_id || !rdma_set_local_ece(id, &ece));
	id->qp = qp;
}

static struct ibv_wc receive(struct rdma_cm_id *id)
{
	struct ibv_wc wc;

	CHECK(rdma_get_recv_comp(id, &wc) == 1);
	return wc;
}

static void send_datagram(struct rdma_cm_id *id, struct ibv_ah *ah, uint32_t qp, char *data, size_t size)
{
	struct ibv_wc wc;

	CHECK(ah);
	CHECK(!rdma_post_ud_send(id, NULL, data, size, mr, 0, ah, qp));
	CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

static void greet(struct rdma_cm_id *id, struct rdma_ud_param *to)
{
	char *greeting = strcpy(buffer + sizeof(buffer) / 2, "from C");

	send_datagram(id, ibv_create_ah(id->pd, &to->ah_attr), to->qp_num, greeting, strlen(greeting));
}

static void converse(struct rdma_cm_id *id)
{
	report_qp(id->qp);
	struct ibv_wc wc = receive(id);

	CHECK(wc.status == IBV_WC_SUCCESS);
	CHECK(!rdma_post_send(id, NULL, buffer, wc.byte_len, mr, 0));
	if (number("hangup", 0)) {
		CHECK(rdma_get_send_comp(id, &wc) == 1);
		CHECK(!rdma_disconnect(id));
	}
	report(expect(RDMA_CM_EVENT_DISCONNECTED));
}

static void dial(struct rdma_cm_id *id, struct sockaddr *address)
{
	CHECK(!rdma_resolve_addr(id, NULL, address, timeout_ms));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, timeout_ms));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	create_qp(id);
	override_ece(id);
	struct rdma_conn_param p = params(id);

	// Without a QP, librdmacm shows the answer as it came and goes no further.
	if (number("probe", 0))
		id->qp = NULL;
	CHECK(!rdma_connect(id, &p));
	struct rdma_cm_event *event = next_event();

	report(event);
	if (event->event == RDMA_CM_EVENT_ESTABLISHED && id->ps == RDMA_PS_UDP)
		greet(id, &event->param.ud);
	else if (event->event == RDMA_CM_EVENT_ESTABLISHED)
		converse(id);
}

static struct rdma_cm_id *await_request(struct rdma_cm_id *id, struct sockaddr *address)
{
	CHECK(!rdma_bind_addr(id, address));
	CHECK(!rdma_listen(id, 1));
	printf("{\"Event\":\"LISTENING\",\"Port\":%d}\n", ntohs(rdma_get_src_port(id)));
	struct rdma_cm_event *event = expect(RDMA_CM_EVENT_CONNECT_REQUEST);

	report(event);
	return event->id;
}

static void accept_request(struct rdma_cm_id *id)
{
	create_qp(id);
	override_ece(id);
	struct rdma_conn_param p = params(id);

	CHECK(!rdma_accept(id, &p));
	if (id->ps == RDMA_PS_TCP) {
		// A probe never confirms.
		if (next_event()->event == RDMA_CM_EVENT_ESTABLISHED)
			converse(id);
		return;
	}
	report_qp(id->qp);
	struct ibv_wc wc = receive(id);
	struct ibv_ah *ah = ibv_create_ah_from_wc(id->pd, &wc, (struct ibv_grh *)buffer, id->port_num);

	send_datagram(id, ah, wc.src_qp, buffer + grh_size, wc.byte_len - grh_size);
}

static void join(struct rdma_cm_id *id, struct sockaddr *address)
{
	struct sockaddr_in group = { .sin_family = AF_INET };

	CHECK(inet_pton(AF_INET, text("group"), &group.sin_addr) == 1);
	CHECK(!rdma_bind_addr(id, address));
	create_qp(id);
	CHECK(!rdma_join_multicast(id, (struct sockaddr *)&group, NULL));
	struct rdma_cm_event *event = expect(RDMA_CM_EVENT_MULTICAST_JOIN);

	report(event);
	greet(id, &event->param.ud);
}

int main(int argc, char **argv)
{
	CHECK(argc >= 4);
	settings = argv + 4;
	setlinebuf(stdout);
	const char *mode = argv[1];
	int datagram = !strcmp(mode, "lookup") || !strcmp(mode, "answer") || !strcmp(mode, "join");
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;
	struct rdma_cm_id *id;

	CHECK(!getaddrinfo(argv[2], argv[3], &hints, &found));
	CHECK(channel = rdma_create_event_channel());
	CHECK(!rdma_create_id(channel, &id, NULL, datagram ? RDMA_PS_UDP : RDMA_PS_TCP));
	if (!strcmp(mode, "connect") || !strcmp(mode, "lookup"))
		dial(id, found->ai_addr);
	else if (!strcmp(mode, "join"))
		join(id, found->ai_addr);
	else if (!strcmp(mode, "reject"))
		CHECK(!rdma_reject(await_request(id, found->ai_addr), text("data"), strlen(text("data"))));
	else
		accept_request(await_request(id, found->ai_addr));
	return 0;
}
