// Package plainkernel plays the part of the kernel that is the same for every device
// in plain memory. It validates nothing.
package plainkernel

import (
	"errors"
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Numbers gives out a device's. An object's serves as its handle, and as its QP number or its two keys.
type Numbers struct{ last uint32 }

// Next returns a number that is not zero.
func (n *Numbers) Next() uint32 {
	n.last++
	return n.last
}

// NewObject gives the next number to the object that a call makes in an attribute.
func (n *Numbers) NewObject(c ioctl.Call, id uint16) uint32 {
	c.SetObject(id, ioctl.Handle(n.Next()))
	return n.last
}

// Node is one opening of a device. Its owner runs one command at a time.
type Node struct {
	*Numbers
	// File is zero's descriptor, which gives each mapping new ordinary memory.
	kernel.File
	zero *os.File
	// Writers has the writing end of each event file, by the reader's descriptor.
	Writers map[uint64]*os.File
}

// Open returns a node whose objects take their numbers from a device's.
func Open(numbers *Numbers) (*Node, error) {
	zero, err := os.OpenFile("/dev/zero", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	return &Node{numbers, kernel.File(zero.Fd()), zero, map[uint64]*os.File{}}, nil
}

// Close implements [kernel.Node].
func (n *Node) Close() error {
	err := n.zero.Close()
	for _, file := range n.Writers {
		err = errors.Join(err, file.Close())
	}
	return err
}

// Method names a call, for the cases of a switch.
func Method(object, id uint16) ioctl.Method { return ioctl.Method{Object: object, ID: id} }

// Ioctl answers the commands for GIDs, event files, PDs and regions.
func (n *Node) Ioctl(message []byte) error {
	switch c := ioctl.Call(message); c.Method() {
	case Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE):
		return n.write(c)
	case Method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE):
		ioctl.Output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, abi.GIDEntry{GID: [2]uint64{1, 1}, PortNum: 1})
		ioctl.Output(c, abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64(1))
	case Method(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC):
		fd, err := n.newEventFile()
		c.SetObject(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, ioctl.Handle(fd))
		return err
	case Method(abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY),
		Method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY):
	default:
		return syscall.EOPNOTSUPP
	}
	return nil
}

// write answers the commands that have no method of their own.
func (n *Node) write(c ioctl.Call) error {
	const out = abi.UVERBS_ATTR_CORE_OUT
	switch ioctl.Input[uint64](c, abi.UVERBS_ATTR_WRITE_CMD) {
	case abi.IB_USER_VERBS_CMD_ALLOC_PD:
		ioctl.Output(c, out, abi.AllocPDResp{PDHandle: n.Next()})
	case abi.IB_USER_VERBS_CMD_REG_MR:
		key := n.Next()
		ioctl.Output(c, out, abi.RegMRResp{MRHandle: key, Lkey: key, Rkey: key})
	case abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		fd, err := n.newEventFile()
		ioctl.Output(c, out, abi.CreateCompChannelResp{FD: uint32(fd)})
		return err
	default:
		return syscall.EOPNOTSUPP
	}
	return nil
}

func (n *Node) newEventFile() (fd uint64, err error) {
	fd, writer, err := pipe()
	if err == nil {
		n.Writers[fd] = writer
	}
	return fd, err
}
