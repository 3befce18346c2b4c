package sys

import (
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestOnlyRingsArePopulated(t *testing.T) {
	const pages = 8
	size := pages * os.Getpagesize()
	mapFile := func(protection Protection) ([]byte, error) {
		fd, err := unix.MemfdCreate("device", unix.MFD_CLOEXEC)
		if err != nil {
			return nil, err
		}
		defer unix.Close(fd)
		if err := unix.Ftruncate(fd, int64(size)); err != nil {
			return nil, err
		}
		return Map(FD(fd), 0, size, protection)
	}
	for _, test := range []struct {
		name string
		make func() ([]byte, error)
		want int
	}{
		{"our ring", func() ([]byte, error) { return MapAnonymous(size, Private) }, pages},
		{"the kernel's ring", func() ([]byte, error) { return mapFile(Read | Write) }, pages},
		{"a region", func() ([]byte, error) { return MapAnonymous(size, Shared) }, 0},
		{"registers", func() ([]byte, error) { return mapFile(Write) }, 0},
	} {
		t.Run(test.name, func(t *testing.T) {
			memory, err := test.make()
			if err != nil {
				t.Fatal(err)
			}
			defer Unmap(memory)
			var states [pages]byte
			// Sound: converted in the call, so both stay alive and in place.
			_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory[0])), uintptr(size), uintptr(unsafe.Pointer(&states)))
			if errno != 0 {
				t.Fatal(errno)
			}
			resident := 0
			for _, state := range states {
				resident += int(state & 1)
			}
			if resident != test.want {
				t.Errorf("%d of %d pages are resident, want %d", resident, pages, test.want)
			}
		})
	}
}
