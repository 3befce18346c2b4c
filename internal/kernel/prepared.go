package kernel

import (
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/sys"
)

// Prepared is a command encoded once for the data path. It is not safe for
// concurrent use.
type Prepared struct {
	node    Node
	message *ioctl.Message
}

func (c *Context) prepare(command uint64, request, response []byte) (Prepared, error) {
	message, err := ioctl.Encode(c.driver, invokeWrite, writeAttrs(command, request, response, DriverData{})...)
	return Prepared{c.Node, message}, err
}

// Run makes the call, without allocating.
func (p Prepared) Run() error { return p.node.Ioctl(p.message.Bytes()) }

// A Hint is a prepared command that a software device takes in place of a write to a
// register. The kernel never sleeps in it, and has less to parse if it comes by write().
type Hint struct {
	context *Context
	// written is the argument of write(). It is nil unless the node is a file.
	written  []byte
	file     File
	fallback Prepared
}

func (c *Context) prepareHint(command uint32, request, response []byte) (h Hint, err error) {
	h.context = c
	if file, ok := c.Node.(File); ok {
		h.file, h.written = file, encodeWrite(command, request, response)
	}
	h.fallback, err = c.prepare(uint64(command), request, response)
	return h, err
}

// encodeWrite lays out a command as ib_uverbs_write takes it. The room for the
// response follows, in the same buffer.
func encodeWrite(command uint32, request, response []byte) []byte {
	const word = 4
	headerSize := abi.Size[abi.CmdHdr]()
	length := headerSize + len(request)
	header := abi.CmdHdr{Command: command, InWords: uint16(length / word), OutWords: uint16(len(response) / word)}
	buffer := slices.Concat(abi.Bytes(&header), request, response)
	if len(response) != 0 {
		// Such a request starts with the address of its response.
		*abi.View[uint64](buffer[headerSize:]) = abi.Address(buffer[length:])
	}
	return buffer[:length]
}

// Run makes a call that is soon over, without allocating.
func (h *Hint) Run() error { return h.run(sys.QuickCommand) }

// RunLong is Run for a call that may keep the kernel busy, which the garbage
// collector must not have to wait for.
func (h *Hint) RunLong() error { return h.run(sys.Command) }

// The kernel checks the thread's credentials before it reads the command, so one
// that it refuses has had no effect.
func (h *Hint) run(write func(sys.FD, []byte) error) error {
	if h.written != nil && !h.context.writeRefused.Load() {
		err := write(sys.FD(h.file), h.written)
		if err != syscall.EACCES { //nolint:errorlint // It is a bare errno.
			return err
		}
		h.context.writeRefused.Store(true)
	}
	return h.fallback.Run()
}
