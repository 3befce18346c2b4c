//go:build linux && cgo

// Package sidebyside times goverbs and one of rdma-core's providers, with no adapter.
//
// Both libraries run unchanged on a pretended kernel, with rings and registers in
// ordinary memory. A round posts a full queue and polls it empty. In between, and
// untimed, the benchmark plays the adapter and checks every entry. A figure is the
// fifth percentile of all rounds, less the cost of reading the clock, for one request.
// It is the host CPU's share alone, with no PCIe or wire time.
//
// With -rdma-core a benchmark compares with a second release too, and gives each row
// against the faster. The output is tab-separated tables, with an empty line between
// them. The first has the rows with a target. Standard error names the releases and the CPU.
package sidebyside

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"runtime/pprof"
	"time"
)

// Benchmark is the comparison with one provider.
type Benchmark struct {
	// Provider is its name in rdma-core, such as mlx5.
	Provider string
	// PCIVendor and PCIDevice are those of an adapter that it drives.
	PCIVendor, PCIDevice uint16
	// Measure compares the libraries in the chosen rows.
	Measure func(Options) ([]Result, error)
	// Notes heads the last columns of the table of post and poll apart.
	Notes string
	// More, if set, adds what does not depend on the release.
	More func(io.Writer, Options, []Result) error
}

// Options are the flags that every benchmark has.
type Options struct {
	Rows     *regexp.Regexp
	Duration time.Duration
	RDMACore string
	profile  string
	json     bool
}

// Main parses the flags, and runs the benchmark.
func (b *Benchmark) Main() {
	log.SetFlags(0)
	o := Options{Rows: regexp.MustCompile("")}
	flag.TextVar(o.Rows, "rows", regexp.MustCompile(""), "run only the rows that match this `regexp`, such as 'single.*16, RECV'")
	flag.DurationVar(&o.Duration, "time", 8*time.Second, "how long to compare with each rdma-core, over all rows")
	flag.StringVar(&o.profile, "cpuprofile", "", "write a CPU profile to `file`")
	flag.StringVar(&o.RDMACore, "rdma-core", "", "also compare with the rdma-core that is installed under `prefix`")
	flag.BoolVar(&o.json, "json", false, "print only the comparison with the system's rdma-core, as JSON")
	flag.Parse()
	if err := b.WithSysfs(func() error { return b.Run(os.Stdout, o) }); err != nil {
		log.Fatal(err)
	}
}

// Run measures and prints, within [Benchmark.WithSysfs].
func (b *Benchmark) Run(w io.Writer, o Options) error {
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
	here, err := b.measureHere(o)
	if err != nil {
		return err
	}
	if o.json {
		return json.NewEncoder(w).Encode(here)
	}
	reports := []report{here}
	if o.RDMACore != "" {
		other, err := b.measureElsewhere(o)
		if err != nil {
			return err
		}
		reports = append(reports, other)
	}
	log.Print(describe(reports))
	results := againstFastest(reports)
	b.printResults(w, results)
	printReleases(w, results, reports)
	if b.More != nil {
		if err := b.More(w, o, results); err != nil {
			return err
		}
	}
	for _, r := range results {
		if r.Allocations != 0 {
			return fmt.Errorf("%s: posting and polling allocate", r.Name)
		}
	}
	return nil
}

// printTable prints the results for which cells returns any, if there are some.
func printTable(w io.Writer, header string, results []Result, cells func(Result) string) {
	for _, r := range results {
		if line := cells(r); line != "" {
			fmt.Fprintf(w, "%s%s\t%s\n", header, r.Name, line)
			header = ""
		}
	}
}

func (b *Benchmark) printResults(w io.Writer, results []Result) {
	pair := func(ours, theirs float64) string { return fmt.Sprintf("%.1f\t%.1f\t%.2f", ours, theirs, ours/theirs) }
	printTable(w, "case\tGo ns\tC ns\tratio\ttarget\n", results, func(r Result) string {
		if r.Target == 0 {
			return ""
		}
		return fmt.Sprintf("%s\t%.2f", pair(r.Go.Total(), r.C.Total()), r.Target)
	})
	printTable(w, "\ncase\tGo ns\tC ns\tratio\n", results, func(r Result) string {
		if r.Target != 0 {
			return ""
		}
		return pair(r.Go.Total(), r.C.Total())
	})
	printTable(w, "\ncase\tGo post\tC post\tratio\tGo poll\tC poll\tratio\tGo allocations\t"+b.Notes+"\n", results, func(r Result) string {
		if r.Notes == "" {
			return ""
		}
		return fmt.Sprintf("%s\t%s\t%d\t%s", pair(r.Go.Post, r.C.Post), pair(r.Go.Poll, r.C.Poll), r.Allocations, r.Notes)
	})
}
