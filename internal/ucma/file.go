package ucma

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// NodePath is the device node of the module rdma_ucm.
const NodePath = "/dev/infiniband/rdma_cm"

// file is an open node: a queue of events, and the owner of IDs.
type file struct {
	*os.File
	raw syscall.RawConn
	// fd is for the one thread, which also is the only one to close it.
	fd sys.FD
}

func openFile() (*file, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("the connection manager needs Linux: %w", errors.ErrUnsupported)
	}
	if err := sys.Injected("open"); err != nil {
		return nil, err
	}
	opened, err := os.OpenFile(NodePath, os.O_RDWR|syscall.O_NONBLOCK, 0)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w; this user and its device cgroup need read and write access to the node", err)
	case err != nil:
		return nil, err
	}
	f := &file{File: opened}
	f.raw, err = opened.SyscallConn()
	if err == nil {
		err = f.raw.Control(func(fd uintptr) { f.fd = sys.FD(fd) })
	}
	if err != nil {
		return nil, errors.Join(err, opened.Close())
	}
	return f, nil
}

// A command is a request with room for its response. It lives on the heap,
// where the addresses that the request holds stay valid.
type command struct{ message, response []byte }

// newCommand calls build with the address of responseSize bytes. Inlining could
// put them on the stack.
//
//go:noinline
func newCommand[Request any](code uint32, responseSize int, build func(response uint64) Request) *command {
	header := abi.RDMAUCMCmdHdr{Cmd: code, In: uint16(abi.Size[Request]()), Out: uint16(responseSize)}
	c := &command{response: make([]byte, responseSize)}
	request := build(abi.Address(c.response))
	c.message = append(append(c.message, abi.Bytes(&header)...), abi.Bytes(&request)...)
	return c
}

// plain returns a command that has no response.
func plain[Request any](code uint32, request Request) *command {
	return newCommand(code, 0, func(uint64) Request { return request })
}

func (f *file) write(c *command) error {
	defer runtime.KeepAlive(c)
	return sys.Command(f.fd, c.message)
}

// adopt moves an ID here from a file that may be stale, with its unread events.
func (f *file) adopt(handle uint32, from *file) error {
	return f.write(newCommand(abi.RDMA_USER_CM_CMD_MIGRATE_ID, countSize, func(response uint64) abi.RDMAUCMMigrateID {
		return abi.RDMAUCMMigrateID{Response: response, ID: handle, FD: uint32(from.fd)}
	}))
}

// destroy does not wait for the file's last descriptor, as closing does; a child
// process has one until it calls exec.
func (f *file) destroy(handle uint32) error {
	return f.write(newCommand(abi.RDMA_USER_CM_CMD_DESTROY_ID, countSize, func(response uint64) abi.RDMAUCMDestroyID {
		return abi.RDMAUCMDestroyID{Response: response, ID: handle}
	}))
}

// countSize is that of a response which counts the events read so far.
const countSize = 4
