//go:build linux

// Rxe counts instructions on Soft-RoCE, with goverbs and with rdma-core, in a guest
// that has one CPU. A count includes the kernel and both ends, and is not a time.
//
// The programs pingpong and testdata/pingpong.c mirror each other, and exchange
// 64-byte RC sends. Polled, one process drives both ends, and yields the CPU to the
// kernel's worker when a CQ is empty: two that spin would measure time slices.
// Event-driven, each end is a process that sleeps when its CQ is empty.
//
// The programs stream and testdata/stream.c do the same for rdmanet and rsockets,
// with a process for each end. All four read the guest's clock after a warm-up and
// again at the end, so the difference has no start-up in it.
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

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

type options struct {
	kernel                        string
	trips, kib, runs, pollingTime uint
}

// A comparison is one row of the table.
type comparison struct {
	name, program string
	// arguments are for the shell, which knows the guest's address.
	arguments string
	// units is how many round trips or MiB a run has.
	units  float64
	target string
}

func comparisons(o options) []comparison {
	const address = "$" + testenv.AddrVar
	streaming := func(kibPerWrite uint, target string) comparison {
		writes := max(o.kib/kibPerWrite, 1)
		return comparison{
			fmt.Sprintf("rdmanet, MiB in writes of %d KiB", kibPerWrite), "stream",
			fmt.Sprintf("%s %d %d 1", address, kibPerWrite<<10, writes), float64(writes*kibPerWrite) / (1 << 10), target,
		}
	}
	trips := float64(o.trips)
	return []comparison{
		{"verbs, polled round trip", "pingpong", fmt.Sprint("poll ", o.trips), trips, "1.05"},
		{"verbs, event-driven round trip", "pingpong", fmt.Sprint("wait ", o.trips), trips, "1.25"},
		streaming(64, "1.00"),
		streaming(4, "1.00"),
		{"rdmanet, round trip", "stream", fmt.Sprintf("%s 64 1 %d", address, o.trips), trips, "none"},
	}
}

// setPollingTime is a script that tells rsockets how many microseconds to spin
// before they sleep. With one CPU, what they wait for cannot happen meanwhile.
const setPollingTime = "mkdir -p /etc/rdma/rsocket && echo %d >/etc/rdma/rsocket/polling_time"

// noRepMovsb keeps glibc's memcpy to vector instructions, which Go's uses. The
// emulator counts each byte of a "rep movsb" as an instruction.
const noRepMovsb = "GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x40000000"

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.kernel, "kernel", guest.DefaultKernel, "kernel `series`: "+strings.Join(guest.Kernels(), ", "))
	flag.UintVar(&o.trips, "trips", 2000, "`number` of round trips in a run")
	flag.UintVar(&o.kib, "kib", 4096, "`KiB` to stream in a run")
	flag.UintVar(&o.runs, "runs", 3, "`number` of runs, of which the median counts")
	flag.UintVar(&o.pollingTime, "polling-time", 0, "`microseconds` that rsockets spin; librdmacm's own default is 10")
	flag.Parse()
	if o.trips == 0 || o.kib == 0 || o.runs == 0 {
		log.Fatal("-trips, -kib and -runs must be at least 1")
	}
	if err := run(o); err != nil {
		log.Fatal(err)
	}
}

func run(o options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "goverbs-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := errors.Join(build(ctx, dir, "pingpong", "-libverbs"), build(ctx, dir, "stream", "-lrdmacm")); err != nil {
		return err
	}
	g, err := guest.Boot(ctx, guest.Config{Kernel: o.kernel, ICount: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	if _, err := shell(ctx, g, dir, fmt.Sprintf(setPollingTime, o.pollingTime)); err != nil {
		return err
	}

	fmt.Println("case\tGo instructions\tC instructions\tratio\ttarget")
	for _, c := range comparisons(o) {
		counts := map[string][]float64{}
		for range o.runs {
			for _, program := range []string{c.program, c.program + cSuffix} {
				total, err := count(ctx, g, dir, program, c.arguments)
				if err != nil {
					return err
				}
				counts[program] = append(counts[program], total/c.units)
			}
		}
		inGo, inC := median(counts[c.program]), median(counts[c.program+cSuffix])
		fmt.Printf("%s\t%.0f\t%.0f\t%.2f\t%s\n", c.name, inGo, inC, inGo/inC, c.target)
	}
	return nil
}

// cSuffix tells a C program from its twin in Go.
const cSuffix = "-c"

// build puts both programs of a name in dir.
func build(ctx context.Context, dir, name, library string) error {
	root, err := programs.Root(ctx)
	if err != nil {
		return err
	}
	source := filepath.Join(root, "bench", "rxe")
	if _, err := (programs.Program{Name: name, Source: filepath.Join(source, name)}).Build(ctx, dir); err != nil {
		return err
	}
	gcc := exec.CommandContext(ctx, "gcc", "-O2", "-Wall", "-o", filepath.Join(dir, name+cSuffix), filepath.Join(source, "testdata", name+".c"), library)
	gcc.Stderr = os.Stderr
	return gcc.Run()
}

// count returns the nanoseconds that a program prints, each of which is an instruction.
func count(ctx context.Context, g *guest.Guest, dir, program, arguments string) (float64, error) {
	output, err := shell(ctx, g, dir, fmt.Sprintf("%s exec ./%s %s", noRepMovsb, program, arguments))
	if err != nil {
		return 0, err
	}
	return strconv.ParseFloat(strings.TrimSpace(output), 64)
}

// shell runs a script in the guest, and returns its output.
func shell(ctx context.Context, g *guest.Guest, dir, script string) (string, error) {
	var output strings.Builder
	status, err := g.Run(ctx, guest.Command{Args: []string{"sh", "-c", script}, Dir: dir, Stdout: &output, Stderr: os.Stderr})
	if err == nil && status != 0 {
		err = fmt.Errorf("%s: exit status %d", script, status)
	}
	return output.String(), err
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
