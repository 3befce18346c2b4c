// Prints the nanoseconds that some rounds take on rsockets. It mirrors ../stream.
#include <arpa/inet.h>
#include <err.h>
#include <inttypes.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { REPLY_SIZE = 64, BUFFER = 128 << 10, DEPTH = 128 };

#define check(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

// Each message ends with its number.
static uint64_t sent, received;
static char *message, reply[REPLY_SIZE];
static long size, burst, rounds, warm_up;

static void send_message(int fd, char *bytes, size_t length)
{
	sent++;
	memcpy(bytes + length - sizeof sent, &sent, sizeof sent);
	check(rsend(fd, bytes, length, 0) == (ssize_t)length);
}

static void receive_message(int fd, char *bytes, size_t length)
{
	for (ssize_t n; length > 0; bytes += n, length -= n)
		check((n = rrecv(fd, bytes, length, 0)) > 0);
	received++;
	check(!memcmp(bytes - sizeof received, &received, sizeof received));
}

static void set_option(int fd, int level, int name, int value)
{
	check(!rsetsockopt(fd, level, name, &value, sizeof value));
}

static int new_socket(void)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);
	check(fd >= 0);
	// rsockets double a buffer's size, as Linux does.
	set_option(fd, SOL_SOCKET, SO_RCVBUF, BUFFER / 2);
	set_option(fd, SOL_SOCKET, SO_SNDBUF, BUFFER / 2);
	set_option(fd, SOL_RDMA, RDMA_SQSIZE, DEPTH);
	set_option(fd, SOL_RDMA, RDMA_RQSIZE, DEPTH);
	return fd;
}

static void serve(struct sockaddr_in address, int to_client)
{
	socklen_t length = sizeof address;
	int listener = new_socket(), fd;
	check(!rbind(listener, (struct sockaddr *)&address, length) && !rlisten(listener, 1));
	check(!rgetsockname(listener, (struct sockaddr *)&address, &length));
	check(write(to_client, &address, sizeof address) == sizeof address);
	check((fd = raccept(listener, NULL, NULL)) >= 0);
	for (long round = -warm_up; round < rounds; round++) {
		for (long i = 0; i < burst; i++)
			receive_message(fd, message, size);
		send_message(fd, reply, REPLY_SIZE);
	}
	// Closing must wait until the client has read its clock.
	check(rrecv(fd, reply, 1, 0) == 0);
	check(!rclose(fd));
}

static int64_t now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static void measure(struct sockaddr_in address)
{
	int64_t start = 0;
	int fd = new_socket();
	check(!rconnect(fd, (struct sockaddr *)&address, sizeof address));
	for (long round = -warm_up; round < rounds; round++) {
		if (round == 0)
			start = now();
		for (long i = 0; i < burst; i++)
			send_message(fd, message, size);
		receive_message(fd, reply, REPLY_SIZE);
	}
	printf("%" PRId64 "\n", now() - start);
	check(!rclose(fd));
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	if (argc != 5 || !inet_aton(argv[1], &address.sin_addr) || (size = atol(argv[2])) < (long)sizeof sent)
		errx(2, "usage: stream ADDRESS SIZE BURST ROUNDS");
	burst = atol(argv[3]);
	rounds = atol(argv[4]);
	warm_up = rounds / 10 + 1;
	check(message = calloc(1, size));

	int fds[2], status;
	check(!pipe(fds));
	pid_t child = fork();
	check(child >= 0);
	if (child == 0) {
		serve(address, fds[1]);
		return 0;
	}
	close(fds[1]);
	check(read(fds[0], &address, sizeof address) == sizeof address);
	measure(address);
	check(wait(&status) == child && status == 0);
}
