// Package cat is netcat over rdmanet.
package cat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/rdmanet"
)

// Command is "goverbs cat".
var Command = cli.Command{
	Name:      "cat",
	Summary:   "copy standard input and output over a connection",
	Arguments: "[-l] ADDRESS:PORT",
	About: `Send standard input to the peer, and write what it sends to standard output. The end of
the input ends that direction alone, and the command exits when both have ended.

The peer is another goverbs cat, or a program on rdmanet, rsockets or librspreload. It cannot
be a TCP socket. The address chooses the device, so within one machine use the device's own
and not localhost. Nothing is authenticated or encrypted.`,
	Examples: []string{
		"-l :7471 </dev/null >copy  # on node1",
		"node1:7471 <original       # on node2",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		var listens bool
		flags.Bool(&listens, "l,listen", "wait for one connection; with no address on every device, with port 0 on a free one")
		return func(ctx context.Context, console cli.Console, args []string) error {
			if len(args) != 1 {
				return cli.Usagef("want one ADDRESS:PORT, not %q", args)
			}
			if err := checkAddress(args[0], listens); err != nil {
				return cli.Usagef("%w", err)
			}
			// Nothing can interrupt standard input or output, so leave them behind.
			result := make(chan error, 1)
			go func() { result <- run(ctx, console, args[0], listens) }()
			select {
			case err := <-result:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	},
}

func checkAddress(address string, listens bool) error {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return err
	}
	port, err := net.LookupPort("tcp", service)
	if err == nil && !listens && (host == "" || port == 0) {
		return fmt.Errorf("want a host and a port to connect to, not %q; or -l to listen", address)
	}
	return err
}

func run(ctx context.Context, console cli.Console, address string, listens bool) (err error) {
	var conn net.Conn
	if listens {
		conn, err = acceptOne(console, address)
	} else {
		conn, err = rdmanet.Dial(ctx, address)
	}
	if err != nil {
		return err
	}
	if err := relay(conn.(*rdmanet.Conn), console.In, console.Out); err != nil {
		// Closing would tell the peer that it has the whole stream. Exiting resets it.
		return err
	}
	return conn.Close()
}

func acceptOne(console cli.Console, address string) (net.Conn, error) {
	listener, err := rdmanet.Listen(address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	fmt.Fprintln(console.Err, "goverbs cat: listening on", cli.Text(listener.Addr().String()))
	return listener.Accept()
}

// relay returns when both directions are done, or one has failed.
func relay(conn *rdmanet.Conn, in io.Reader, out io.Writer) error {
	sent, received := make(chan error, 1), make(chan error, 1)
	go func() { sent <- send(conn, in) }()
	go func() {
		_, err := io.Copy(out, conn)
		received <- err
	}()
	select {
	case err := <-received:
		if err != nil {
			return err
		}
		return <-sent
	case err := <-sent:
		if _, ended := errors.AsType[*net.OpError](err); err != nil && !ended {
			return err
		}
		// What a peer sent before it went away is still to be written out.
		return cmp.Or(<-received, err)
	}
}

func send(conn *rdmanet.Conn, in io.Reader) error {
	if _, err := io.Copy(conn, in); err != nil {
		return err
	}
	return conn.CloseWrite()
}
