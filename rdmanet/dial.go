package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/addresses"
	"github.com/goverbs/goverbs/internal/cmid"
)

// Dial is [Config.Dial] with the defaults.
func Dial(ctx context.Context, address string) (net.Conn, error) { return Config{}.Dial(ctx, address) }

// Dial connects to "host:port" and returns a [*Conn]. The host must be reached
// through an RDMA device, so on one machine use that device's address, not
// localhost. A name's addresses are tried until one connects. The context limits
// only the dialing. If nobody listens, the error matches [syscall.ECONNREFUSED].
func (c Config) Dial(ctx context.Context, address string) (net.Conn, error) {
	var conn *Conn
	err := cmp.Or(c.complete(), c.checkLockable(address))
	if err == nil {
		conn, err = addresses.Try(ctx, address, c.dial)
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: literal(address), Err: timeoutError{err}}
	}
	return conn, nil
}

// literal returns address for an error's Addr, or nil if it has a name in it.
func literal(address string) net.Addr {
	parsed, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil
	}
	return net.TCPAddrFromAddrPort(parsed)
}

func (c Config) dial(ctx context.Context, address netip.AddrPort) (*Conn, error) {
	ownDials.add(address, 1)
	defer ownDials.add(address, -1)
	// The listener drops a handshake when this process is slow to confirm, or was suspended.
	const maxTries = 3
	for tries := 1; ; tries++ {
		conn, err := cmid.SkipStale(func() (*Conn, error) { return c.dialOnce(ctx, address) })
		if !errors.Is(err, syscall.ECONNABORTED) || tries == maxTries {
			return conn, err
		}
	}
}

func (c Config) dialOnce(ctx context.Context, address netip.AddrPort) (*Conn, error) {
	route, err := cm.Resolve(ctx, address.String(), c.CM)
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
	c.start(link, peer, false)
	return nil
}
