//go:build linux && cgo

// Stands between libibverbs and the kernel. These definitions take the place of
// libc's, and pass on whatever is not about the one pretended device.
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernel.h"

// The node is /dev/zero. It has no ioctl, so libibverbs writes its commands.
static const char node_path[] = "/dev/infiniband/uverbs0";
static const char *redirect(const char *path) { return strcmp(path, node_path) ? path : "/dev/zero"; }

static bool is_node(int fd)
{
	struct stat file, zero;
	return !fstat(fd, &file) && S_ISCHR(file.st_mode) && !stat(node_path, &zero) && file.st_rdev == zero.st_rdev;
}

int stat(const char *path, struct stat *result) { return fstatat(AT_FDCWD, redirect(path), result, 0); }
// A library that was built for a glibc before 2.33 calls this for stat.
int __xstat(int version, const char *path, struct stat *result) { return stat(path, result); }
int __open_2(const char *path, int flags) { return openat(AT_FDCWD, redirect(path), flags, 0600); }
int open(const char *path, int flags, ...) { return __open_2(path, flags); }

// Without netlink, libibverbs lists the devices under SYSFS_PATH, and never sees a real one.
int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
		errno = EPROTONOSUPPORT;
		return -1;
	}
	return syscall(SYS_socket, domain, type, protocol);
}

struct iovec mapped[MAPPED_PAGES];

// Each mapping is new memory of the kind that package plainkernel gives. The benchmark,
// which plays the adapter, can read and write it whatever the library asked for.
void *mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	if (fd < 0 || !is_node(fd))
		return (void *)syscall(SYS_mmap, addr, length, protection, flags, fd, offset);
	void *memory = (void *)syscall(SYS_mmap, addr, length, PROT_READ | PROT_WRITE, flags, fd, 0);
	if (offset / getpagesize() < MAPPED_PAGES)
		mapped[offset / getpagesize()] = (struct iovec){memory, length};
	return memory;
}

// Each benchmark defines answer, which fills in the rest of a command's response. It
// returns false for an extended command that it lacks, and libibverbs then falls back.
__attribute__((weak)) bool answer(uint32_t command, const void *request, void *response);

ssize_t write(int fd, const void *data, size_t length)
{
	if (!is_node(fd))
		return syscall(SYS_write, fd, data, length);
	const struct ib_uverbs_cmd_hdr *header = data;
	const void *request = header + 1;
	size_t size = header->out_words * sizeof(uint32_t);
	bool extended = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
	if (!extended && size == 0)
		return length;
	// A command that has a response starts with its address, and so does an extended one's second header.
	void *response = (void *)(uintptr_t)*(const uint64_t *)request;
	if (extended) {
		const struct ib_uverbs_ex_cmd_hdr *extension = request;
		size = (header->out_words + extension->provider_out_words) * sizeof(uint64_t);
		request = extension + 1;
	}
	if (size != 0)
		memset(response, 0, size);
	if (header->command == IB_USER_VERBS_CMD_GET_CONTEXT) {
		struct ib_uverbs_get_context_resp *context = response;
		context->async_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
		context->num_comp_vectors = 1;
	}
	if (answer(header->command, request, response) || !extended)
		return length;
	errno = EOPNOTSUPP;
	return -1;
}
