package rdmanet

import (
	"context"
	"errors"
	"net"

	"github.com/goverbs/goverbs/cm"
)

// network is the Net of errors.
const network = "rdma"

// Dial is [Config.Dial] with the defaults.
func Dial(ctx context.Context, address string) (net.Conn, error) { return Config{}.Dial(ctx, address) }

// Dial connects to "host:port" and returns a [*Conn]. The host must be reached
// through an RDMA device, so on one machine use that device's address, not
// localhost. The context limits only the dialing. If nobody listens, the error
// matches [syscall.ECONNREFUSED].
func (c Config) Dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := c.dial(ctx, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: dialError{err}}
	}
	return conn, nil
}

func (c Config) dial(ctx context.Context, address string) (*Conn, error) {
	if err := c.complete(); err != nil {
		return nil, err
	}
	route, err := cm.Resolve(ctx, address, c.CM)
	if err != nil {
		return nil, err
	}
	conn := newConn(c)
	if err := conn.connect(ctx, route); err != nil {
		return nil, errors.Join(err, route.Close(), conn.queues.close())
	}
	return conn, nil
}

func (c *Conn) connect(ctx context.Context, route *cm.Route) error {
	if err := c.open(ctx, route, &c.config); err != nil {
		return err
	}
	link, err := route.Connect(ctx, c.greet())
	if err != nil {
		return err
	}
	peer, err := decodeGreeting(link.PrivateData())
	if err != nil {
		return errors.Join(err, link.Close())
	}
	c.start(link, peer)
	return nil
}

// dialError shows a timeout to [net.OpError], which does not look through wrapping.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

func (e dialError) Timeout() bool {
	cause, ok := errors.AsType[net.Error](e.error)
	return ok && cause.Timeout()
}
