// Rping is a peer for the rping of rdma-core, as its server or its client:
//
//	rping -s [-a address] [-p port]
//	rping -c -a address [-p port] [-C count] [-S size] [-V]
//
// For each ping, the client offers a buffer that the server reads, and then another
// into which the server writes the same bytes. The server answers each offer when it
// is done with it. It serves one client, until that disconnects.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
)

// maxSize is rping's own limit.
const maxSize = 1<<16 - 1

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		fmt.Fprintln(os.Stderr, "rping:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	flags := flag.NewFlagSet("rping", flag.ExitOnError)
	server := flags.Bool("s", false, "be the server")
	client := flags.Bool("c", false, "be the client")
	host := flags.String("a", "", "the server's `address`; a server's default is all of its own")
	port := flags.String("p", "7174", "the server's `port`")
	count := flags.Uint("C", 0, "the client's `number` of pings (default: no end)")
	size := flags.Int("S", 64, "the `bytes` in each of the client's pings")
	validate := flags.Bool("V", false, "have the client compare what comes back")
	_ = flags.Parse(args) // It exits on an error.

	switch address := net.JoinHostPort(*host, *port); {
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case *server == *client:
		return errors.New("give one of -s and -c")
	case *size < 1 || *size > maxSize:
		return fmt.Errorf("-S must be from 1 to %d", maxSize)
	case *server:
		return serve(ctx, address, out)
	case *host == "":
		return errors.New("a client needs -a")
	default:
		return ping(ctx, address, *count, *size, *validate, out)
	}
}
