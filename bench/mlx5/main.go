//go:build linux && cgo

// Mlx5 times goverbs and libmlx5 as package sidebyside describes, with rings of the
// same shape and a BlueFlame register.
//
// It also measures Poll with many QPs on one CQ, a lock, and the memory of a QP,
// whose rows are named QPs, uncontended and memory.
package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
)

// The adapter is a ConnectX-5.
var benchmark = sidebyside.Benchmark{
	Provider: "mlx5", PCIVendor: 0x15b3, PCIDevice: 0x1017,
	Measure: measure, Notes: "cgo post\tcgo poll\tibv_start_poll\tC posts with", More: more,
}

var svg = flag.String("svg", "", "write a chart of the summary to `file`")

func main() { benchmark.Main() }

func measure(o sidebyside.Options) ([]sidebyside.Result, error) {
	cases := slices.DeleteFunc(allCases(), func(c benchCase) bool { return !o.Rows.MatchString(c.name) })
	results, err := sidebyside.Compare(cases, openRow, o.Duration)
	if err != nil {
		return nil, err
	}
	for _, c := range crowdCases {
		if !o.Rows.MatchString(c.name()) {
			continue
		}
		r, err := compareCrowds(c, o.Duration/8)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", c.name(), err)
		}
		results = append(results, r)
	}
	return results, nil
}

func more(w io.Writer, o sidebyside.Options, results []sidebyside.Result) error {
	printLocks(w, o)
	if *svg != "" {
		// The chart is of post and poll together.
		charted := slices.DeleteFunc(slices.Clone(results), func(r sidebyside.Result) bool { return r.Target == 0 || r.Go.Post == 0 })
		if err := os.WriteFile(*svg, chart(charted), 0o644); err != nil {
			return err
		}
	}
	return printFootprints(w, o)
}
