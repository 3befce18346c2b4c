package conformance

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// crowd makes many objects on a device of its own.
type crowd struct {
	*testing.B
	n   int
	dev *uverbs.Device
	pd  *uverbs.PD
	cq  *uverbs.CQ
}

func newCrowd(b *testing.B, n int) *crowd {
	dev := rdmatest.Open(b)
	return &crowd{b, n, dev, rdmatest.Must(dev.NewPD())(b), rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 2 * n}))(b)}
}

// each returns n objects in a random order.
func (c *crowd) each(create func() io.Closer) []io.Closer {
	all := make([]io.Closer, c.n)
	for i := range all {
		all[i] = create()
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(c.n, func(i, j int) { all[i], all[j] = all[j], all[i] })
	return all
}

func (c *crowd) region() *uverbs.MR {
	return rdmatest.Must(c.pd.Alloc(8, uverbs.LocalWrite|uverbs.WindowBind))(c)
}

// qp returns one that is connected to itself, and small unless config says otherwise.
func (c *crowd) qp(config uverbs.QPConfig) *uverbs.QP {
	config.SendCQ, config.SendDepth = c.cq, max(config.SendDepth, 2)
	if config.SRQ == nil {
		config.RecvDepth = max(config.RecvDepth, 1)
	}
	qp := rdmatest.Must(c.pd.NewQP(config))(c)
	rdmatest.Check(c, qp.Connect(rdmatest.Must(qp.Endpoint())(c)))
	return qp
}

// posted returns n regions that each have a receive.
func (c *crowd) posted(post func(...uverbs.RecvWR) (int, error)) []io.Closer {
	return c.each(func() io.Closer {
		mr := c.region()
		rdmatest.Must(post(uverbs.RecvWR{Local: mr.All()}))(c)
		return mr
	})
}

func (c *crowd) srq() *uverbs.SRQ { return rdmatest.Must(c.pd.NewSRQ(uverbs.SRQConfig{Depth: c.n}))(c) }

// closings has the ways to close many objects. Each returns what to close, in order.
var closings = []struct {
	name    string
	prepare func(c *crowd) []io.Closer
}{
	{"regions among idle QPs", func(c *crowd) []io.Closer {
		shared := c.region()
		c.each(func() io.Closer {
			qp := c.qp(uverbs.QPConfig{})
			rdmatest.Must(qp.PostRecv(uverbs.RecvWR{Local: shared.All()}))(c)
			return qp
		})
		return c.each(func() io.Closer { return c.region() })
	}},
	{"off-heap regions", func(c *crowd) []io.Closer {
		return c.each(func() io.Closer {
			return rdmatest.Must(c.pd.AllocWithOptions(8, 0, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(c)
		})
	}},
	{"PDs before their regions", func(c *crowd) []io.Closer {
		var regions []io.Closer
		pds := c.each(func() io.Closer {
			c.pd = rdmatest.Must(c.dev.NewPD())(c)
			regions = append(regions, c.region())
			return c.pd
		})
		return append(pds, regions...)
	}},
	{"regions in use, then their QP", func(c *crowd) []io.Closer {
		qp := c.qp(uverbs.QPConfig{RecvDepth: c.n})
		return append(c.posted(qp.PostRecv), qp)
	}},
	{"regions in use, then their SRQ", func(c *crowd) []io.Closer {
		srq := c.srq()
		return append(c.posted(srq.PostRecv), srq)
	}},
	{"a device with a full SRQ", func(c *crowd) []io.Closer {
		c.posted(c.srq().PostRecv)
		return []io.Closer{c.dev}
	}},
	{"CQs", func(c *crowd) []io.Closer {
		return c.each(func() io.Closer { return rdmatest.Must(c.dev.NewCQ(uverbs.CQConfig{Depth: 1}))(c) })
	}},
	{"QPs with unpolled completions", func(c *crowd) []io.Closer {
		return c.each(func() io.Closer {
			qp := c.qp(uverbs.QPConfig{})
			rdmatest.Must(qp.PostSend(uverbs.SendWR{Op: uverbs.OpWrite}))(c)
			return qp
		})
	}},
	{"QPs that have failed", func(c *crowd) []io.Closer {
		return c.each(func() io.Closer {
			qp := c.qp(uverbs.QPConfig{})
			rdmatest.Check(c, qp.Fail(io.EOF))
			return qp
		})
	}},
	{"QPs whose sends wait", func(c *crowd) []io.Closer {
		return c.each(func() io.Closer {
			qp := c.qp(uverbs.QPConfig{})
			rdmatest.Must(qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend}))(c)
			return qp
		})
	}},
	{"QPs in multicast groups", func(c *crowd) []io.Closer {
		const members, firstLID = 2, 0xc000
		made := 0
		return c.each(func() io.Closer {
			qp := rdmatest.Must(c.pd.NewQP(uverbs.QPConfig{Type: uverbs.UD, SendCQ: c.cq, SendDepth: 1, RecvDepth: 1}))(c)
			group := made / members
			made++
			rdmatest.Check(c, qp.AttachMulticast(uverbs.GID{0: 0xff, 1: 0x0e, 14: byte(group >> 8), 15: byte(group)}, firstLID))
			return qp
		})
	}},
	{"QPs with an SRQ", func(c *crowd) []io.Closer {
		srq := c.srq()
		return c.each(func() io.Closer { return c.qp(uverbs.QPConfig{SRQ: srq}) })
	}},
	{"QPs with bound windows", func(c *crowd) []io.Closer {
		mr := c.region()
		return c.each(func() io.Closer {
			qp, mw := c.qp(uverbs.QPConfig{Windows: true}), rdmatest.Must(c.pd.NewMW(uverbs.WindowType2))(c)
			rdmatest.Must(qp.Bind(uverbs.BindWR{Window: mw, Slice: mr.All(), Access: uverbs.RemoteRead}))(c)
			rdmatest.Must(c.cq.Next(c.Context()))(c)
			return qp
		})
	}},
}

// byCount reports the time for each object at two sizes, and their ratio, which is
// 1 for linear cost and 10 for quadratic. It takes the best of the repeats.
func byCount(b *testing.B, run func(c *crowd) time.Duration) {
	counts := []int{1000, 10000}
	each := make([][]float64, len(counts))
	for b.Loop() {
		for i, n := range counts {
			c := newCrowd(b, n)
			each[i] = append(each[i], float64(run(c))/float64(n))
			rdmatest.Check(b, c.dev.Close())
		}
	}
	b.ReportMetric(0, "ns/op")
	for i, n := range counts {
		b.ReportMetric(slices.Min(each[i]), fmt.Sprint("ns/object@", n))
	}
	b.ReportMetric(slices.Min(each[1])/slices.Min(each[0]), "ratio")
}

func (c *crowd) close(all []io.Closer) {
	for _, object := range all {
		if err := object.Close(); !errors.Is(err, uverbs.ErrInUse) {
			rdmatest.Check(c, err)
		}
	}
}

func BenchmarkClose(b *testing.B) {
	for _, way := range closings {
		b.Run(way.name, func(b *testing.B) {
			byCount(b, func(c *crowd) time.Duration {
				all := way.prepare(c)
				runtime.GC()
				start := time.Now()
				c.close(all)
				return time.Since(start)
			})
		})
	}
}

// BenchmarkPollBesideClosed polls n receives while n more wait behind them, each
// with a region of its own that is open or closed.
func BenchmarkPollBesideClosed(b *testing.B) {
	for _, state := range []string{"open", "closed"} {
		b.Run(state, func(b *testing.B) {
			byCount(b, func(c *crowd) time.Duration {
				qp := c.qp(uverbs.QPConfig{SendDepth: c.n, RecvDepth: 2 * c.n})
				rdmatest.Must(qp.PostRecv(make([]uverbs.RecvWR, c.n)...))(c)
				behind := c.posted(qp.PostRecv)
				if state == "closed" {
					c.close(behind)
				}
				rdmatest.Must(qp.PostSend(slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpSend}}, c.n)...))(c)
				// A control call returns once a simulated device has run what was posted.
				rdmatest.Must(qp.Query())(c)
				wcs, start := make([]uverbs.Completion, 16), time.Now()
				for left := 2 * c.n; left > 0; {
					left -= rdmatest.Must(c.cq.Poll(wcs))(c)
				}
				return time.Since(start) / 2
			})
		})
	}
}
