package kernel

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Node is an open uverbs device node, or something in this process that plays one.
type Node interface {
	// Ioctl runs an encoded call, whose addresses point into message itself.
	Ioctl(message []byte) error
	// FD returns the descriptor through which the device's memory is mapped.
	FD() sys.FD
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
	return file(fd), nil
}

type file sys.FD

func (f file) Ioctl(message []byte) error { return sys.Ioctl(f.FD(), abi.RDMA_VERBS_IOCTL, message) }
func (f file) FD() sys.FD                 { return sys.FD(f) }
func (f file) Close() error               { return sys.Close(f.FD()) }
