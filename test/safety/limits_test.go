//go:build linux

package safety_test

import (
	"fmt"
	"math"
	"regexp"
	"runtime"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// refusedAtOnce returns the error of a call that must neither acquire anything
// from the kernel nor allocate more than an error takes.
func refusedAtOnce(t *testing.T, call func() error) (err error) {
	t.Helper()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	if made := failNth(1, syscall.ENOBUFS, func() { err = call() }); made != "" {
		t.Fatalf("it got as far as %s: %v", made, err)
	}
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 64<<10 {
		t.Errorf("it allocated %d bytes: %v", allocated, err)
	}
	return err
}

func TestAbsurdDepthsAreRefusedAtOnce(t *testing.T) {
	dev := rdmatest.Open(t)
	s, attr := newSide(t, dev, smallQP), dev.Attr()
	cq := func(c uverbs.CQConfig) error { return errorOf(dev.NewCQ(c)) }
	srq := func(c uverbs.SRQConfig) error { return errorOf(s.PD.NewSRQ(c)) }
	qp := func(c uverbs.QPConfig) error {
		c.Type, c.SendCQ = s.QP.Config().Type, s.CQ
		return errorOf(s.PD.NewQP(c))
	}
	for _, tt := range []struct {
		object, field string
		limit         int
		call          func(int) error
	}{
		{"CQ", "Depth", attr.MaxCQDepth, func(n int) error { return cq(uverbs.CQConfig{Depth: n}) }},
		{"CQ", "Vector", attr.Vectors - 1, func(n int) error { return cq(uverbs.CQConfig{Vector: n}) }},
		{"CQ", "depth", attr.MaxCQDepth, s.CQ.Resize},
		{"QP", "SendDepth", attr.MaxQPDepth, func(n int) error { return qp(uverbs.QPConfig{SendDepth: n}) }},
		{"QP", "RecvDepth", attr.MaxQPDepth, func(n int) error { return qp(uverbs.QPConfig{RecvDepth: n}) }},
		{"QP", "SendSGEs", attr.MaxSGEs, func(n int) error { return qp(uverbs.QPConfig{SendSGEs: n}) }},
		{"QP", "RecvSGEs", attr.MaxSGEs, func(n int) error { return qp(uverbs.QPConfig{RecvSGEs: n}) }},
		{"QP", "MaxInline", attr.MaxInline, func(n int) error { return qp(uverbs.QPConfig{MaxInline: n}) }},
		{"SRQ", "Depth", attr.MaxSRQDepth, func(n int) error { return srq(uverbs.SRQConfig{Depth: n}) }},
		{"SRQ", "SGEs", attr.MaxSRQSGEs, func(n int) error { return srq(uverbs.SRQConfig{SGEs: n}) }},
	} {
		t.Run(tt.object+" "+tt.field, func(t *testing.T) {
			if tt.object == "SRQ" {
				rdmatest.Needs(t, dev, uverbs.FeatureSRQ)
			} else if tt.field == "depth" {
				rdmatest.Needs(t, dev, uverbs.FeatureResize)
			}
			// The third would pass for 1 if it were cut to the kernel's 32 bits.
			for _, n := range []int{tt.limit + 1, math.MaxInt32, math.MaxInt/2 + 2, math.MaxInt} {
				err := refusedAtOnce(t, func() error { return tt.call(n) })
				wantError(t, err, syscall.EINVAL, tt.field, fmt.Sprint(n), fmt.Sprint("limit of ", tt.limit))
			}
			for _, n := range []int{uverbs.None - 1, math.MinInt} {
				wantError(t, refusedAtOnce(t, func() error { return tt.call(n) }), syscall.EINVAL, tt.field, fmt.Sprint(n))
			}
		})
	}
}

func TestAbsurdSizesAreRefusedAtOnce(t *testing.T) {
	pd := must(rdmatest.Open(t).NewPD())(t)
	namesLimit := regexp.MustCompile(`above .* of \d+`)
	for name, kind := range map[string]uverbs.Memory{"GoMemory": uverbs.GoMemory, "OffHeap": uverbs.OffHeap, "HugePages": uverbs.HugePages} {
		t.Run(name, func(t *testing.T) {
			alloc := func(size int) error {
				return refusedAtOnce(t, func() error {
					return errorOf(pd.AllocWithOptions(size, readWrite, uverbs.AllocOptions{Memory: kind}))
				})
			}
			for _, size := range []uint64{sys.PhysicalMemory() + 1, 1 << 45, 1 << 62, math.MaxInt} {
				if err := alloc(int(min(size, math.MaxInt))); !namesLimit.MatchString(fmt.Sprint(err)) {
					t.Errorf("%d bytes: got %v, want an error that names the limit", size, err)
				}
			}
			for _, size := range []int{0, -1, math.MinInt} {
				wantError(t, alloc(size), syscall.EINVAL, "at least one byte")
			}
		})
	}
}

func TestOversizeDatagramIsRefusedAtOnce(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.UD})
	mtu := must(a.QP.Endpoint())(t).MTU
	wr := uverbs.SendWR{Op: uverbs.OpSend, Local: a.MR.Slice(0, int(mtu)+1), To: a.To(t, b)}
	wantError(t, errorOf(a.QP.PostSend(wr)), uverbs.ErrMessageSize, fmt.Sprint("limit is ", int(mtu)))
}
