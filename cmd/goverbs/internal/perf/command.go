// Package perf measures latency and bandwidth between two hosts, in the manner
// of perftest.
package perf

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
)

const protocol = "goverbs perf 1"

// Command is "goverbs perf".
var Command = cli.Command{
	Name:      "perf",
	Summary:   "measure latency and bandwidth between two hosts",
	Arguments: "[flags] [TEST HOST]",
	About: `Without a host, serve one client, which chooses the test and its parameters.
TEST is send_lat, write_lat, read_lat, atomic_lat, or one of those with bw for lat.
The flags and columns are perftest's, but both ends must be goverbs.`,
	Examples: []string{
		"                            # a server",
		"send_lat node1",
		"write_bw -a -q 4 node1      # every size, on four QPs",
		"read_bw -D 10 --json node1",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		var o options
		o.adapter.Declare(flags, "x,gid-index")
		o.plan.declare(flags)
		flags.Bool(&o.gigabits, "report_gbits", "show bandwidth in Gb/sec, not MiB/sec")
		flags.Bool(&o.json, "json", "print the results as JSON")
		o.peer.Declare(flags)
		return o.run
	},
}

type options struct {
	adapter        adapter.Options
	peer           peer.Options
	plan           plan
	gigabits, json bool
}

func (o *options) complete(args []string) error {
	if len(args) == 0 {
		return nil
	}
	// A server may name a test too, so that one command line suits both ends.
	o.plan.Test = test(args[0])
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
	defer a.Close()
	conn, err := o.peer.Meet(ctx, console)
	if err != nil {
		return err
	}
	return peer.Converse(ctx, conn, protocol, o.peer.Timeout, func(ctx context.Context, c *peer.Channel) error {
		if err := o.sharePlan(ctx, c); err != nil {
			return err
		}
		b, err := newBench(ctx, c, a, o.plan, o.peer.IsClient())
		if err != nil {
			return err
		}
		out := &printer{console: console, gigabits: o.gigabits, json: o.json}
		out.begin(a.Name(), &o.plan)
		if o.peer.IsClient() {
			err = o.lead(ctx, c, b, out)
		} else {
			err = follow(ctx, c, b, out)
		}
		if err != nil {
			return err
		}
		return out.end()
	})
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

// lead measures each size, and shares the results.
func (o *options) lead(ctx context.Context, c *peer.Channel, b *bench, out *printer) error {
	watched, stop := peer.Watch(ctx, o.peer.Timeout, &b.completed)
	defer stop()
	measure := b.bandwidth
	if b.Test.latency() {
		measure = b.latency
	}
	for _, size := range b.sizes() {
		before := b.completed.Load()
		erase := out.console.Progress(func() string {
			return fmt.Sprintf("%d bytes: %d operations", size, b.completed.Load()-before)
		})
		r, err := measure(watched, size)
		erase()
		if err != nil {
			return fmt.Errorf("at %d bytes: %w", size, err)
		}
		out.add(r)
		if err := peer.Send(c, r); err != nil {
			return err
		}
	}
	_, err := peer.Swap(ctx, c, "finished")
	return err
}

// follow answers the client's requests until it has all its results.
func follow(ctx context.Context, c *peer.Channel, b *bench, out *printer) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var responder sync.WaitGroup
	defer responder.Wait()
	defer cancel(nil)
	responder.Go(func() {
		if err := b.respond(ctx); err != nil {
			cancel(err)
		}
	})
	for range b.sizes() {
		r, err := peer.Await[result](ctx, c)
		if err != nil {
			return err
		}
		if (r.Latency != nil) != b.Test.latency() || (r.Bandwidth != nil) == b.Test.latency() {
			return errors.New("the client sent a result of another test")
		}
		out.add(r)
	}
	_, err := peer.Swap(ctx, c, "finished")
	return err
}
