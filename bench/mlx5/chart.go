//go:build linux && cgo

package main

import (
	"bytes"
	"fmt"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
)

// chart draws a pair of bars for each result, as SVG. It has its own background,
// so that it reads on dark pages too.
func chart(results []sidebyside.Result) []byte {
	const (
		width, margin                   = 730, 16
		barsLeft, barsWidth             = 300, 325
		top, rowHeight, barHeight       = 64, 34, 13
		baseline, gap                   = 11, 6
		legendTop, legendStep           = 36, 100
		ourColour, theirColour, inkGrey = "#007d9c", "#b0b0b0", "#222"
	)
	longest := 0.0
	for _, r := range results {
		longest = max(longest, r.Go.Total(), r.C.Total())
	}
	var svg bytes.Buffer
	text := func(x float64, y int, text string) {
		fmt.Fprintf(&svg, "<text x=\"%.0f\" y=\"%d\">%s</text>\n", x, y+baseline, text)
	}
	bar := func(x float64, y int, length float64, colour, label string) {
		fmt.Fprintf(&svg, "<rect x=\"%.0f\" y=\"%d\" width=\"%.1f\" height=\"%d\" fill=\"%s\"/>\n", x, y, length, barHeight, colour)
		text(x+length+gap, y, label)
	}
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12" fill="%s">
<rect width="100%%" height="100%%" fill="#fff"/>
`, width, top+len(results)*rowHeight+gap, inkGrey)
	text(margin, margin-gap, "Post + poll, in nanoseconds of host CPU per request, with no PCIe or wire time. Shorter is better.")
	bar(barsLeft, legendTop, barHeight, ourColour, "goverbs")
	bar(barsLeft+legendStep, legendTop, barHeight, theirColour, "libmlx5, from C")
	for i, r := range results {
		y, ours, theirs := top+i*rowHeight, r.Go.Total(), r.C.Total()
		text(margin, y+barHeight/2, r.Name)
		bar(barsLeft, y, ours/longest*barsWidth, ourColour, fmt.Sprintf("%.1f (%.2f×)", ours, ours/theirs))
		bar(barsLeft, y+barHeight, theirs/longest*barsWidth, theirColour, fmt.Sprintf("%.1f", theirs))
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}
