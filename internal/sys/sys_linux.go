package sys

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// OpenDevice opens the character device at path, which must have the given
// device number.
func OpenDevice(path string, number uint64) (FD, error) {
	if err := Injected("open"); err != nil {
		return -1, err
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	var stat unix.Stat_t
	err = call("fstat", func() error { return unix.Fstat(fd, &stat) })
	if err == nil && !isDevice(&stat, number) {
		err = fmt.Errorf("not the character device %d:%d: %w", unix.Major(number), unix.Minor(number), unix.ENODEV)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return FD(fd), nil
}

func isDevice(stat *unix.Stat_t, number uint64) bool {
	return stat.Mode&unix.S_IFMT == unix.S_IFCHR && uint64(stat.Rdev) == number //nolint:unconvert // 32 bits on MIPS
}

// FindDevice returns the path of the character device with the given number: the
// usual one, unless only another name in the same directory has that number.
func FindDevice(usual string, number uint64) string {
	matches := func(path string) bool {
		var stat unix.Stat_t
		return unix.Stat(path, &stat) == nil && isDevice(&stat, number)
	}
	if matches(usual) {
		return usual
	}
	dir := filepath.Dir(usual)
	entries, _ := os.ReadDir(dir) // Opening the usual path tells what is wrong.
	for _, entry := range entries {
		if path := filepath.Join(dir, entry.Name()); matches(path) {
			return path
		}
	}
	return usual
}

// Close closes fd.
func Close(fd FD) error { return unix.Close(int(fd)) }

// Ioctl issues request with the address of arg. It does not allocate.
func Ioctl(fd FD, request uint32, arg []byte) error {
	for {
		// Sound: converted in the call, so arg stays alive and in place.
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(request), uintptr(unsafe.Pointer(&arg[0])))
		switch errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

// Pollable takes over fd as a file whose reads wait in Go's netpoller.
func Pollable(fd FD, name string) (*os.File, error) {
	if err := call("fcntl", func() error { return unix.SetNonblock(int(fd), true) }); err != nil {
		_ = Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Map maps length bytes of fd. What can be read is populated, so that a ring's first
// lap takes no page faults. Registers cannot be read.
func Map(fd FD, offset uint64, length int, protection Protection) ([]byte, error) {
	prot, flags := 0, unix.MAP_SHARED
	if protection&Read != 0 {
		prot |= unix.PROT_READ
		flags |= unix.MAP_POPULATE
	}
	if protection&Write != 0 {
		prot |= unix.PROT_WRITE
	}
	return mmap(fd, offset, length, prot, flags)
}

// MapAnonymous maps length bytes of zeroed memory. Private memory is for rings, and is
// populated. Shared memory is for regions, which may be too large to be allowed to pin.
func MapAnonymous(length int, backing Backing) ([]byte, error) {
	const readWrite = unix.PROT_READ | unix.PROT_WRITE
	if backing == Private {
		return mmap(-1, 0, length, readWrite, unix.MAP_ANONYMOUS|unix.MAP_PRIVATE|unix.MAP_POPULATE)
	}
	flags := unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	if backing == SharedHuge {
		flags |= unix.MFD_HUGETLB | hugePageShift<<unix.MFD_HUGE_SHIFT
	}
	fd := -1
	if err := call("memfd_create", func() (err error) {
		fd, err = unix.MemfdCreate("goverbs", flags)
		return err
	}); err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	if err := call("ftruncate", func() error { return unix.Ftruncate(fd, int64(length)) }); err != nil {
		return nil, err
	}
	memory, err := mmap(FD(fd), 0, length, readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	seal := func(seals int) error {
		return call("fcntl", func() error {
			_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
			return err
		})
	}
	// The first seal leaves this mapping writable, and makes MADV_REMOVE fail. It came
	// with Linux 5.1, so RHEL 8 lacks it, though its RDMA stack is newer.
	err = seal(unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SHRINK)
	if errors.Is(err, unix.EINVAL) {
		err = seal(unix.F_SEAL_SHRINK)
	}
	if err != nil {
		Unmap(memory)
		return nil, err
	}
	return memory, nil
}

// call makes a system call, unless a test wants it to fail, and names it in the error.
func call(name Call, do func() error) error {
	err := Injected(name)
	if err == nil {
		err = do()
	}
	return os.NewSyscallError(string(name), err)
}

func mmap(fd FD, offset uint64, length, prot, flags int) (memory []byte, err error) {
	err = call("mmap", func() (err error) {
		memory, err = unix.Mmap(int(fd), int64(offset), length, prot, flags)
		return err
	})
	return memory, err
}

// Unmap releases what Map or MapAnonymous returned. A nil slice is ignored.
func Unmap(memory []byte) {
	if memory != nil {
		// Unmapping a whole mapping cannot fail.
		_ = unix.Munmap(memory)
	}
}

// QueryLockedMemory reports this process's limit and use.
func QueryLockedMemory() (LockedMemory, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return LockedMemory{}, err
	}
	locked := LockedMemory{Limit: limit.Cur, Unlimited: limit.Cur == unix.RLIM_INFINITY}
	status, _ := os.ReadFile("/proc/self/status")
	for line := range strings.Lines(string(status)) {
		if value, ok := strings.CutPrefix(line, "VmPin:"); ok {
			locked.Pinned = strings.TrimSpace(value)
		}
	}
	return locked, nil
}

// PhysicalMemory returns the machine's memory in bytes.
func PhysicalMemory() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return math.MaxUint64
	}
	return uint64(info.Totalram) * uint64(info.Unit) //nolint:unconvert // 32 bits on some architectures
}
