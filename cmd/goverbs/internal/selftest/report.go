package selftest

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/uverbs"
)

// machine is what someone who reads a report needs to know about one end.
type machine struct {
	Device    string `json:"ifname"`
	Driver    string `json:"driver"`
	VendorID  uint32 `json:"vendor_id"`
	PartID    uint32 `json:"vendor_part_id"`
	Board     string `json:"board_id"`
	Firmware  string `json:"fw"`
	Port      int    `json:"port"`
	LinkLayer string `json:"link_layer"`
	MTU       int    `json:"active_mtu"`
	Atomics   bool   `json:"atomics"`
	CPU       string `json:"cpu"`
	Cores     int    `json:"cores"`
	Kernel    string `json:"kernel"`
	Build     string `json:"build"`
}

// readText returns "unknown" for a file that this system does not have.
func readText(path string) string {
	text, _ := os.ReadFile(path)
	return cmp.Or(strings.TrimSpace(string(text)), "unknown")
}

func describe(a *adapter.Adapter) machine {
	attr, port := a.Attr(), a.Port
	m := machine{
		Device: a.Name(), Driver: a.Info().Driver.String(), VendorID: attr.VendorID, PartID: attr.PartID,
		Board:    readText(filepath.Join("/sys/class/infiniband", a.Name(), "board_id")),
		Firmware: cmp.Or(attr.Firmware, "unknown"),
		Port:     port.Number, LinkLayer: port.LinkLayer.String(), MTU: int(port.MTU),
		Atomics: a.Supports(uverbs.FeatureAtomics),
		CPU:     cpuModel(readText("/proc/cpuinfo")) + ", " + runtime.GOARCH,
		Cores:   runtime.GOMAXPROCS(0),
		Kernel:  kernelRelease(),
		Build:   cli.Build(),
	}
	if mode := os.Getenv("GOVERBS_CONSERVATIVE"); mode != "" {
		m.Build += ", GOVERBS_CONSERVATIVE=" + mode
	}
	return m.printable()
}

// cpuModel finds the first processor's name. On arm64 that is two numbers.
func cpuModel(cpuinfo string) string {
	first, _, _ := strings.Cut(cpuinfo, "\n\n")
	var parts []string
	for _, field := range regexp.MustCompile(`(?m)^(?:model name|cpu|CPU implementer|CPU part)\s*: (.*)`).FindAllStringSubmatch(first, -1) {
		parts = append(parts, field[1])
	}
	return cmp.Or(strings.Join(parts, " "), "unknown")
}

func (m machine) printable() machine {
	for _, text := range []*string{&m.Device, &m.Driver, &m.Board, &m.Firmware, &m.LinkLayer, &m.CPU, &m.Kernel, &m.Build} {
		*text = cli.Text(*text)
	}
	return m
}

func (m machine) print(w io.Writer, title string) {
	device := fmt.Sprintf("%s, driver %s, vendor %#x, part %d, board %s", m.Device, m.Driver, m.VendorID, m.PartID, m.Board)
	port := fmt.Sprintf("%d, %s, MTU %d", m.Port, m.LinkLayer, m.MTU)
	fmt.Fprintf(w, "%s\n  adapter   %s\n  firmware  %s\n  port      %s\n  atomics   %t\n  CPU       %s\n  cores     %d\n  kernel    %s\n  build     %s\n",
		title, device, m.Firmware, port, m.Atomics, m.CPU, m.Cores, m.Kernel, m.Build)
}

// totals is the work of this process: of one end, or on one host of both.
type totals struct {
	Operations int64 `json:"operations"`
	Bytes      int64 `json:"bytes"`
}

func sum(ends []*end) (t totals) {
	for _, e := range ends {
		t.Operations += e.operations.Load()
		t.Bytes += e.bytes.Load()
	}
	return t
}

type report struct {
	Local    machine         `json:"local"`
	Peer     *machine        `json:"peer,omitempty"`
	QPs      int             `json:"qps"`
	CQs      int             `json:"cqs"`
	Seed     int             `json:"seed"`
	Lossless bool            `json:"lossless"`
	Seconds  float64         `json:"seconds"`
	Verified totals          `json:"verified"`
	Features []featureResult `json:"features,omitempty"`
	Passed   bool            `json:"passed"`
	Error    string          `json:"error,omitempty"`
}

func newReport(ends []*end, err error) report {
	e := ends[0]
	r := report{
		Local: describe(e.dev), Seed: e.plan.Seed, Lossless: e.plan.Lossless,
		Seconds: e.elapsed.Seconds(), Verified: sum(ends), Passed: err == nil,
	}
	if len(ends) == 1 {
		r.Peer = e.peer
	}
	for _, e := range ends {
		r.QPs += len(e.lanes)
		r.CQs += len(e.cqs)
	}
	if err != nil {
		r.Error = cli.Text(err.Error())
	}
	return r
}

func (r report) print(w io.Writer) {
	r.Local.print(w, "This host")
	if r.Peer != nil {
		r.Peer.print(w, "Peer")
	}
	fmt.Fprintf(w, "Test\n  queues    %d QPs on %d CQs\n  seed      %d\n  lossless  %t\n  verified  %d bytes of %d operations in %.1f s\n",
		r.QPs, r.CQs, r.Seed, r.Lossless, r.Verified.Bytes, r.Verified.Operations, r.Seconds)
	for i, f := range r.Features {
		if i == 0 {
			fmt.Fprintln(w, "Features")
		}
		fmt.Fprintf(w, "  %-16s %s\n", f.Name, f.Result)
	}
	if r.Passed {
		fmt.Fprintln(w, "PASS")
	} else {
		fmt.Fprintln(w, "FAIL:", r.Error)
	}
}
