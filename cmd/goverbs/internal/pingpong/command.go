// Package pingpong is a peer for rdma-core's ibv_rc_pingpong, ibv_uc_pingpong,
// ibv_ud_pingpong and ibv_xsrq_pingpong.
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
ibv_rc_pingpong, ibv_uc_pingpong, ibv_ud_pingpong or ibv_xsrq_pingpong, which on
RoCE need -g. Give both ends the same --type, -s, -m and -n.`,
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
	usualIters    = 1000
	xrcIters      = 5
)

func declare(flags *cli.Flags) *options {
	const maxDepth, maxLevel = 1 << 20, 15
	o := &options{transport: uverbs.RC, size: unsetSize, depth: 500}
	flags.Func("type", "`transport`: rc, uc, ud or xrc (default rc)", func(text string) error {
		o.transport = map[string]uverbs.QPType{"rc": uverbs.RC, "uc": uverbs.UC, "ud": uverbs.UD, "xrc": uverbs.XRCSend}[strings.ToLower(text)]
		if o.transport == 0 {
			return errors.New("want rc, uc, ud or xrc")
		}
		return nil
	})
	o.adapter.Declare(flags, "g,gid-idx")
	flags.Int(&o.size, "s,size", 0, adapter.MaxMessage, "`bytes` in a message (default 4096, for ud 1024)")
	adapter.DeclareMTU(flags, &o.mtu, " 1024; not for ud")
	flags.Int(&o.iters, "n,iters", 1, math.MaxInt32, "`number` of exchanges (default 1000, for xrc 5)")
	flags.Int(&o.depth, "r,rx-depth", 1, maxDepth, "`number` of receives to keep posted")
	flags.Int(&o.level, "l,sl", 0, maxLevel, "service `level`")
	flags.Bool(&o.events, "e,events", "sleep until a completion, instead of polling")
	flags.Bool(&o.check, "c,chk", "check every byte received; the client needs it too")
	o.peer.Declare(flags)
	flags.Refuse("-o --odp -O --iodp -P --prefetch -j --dm", "messages are in ordinary, pinned memory")
	flags.Refuse("-t --ts", "completions are not timed")
	flags.Refuse("-N --new_send", "there is one way to post")
	flags.Refuse("--clients", "a server takes one")
	flags.Refuse("--num_tests", "use -n")
	flags.Refuse("-x", "the index of the GID is -g")
	return o
}

func (o *options) xrc() bool { return o.transport == uverbs.XRCSend }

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
	if o.xrc() {
		o.iters = cmp.Or(o.iters, xrcIters)
	}
	o.iters = cmp.Or(o.iters, usualIters)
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
	conn, err := o.peer.Meet(ctx, console)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := p.meet(conn, console.Out); err != nil {
		return err
	}
	elapsed, err := p.play(ctx)
	if err != nil {
		return fmt.Errorf("after %d of %d exchanges: %w", p.exchanges.Load(), o.iters, err)
	}
	if err := p.part(conn); err != nil {
		return err
	}
	return report(console.Out, o.size, o.iters, elapsed)
}

// report prints the closing lines of the C programs, which scripts read.
func report(w io.Writer, size, iters int, elapsed time.Duration) error {
	bytes, micros := 2*int64(size)*int64(iters), float64(elapsed)/float64(time.Microsecond)
	_, err := fmt.Fprintf(w, "%d bytes in %.2f seconds = %.2f Mbit/sec\n%d iters in %.2f seconds = %.2f usec/iter\n",
		bytes, elapsed.Seconds(), 8*float64(bytes)/micros, iters, elapsed.Seconds(), micros/float64(iters))
	return err
}
