//go:build linux

// Rxe counts instructions on Soft-RoCE, with goverbs and with rdma-core, in a guest
// that has one CPU. A count includes the kernel and both ends, and is not a time.
//
// The programs pingpong and testdata/pingpong.c mirror each other, and exchange
// 64-byte RC sends. Polled, one process drives both ends, and yields the CPU to the
// kernel's worker when a CQ is empty: two that spin would measure time slices.
// Sleeping, each end is a process that sleeps when its CQ is empty.
//
// The programs stream and testdata/stream.c do the same for rdmanet and rsockets,
// with a process for each end. All four read the guest's clock after a warm-up and
// again at the end, so the difference has no start-up in it.
//
// The tool's pingpong is compared with ibv_rc_pingpong by what each client reports.
// Neither warms up.
//
// The output is a tab-separated table. C's count is that of its faster release.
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
	"regexp"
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
	kernel, rdmaCore              string
	rows                          *regexp.Regexp
	trips, kib, runs, pollingTime uint
}

// A comparison is one row of the table.
type comparison struct {
	name string
	// inGo and inC are scripts that print a number, which is the instructions for so
	// many units: round trips or MiB.
	inGo, inC string
	units     float64
	target    string
}

const address = "$" + testenv.AddrVar

func comparisons(o options) []comparison {
	twins := func(name, program, arguments string, units float64, target string) comparison {
		return comparison{name, "exec ./" + program + " " + arguments, "exec ./" + program + cSuffix + " " + arguments, units, target}
	}
	streaming := func(kibPerWrite uint) comparison {
		writes := max(o.kib/kibPerWrite, 1)
		return twins(fmt.Sprintf("rdmanet, MiB in writes of %d KiB", kibPerWrite), "stream",
			fmt.Sprintf("%s %d %d 1", address, kibPerWrite<<10, writes), float64(writes*kibPerWrite)/(1<<10), "1.00")
	}
	const microsecond = 1000 // instructions
	trips := float64(o.trips)
	return slices.DeleteFunc([]comparison{
		twins("verbs, polled round trip", "pingpong", fmt.Sprint("poll ", o.trips), trips, "1.03"),
		twins("verbs, sleeping round trip", "pingpong", fmt.Sprint("wait ", o.trips), trips, "1.15"),
		{"tool, pingpong -e", pair("./goverbs pingpong", o.trips), pair("ibv_rc_pingpong", o.trips), 1.0 / microsecond, "1.20"},
		streaming(64),
		streaming(4),
		twins("rdmanet, round trip", "stream", fmt.Sprintf("%s 64 1 %d", address, o.trips), trips, "1.05"),
	}, func(c comparison) bool { return !o.rows.MatchString(c.name) })
}

// pair returns a script that runs a server and a client, and prints the client's
// microseconds for a round trip. GID 1 is the guest's IPv4 address.
func pair(program string, trips uint) string {
	const port, listening = 18515, "0A"
	return fmt.Sprintf(`set -e
		log=$(mktemp)
		trap '[ $? = 0 ] || cat $log >&2' EXIT
		%[1]s >$log 2>&1 &
		until grep -qs ':%04[2]X 0*:0000 %[3]s' /proc/net/tcp /proc/net/tcp6; do kill -0 $!; sleep 0.01; done
		report=$(%[1]s %[4]s)
		wait $!
		echo "$report" | sed -n 's|.* = \(.*\) usec/iter|\1|p'`,
		fmt.Sprintf("%s -e -g 1 -s 64 -p %d -n %d", program, port, trips), port, listening, address)
}

// setPollingTime is a script that tells rsockets how many microseconds to spin
// before they sleep. With one CPU, what they wait for cannot happen meanwhile. Each
// release looks under its own prefix, and what a guest writes there stays in the guest.
const setPollingTime = "mkdir -p %[1]s/etc/rdma/rsocket && echo %[2]d >%[1]s/etc/rdma/rsocket/polling_time"

// noRepMovsb keeps glibc's memcpy to vector instructions, which Go's uses. The
// emulator counts each byte of a "rep movsb" as an instruction.
const noRepMovsb = "GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x40000000"

func main() {
	log.SetFlags(0)
	o := options{rows: regexp.MustCompile("")}
	flag.TextVar(o.rows, "rows", o.rows, "`regexp` that chooses rows by name")
	flag.StringVar(&o.rdmaCore, "rdma-core", "", "`prefix` of another rdma-core to compare with, besides the system's")
	flag.StringVar(&o.kernel, "kernel", guest.DefaultKernel, "kernel `series`: "+strings.Join(guest.Kernels(), ", "))
	flag.UintVar(&o.trips, "trips", 2000, "`number` of round trips in a run")
	flag.UintVar(&o.kib, "kib", 4096, "`KiB` to stream in a run")
	flag.UintVar(&o.runs, "runs", 3, "`number` of runs, of which the median counts")
	flag.UintVar(&o.pollingTime, "polling-time", 0, "`microseconds` that rsockets spin; librdmacm's own default is 10")
	flag.Parse()
	if o.trips == 0 || o.kib == 0 || o.runs == 0 {
		log.Fatal("-trips, -kib and -runs must be at least 1")
	}
	if len(comparisons(o)) == 0 {
		log.Fatalf("no row's name matches -rows %q", o.rows)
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
	if err := build(ctx, dir); err != nil {
		return err
	}
	releases, err := findReleases(ctx, filepath.Join(dir, "stream"+cSuffix), o.rdmaCore)
	if err != nil {
		return err
	}
	g, err := guest.Boot(ctx, guest.Config{Kernel: o.kernel, ICount: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	for _, r := range releases {
		if _, err := shell(ctx, g, dir, fmt.Sprintf(setPollingTime, quote(r.prefix), o.pollingTime)); err != nil {
			return err
		}
	}

	fmt.Print("case\tGo instructions\tC instructions\tratio\ttarget")
	for _, r := range releases {
		fmt.Print("\trdma-core ", r.number)
	}
	fmt.Println()
	for _, c := range comparisons(o) {
		scripts := []string{c.inGo}
		for _, r := range releases {
			scripts = append(scripts, r.exports+c.inC)
		}
		counts, err := medians(ctx, g, dir, scripts, o.runs)
		if err != nil {
			return err
		}
		inGo, inC := counts[0]/c.units, slices.Min(counts[1:])/c.units
		fmt.Printf("%s\t%.0f\t%.0f\t%.2f\t%s", c.name, inGo, inC, inGo/inC, c.target)
		for _, count := range counts[1:] {
			fmt.Printf("\t%.0f", count/c.units)
		}
		fmt.Println()
	}
	return nil
}

// cSuffix tells a C program from its twin in Go.
const cSuffix = "-c"

// build puts the tool and the twins in dir.
func build(ctx context.Context, dir string) error {
	root, err := programs.Root(ctx)
	if err != nil {
		return err
	}
	if _, err := (programs.Program{Name: "goverbs", Source: filepath.Join(root, "cmd", "goverbs")}).Build(ctx, dir); err != nil {
		return err
	}
	source := filepath.Join(root, "bench", "rxe")
	for name, library := range map[string]string{"pingpong": "-libverbs", "stream": "-lrdmacm"} {
		if _, err := (programs.Program{Name: name, Source: filepath.Join(source, name)}).Build(ctx, dir); err != nil {
			return err
		}
		gcc := exec.CommandContext(ctx, "gcc", "-O2", "-Wall", "-o", filepath.Join(dir, name+cSuffix), filepath.Join(source, "testdata", name+".c"), library)
		gcc.Stderr = os.Stderr
		if err := gcc.Run(); err != nil {
			return fmt.Errorf("build %s.c: %w", name, err)
		}
	}
	return nil
}

// medians runs the scripts in turns, and returns the median of what each prints.
func medians(ctx context.Context, g *guest.Guest, dir string, scripts []string, runs uint) (middle []float64, err error) {
	counts := make([][]float64, len(scripts))
	for range runs {
		for i, script := range scripts {
			output, err := shell(ctx, g, dir, "export "+noRepMovsb+"\n"+script)
			if err != nil {
				return nil, err
			}
			count, err := strconv.ParseFloat(strings.TrimSpace(output), 64)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", script, err)
			}
			counts[i] = append(counts[i], count)
		}
	}
	for _, values := range counts {
		slices.Sort(values)
		middle = append(middle, values[len(values)/2])
	}
	return middle, nil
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
