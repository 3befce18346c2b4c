package uverbs

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
)

func TestAdviceForOtherMachines(t *testing.T) {
	for _, c := range []struct {
		err, cause error
		text       string
	}{
		// An unknown method, in core/uverbs_ioctl.c.
		{new(Device).fail("open", syscall.EPROTONOSUPPORT), errors.ErrUnsupported, "Linux 5.10"},
		// Too few pages, and no such size, in fs/hugetlbfs/inode.c.
		{explainHugePages(os.NewSyscallError("mmap", syscall.ENOMEM)), syscall.ENOMEM, "hugepages-2048kB/nr_hugepages"},
		{explainHugePages(os.NewSyscallError("memfd_create", syscall.ENODEV)), errors.ErrUnsupported, "no huge pages of 2 MiB"},
	} {
		if !errors.Is(c.err, c.cause) || !strings.Contains(c.err.Error(), c.text) {
			t.Errorf("got %v, want %v with %q", c.err, c.cause, c.text)
		}
	}
}
