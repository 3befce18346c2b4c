// Package pingpong is a peer for rdma-core's ibv_rc_pingpong, ibv_uc_pingpong and
// ibv_ud_pingpong.
package pingpong

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// Command is "goverbs pingpong".
var Command = cli.Command{
	Name:      "pingpong",
	Resembles: `pingpong$`,
	Summary:   "exchange messages with itself, or with ibv_rc_pingpong and its kin",
	Arguments: "[flags] [HOST]",
	About: `Without a host, wait for one client; with one, connect to it. The other end may be
ibv_rc_pingpong, ibv_uc_pingpong or ibv_ud_pingpong, which on RoCE need -g.
Give both ends the same --type, -s, -m and -n.`,
	Examples: []string{
		"-c                     # a server",
		"-c node1               # its client",
		"--type ud -e 10.0.0.1  # a client for ibv_ud_pingpong that sleeps",
	},
	Setup: func(flags *cli.Flags) cli.Action { return declare(flags).run },
}

type options struct {
	adapter adapter.Options
	peer    peer.Options

	transport                 uverbs.QPType
	mtu                       uverbs.MTU
	size, depth, iters, level int
	events, check             bool
}

// The defaults of the C programs that differ by transport.
const (
	unsetSize     = -1
	connectedSize = 4096
	datagramSize  = 1024
	connectedMTU  = 1024
)

func declare(flags *cli.Flags) *options {
	const maxDepth, maxLevel = 1 << 20, 15
	o := &options{transport: uverbs.RC, size: unsetSize, depth: 500, iters: 1000}
	flags.Func("type", "`transport`: rc, uc or ud (default rc)", func(text string) error {
		for _, o.transport = range []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD} {
			if strings.EqualFold(text, o.transport.String()) {
				return nil
			}
		}
		return errors.New("want rc, uc or ud")
	})
	o.adapter.Declare(flags, "g,gid-idx")
	flags.Int(&o.size, "s,size", 0, adapter.MaxMessage, "`bytes` in a message (default 4096, for ud 1024)")
	adapter.DeclareMTU(flags, &o.mtu, " 1024; not for ud")
	flags.Int(&o.iters, "n,iters", 1, math.MaxInt32, "`number` of exchanges")
	flags.Int(&o.depth, "r,rx-depth", 1, maxDepth, "`number` of receives to keep posted")
	flags.Int(&o.level, "l,sl", 0, maxLevel, "service `level`")
	flags.Bool(&o.events, "e,events", "sleep until a completion, instead of polling")
	flags.Bool(&o.check, "c,chk", "check every byte received; the client needs it too")
	o.peer.Declare(flags)
	flags.Refuse("-o --odp -O --iodp -P --prefetch -j --dm", "messages are in ordinary, pinned memory")
	flags.Refuse("-t --ts", "completions are not timed")
	flags.Refuse("-N --new_send", "there is one way to post")
	flags.Refuse("-x", "the index of the GID is -g")
	return o
}

// complete fills in the defaults that depend on the transport.
func (o *options) complete(args []string) error {
	size := connectedSize
	if o.transport == uverbs.UD {
		if o.mtu != 0 {
			return cli.Usagef("-m does not apply to --type ud, which uses the port's MTU")
		}
		size = datagramSize
	} else {
		o.mtu = cmp.Or(o.mtu, connectedMTU)
	}
	if o.size == unsetSize {
		o.size = size
	}
	return o.peer.SetHost(args)
}

func (o *options) run(ctx context.Context, console cli.Console, args []string) error {
	if err := o.complete(args); err != nil {
		return err
	}
	a, err := o.adapter.Open()
	if err != nil {
		return err
	}
	defer a.Close()
	p, err := newPlayer(a, o)
	if err != nil {
		return err
	}
	if err := p.meet(ctx, console); err != nil {
		return err
	}
	start := time.Now()
	if err := p.play(ctx); err != nil {
		return fmt.Errorf("after %d of %d exchanges: %w", p.exchanges.Load(), o.iters, err)
	}
	return report(console.Out, o.size, o.iters, time.Since(start))
}

// report prints the closing lines of the C programs, which scripts read.
func report(w io.Writer, size, iters int, elapsed time.Duration) error {
	bytes, micros := 2*int64(size)*int64(iters), float64(elapsed)/float64(time.Microsecond)
	_, err := fmt.Fprintf(w, "%d bytes in %.2f seconds = %.2f Mbit/sec\n%d iters in %.2f seconds = %.2f usec/iter\n",
		bytes, elapsed.Seconds(), 8*float64(bytes)/micros, iters, elapsed.Seconds(), micros/float64(iters))
	return err
}
