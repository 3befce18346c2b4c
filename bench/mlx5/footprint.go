//go:build linux && cgo

package main

import (
	"fmt"
	"io"
	"os"
	"runtime"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/uverbs"
)

// footprint is a QP's memory in bytes, without the kernel's and the adapter's.
// The rings take whole pages.
type footprint struct{ heap, rings, pages int }

func measureFootprint(config uverbs.QPConfig) (f footprint, err error) {
	const qps = 1024
	h, err := openHost(uverbs.CQConfig{})
	if err != nil {
		return f, err
	}
	defer h.Close()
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

func printFootprints(w io.Writer, o sidebyside.Options) error {
	header := "\ncase\tGo heap bytes\tring bytes\tin whole pages\n"
	for _, c := range []struct {
		name   string
		config uverbs.QPConfig
	}{
		{"memory per QP: default", uverbs.QPConfig{}},
		{"memory per QP: smallest", uverbs.QPConfig{SendDepth: 1, RecvDepth: 1, SendSGEs: 1, RecvSGEs: 1, MaxInline: 1}},
	} {
		if !o.Rows.MatchString(c.name) {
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
