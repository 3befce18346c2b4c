//go:build linux && cgo

// Stands between libibverbs and the kernel. These definitions take the place of
// libc's, and pass on whatever is not about the one pretended device.
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/mlx5-abi.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "libmlx5.h"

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

// At offset zero, each UAR is a new page of the kind that package plainmlx5 gives.
void *mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	return (void *)syscall(SYS_mmap, addr, length, protection, flags, fd, fd >= 0 && is_node(fd) ? 0 : offset);
}

uint32_t created_index;

// libmlx5 takes no lock on the last four registers.
enum { REGISTERS = 16, OWN_REGISTER = 24 };

static void get_context(struct ib_uverbs_get_context_resp *response)
{
	response->async_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
	response->num_comp_vectors = 1;
	struct mlx5_ib_alloc_ucontext_resp *limits = (void *)response->driver_data;
	limits->qp_tab_size = 1 << 18;
	limits->max_send_wqebb = limits->max_recv_wr = limits->max_srq_recv_wr = 1 << 15;
	limits->max_sq_desc_sz = 1024;
	limits->max_rq_desc_sz = limits->bf_reg_size = 512;
	limits->tot_bfregs = REGISTERS;
	limits->cache_line_size = 64;
	limits->num_ports = limits->cqe_version = 1;
}

static void create_qp(const struct ib_uverbs_create_qp *request, struct ib_uverbs_create_qp_resp *response)
{
	created_index = ((const struct mlx5_ib_create_qp *)request->driver_data)->uidx;
	static uint32_t last;
	response->qpn = ++last;
	((struct mlx5_ib_create_qp_resp *)response->driver_data)->bfreg_index = OWN_REGISTER;
}

// Only a CQ with timestamps needs an extended command. For the rest, libibverbs falls back.
static bool write_extended(const struct ib_uverbs_cmd_hdr *header)
{
	if (header->command != (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ)) {
		errno = EOPNOTSUPP;
		return false;
	}
	const struct ib_uverbs_ex_cmd_hdr *extension = (const void *)(header + 1);
	size_t words = header->out_words + extension->provider_out_words;
	struct ib_uverbs_ex_create_cq_resp *response = memset((void *)(uintptr_t)extension->response, 0, words * sizeof(uint64_t));
	response->base.cqe = ((const struct ib_uverbs_ex_create_cq *)(extension + 1))->cqe;
	return true;
}

ssize_t write(int fd, const void *data, size_t length)
{
	if (!is_node(fd))
		return syscall(SYS_write, fd, data, length);
	const struct ib_uverbs_cmd_hdr *header = data;
	if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED)
		return write_extended(header) ? length : -1;
	if (header->out_words == 0)
		return length;
	// A command that has a response starts with its address.
	const void *request = header + 1;
	void *response = memset((void *)(uintptr_t)*(const uint64_t *)request, 0, header->out_words * sizeof(uint32_t));
	switch (header->command) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		get_context(response);
		break;
	case IB_USER_VERBS_CMD_QUERY_DEVICE:
		((struct ib_uverbs_query_device_resp *)response)->atomic_cap = IBV_ATOMIC_HCA;
		break;
	case IB_USER_VERBS_CMD_CREATE_CQ:
		((struct ib_uverbs_create_cq_resp *)response)->cqe = ((const struct ib_uverbs_create_cq *)request)->cqe;
		break;
	case IB_USER_VERBS_CMD_CREATE_QP:
		create_qp(request, response);
		break;
	}
	return length;
}
