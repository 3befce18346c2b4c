// Package netlink speaks the kernel's RDMA netlink protocol (nldev), which
// describes RDMA devices, what is made on them and what they count, without
// opening them. Reading needs no privilege; changes need CAP_NET_ADMIN.
//
// Lists that can be long are iterators, which hold one batch of the kernel's at a
// time and may be left early. An error is their last element. They are not
// snapshots: what is created or destroyed meanwhile can shift others in or out.
//
// Cancelling a context abandons the call, which may still take effect. Errors
// match the kernel's errno; a device that is gone gives syscall.ENODEV. The String
// methods of states and types use the spelling of iproute2's rdma command.
package netlink

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"github.com/mdlayher/netlink"
)

// ErrNoRDMA reports a kernel whose RDMA subsystem is absent or not loaded.
var ErrNoRDMA = errors.New("the kernel has no RDMA subsystem (is the ib_core module loaded?)")

const (
	familyRDMA = 20 // NETLINK_RDMA
	// batchSize is the most that the kernel sends at once (net/netlink/af_netlink.c).
	// It walks a resource table from the start for each batch, so larger is faster.
	batchSize = 32 << 10

	threadNamespace = "/proc/thread-self/ns/net"
)

// Conn is a connection to the kernel. It is safe for concurrent use, and inside a
// loop over one of its own iterators: each call has a socket to itself.
type Conn struct {
	namespace *os.File        // nil for the calling thread's
	open      context.Context // ends on Close
	shut      context.CancelFunc
}

// Dial connects to the kernel. Calls act in the calling thread's network namespace.
func Dial() (*Conn, error) { return dial(nil) }

// DialNamespace connects to the kernel in the network namespace at path, such as
// /run/netns/blue or /proc/1234/ns/net. It and every call need CAP_SYS_ADMIN.
func DialNamespace(path string) (*Conn, error) {
	namespace, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("dial RDMA netlink: %w", err)
	}
	return dial(namespace)
}

func dial(namespace *os.File) (*Conn, error) {
	c := &Conn{namespace: namespace}
	c.open, c.shut = context.WithCancel(context.Background())
	socket, err := c.socket()
	if err == nil {
		err = socket.Close()
	}
	if err != nil {
		_ = c.Close() // The first error says more.
		return nil, err
	}
	return c, nil
}

// Close ends the calls in progress. They and later ones fail with [os.ErrClosed].
func (c *Conn) Close() error {
	c.shut()
	if c.namespace != nil {
		_ = c.namespace.Close() // It fails only if closed already.
	}
	return nil
}

func (c *Conn) socket() (socket *netlink.Conn, err error) {
	if runtime.GOOS != "linux" && runtime.GOOS != "android" {
		return nil, fmt.Errorf("RDMA netlink needs Linux: %w", errors.ErrUnsupported)
	}
	err = withDescriptor(c.namespace, func(fd int) (err error) {
		socket, err = netlink.Dial(familyRDMA, &netlink.Config{NetNS: fd, MessageBufferSize: batchSize})
		return err
	})
	switch {
	case err == nil:
		return socket, nil
	case errors.Is(err, syscall.EPROTONOSUPPORT):
		return nil, ErrNoRDMA
	case errors.Is(err, syscall.EAFNOSUPPORT), errors.Is(err, syscall.EACCES):
		return nil, fmt.Errorf("dial RDMA netlink: %w; allow AF_NETLINK in this process's sandbox or security policy", err)
	case c.namespace != nil:
		return nil, fmt.Errorf("dial RDMA netlink in network namespace %s: %w", c.namespace.Name(), err)
	}
	return nil, fmt.Errorf("dial RDMA netlink: %w", err)
}

// withDescriptor keeps a file's descriptor valid during use. No file gives zero.
func withDescriptor(file *os.File, use func(fd int) error) error {
	if file == nil {
		return use(0)
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var used error
	if err := raw.Control(func(fd uintptr) { used = use(int(fd)) }); err != nil {
		return err
	}
	return used
}

// A call is a socket that closes when its context ends or its Conn is closed.
type call struct {
	socket    *netlink.Conn
	namespace *os.File
	ctx       context.Context
	end       func()
}

func (c *Conn) begin(ctx context.Context) (*call, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	socket, err := c.socket()
	if c.open.Err() != nil {
		if err == nil {
			_ = socket.Close() // Nothing was sent.
		}
		return nil, os.ErrClosed
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	forget := context.AfterFunc(c.open, func() { cancel(os.ErrClosed) })
	hangUp := func() { forget(); _ = socket.Close() } // No data can be lost.
	stopHangUp := context.AfterFunc(ctx, hangUp)
	return &call{socket, c.namespace, ctx, func() {
		// Closing waits for a send that the kernel has not finished, so an
		// abandoned call leaves it to the goroutine of AfterFunc.
		if ctx.Err() == nil {
			stopped := stopHangUp()
			if stopped {
				hangUp()
			}
		}
		cancel(nil)
	}}, nil
}

// interrupted returns why the call was cut short, or nil.
func (c *call) interrupted() error {
	if errors.Is(context.Cause(c.ctx), os.ErrClosed) {
		return os.ErrClosed
	}
	return c.ctx.Err()
}

// send returns early if interrupted. The kernel does a request's work inside the
// system call, and nothing can interrupt that.
func (c *call) send(r request) error {
	send := func() error { return r.sendTo(c.socket) }
	sent := make(chan error, 1)
	// A device moves out of the sending thread's namespace, not the socket's
	// (ib_device_set_netns_put).
	switch {
	case r.destination == nil:
		go func() { sent <- send() }()
	case c.namespace != nil:
		go func() { sent <- within(c.namespace, send) }()
	default:
		callers, err := os.Open(threadNamespace)
		if err != nil {
			return err
		}
		go func() {
			defer callers.Close()
			sent <- within(callers, send)
		}()
	}
	select {
	case err := <-sent:
		return c.blame(err)
	case <-c.ctx.Done():
		return c.interrupted()
	}
}

// blame reduces an error of the socket to its cause.
func (c *call) blame(err error) error {
	if err == nil {
		return nil
	}
	if why := c.interrupted(); why != nil {
		return why
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return err
}

// errStop is how a visitor of messages says that it has had enough.
var errStop = errors.New("stopped")

// receive visits the messages of one answer.
func (c *call) receive(visit func(data []byte) error) error {
	for message, err := range c.socket.ReceiveIter() {
		if err != nil {
			return c.blame(err)
		}
		if message.Header.Type == netlink.Error {
			continue // an acknowledgement
		}
		if err := visit(message.Data); err != nil {
			c.end() // or the iterator would read the rest of the dump
			return err
		}
	}
	return nil
}
