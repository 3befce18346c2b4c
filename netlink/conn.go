// Package netlink speaks the kernel's RDMA netlink protocol (nldev), which
// describes RDMA devices without opening them. Reading needs no privilege.
package netlink

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// ErrNoRDMA reports a kernel whose RDMA subsystem is absent or not loaded.
var ErrNoRDMA = errors.New("the kernel has no RDMA subsystem (is the ib_core module loaded?)")

const familyRDMA = 20 // NETLINK_RDMA

// Conn is a connection to the kernel. It is safe for concurrent use.
type Conn struct {
	conn *netlink.Conn
}

// Dial connects to the kernel, in the calling thread's network namespace.
func Dial() (*Conn, error) {
	if runtime.GOOS != "linux" && runtime.GOOS != "android" {
		return nil, fmt.Errorf("RDMA netlink needs Linux: %w", errors.ErrUnsupported)
	}
	conn, err := netlink.Dial(familyRDMA, nil)
	if errors.Is(err, syscall.EPROTONOSUPPORT) {
		return nil, ErrNoRDMA
	} else if err != nil {
		return nil, fmt.Errorf("dial RDMA netlink: %w", err)
	}
	return &Conn{conn}, nil
}

// Close closes the connection.
func (c *Conn) Close() error { return c.conn.Close() }

// query sends a command that the kernel answers. It asks for no acknowledgement,
// which would arrive after the answer and be taken for the next one.
func (c *Conn) query(ctx context.Context, command uint16, flags netlink.HeaderFlags, attrs *netlink.AttributeEncoder) ([]netlink.Message, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	data, err := attrs.Encode()
	if err != nil {
		return nil, err
	}
	const clientShift = 10 // RDMA_NL_GET_TYPE
	return c.conn.Execute(netlink.Message{
		Header: netlink.Header{
			Type:  netlink.HeaderType(abi.RDMA_NL_NLDEV<<clientShift | command),
			Flags: netlink.Request | flags,
		},
		Data: data,
	})
}

// decode visits the attributes of a message.
func decode(message netlink.Message, visit func(*netlink.AttributeDecoder)) error {
	attrs, err := netlink.NewAttributeDecoder(message.Data)
	if err != nil {
		return err
	}
	for attrs.Next() {
		visit(attrs)
	}
	return attrs.Err()
}
