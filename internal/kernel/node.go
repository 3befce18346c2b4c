package kernel

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Node is all that an open device needs from the operating system.
type Node interface {
	// Ioctl runs an encoded call, whose addresses point into message itself.
	Ioctl(message []byte) error
	// Map maps length bytes of the device.
	Map(offset uint64, length int, protection sys.Protection) ([]byte, error)
	// MapAnonymous returns zeroed memory that starts at a page. The caller keeps
	// the slice for as long as the device uses it.
	MapAnonymous(length int, backing sys.Backing) ([]byte, error)
	// Unmap releases what Map or MapAnonymous returned, even after Close. It
	// ignores a nil slice.
	Unmap(memory []byte)
	// Events takes over an event file that a command has made. Reads fail with
	// [os.ErrClosed] once it is closed.
	Events(fd sys.FD, name string) (io.ReadCloser, error)
	// Lend calls use with the number by which commands name a file, which stays open meanwhile.
	Lend(file *os.File, use func(fd uintptr)) error
	// PKey returns an entry of a partition table of the device, which has that name now.
	PKey(device string, port, index int) (uint16, error)
	// Close closes the node. The kernel destroys what is left of its objects once
	// its mappings are gone too.
	Close() error
}

// OpenNode opens the character device at path, which must have the given number.
func OpenNode(path string, number uint64) (Node, error) {
	fd, err := sys.OpenDevice(path, number)
	if err != nil {
		return nil, err
	}
	return File(fd), nil
}

// File is the Node behind a file descriptor.
type File sys.FD

// Ioctl implements [Node].
func (f File) Ioctl(message []byte) error { return sys.Ioctl(sys.FD(f), abi.RDMA_VERBS_IOCTL, message) }

// Map implements [Node].
func (f File) Map(offset uint64, length int, protection sys.Protection) ([]byte, error) {
	return sys.Map(sys.FD(f), offset, length, protection)
}

// MapAnonymous implements [Node].
func (File) MapAnonymous(length int, backing sys.Backing) ([]byte, error) {
	return sys.MapAnonymous(length, backing)
}

// Unmap implements [Node].
func (File) Unmap(memory []byte) { sys.Unmap(memory) }

// Events implements [Node].
func (File) Events(fd sys.FD, name string) (io.ReadCloser, error) {
	file, err := sys.Pollable(fd, name)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// Lend implements [Node].
func (File) Lend(file *os.File, use func(fd uintptr)) error {
	conn, err := file.SyscallConn()
	if err == nil && conn.Control(use) != nil {
		return fmt.Errorf("%q: %w", file.Name(), os.ErrClosed)
	}
	return err
}

// PKey implements [Node].
func (File) PKey(device string, port, index int) (uint16, error) {
	text, err := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/pkeys/%d", device, port, index))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, fmt.Errorf("%w; only sysfs has P_Keys, so mount /sys in this network namespace", err)
	} else if err != nil {
		return 0, err
	}
	key, err := strconv.ParseUint(strings.TrimSpace(string(text)), 0, 16)
	return uint16(key), err
}

// Close implements [Node].
func (f File) Close() error { return sys.Close(sys.FD(f)) }
