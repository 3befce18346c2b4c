//go:build linux && cgo

// Mlx5 times goverbs and the installed libmlx5 side by side, with no adapter.
//
// Both libraries run unchanged on a pretended kernel, with rings of the same
// shape and a BlueFlame register in ordinary memory. A round posts a full queue
// and polls it empty. In between, and untimed, the benchmark plays the adapter
// and checks every entry. A figure is the fifth percentile of all rounds, less
// the cost of reading the clock, for one request. It is the host CPU's share
// alone, with no PCIe or wire time.
//
// It also measures Poll with many QPs on one CQ, and the memory of a QP.
//
// The output is tab-separated tables, with an empty line between them.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"runtime/pprof"
	"slices"
	"time"
)

type options struct {
	rows         *regexp.Regexp
	duration     time.Duration
	profile, svg string
}

func main() {
	log.SetFlags(0)
	o := options{rows: regexp.MustCompile("")}
	flag.TextVar(o.rows, "rows", regexp.MustCompile(""), "run only the rows that match this `regexp`, such as 'single.*16, RECV', QPs or memory")
	flag.DurationVar(&o.duration, "time", 8*time.Second, "how long to compare the libraries, over all rows")
	flag.StringVar(&o.profile, "cpuprofile", "", "write a CPU profile to `file`")
	flag.StringVar(&o.svg, "svg", "", "write a chart of the summary to `file`")
	flag.Parse()
	if err := withSysfs(func() error { return run(os.Stdout, o) }); err != nil {
		log.Fatal(err)
	}
}

func run(w io.Writer, o options) error {
	if o.profile != "" {
		file, err := os.Create(o.profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	results, err := measure(o)
	if err != nil {
		return err
	}
	printResults(w, results)
	if o.svg != "" {
		// The chart is of post and poll together.
		charted := slices.DeleteFunc(results, func(r result) bool { return r.Target == 0 || r.API == "" })
		if err := os.WriteFile(o.svg, chart(charted), 0o644); err != nil {
			return err
		}
	}
	return printFootprints(w, o)
}

// measure compares the libraries in the chosen rows.
func measure(o options) ([]result, error) {
	cases := slices.DeleteFunc(allCases(), func(c benchCase) bool { return !o.rows.MatchString(c.name) })
	results, err := compare(cases, o.duration)
	if err != nil {
		return nil, err
	}
	for _, c := range crowdCases {
		if !o.rows.MatchString(c.name()) {
			continue
		}
		r, err := compareCrowds(c, o.duration/8)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", c.name(), err)
		}
		results = append(results, r)
	}
	return results, nil
}

func printResults(w io.Writer, results []result) {
	fmt.Fprintln(w, "case\tGo ns\tC ns\tratio\ttarget")
	for _, r := range results {
		if r.Target != 0 {
			fmt.Fprintf(w, "%s\t%.1f\t%.1f\t%.2f\t%.2f\n", r.Name, r.Go.total(), r.C.total(), r.ratio(), r.Target)
		}
	}
	fmt.Fprintln(w, "\ncase\tGo ns\tC ns\tratio")
	for _, r := range results {
		if r.Target == 0 {
			fmt.Fprintf(w, "%s\t%.1f\t%.1f\t%.2f\n", r.Name, r.Go.total(), r.C.total(), r.ratio())
		}
	}
	fmt.Fprintln(w, "\ncase\tGo post\tC post\tratio\tGo poll\tC poll\tratio\tcgo post\tcgo poll\tibv_start_poll\tC posts with")
	for _, r := range results {
		if r.API != "" {
			fmt.Fprintf(w, "%s\t%.1f\t%.1f\t%.2f\t%.1f\t%.1f\t%.2f\t%.1f\t%.1f\t%.1f\t%s\n", r.Name,
				r.Go.Post, r.C.Post, r.Go.Post/r.C.Post, r.Go.Poll, r.C.Poll, r.Go.Poll/r.C.Poll, r.Cgo.Post, r.Cgo.Poll, r.Lazy.Poll, r.API)
		}
	}
}
