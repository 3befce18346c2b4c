// Udping measures round trips with unreliable datagrams. Where the adapter stamps
// its completions, the times leave out how long this program took to wake up.
//
//	udping -listen 192.0.2.1:7471
//	udping -count 5 192.0.2.1:7471
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		log.Fatal("udping: ", err)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	flags := flag.NewFlagSet("udping", flag.ContinueOnError)
	listen := flags.Bool("listen", false, "answer probes at ADDRESS, which is an RDMA device's own")
	count := flags.Int("count", 10, "how many probes to send")
	interval := flags.Duration("interval", time.Second, "the pause between probes")
	timeout := flags.Duration("timeout", time.Second, "the wait after which a probe counts as lost")
	switch err := flags.Parse(args); {
	case err != nil:
		return err
	case flags.NArg() != 1:
		return errors.New("usage: udping [flags] ADDRESS")
	case *count <= 0 || *timeout <= 0 || *interval < 0:
		return errors.New("-count and -timeout must be positive, and -interval not negative")
	case *listen:
		return listenAndEcho(ctx, flags.Arg(0), out)
	}
	return withProber(ctx, flags.Arg(0), func(p *prober) error {
		return p.report(ctx, *count, *interval, *timeout, out)
	})
}

// report prints each probe's fate, and a summary also if ctx cuts it short.
func (p *prober) report(ctx context.Context, count int, interval, timeout time.Duration, out io.Writer) error {
	if p.clock() == uverbs.NoClock {
		fmt.Fprintln(out, "clock: the host's, since the device has no timestamps")
	} else {
		fmt.Fprintf(out, "clock: the adapter's (%v)\n", p.clock())
	}
	var trips []time.Duration
	var lost int
	for n := 1; n <= count && ctx.Err() == nil; n++ {
		switch trip, err := p.probe(ctx, timeout); {
		case err == nil:
			trips = append(trips, trip)
			fmt.Fprintf(out, "probe %d: %v\n", n, trip)
		case errors.Is(err, errLost):
			lost++
			fmt.Fprintf(out, "probe %d: lost\n", n)
		case ctx.Err() == nil:
			return err
		}
		if n < count {
			select {
			case <-time.After(interval):
			case <-ctx.Done():
			}
		}
	}

	fmt.Fprintf(out, "%d answered, %d lost\n", len(trips), lost)
	if n := len(trips); n > 0 {
		slices.Sort(trips)
		fmt.Fprintf(out, "min %v, median %v, max %v\n", trips[0], (trips[(n-1)/2]+trips[n/2])/2, trips[n-1])
	}
	return nil
}
