//go:build linux && cgo

package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// burst is how many completions are polled at a stretch. One QP of the default
// depth can supply them.
const burst, pollBatch = 128, 16

// member is one of many QPs on a CQ.
type member struct {
	qp      *uverbs.QP
	adapter *adapter
}

// pollCost returns Poll's nanoseconds for each completion, with so many QPs of the
// default configuration on one CQ.
func pollCost(qps int, duration time.Duration) (float64, error) {
	h, err := openHost(false)
	if err != nil {
		return 0, err
	}
	defer h.close()
	members := make([]member, qps)
	for i := range members {
		if members[i].qp, err = h.connect(uverbs.QPConfig{}); err != nil {
			return 0, err
		}
		members[i].adapter = h.adapter(members[i].qp, write)
	}
	// Each QP has a turn, and some have more, so that the bursts are whole.
	turns := slices.Repeat(members, burst/qps+2)[:(qps+burst-1)/burst*burst]
	random := rand.New(rand.NewPCG(1, 1))
	var passes, idles samples
	for end, more := now()+duration, true; more; more = now() < end {
		elapsed, err := h.pass(turns, random)
		if err != nil {
			return 0, err
		}
		passes, idles = append(passes, elapsed), append(idles, timeNothing())
	}
	return passes.low()/float64(len(turns)) - idles.low()/burst, nil
}

// pass posts a write for every turn, and returns the time in Poll. The writes
// complete in another order, so that neither posting nor prefetching warms the cache.
func (h *host) pass(turns []member, random *rand.Rand) (elapsed time.Duration, err error) {
	for _, m := range turns {
		wr := uverbs.SendWR{ID: uint64(m.qp.Number()), Op: uverbs.OpWrite, Local: h.mr.Slice(0, messageSize), Remote: remote}
		if _, err := m.qp.PostSend(wr); err != nil {
			return 0, err
		}
	}
	random.Shuffle(len(turns), func(i, j int) { turns[i], turns[j] = turns[j], turns[i] })
	var wcs [burst]uverbs.Completion
	for some := range slices.Chunk(turns, burst) {
		for _, m := range some {
			if err := m.adapter.complete(); err != nil {
				return 0, err
			}
		}
		start := now()
		for n := 0; n < burst; n += pollBatch {
			if found, err := h.cq.Poll(wcs[n:][:pollBatch]); found != pollBatch {
				return 0, errors.Join(fmt.Errorf("a poll gave %d completions, not %d", found, pollBatch), err)
			}
		}
		elapsed += now() - start
		for i, wc := range wcs {
			if want := some[i].qp.Number(); wc.Status != uverbs.StatusSuccess || wc.QP != want || wc.ID != uint64(want) {
				return 0, fmt.Errorf("the completion for QP %d is %+v", want, wc)
			}
		}
	}
	return elapsed, nil
}

func printPollCosts(w io.Writer, o options) error {
	header := "\ncase\tGo poll ns\n"
	for _, qps := range []int{1, 1000, 10000} {
		name := fmt.Sprintf("QPs on one CQ: %d", qps)
		if !o.rows.MatchString(name) {
			continue
		}
		cost, err := pollCost(qps, o.duration/10)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		fmt.Fprintf(w, "%s%s\t%.1f\n", header, name, cost)
		header = ""
	}
	return nil
}

// footprint is a QP's memory in bytes, without the kernel's and the adapter's.
// The rings take whole pages.
type footprint struct{ heap, rings, pages int }

func measureFootprint(config uverbs.QPConfig) (f footprint, err error) {
	const qps = 1024
	h, err := openHost(false)
	if err != nil {
		return f, err
	}
	defer h.close()
	before := liveHeap()
	for range qps {
		qp, err := h.connect(config)
		if err != nil {
			return f, err
		}
		plain := h.plain.QP(uint32(qp.Number()))
		f.rings = plain.SendRing.Size() + plain.RecvRing.Size()
	}
	// The pretended kernel's records are on the heap too, and do not count.
	h.plain.Forget()
	page := os.Getpagesize()
	f.heap, f.pages = (liveHeap()-before)/qps, (f.rings+page-1)/page*page
	return f, nil
}

func liveHeap() int {
	// The second collection frees what pools held.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func printFootprints(w io.Writer, o options) error {
	header := "\ncase\tGo heap bytes\tring bytes\tin whole pages\n"
	for _, c := range []struct {
		name   string
		config uverbs.QPConfig
	}{
		{"memory per QP: default", uverbs.QPConfig{}},
		{"memory per QP: smallest", uverbs.QPConfig{SendDepth: 1, RecvDepth: 1, SendSGEs: 1, RecvSGEs: 1, MaxInline: 1}},
	} {
		if !o.rows.MatchString(c.name) {
			continue
		}
		f, err := measureFootprint(c.config)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		fmt.Fprintf(w, "%s%s\t%d\t%d\t%d\n", header, c.name, f.heap, f.rings, f.pages)
		header = ""
	}
	return nil
}
