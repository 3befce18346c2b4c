// Package selftest stresses an adapter through this library from every core,
// and checks every byte that it moves.
package selftest

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
)

const protocol = "goverbs selftest 2"

// Command is "goverbs selftest".
var Command = cli.Command{
	Name:      "selftest",
	Summary:   "stress an adapter from every core, and verify every byte",
	Arguments: "[flags] [--server | HOST]",
	About: `Run sends, writes, reads and atomics on many QPs that share CQs and doorbell
registers, and print a report. Alone, it tests an adapter against itself, and then
tries its optional features. Between two hosts, the client's flags decide the work.`,
	Examples: []string{
		"-d mlx5_0      # one host",
		"--server       # two hosts: the first,",
		"-D 5m node1    # and the second",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		o := options{plan: plan{Duration: 10 * time.Second, Size: 8 << 10}}
		o.adapter.Declare(flags, "g,gid-idx")
		flags.Duration(&o.plan.Duration, "D,duration", "`time` to run for")
		flags.Int(&o.plan.Rounds, "n,rounds", 1, math.MaxInt32, "`number` of rounds on each QP, instead of -D")
		flags.Int(&o.plan.QPs, "q,qp", 1, maxQPs, "`number` of QPs at each end (default: two a core, and at least 32)")
		flags.Int(&o.plan.Size, "s,size", 1, maxSize, "`bytes` in the longest message")
		flags.Int(&o.plan.Seed, "seed", 1, math.MaxInt32, "`number` that decides sizes and contents (default: random)")
		flags.Bool(&o.plan.Lossless, "lossless", "fail on a lost packet instead of sending it again; always so on one host")
		flags.Bool(&o.json, "json", "print the report as JSON")
		flags.Bool(&o.server, "server", "wait for a client")
		o.peer.Declare(flags)
		return o.run
	},
}

const (
	// minQPs is more than a device has doorbell registers, so that QPs share them.
	minQPs  = 32
	maxQPs  = 4096
	maxSize = 16 << 20
)

// plan is the work that both ends do.
type plan struct {
	Duration                time.Duration
	Rounds, QPs, Size, Seed int
	Lossless                bool
}

// check is for a plan from a peer.
func (p plan) check() error {
	if p.Rounds < 0 || p.QPs < 0 || p.QPs > maxQPs || p.Size < 1 || p.Size > maxSize {
		return fmt.Errorf("the client's plan is out of range: %+v", p)
	}
	return nil
}

type options struct {
	adapter      adapter.Options
	peer         peer.Options
	plan         plan
	json, server bool
}

func (o *options) run(ctx context.Context, console cli.Console, args []string) error {
	if err := o.peer.SetHost(args); err != nil {
		return err
	}
	if o.server && o.peer.IsClient() {
		return cli.Usagef("a server takes no host")
	}
	o.plan.Seed = cmp.Or(o.plan.Seed, 1+rand.IntN(math.MaxInt32))
	a, err := o.adapter.Open()
	if err != nil {
		return err
	}
	defer a.Close()

	ends := []*end{{dev: a, client: !o.server}}
	conns := make([]net.Conn, 2)
	if o.server || o.peer.IsClient() {
		conns[0], err = o.peer.Meet(ctx, console)
		if err != nil {
			return err
		}
	} else {
		// Both ends use one Device, and so share its registers.
		o.plan.Lossless, ends = true, append(ends, &end{dev: a})
		conns[0], conns[1] = net.Pipe()
	}

	erase := console.Progress(func() string { return fmt.Sprintf("%d operations verified", sum(ends).Operations) })
	err = o.runEnds(ctx, ends, conns)
	erase()
	var features []featureResult
	if err == nil && len(ends) == 2 {
		features, err = ends[0].checkFeatures(ctx, o.peer.Timeout)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	r := newReport(ends, err)
	r.Features = features
	if o.json {
		return cmp.Or(err, console.JSON(r))
	}
	r.print(console.Out)
	return err
}

// runEnds returns the first failure, which is the cause of any other.
func (o *options) runEnds(ctx context.Context, ends []*end, conns []net.Conn) (first error) {
	var running sync.WaitGroup
	var once sync.Once
	for i, e := range ends {
		running.Go(func() {
			// The error is taken inside, before the other end hears of it.
			_ = peer.Converse(ctx, conns[i], protocol, o.peer.Timeout, func(ctx context.Context, c *peer.Channel) error {
				err := e.run(ctx, c, o.plan, o.peer.Timeout)
				if err != nil {
					once.Do(func() { first = err })
				}
				return err
			})
		})
	}
	running.Wait()
	return first
}
