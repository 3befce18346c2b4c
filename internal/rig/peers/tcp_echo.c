/*
 * An ordinary TCP program, to be run under librspreload. It echoes one stream.
 *
 *	tcp_echo listen|dial IPV4 PORT
 *
 * A listener prints its port.
 */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static ssize_t must(ssize_t result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	struct sockaddr *generic = (struct sockaddr *)&address;
	socklen_t length = sizeof(address);
	char buffer[10000];

	if (argc != 4 || !inet_aton(argv[2], &address.sin_addr))
		errx(2, "usage: tcp_echo listen|dial IPV4 PORT");
	address.sin_port = htons(atoi(argv[3]));
	int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");

	if (!strcmp(argv[1], "listen")) {
		must(bind(fd, generic, length), "bind");
		must(listen(fd, 1), "listen");
		must(getsockname(fd, generic, &length), "getsockname");
		printf("%d\n", ntohs(address.sin_port));
		fflush(stdout);
		fd = must(accept(fd, NULL, NULL), "accept");
	} else {
		must(connect(fd, generic, length), "connect");
	}
	for (ssize_t size; (size = must(read(fd, buffer, sizeof(buffer)), "read"));)
		for (ssize_t done = 0; done < size;)
			done += must(write(fd, buffer + done, size - done), "write");
	return must(close(fd), "close");
}
