//go:build linux

// Guesttest runs the matrix: the tests that need a device in guests or, with
// -host, go test in several ways. It fails on a skip that a row does not expect.
//
//	go run ./internal/rig/cmd/guesttest
//	go run ./internal/rig/cmd/guesttest -rows 6.12/rxe -run Write -v ./uverbs
//
// The rows in matrix.go choose among the packages whose tests import internal/rig/testenv.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
)

type options struct {
	host     bool
	rows     *regexp.Regexp
	packages []string
	run      string
	count    uint
	verbose  bool
	parallel uint
	timeout  time.Duration
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("guesttest: ")
	opts := options{rows: regexp.MustCompile("")}
	flag.BoolVar(&opts.host, "host", false, "run the host's rows in place of the guests'")
	flag.TextVar(opts.rows, "rows", opts.rows, "run only the rows whose names match `regexp`")
	flag.StringVar(&opts.run, "run", "", "run only the tests that match `regexp`, in place of each row's own choice")
	flag.UintVar(&opts.count, "count", 1, "run each test `n` times")
	flag.BoolVar(&opts.verbose, "v", false, "print the output of all tests")
	flag.UintVar(&opts.parallel, "p", 2, "run `n` rows at a time")
	flag.DurationVar(&opts.timeout, "timeout", 10*time.Minute, "limit on each boot and on each package")
	list := flag.Bool("list", false, "print the names of the rows")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: guesttest [flags] [packages]")
		flag.PrintDefaults()
	}
	flag.Parse()
	opts.packages = flag.Args()
	if *list {
		for _, name := range opts.names() {
			fmt.Println(name)
		}
		return
	}

	total, err := run(opts)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(total)
	if total.tally.failed > 0 {
		os.Exit(1)
	}
}

func (opts options) names() []string {
	var names []string
	if opts.host {
		for _, h := range hostRows {
			names = append(names, h.name())
		}
		return names
	}
	for _, r := range matrix {
		names = append(names, r.name())
	}
	return names
}

// A runner is a row of either kind.
type runner interface {
	name() string
	lacks() lacks
	// execute runs the row's tests, with what was built for them in dir.
	execute(ctx context.Context, dir string, opts options, r *report) error
}

// prepare returns the chosen rows, and builds into dir what they run.
func prepare(ctx context.Context, dir string, opts options) ([]runner, error) {
	if !slices.ContainsFunc(opts.names(), opts.rows.MatchString) {
		return nil, errNoRow
	}
	var runners []runner
	if opts.host {
		for _, h := range hostRows {
			if opts.rows.MatchString(h.name()) {
				runners = append(runners, h)
			}
		}
		return runners, nil
	}
	jobs, err := plan(ctx, matrix, opts)
	if err != nil {
		return nil, err
	}
	for _, j := range jobs {
		runners = append(runners, j)
	}
	if err := guest.BuildPrograms(ctx, guest.DefaultArch, dir); err != nil {
		return nil, err
	}
	return runners, buildTests(ctx, dir, jobs)
}

func run(opts options) (*summary, error) {
	total := &summary{skips: skips{}}
	if opts.parallel == 0 || opts.timeout <= 0 {
		return total, errors.New("-p and -timeout must be positive")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	dir, err := os.MkdirTemp("", "goverbs-bin-")
	if err != nil {
		return total, err
	}
	defer os.RemoveAll(dir)
	rows, err := prepare(ctx, dir, opts)
	if err != nil {
		return total, err
	}

	queue := make(chan runner, len(rows))
	for _, row := range rows {
		queue <- row
	}
	close(queue)
	var (
		workers sync.WaitGroup
		mu      sync.Mutex
	)
	for range opts.parallel {
		workers.Go(func() {
			for row := range queue {
				if ctx.Err() != nil {
					return
				}
				r := runRow(ctx, row, dir, opts)
				mu.Lock()
				fmt.Print(r.text.String())
				total.add(row.name(), r)
				mu.Unlock()
			}
		})
	}
	workers.Wait()
	return total, context.Cause(ctx)
}

func runRow(ctx context.Context, row runner, dir string, opts options) *report {
	r := &report{lacks: row.lacks(), skips: skips{}, verbose: opts.verbose}
	fmt.Fprintf(&r.text, "=== %s\n", row.name())
	start := time.Now()
	r.conclude(row.execute(ctx, dir, opts, r))
	fmt.Fprintf(&r.text, "=== %s: %v (%v, %v of CPU)\n\n", row.name(), r.tally, time.Since(start).Round(time.Second), r.cpu.Round(time.Second))
	return r
}
