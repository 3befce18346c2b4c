/*
 * One end of a stream on librdmacm's rsockets, for rdmanet's tests.
 *
 *	rsocket_peer listen|dial HOST PORT BUFFER DEPTH STEP...
 *
 * A listener prints its port. BUFFER and DEPTH are 0 for the library's defaults.
 * The steps run in order, and then the socket is closed:
 *
 *	send=N    write the next N bytes of the pattern, in pieces of odd sizes
 *	recv=N    read the next N bytes of the pattern
 *	echo      write back what is read, until the end of the stream
 *	eof       read the end of the stream
 *	shutdown  end our stream
 *	pause     leave the socket alone until standard input ends
 */
#include <arpa/inet.h>
#include <err.h>
#include <netdb.h>
#include <rdma/rsocket.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Around the inline limit, the first piece of a transfer, and half a buffer. */
static const size_t sizes[] = { 1, 63, 64, 65, 2047, 2049, 7, 65535, 65537, 3, 200001 };
static uint8_t buffer[200001];

static size_t next_size(size_t left)
{
	static size_t turn;
	size_t size = sizes[turn++ % (sizeof(sizes) / sizeof(sizes[0]))];

	return size < left ? size : left;
}

static uint8_t pattern(uint32_t position)
{
	return position * 2654435761u >> 24;
}

static ssize_t must(ssize_t result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static void send_all(int fd, size_t size)
{
	for (size_t done = 0; done < size;)
		done += must(rsend(fd, buffer + done, size - done, 0), "rsend");
}

static void send_pattern(int fd, size_t left)
{
	static uint32_t position;

	while (left) {
		size_t size = next_size(left);

		for (size_t i = 0; i < size; i++)
			buffer[i] = pattern(position++);
		send_all(fd, size);
		left -= size;
	}
}

static void recv_pattern(int fd, size_t left)
{
	static uint32_t position;

	while (left) {
		size_t size = must(rrecv(fd, buffer, next_size(left), 0), "rrecv");

		if (!size)
			errx(1, "the stream ended %zu bytes early", left);
		for (size_t i = 0; i < size; i++, position++)
			if (buffer[i] != pattern(position))
				errx(1, "byte %u is wrong", position);
		left -= size;
	}
}

static void step(int fd, const char *name)
{
	size_t size;

	if (sscanf(name, "send=%zu", &size) == 1) {
		send_pattern(fd, size);
	} else if (sscanf(name, "recv=%zu", &size) == 1) {
		recv_pattern(fd, size);
	} else if (!strcmp(name, "echo")) {
		while ((size = must(rrecv(fd, buffer, next_size(SIZE_MAX), 0), "rrecv")))
			send_all(fd, size);
	} else if (!strcmp(name, "eof")) {
		if (must(rrecv(fd, buffer, 1, 0), "rrecv"))
			errx(1, "the stream goes on");
	} else if (!strcmp(name, "shutdown")) {
		must(rshutdown(fd, SHUT_WR), "rshutdown");
	} else if (!strcmp(name, "pause")) {
		while (getchar() != EOF)
			;
	} else {
		errx(2, "unknown step %s", name);
	}
}

static void set_option(int fd, int level, int name, int value)
{
	if (value)
		must(rsetsockopt(fd, level, name, &value, sizeof(value)), "rsetsockopt");
}

static int accept_one(int listener, const struct addrinfo *address)
{
	struct sockaddr_in6 bound; /* IPv4 has its port in the same place. */
	socklen_t length = sizeof(bound);

	must(rbind(listener, address->ai_addr, address->ai_addrlen), "rbind");
	must(rlisten(listener, 1), "rlisten");
	must(rgetsockname(listener, (struct sockaddr *)&bound, &length), "rgetsockname");
	printf("%d\n", ntohs(bound.sin6_port));
	fflush(stdout);
	return must(raccept(listener, NULL, NULL), "raccept");
}

int main(int argc, char **argv)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM }, *address;

	if (argc < 6 || getaddrinfo(argv[2], argv[3], &hints, &address))
		errx(2, "usage: rsocket_peer listen|dial HOST PORT BUFFER DEPTH STEP...");
	int fd = must(rsocket(address->ai_family, SOCK_STREAM, 0), "rsocket");

	set_option(fd, SOL_SOCKET, SO_RCVBUF, atoi(argv[4]));
	set_option(fd, SOL_SOCKET, SO_SNDBUF, atoi(argv[4]));
	set_option(fd, SOL_RDMA, RDMA_SQSIZE, atoi(argv[5]));
	set_option(fd, SOL_RDMA, RDMA_RQSIZE, atoi(argv[5]));
	if (!strcmp(argv[1], "listen"))
		fd = accept_one(fd, address);
	else
		must(rconnect(fd, address->ai_addr, address->ai_addrlen), "rconnect");
	for (int i = 6; i < argc; i++)
		step(fd, argv[i]);
	return must(rclose(fd), "rclose");
}
