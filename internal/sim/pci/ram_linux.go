package pci

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// RAM is a guest's memory, mapped into this process. There is no IOMMU, so a
// bus address is a guest-physical one. The zero value is empty, and all methods
// are safe for concurrent use.
type RAM struct {
	mu      sync.Mutex
	regions []region
	// files holds each backing file's mapping by inode, because QEMU sends the
	// same files again whenever its address map changes.
	files map[uint64][]byte
}

type region struct {
	start uint64
	bytes []byte
}

// Slice returns the n bytes at an address, or nil if they are not all RAM.
func (r *RAM) Slice(address uint64, n int) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range r.regions {
		if offset, size := address-g.start, uint64(len(g.bytes)); offset < size && uint64(n) <= size-offset {
			return g.bytes[offset:][:n:n]
		}
	}
	return nil
}

// memoryMap is SyncSysmemMsg in QEMU's include/hw/remote/mpqemu-link.h.
type memoryMap struct {
	Starts, Sizes, Offsets [maxFiles]uint64
}

func (r *RAM) replace(m memoryMap, fds []int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	var regions []region
	for i, fd := range fds {
		file, err := r.mapFile(fd)
		if err != nil {
			return err
		}
		if m.Offsets[i]+m.Sizes[i] > uint64(len(file)) {
			return fmt.Errorf("RAM at %#x lies outside its file", m.Starts[i])
		}
		regions = append(regions, region{m.Starts[i], file[m.Offsets[i]:][:m.Sizes[i]]})
	}
	r.regions = regions
	return nil
}

func (r *RAM) mapFile(fd int) ([]byte, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	if file := r.files[stat.Ino]; file != nil {
		return file, nil
	}
	file, err := unix.Mmap(fd, 0, int(stat.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	if r.files == nil {
		r.files = make(map[uint64][]byte)
	}
	r.files[stat.Ino] = file
	return file, nil
}

// Close unmaps the memory. No slice of it may be in use.
func (r *RAM) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	var errs []error
	for _, file := range r.files {
		errs = append(errs, os.NewSyscallError("munmap", unix.Munmap(file)))
	}
	r.regions, r.files = nil, nil
	return errors.Join(errs...)
}
