package perf

import (
	"math"
	"slices"
	"time"
)

// result is the measurement of one size.
type result struct {
	Bytes      int        `json:"bytes"`
	Iterations int64      `json:"iterations"`
	Latency    *latency   `json:"latency_usec,omitempty"`
	Bandwidth  *bandwidth `json:"bandwidth,omitempty"`
}

// addReverse adds the peer's bandwidth. As in perftest, the iterations are one
// direction's; so that both ends print the same, they are the client's.
func (r *result) addReverse(theirs result, client bool) {
	r.Bandwidth.Peak += theirs.Bandwidth.Peak
	r.Bandwidth.Average += theirs.Bandwidth.Average
	r.Bandwidth.Messages += theirs.Bandwidth.Messages
	if !client {
		r.Iterations = theirs.Iterations
	}
}

type latency struct {
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
	Median float64 `json:"median"`
	Mean   float64 `json:"mean"`
	Stdev  float64 `json:"stdev"`
	P99    float64 `json:"p99"`
	P999   float64 `json:"p99_9"`
}

type bandwidth struct {
	Peak     float64 `json:"peak_bytes_per_sec"`
	Average  float64 `json:"average_bytes_per_sec"`
	Messages float64 `json:"messages_per_sec"`
}

// summarize sorts at least one sample. Percentiles are by nearest rank.
func summarize(samples []float64) *latency {
	slices.Sort(samples)
	n := int64(len(samples))
	permille := func(p int64) float64 { return samples[(n*p+999)/1000-1] }
	var sum, squares float64
	for _, x := range samples {
		sum += x
	}
	mean := sum / float64(n)
	for _, x := range samples {
		squares += (x - mean) * (x - mean)
	}
	return &latency{
		Min: samples[0], Max: samples[n-1], Median: permille(500), P99: permille(990), P999: permille(999),
		Mean: mean, Stdev: math.Sqrt(squares / float64(n)),
	}
}

// peakWindow is long enough that a burst of completions does not pass for speed.
const peakWindow = 100 * time.Millisecond

// meter measures the rate of operations: overall, and in the best window.
type meter struct {
	total, inWindow      int64
	elapsed, windowStart time.Duration
	peak                 float64
}

func (m *meter) add(operations int64, elapsed time.Duration) {
	m.total += operations
	m.inWindow += operations
	m.elapsed = elapsed
	if window := elapsed - m.windowStart; window >= peakWindow {
		m.peak = max(m.peak, float64(m.inWindow)/window.Seconds())
		m.inWindow, m.windowStart = 0, elapsed
	}
}

func (m *meter) bandwidth(size int) *bandwidth {
	rate := float64(m.total) / max(m.elapsed, time.Nanosecond).Seconds()
	return &bandwidth{Peak: max(m.peak, rate) * float64(size), Average: rate * float64(size), Messages: rate}
}
