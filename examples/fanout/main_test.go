package main

import (
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func fanout(t *testing.T, want string, args ...string) {
	t.Helper()
	out, err := exec.CommandContext(rdmatest.Context(t), testenv.Built(t, "fanout"), args...).CombinedOutput()
	if !strings.HasSuffix(string(out), want) || (err == nil) != strings.Contains(want, "verified") {
		t.Errorf("got %v and %q, want %q", err, out, want)
	}
}

func TestSimulated(t *testing.T) {
	if os.Getenv(testenv.GuestVar) != "" {
		need.Host.Skip(t)
	}
	fanout(t, "Using simulated adapters.\nOne QP wrote to 1000 targets: 1024000 bytes verified.\n")
	fanout(t, "at least one target\n", "mlx5_0")
}

func TestOnADevice(t *testing.T) {
	fanout(t, "One QP wrote to 70 targets: 71680 bytes verified.\n", "-n", "70", "-d", rdmatest.Open(t, uverbs.FeatureDC).Name())
}

// footprint returns the live Go heap, and what the kernel has pinned.
func footprint(b *testing.B) (heap, pinned float64) {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The first only queues what has a cleanup or is in a pool.
	runtime.ReadMemStats(&stats)
	status := must(os.ReadFile("/proc/self/status"))
	kib := rdmatest.Must(strconv.ParseFloat(string(regexp.MustCompile(`VmPin:\s*(\d+)`).FindSubmatch(status)[1]), 64))(b)
	return float64(stats.HeapAlloc) / 1024, kib
}

// BenchmarkMemory gives the table in docs/clusters.md. Run it with -benchtime 1x.
func BenchmarkMemory(b *testing.B) {
	const peers = 1000
	type maker func(pd *uverbs.PD, cq *uverbs.CQ, srq *uverbs.SRQ)
	rc := func(config uverbs.QPConfig, shared bool) maker {
		return func(pd *uverbs.PD, cq *uverbs.CQ, srq *uverbs.SRQ) {
			if config.SendCQ = cq; shared {
				config.SRQ = srq
			}
			qp := must(pd.NewQP(config))
			must(0, qp.Connect(must(qp.Endpoint())))
		}
	}
	target := func(pd *uverbs.PD, cq *uverbs.CQ, srq *uverbs.SRQ) {
		must(0, must(pd.NewQP(uverbs.QPConfig{Type: uverbs.DCTarget, SRQ: srq, RecvCQ: cq})).Activate())
	}
	var path uverbs.Path
	for _, c := range []struct {
		name   string
		count  int
		create maker
	}{
		{"RC", peers, rc(uverbs.QPConfig{}, false)},
		{"leanRC", peers, rc(uverbs.QPConfig{SendDepth: 16, SendSGEs: 1, MaxInline: uverbs.None}, true)},
		{"initiator", 1, func(pd *uverbs.PD, cq *uverbs.CQ, _ *uverbs.SRQ) {
			must(0, must(pd.NewQP(uverbs.QPConfig{Type: uverbs.DCInitiator, SendCQ: cq})).Activate())
		}},
		{"handles", peers, func(pd *uverbs.PD, _ *uverbs.CQ, _ *uverbs.SRQ) { must(pd.NewAH(path)) }},
		{"targets", peers, target},
		{"SRQ", 1, func(pd *uverbs.PD, _ *uverbs.CQ, _ *uverbs.SRQ) { must(pd.NewSRQ(uverbs.SRQConfig{})) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			dev := rdmatest.Open(b, uverbs.FeatureDC)
			pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{}))
			srq := must(pd.NewSRQ(uverbs.SRQConfig{}))
			// The first QP pays for what all share.
			path = must(must(pd.NewQP(uverbs.QPConfig{SendCQ: cq})).Endpoint()).Path()
			heap, pinned := footprint(b)
			for range b.N * c.count {
				c.create(pd, cq, srq)
			}
			heapAfter, pinnedAfter := footprint(b)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric((heapAfter-heap)/float64(b.N), "heap-KiB")
			b.ReportMetric((pinnedAfter-pinned)/float64(b.N), "pinned-KiB")
		})
	}
}
