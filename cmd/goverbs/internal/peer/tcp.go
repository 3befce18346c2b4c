// Package peer finds the other end of a test over TCP or rdma_cm, talks to it, and notices
// when it is gone.
package peer

import (
	"context"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
)

// Options say where the peer is.
type Options struct {
	// Timeout is how long the peer may stay silent, once connected.
	Timeout time.Duration
	port    int
	bind    string
	server  string
}

// Declare adds the flags.
func (o *Options) Declare(flags *cli.Flags) {
	o.port, o.Timeout = 18515, 30*time.Second // the port of rdma-core's examples and of perftest
	flags.Int(&o.port, "p,port", 0, math.MaxUint16, "`port` to listen on or connect to")
	flags.String(&o.bind, "bind", "local `address` for a server to listen on (default: all)")
	flags.Duration(&o.Timeout, "timeout", "give up after this `time` without progress")
}

// SetHost takes a command's last arguments: none for a server, and for a client
// a name or an address, which may have brackets, a zone or a port.
func (o *Options) SetHost(args []string) error {
	if len(args) == 0 {
		return nil
	}
	if len(args) > 1 {
		return cli.Usagef("want at most one host, not %q", args)
	}
	if o.bind != "" {
		return cli.Usagef("--bind is for a server, which takes no host")
	}
	o.server = o.address(args[0])
	host, port, err := net.SplitHostPort(o.server)
	if number, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil || host == "" || number == 0 {
		return cli.Usagef("%q is not a host with a port from 1 to 65535", o.server)
	}
	return nil
}

func (o Options) address(host string) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(o.port))
}

// IsClient reports whether a host was given.
func (o Options) IsClient() bool { return o.server != "" }

// Meet connects to the server, or waits for one client.
func (o Options) Meet(ctx context.Context, console cli.Console) (net.Conn, error) {
	if o.IsClient() {
		return (&net.Dialer{Timeout: o.Timeout}).DialContext(ctx, "tcp", o.server)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", o.address(o.bind))
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	fmt.Fprintf(console.Err, "Waiting for a client on %v\n", listener.Addr())
	return listener.Accept()
}

// LocalAddr returns our IP address on a connection, or zero if it has none.
func LocalAddr(conn Conn) netip.Addr {
	addr, _ := conn.LocalAddr().(*net.TCPAddr)
	return addr.AddrPort().Addr().Unmap()
}
