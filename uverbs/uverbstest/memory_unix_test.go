//go:build unix

package uverbstest_test

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// Package test/safety has a kernel give the same answers.
func TestMemoryThatCannotBePinned(t *testing.T) {
	pd, page := newHost(t, newFabric(t, uverbstest.Config{}), uverbs.QPConfig{}).PD, os.Getpagesize()
	file := rdmatest.Must(os.Create(filepath.Join(t.TempDir(), "pages")))(t)
	defer file.Close()
	for name, c := range map[string]struct {
		// spoil is given the second of two pages.
		spoil       func([]byte) error
		read, write error
	}{
		"writable":     {func([]byte) error { return nil }, nil, nil},
		"read-only":    {func(b []byte) error { return unix.Mprotect(b, unix.PROT_READ) }, nil, syscall.EFAULT},
		"inaccessible": {func(b []byte) error { return unix.Mprotect(b, unix.PROT_NONE) }, syscall.EFAULT, syscall.EFAULT},
		"past the end": {func([]byte) error { return file.Truncate(int64(page)) }, syscall.EFAULT, syscall.EFAULT},
	} {
		rdmatest.Must(file.WriteAt([]byte("last"), int64(2*page-4)))(t)
		memory := rdmatest.Must(unix.Mmap(int(file.Fd()), 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
		rdmatest.Check(t, c.spoil(memory[page:]))
		for access, want := range map[uverbs.Access]error{
			uverbs.RemoteRead: c.read, uverbs.LocalWrite: c.write, uverbs.RemoteWrite: c.write, uverbs.WindowBind: c.write,
		} {
			for end, want := range map[int]error{page: nil, page + 1: want} {
				mr, err := pd.Register(memory[3:end], access)
				if !errors.Is(err, want) {
					t.Errorf("%s, up to %d for %v: got %v, want %v", name, end, access, err, want)
				}
				if err == nil {
					rdmatest.Check(t, mr.Close())
				}
			}
		}
		rdmatest.Check(t, unix.Munmap(memory))
	}
}

func TestUnmappedMemory(t *testing.T) {
	pd := newHost(t, newFabric(t, uverbstest.Config{}), uverbs.QPConfig{}).PD
	// Whatever the runtime maps meanwhile cannot fill so large a hole.
	memory := rdmatest.Must(unix.Mmap(-1, 0, 256<<20, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON))(t)
	rdmatest.Check(t, unix.Munmap(memory))
	if _, err := pd.Register(memory, uverbs.RemoteRead); !errors.Is(err, syscall.EFAULT) {
		t.Errorf("got %v, want EFAULT", err)
	}
}
