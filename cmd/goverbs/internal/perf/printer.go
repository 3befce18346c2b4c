package perf

import (
	"fmt"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
)

// printer shows results as perftest's table, row by row, or as JSON at the end.
// A test without end gets an object for each row.
type printer struct {
	console        cli.Console
	gigabits, json bool
	endless        bool
	report         struct {
		Test          test     `json:"test"`
		Operation     string   `json:"operation"`
		Transport     string   `json:"connection"`
		Device        string   `json:"ifname"`
		QPs           int      `json:"qps"`
		Bidirectional bool     `json:"bidirectional,omitempty"`
		Results       []result `json:"results"`
	}
}

func (p *printer) unit() (name string, bytesPerSecond float64) {
	if p.gigabits {
		return "Gb/sec", 1e9 / 8
	}
	return "MiB/sec", 1 << 20
}

func (p *printer) printf(format string, args ...any) {
	if !p.json {
		fmt.Fprintf(p.console.Out, format, args...)
	}
}

func (p *printer) begin(device string, plan *plan) {
	op, _ := plan.operation()
	r := &p.report
	r.Test, r.Operation, r.Device, r.QPs = plan.Test, op.String(), cli.Text(device), plan.QPs
	p.endless, r.Bidirectional, r.Transport = plan.Endless, plan.Bidirectional, plan.Transport
	p.printf("Test: %s  Operation: %s  Connection: %s  Device: %s  QPs: %d", r.Test, r.Operation, r.Transport, r.Device, r.QPs)
	if r.Bidirectional {
		p.printf("  Bidirectional")
	}
	p.printf("\n%10s %12s", "#bytes", "#iterations")
	if plan.Test.latency() {
		p.printf(" %12s %12s %16s %12s %14s %12s %12s\n",
			"t_min[usec]", "t_max[usec]", "t_typical[usec]", "t_avg[usec]", "t_stdev[usec]", "99%[usec]", "99.9%[usec]")
		return
	}
	unit, _ := p.unit()
	p.printf(" %18s %21s %15s\n", "BW peak["+unit+"]", "BW average["+unit+"]", "MsgRate[Mpps]")
}

func (p *printer) add(r result) error {
	p.row(r)
	if p.endless {
		p.report.Results = []result{r}
		return p.end()
	}
	p.report.Results = append(p.report.Results, r)
	return nil
}

func (p *printer) row(r result) {
	p.printf("%10d %12d", r.Bytes, r.Iterations)
	if l := r.Latency; l != nil {
		p.printf(" %12.2f %12.2f %16.2f %12.2f %14.2f %12.2f %12.2f\n", l.Min, l.Max, l.Median, l.Mean, l.Stdev, l.P99, l.P999)
		return
	}
	_, unit := p.unit()
	p.printf(" %18.2f %21.2f %15.6f\n", r.Bandwidth.Peak/unit, r.Bandwidth.Average/unit, r.Bandwidth.Messages/1e6)
}

func (p *printer) end() error {
	if !p.json {
		return nil
	}
	return p.console.JSON(p.report)
}
