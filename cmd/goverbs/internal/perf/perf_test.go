package perf

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
)

func check[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateApprox(1e-9, 0)); diff != "" {
		t.Error(diff)
	}
}

func TestSummarize(t *testing.T) {
	var samples []float64
	for i := range 1000 {
		samples = append(samples, float64(1000-i))
	}
	check(t, *summarize(samples), latency{Min: 1, Max: 1000, Median: 500, Mean: 500.5, Stdev: math.Sqrt((1e6 - 1) / 12), P99: 990, P999: 999})
	check(t, *summarize([]float64{3}), latency{Min: 3, Max: 3, Median: 3, Mean: 3, P99: 3, P999: 3})
}

func TestMeter(t *testing.T) {
	var m meter
	m.add(100, time.Millisecond) // a burst, too short to be the peak
	check(t, *m.bandwidth(10), bandwidth{Peak: 1e6, Average: 1e6, Messages: 1e5})
	m.add(0, time.Second)
	m.add(300, 2*time.Second)
	m.add(200, 4*time.Second)
	check(t, *m.bandwidth(10), bandwidth{Peak: 3000, Average: 1500, Messages: 150})
}

func TestSweep(t *testing.T) {
	for name, want := range map[test][3]int{"send_bw": {23, 2, 8 << 20}, "write_lat": {21, 8, 8 << 20}, "atomic_bw": {1, 8, 8}} {
		var p plan
		p.declare(cli.NewFlags())
		p.Test, p.Sweep = name, true
		check(t, p.complete(), nil)
		sizes := p.sizes()
		check(t, [3]int{len(sizes), sizes[0], sizes[len(sizes)-1]}, want)
	}
}

func TestDirectionsAdd(t *testing.T) {
	for _, client := range []bool{false, true} {
		ends := map[bool]result{true: {2, 7, nil, &bandwidth{1, 2, 3}}, false: {2, 9, nil, &bandwidth{10, 20, 30}}}
		r := ends[client]
		r.addReverse(ends[!client], client)
		check(t, r, result{2, 7, nil, &bandwidth{11, 22, 33}})
	}
}

func TestPlanFromPeerIsChecked(t *testing.T) {
	for i := range new(plan).numbers() {
		var p plan
		p.declare(cli.NewFlags())
		p.Test = "send_bw"
		n := p.numbers()[i]
		*n.value = -2
		if p.complete() == nil {
			t.Errorf("%s may be negative", n.names)
		}
	}
}

func TestOutput(t *testing.T) {
	speed := result{Bytes: 2, Iterations: 9, Bandwidth: &bandwidth{Peak: 2 << 30, Average: 1e9, Messages: 1.5e6}}
	delay := result{Bytes: 2, Iterations: 9, Latency: &latency{1, 2, 3, 4, 5, 6, 7}}
	for _, c := range []struct {
		printer printer
		test    test
		result  result
		want    string
	}{
		{printer{}, "send_bw", speed, "#bytes #iterations BW peak[MiB/sec] BW average[MiB/sec] MsgRate[Mpps] 2 9 2048.00 953.67 1.500000"},
		{printer{gigabits: true}, "send_bw", speed, "BW average[Gb/sec] MsgRate[Mpps] 2 9 17.18 8.00 1.500000"},
		{printer{}, "read_lat", delay, "t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] t_stdev[usec] 99%[usec] 99.9%[usec] 2 9 1.00 2.00 3.00 4.00 5.00 6.00 7.00"},
		{printer{json: true}, "read_lat", delay, `"latency_usec": { "min": 1, "max": 2, "median": 3, "mean": 4, "stdev": 5, "p99": 6, "p99_9": 7 } } ] }`},
	} {
		var out strings.Builder
		c.printer.console.Out = &out
		c.printer.begin("dev\u009b", &plan{Test: c.test, QPs: 1})
		check(t, c.printer.add(c.result), nil)
		check(t, c.printer.end(), nil)
		if got := strings.Join(strings.Fields(out.String()), " "); !strings.HasSuffix(got, c.want) || strings.Contains(got, "\u009b") {
			t.Errorf("got %q, want it to end with %q", got, c.want)
		}
	}
}
