//go:build linux

// Guesttest runs the tests that need a device in a matrix of guests.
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
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
)

type options struct {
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
	flag.TextVar(opts.rows, "rows", opts.rows, "run only the rows whose names match `regexp`")
	flag.StringVar(&opts.run, "run", "", "run only the tests that match `regexp`, in place of each row's own choice")
	flag.UintVar(&opts.count, "count", 1, "run each test `n` times")
	flag.BoolVar(&opts.verbose, "v", false, "print the output of all tests")
	flag.UintVar(&opts.parallel, "p", 2, "run `n` guests at a time")
	flag.DurationVar(&opts.timeout, "timeout", 10*time.Minute, "limit on each boot and on each package")
	list := flag.Bool("list", false, "print the names of the rows")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: guesttest [flags] [packages]")
		flag.PrintDefaults()
	}
	flag.Parse()
	opts.packages = flag.Args()
	if *list {
		for _, r := range matrix {
			fmt.Println(r.name())
		}
		return
	}

	total, err := run(opts)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(total)
	if total.failed > 0 {
		os.Exit(1)
	}
}

func run(opts options) (tally, error) {
	if opts.parallel == 0 || opts.timeout <= 0 {
		return tally{}, errors.New("-p and -timeout must be positive")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	jobs, err := plan(ctx, matrix, opts)
	if err != nil {
		return tally{}, err
	}
	dir, err := os.MkdirTemp("", "goverbs-bin-")
	if err != nil {
		return tally{}, err
	}
	defer os.RemoveAll(dir)
	if err := guest.BuildPrograms(ctx, guest.DefaultArch, dir); err != nil {
		return tally{}, err
	}
	if err := buildTests(ctx, dir, jobs); err != nil {
		return tally{}, err
	}

	queue := make(chan job, len(jobs))
	for _, j := range jobs {
		queue <- j
	}
	close(queue)
	var (
		workers sync.WaitGroup
		mu      sync.Mutex
		total   tally
	)
	for range opts.parallel {
		workers.Go(func() {
			for j := range queue {
				if ctx.Err() != nil {
					return
				}
				r := j.execute(ctx, dir, opts)
				mu.Lock()
				fmt.Print(r.text.String())
				total.add(r.tally)
				mu.Unlock()
			}
		})
	}
	workers.Wait()
	return total, context.Cause(ctx)
}
