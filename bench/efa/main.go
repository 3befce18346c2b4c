//go:build linux && cgo

// Efa times goverbs and libefa as package sidebyside describes. Requests complete out of order.
//
// libefa counts with the cheapest pair of its ways to post and to poll. For a single
// owner it has a thread domain, if the release has those.
package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
)

var benchmark = sidebyside.Benchmark{
	Provider: "efa", PCIVendor: 0x1d0f, PCIDevice: 0xefa2, Measure: measure, Notes: "C posts with\tC polls with",
}

func main() { benchmark.Main() }

// work is what a request does, on SRD unless it says otherwise.
type work int

func (w work) String() string {
	return [...]string{send: "SEND", inlineSend: "inline SEND", read: "READ", write: "WRITE", recv: "RECV", udSend: "UD SEND"}[w]
}

type benchCase struct {
	singleOwner bool
	batch       int
	work        work
}

func (c benchCase) name() string {
	return fmt.Sprintf("%s, batch %d, %v", map[bool]string{false: "locked", true: "single owner"}[c.singleOwner], c.batch, c.work)
}

// targets are by the size of a batch.
var targets = map[int]float64{1: 0.85, maxBatch: 0.7}

func allCases() (cases []benchCase) {
	for _, batch := range []int{1, maxBatch} {
		for _, singleOwner := range []bool{true, false} {
			for _, w := range []work{send, inlineSend, read, write, recv, udSend} {
				cases = append(cases, benchCase{singleOwner, batch, w})
			}
		}
	}
	return cases
}

func measure(o sidebyside.Options) ([]sidebyside.Result, error) {
	cases := slices.DeleteFunc(allCases(), func(c benchCase) bool { return !o.Rows.MatchString(c.name()) })
	return sidebyside.Compare(cases, openRow, o.Duration)
}

// waysToPost says of each whether it is ibv_wr_*.
func (w work) waysToPost() map[string]bool {
	switch w {
	case recv:
		return map[string]bool{"ibv_post_recv": false}
	case read, write:
		return map[string]bool{"ibv_wr_*": true}
	default:
		return map[string]bool{"ibv_post_send": false, "ibv_wr_*": true}
	}
}

func openRow(c benchCase) (sidebyside.Row, error) {
	r, ours := sidebyside.Row{Name: c.name(), Target: targets[c.batch]}, new(goverbs)
	ourAdapter, err := ours.open(c)
	if err != nil {
		return r, err
	}
	r.Contenders = []*sidebyside.Contender{{Name: "goverbs", Library: ours, Adapter: ourAdapter}}
	for post, builds := range c.work.waysToPost() {
		for poll, lazy := range map[string]bool{"ibv_poll_cq": false, "ibv_start_poll": true} {
			theirs := &libefa{builds: builds, lazy: lazy}
			a, err := theirs.open(c)
			if err != nil {
				return r, err
			}
			r.Contenders = append(r.Contenders, &sidebyside.Contender{Name: post + "\t" + poll, Library: theirs, Adapter: a})
			if a.shape() != ourAdapter.shape() {
				return r, fmt.Errorf("the rings differ: ours have %v bytes, and libefa's %v", ourAdapter.shape(), a.shape())
			}
		}
	}
	r.Judge = func() (sidebyside.Cost, string) {
		best := slices.MinFunc(r.Contenders[1:], func(a, b *sidebyside.Contender) int { return cmp.Compare(a.Cost().Total(), b.Cost().Total()) })
		return best.Cost(), best.Name
	}
	return r, nil
}
