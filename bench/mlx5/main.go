//go:build linux && cgo

// Mlx5 times goverbs and libmlx5 side by side, with no adapter.
//
// Both libraries run unchanged on a pretended kernel, with rings of the same
// shape and a BlueFlame register in ordinary memory. A round posts a full queue
// and polls it empty. In between, and untimed, the benchmark plays the adapter
// and checks every entry. A figure is the fifth percentile of all rounds, less
// the cost of reading the clock, for one request. It is the host CPU's share
// alone, with no PCIe or wire time.
//
// It also measures Poll with many QPs on one CQ, a lock, and the memory of a QP.
// With -rdma-core it compares with a second libmlx5 too, and gives each row against
// the faster.
//
// The output is tab-separated tables, with an empty line between them. The first
// has the rows with a target. Standard error names the releases and the CPU.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"runtime/pprof"
	"slices"
	"strings"
	"time"
)

type options struct {
	rows         *regexp.Regexp
	duration     time.Duration
	profile, svg string
	rdmaCore     string
	json         bool
}

func main() {
	log.SetFlags(0)
	o := options{rows: regexp.MustCompile("")}
	flag.TextVar(o.rows, "rows", regexp.MustCompile(""), "run only the rows that match this `regexp`, such as 'single.*16, RECV', QPs, uncontended or memory")
	flag.DurationVar(&o.duration, "time", 8*time.Second, "how long to compare with each libmlx5, over all rows")
	flag.StringVar(&o.profile, "cpuprofile", "", "write a CPU profile to `file`")
	flag.StringVar(&o.svg, "svg", "", "write a chart of the summary to `file`")
	flag.StringVar(&o.rdmaCore, "rdma-core", "", "also compare with the rdma-core that is installed under `prefix`")
	flag.BoolVar(&o.json, "json", false, "print only the comparison with the system's rdma-core, as JSON")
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
	here, err := measureHere(o)
	if err != nil {
		return err
	}
	if o.json {
		return json.NewEncoder(w).Encode(here)
	}
	reports := []report{here}
	if o.rdmaCore != "" {
		other, err := measureElsewhere(o)
		if err != nil {
			return err
		}
		reports = append(reports, other)
	}
	log.Print(describe(reports))
	results := againstFastest(reports)
	printResults(w, results)
	printReleases(w, reports)
	printLocks(w, o)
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

// printTable prints the results for which cells returns any, if there are some.
func printTable(w io.Writer, header string, results []result, cells func(result) string) {
	for _, r := range results {
		if line := cells(r); line != "" {
			fmt.Fprintf(w, "%s%s\t%s\n", header, r.Name, line)
			header = ""
		}
	}
}

func printResults(w io.Writer, results []result) {
	pair := func(ours, theirs float64) string { return fmt.Sprintf("%.1f\t%.1f\t%.2f", ours, theirs, ours/theirs) }
	printTable(w, "case\tGo ns\tC ns\tratio\ttarget\n", results, func(r result) string {
		if r.Target == 0 {
			return ""
		}
		return fmt.Sprintf("%s\t%.2f", pair(r.Go.total(), r.C.total()), r.Target)
	})
	printTable(w, "\ncase\tGo ns\tC ns\tratio\n", results, func(r result) string {
		if r.Target != 0 {
			return ""
		}
		return pair(r.Go.total(), r.C.total())
	})
	printTable(w, "\ncase\tGo post\tC post\tratio\tGo poll\tC poll\tratio\tcgo post\tcgo poll\tibv_start_poll\tC posts with\n", results, func(r result) string {
		if r.API == "" {
			return ""
		}
		others := "-\t-\t-"
		if r.Cgo != (cost{}) {
			others = fmt.Sprintf("%.1f\t%.1f\t%.1f", r.Cgo.Post, r.Cgo.Poll, r.Lazy.Poll)
		}
		return strings.Join([]string{pair(r.Go.Post, r.C.Post), pair(r.Go.Poll, r.C.Poll), others, r.API}, "\t")
	})
}
