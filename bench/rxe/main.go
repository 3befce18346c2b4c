//go:build linux

// Rxe counts the instructions in a round trip of 64-byte RC sends on Soft-RoCE,
// with goverbs and with libibverbs, in a guest that has one CPU. The count
// includes the kernel, and is not a time.
//
// The two programs, pingpong and testdata/pingpong.c, mirror each other. Polled,
// one process drives both ends, and yields the CPU to the kernel's worker when a
// CQ is empty: two that spin would measure time slices. Event-driven, each end is
// a process that sleeps when its CQ is empty. Each reads the guest's clock after
// some round trips and again after more, so the difference has no start-up in it.
//
// The output is a tab-separated table.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/guest"
	"github.com/goverbs/goverbs/internal/testenv/programs"
)

var modes = []struct {
	name, argument string
	target         float64
}{
	{"polled", "poll", 1.05},
	{"event-driven", "wait", 1.25},
}

func main() {
	log.SetFlags(0)
	kernel := flag.String("kernel", guest.DefaultKernel, "kernel `series`: "+strings.Join(guest.Kernels(), ", "))
	trips := flag.Uint("trips", 2000, "`number` of round trips in a run")
	runs := flag.Uint("runs", 3, "`number` of runs, of which the median counts")
	flag.Parse()
	if *trips == 0 || *runs == 0 {
		log.Fatal("-trips and -runs must be at least 1")
	}
	if err := run(*kernel, *trips, *runs); err != nil {
		log.Fatal(err)
	}
}

func run(kernel string, trips, runs uint) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "goverbs-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	ours, theirs, err := build(ctx, dir)
	if err != nil {
		return err
	}
	g, err := guest.Boot(ctx, guest.Config{Kernel: kernel, ICount: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()

	fmt.Println("case\tGo instructions\tC instructions\tratio\ttarget")
	for _, mode := range modes {
		counts := map[string][]float64{}
		for range runs {
			for _, program := range []string{ours, theirs} {
				total, err := count(ctx, g, program, mode.argument, fmt.Sprint(trips))
				if err != nil {
					return err
				}
				counts[program] = append(counts[program], total/float64(trips))
			}
		}
		inGo, inC := median(counts[ours]), median(counts[theirs])
		fmt.Printf("%s\t%.0f\t%.0f\t%.2f\t%.2f\n", mode.name, inGo, inC, inGo/inC, mode.target)
	}
	return nil
}

func build(ctx context.Context, dir string) (ours, theirs string, err error) {
	root, err := programs.Root(ctx)
	if err != nil {
		return "", "", err
	}
	source := filepath.Join(root, "bench", "rxe")
	if ours, err = (programs.Program{Name: "pingpong", Source: filepath.Join(source, "pingpong")}).Build(ctx, dir); err != nil {
		return "", "", err
	}
	theirs = filepath.Join(dir, "pingpong-c")
	gcc := exec.CommandContext(ctx, "gcc", "-O2", "-Wall", "-o", theirs, filepath.Join(source, "testdata", "pingpong.c"), "-libverbs")
	gcc.Stderr = os.Stderr
	return ours, theirs, gcc.Run()
}

// count returns the nanoseconds that a program prints, each of which is an instruction.
func count(ctx context.Context, g *guest.Guest, args ...string) (float64, error) {
	var output strings.Builder
	status, err := g.Run(ctx, guest.Command{Args: args, Stdout: &output, Stderr: os.Stderr})
	if err != nil {
		return 0, err
	}
	if status != 0 {
		return 0, fmt.Errorf("%s: exit status %d", strings.Join(args, " "), status)
	}
	return strconv.ParseFloat(strings.TrimSpace(output.String()), 64)
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
