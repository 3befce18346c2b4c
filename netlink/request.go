package netlink

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// A request is a command for the kernel.
type request struct {
	// what begins the text of an error.
	what    string
	command uint16
	// flags has Acknowledge for the commands that have no other answer.
	flags  netlink.HeaderFlags
	device Optional[DeviceIndex]
	port   Optional[int]
	// destination is the network namespace to move the device to.
	destination *os.File
	attrs       func(*netlink.AttributeEncoder)
	// causes explains the errors that this command is known for.
	causes map[syscall.Errno]error
	// since is the Linux that added the command, if it has no other cause of EINVAL.
	since string
}

func (r request) sendTo(socket *netlink.Conn) error {
	return withDescriptor(r.destination, func(fd int) error {
		attrs := netlink.NewAttributeEncoder()
		if r.device.Valid {
			attrs.Uint32(abi.RDMA_NLDEV_ATTR_DEV_INDEX, uint32(r.device.Value))
		}
		if r.port.Valid {
			attrs.Uint32(abi.RDMA_NLDEV_ATTR_PORT_INDEX, uint32(r.port.Value))
		}
		if r.destination != nil {
			attrs.Uint32(abi.RDMA_NLDEV_NET_NS_FD, uint32(fd))
		}
		if r.attrs != nil {
			r.attrs(attrs)
		}
		data, err := attrs.Encode()
		if err != nil {
			return err
		}
		const clientShift = 10 // RDMA_NL_GET_TYPE
		header := netlink.Header{Type: netlink.HeaderType(abi.RDMA_NL_NLDEV<<clientShift | r.command), Flags: netlink.Request | r.flags}
		_, err = socket.Send(netlink.Message{Header: header, Data: data})
		return err
	})
}

// exchange sends a request and visits the messages that answer it.
func (c *Conn) exchange(ctx context.Context, r request, visit func(data []byte) error) error {
	call, err := c.begin(ctx)
	if err != nil {
		return err
	}
	defer call.end()
	if err := call.send(r); err != nil {
		return err
	}
	return call.receive(visit)
}

func ignore([]byte) error { return nil }

// explain adds to an error what was being done and, where known, the cause.
func (c *Conn) explain(ctx context.Context, r request, err error) error {
	if err == nil {
		return nil
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	cause := r.causes[errno]
	switch {
	case errno == syscall.EPERM && cause == nil:
		cause = errors.New("this needs CAP_NET_ADMIN")
	case errno == syscall.EINVAL && r.device.Valid:
		// The kernel says the same of a missing device, a missing port and an unknown command.
		// A port is judged by its number, since asking about it fails if it is unwell.
		var device Device
		probe := c.exchange(ctx, request{command: abi.RDMA_NLDEV_CMD_GET, device: r.device}, func(data []byte) (err error) {
			device, err = parse(data, decodeDevice)
			return err
		})
		switch {
		case errors.Is(probe, syscall.EINVAL):
			err, cause = syscall.ENODEV, nil
		case probe == nil && r.port.Valid && !device.hasPort(r.port.Value):
			cause = errors.New("no such port")
		case probe == nil && r.since != "":
			cause = fmt.Errorf("this needs Linux %s: %w", r.since, errors.ErrUnsupported)
		}
	}
	if cause != nil {
		err = fmt.Errorf("%w (%w)", cause, err)
	}
	switch {
	case r.port.Valid:
		return fmt.Errorf("%s RDMA device %d port %d: %w", r.what, r.device.Value, r.port.Value, err)
	case r.device.Valid:
		return fmt.Errorf("%s RDMA device %d: %w", r.what, r.device.Value, err)
	}
	return fmt.Errorf("%s: %w", r.what, err)
}

// change makes a request whose answer says only whether it worked.
func (c *Conn) change(ctx context.Context, r request) error {
	r.flags = netlink.Acknowledge
	return c.explain(ctx, r, c.exchange(ctx, r, ignore))
}

// get makes a request that one message answers.
func get[T any](ctx context.Context, c *Conn, r request, decode func(record) T) (value T, err error) {
	err = c.exchange(ctx, r, func(data []byte) (err error) {
		value, err = parse(data, decode)
		return err
	})
	return value, c.explain(ctx, r, err)
}

// list dumps something short, of which each message describes one.
func list[T any](ctx context.Context, c *Conn, r request, decode func(record) T) (values []T, err error) {
	r.flags = netlink.Dump
	err = c.exchange(ctx, r, func(data []byte) error {
		value, err := parse(data, decode)
		values = append(values, value)
		return err
	})
	if err != nil {
		return nil, c.explain(ctx, r, err)
	}
	return values, nil
}

// dump streams a table that spans messages.
func dump[T any](ctx context.Context, c *Conn, r request, decode func(record) []T) iter.Seq2[T, error] {
	r.flags = netlink.Dump
	return func(yield func(T, error) bool) {
		// The kernel answers an entry that fits no batch with empty tables for ever.
		const patience = 4
		empty := 0
		err := c.exchange(ctx, r, func(data []byte) error {
			values, err := parse(data, decode)
			if err != nil {
				return err
			}
			empty++
			if len(values) > 0 {
				empty = 0
			} else if empty == patience {
				return fmt.Errorf("an entry is too large for the kernel to send: %w", syscall.EMSGSIZE)
			}
			for _, value := range values {
				if err := ctx.Err(); err != nil {
					return err
				}
				if c.open.Err() != nil {
					return os.ErrClosed
				}
				if !yield(value, nil) {
					return errStop
				}
			}
			return nil
		})
		if err != nil && !errors.Is(err, errStop) {
			var none T
			yield(none, c.explain(ctx, r, err))
		}
	}
}
