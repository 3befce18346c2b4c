package conformance

import (
	"os"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// newDMABuf returns a dma-buf of ordinary memory, and a view of that.
func newDMABuf(t *testing.T, size int) (*os.File, []byte) {
	t.Helper()
	driver, err := os.OpenFile("/dev/udmabuf", os.O_RDWR, 0)
	if err != nil && (os.Getenv(testenv.GuestVar) == "" || !testenv.KernelAtLeast(6, 12)) {
		need.NewKernel.Skip(t, "with udmabuf", err.Error())
	}
	rdmatest.Check(t, err)
	defer driver.Close()
	memory := os.NewFile(uintptr(rdmatest.Must(unix.MemfdCreate("dmabuf", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC))(t)), "memfd")
	defer memory.Close()
	rdmatest.Check(t, memory.Truncate(int64(size)))
	rdmatest.Must(unix.FcntlInt(memory.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK))(t)
	view := rdmatest.Must(unix.Mmap(int(memory.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	t.Cleanup(func() { rdmatest.Check(t, unix.Munmap(view)) })

	// From include/uapi/linux/udmabuf.h.
	const udmabufCreate, closeOnExec = 0x40187542, 1
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(memory.Fd()), closeOnExec, 0, uint64(size)}
	// Converting the pointer within the call keeps request in place.
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, driver.Fd(), udmabufCreate, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		t.Fatalf("create a udmabuf: %v", errno)
	}
	file := os.NewFile(fd, "udmabuf")
	t.Cleanup(func() { _ = file.Close() })
	return file, view
}

func TestDMABuf(t *testing.T) {
	const length, iova = 3*4096 + 5, 1 << 40
	dev, page := rdmatest.Open(t, uverbs.FeatureDMABuf), os.Getpagesize()
	file, view := newDMABuf(t, 8*page)
	l := newLink(t, dev, uverbs.QPConfig{})
	expectError(t, errorOf(l.b.PD.RegisterDMABuf(file, uint64(page), len(view), 0, readWrite)), syscall.EINVAL, "range")
	expectError(t, errorOf(l.b.PD.RegisterDMABuf(os.Stdin, 0, 1, 0, readWrite)), syscall.EINVAL, "dma-buf")

	regions := map[int]*uverbs.MR{}
	for _, offset := range []int{0, page + 100} {
		regions[offset] = rdmatest.Must(l.b.PD.RegisterDMABuf(file, uint64(offset), length, iova+uint64(offset%page), readWrite))(t)
	}
	rdmatest.Check(t, file.Close())
	for offset, mr := range regions {
		equal(t, "the address", mr.Remote().Addr, iova+uint64(offset%page))
		equal(t, "bytes that Go can reach", len(mr.Bytes()), 0)
		l.exercise(t, mr, view[offset:][:length])
		rdmatest.Check(t, mr.Close())
	}
}
