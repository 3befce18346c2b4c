// Package perf measures latency and bandwidth between two hosts, in the manner
// of perftest.
package perf

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
)

const protocol = "goverbs perf 3"

// Command is "goverbs perf".
var Command = cli.Command{
	Name:      "perf",
	Resembles: `_(bw|lat)$|^perftest$`,
	Summary:   "measure latency and bandwidth between two hosts",
	Arguments: "[flags] [TEST HOST]",
	About: `Without a host, serve one client, which chooses the test and its parameters.
TEST is send_lat, write_lat, read_lat, atomic_lat, or one of those with bw for lat.
The flags and columns are perftest's, but both ends must be goverbs.`,
	Examples: []string{
		"                            # a server",
		"send_lat node1",
		"write_bw -a -q 4 node1      # every size, on four QPs",
		"write_lat -c DC node1",
		"read_bw -D 10 --json node1",
		"-R                          # a server on rdma_cm,",
		"send_bw -Rb node1           # and its client, with traffic both ways",
		"write_bw --run_infinitely node1",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		var o options
		o.adapter.Declare(flags, "x,gid-index")
		o.plan.declare(flags)
		flags.Bool(&o.meetByCM, "z,com_rdma_cm", "meet through rdma_cm, but connect the QPs without it; the server needs it too")
		flags.Ignore("F,CPU-freq", "the clock does not depend on the CPU's frequency")
		flags.Bool(&o.gigabits, "report_gbits", "show bandwidth in Gb/sec, not MiB/sec")
		flags.Bool(&o.json, "json", "print the results as JSON")
		o.peer.Declare(flags)
		for spellings, why := range lacking {
			flags.Refuse(spellings, why)
		}
		return o.run
	},
}

// lacking has flags of perftest, and why they are not here.
var lacking = map[string]string{
	"--out_json --out_json_file --output":                                         "use --json, which prints to standard output",
	"-H --report-histogram -U --report-unsorted -C --report-cycles":               "latency is summed up in microseconds",
	"-N --noPeak --cpu_util --report-both --report-per-port":                      "the columns are fixed",
	"-W --report-counters":                                                        "run goverbs stat -w beside the test",
	"-f --margin --perform_warm_up":                                               "bandwidth is timed from the first request to the last",
	"--rate_limit --rate_units --rate_limit_type --burst_size --typical_pkt_size": "a test runs as fast as it can",
	"--odp --use_hugepages --use_cuda --use_rocm --mmap --mr_per_qp":              "all QPs use the same ordinary, pinned memory",
	"--use-srq --recv_post_list":                                                  "each QP has its own receives, posted one at a time",
	"--ipv6 --ipv6-addr --source_ip --bind_source_ip":                             "give -d the local address, or -x its index",
	"-g --mcg":      "there is no multicast test, and the index of the GID is -x",
	"-O --dualport": "run a test on each port",
}

type options struct {
	adapter        adapter.Options
	peer           peer.Options
	plan           plan
	meetByCM       bool
	gigabits, json bool
}

func (o *options) complete(args []string) error {
	if len(args) == 0 {
		return nil
	}
	// A server may name a test too, so that one command line suits both ends.
	o.plan.Test = test(strings.TrimPrefix(args[0], "ib_"))
	if err := o.plan.complete(); err != nil {
		return cli.Usagef("%w", err)
	}
	return o.peer.SetHost(args[1:])
}

func (o *options) run(ctx context.Context, console cli.Console, args []string) error {
	if err := o.complete(args); err != nil {
		return err
	}
	a, err := o.adapter.Open()
	if err != nil {
		return err
	}
	b := &bench{client: o.peer.IsClient(), owned: []io.Closer{a}}
	defer b.close()
	var conn peer.Conn
	if o.plan.CM || o.meetByCM {
		conn, err = o.peer.MeetCM(ctx, console, a.ChosenAddr())
	} else {
		conn, err = o.peer.Meet(ctx, console)
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w; start the server first, and give -R or -z to both ends or to neither", err)
	} else if err != nil {
		return err
	}
	out := &printer{console: console, gigabits: o.gigabits, json: o.json}
	err = peer.Converse(ctx, conn, protocol, o.peer.Timeout, func(ctx context.Context, c *peer.Channel) error {
		if err := o.sharePlan(ctx, c); err != nil {
			return err
		}
		b.plan = o.plan
		device, err := o.setUp(ctx, c, conn, a, b)
		if err != nil {
			return err
		}
		out.begin(device, &b.plan)
		if b.leads(b.client) {
			err = o.lead(ctx, c, b, out)
		} else {
			err = follow(ctx, c, b, out)
		}
		if err != nil {
			return err
		}
		if _, err := peer.Swap(ctx, c, "finished"); err != nil {
			return err
		}
		return out.end()
	})
	if b.Endless && (ctx.Err() != nil || errors.Is(err, peer.ErrInterrupted)) {
		return nil // An interrupt is how it ends.
	}
	return err
}

// setUp connects b to the peer's, and returns the name of the device that it is on.
func (o *options) setUp(ctx context.Context, c *peer.Channel, conn peer.Conn, a *adapter.Adapter, b *bench) (device string, err error) {
	met, byCM := conn.(*peer.CMConn)
	if b.CM {
		if !byCM {
			return "", errors.New("the client has -R, which the server needs too")
		}
		a, err = o.adapter.OpenRouted(met.Device, met.Port)
		if err != nil {
			return "", err
		}
		b.owned = append(b.owned, a)
	}
	if err := b.allocate(a); err != nil {
		return "", err
	}
	if b.CM {
		return a.Name(), b.connectCM(ctx, c, a.PD, met)
	}
	return a.Name(), b.connect(ctx, c, a)
}

func (o *options) sharePlan(ctx context.Context, c *peer.Channel) (err error) {
	if o.peer.IsClient() {
		return peer.Send(c, o.plan)
	}
	expected := o.plan.Test
	o.plan, err = peer.Receive[plan](ctx, c)
	if err != nil {
		return err
	}
	if !slices.Contains([]test{"", o.plan.Test}, expected) {
		return fmt.Errorf("the server was started for %s, and the client for %s", expected, o.plan.Test)
	}
	return o.plan.complete()
}

// lead measures each round, and shares the results.
func (o *options) lead(ctx context.Context, c *peer.Channel, b *bench, out *printer) error {
	for size := range b.rounds {
		r, err := o.measure(ctx, b, out.console, size)
		if err != nil {
			return fmt.Errorf("at %d bytes: %w", size, err)
		}
		if err := peer.Send(c, r); err != nil {
			return err
		}
		if b.Bidirectional {
			// The peer may still be sending. Waiting for it also starts the next round at both ends together.
			err = b.whileResponding(ctx, func(ctx context.Context) error {
				theirs, err := b.awaitResult(ctx, c)
				if err == nil {
					r.addReverse(theirs, b.client)
				}
				return err
			})
		}
		if err != nil {
			return err
		}
		if err := out.add(r); err != nil {
			return err
		}
	}
	return nil
}

func (o *options) measure(ctx context.Context, b *bench, console cli.Console, size int) (result, error) {
	b.completed.Store(0)
	ctx, stop := peer.Watch(ctx, o.peer.Timeout, &b.completed)
	defer stop()
	defer console.Progress(func() string { return fmt.Sprintf("%d bytes: %d operations", size, b.completed.Load()) })()
	if b.Test.latency() {
		return b.latency(ctx, size)
	}
	return b.bandwidth(ctx, size)
}

// follow answers the peer's requests until it has all its results.
func follow(ctx context.Context, c *peer.Channel, b *bench, out *printer) error {
	return b.whileResponding(ctx, func(ctx context.Context) error {
		for range b.rounds {
			r, err := b.awaitResult(ctx, c)
			if err != nil {
				return err
			}
			if err := out.add(r); err != nil {
				return err
			}
		}
		return nil
	})
}

func (p *plan) awaitResult(ctx context.Context, c *peer.Channel) (result, error) {
	r, err := peer.Await[result](ctx, c)
	if err == nil && ((r.Latency != nil) != p.Test.latency() || (r.Bandwidth != nil) == p.Test.latency()) {
		return r, errors.New("the peer sent a result of another test")
	}
	return r, err
}
