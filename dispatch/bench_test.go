//go:build linux && (amd64 || arm64)

package dispatch_test

import (
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/dispatch"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
	"github.com/goverbs/goverbs/uverbs"
)

// BenchmarkBatch compares Submit and Wait with PostSend and Poll, for batches of 16 writes on mlx5
// in plain memory. The adapter's work is not timed. Each CQ has one batch at a time, so that no
// wait finds its batch ended by an earlier one's poll. The figures are medians of alternating rounds.
func BenchmarkBatch(b *testing.B) {
	const size, lanes = 16, 16
	plain := plainmlx5.New()
	defer plain.Close()
	dev := must(uverbs.Open(plain.Name()))(b)
	b.Cleanup(func() { check(b, dev.Close()) })
	pd := must(dev.NewPD())(b)
	mr := must(pd.Alloc(8, uverbs.RemoteWrite))(b)
	wrs := slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWrite, Local: mr.All(), Remote: mr.Remote()}}, size)
	var adapters []*plainmlx5.QP
	newQP := func(send, recv *uverbs.CQ) *uverbs.QP {
		qp := must(pd.NewQP(uverbs.QPConfig{SendCQ: send, RecvCQ: recv}))(b)
		check(b, qp.Connect(must(qp.Endpoint())(b)))
		adapters = append(adapters, plain.QP(uint32(qp.Number())))
		return qp
	}
	var raw [lanes]*uverbs.QP
	var queues [lanes]*dispatch.Queue
	for i := range lanes {
		config := uverbs.CQConfig{Depth: 128}
		raw[i] = newQP(must(dev.NewCQ(config))(b), nil)
		d := must(dispatch.New(dev, config))(b)
		b.Cleanup(func() { check(b, d.Close()) })
		queues[i] = must(d.Attach(newQP(d.SendCQ(), d.RecvCQ())))(b)
	}
	round := func(post, finish func(lane int) error) (spent time.Duration) {
		for _, phase := range []func(int) error{post, finish} {
			start := time.Now()
			for lane := range lanes {
				if err := phase(lane); err != nil {
					b.Fatal(err)
				}
			}
			spent += time.Since(start)
			for _, qp := range adapters {
				for send, ok := qp.TakeSend(); ok; send, ok = qp.TakeSend() {
					if err := qp.CompleteSend(send, plainmlx5.Success); err != nil {
						b.Fatal(err)
					}
				}
			}
		}
		return spent
	}

	ctx := b.Context()
	var wcs [size]uverbs.Completion
	var batches [lanes]dispatch.Batch
	var plainTimes, dispatchedTimes []time.Duration
	for b.Loop() {
		plainTimes = append(plainTimes, round(
			func(i int) error { return errorOf(raw[i].PostSend(wrs...)) },
			func(i int) error {
				n, err := raw[i].SendCQ().Poll(wcs[:])
				for j := range wcs[:n] {
					if wcs[j].Status != uverbs.StatusSuccess {
						return wcs[j].Err()
					}
				}
				return err
			}))
		dispatchedTimes = append(dispatchedTimes, round(
			func(i int) (err error) { batches[i], err = queues[i].Submit(ctx, wrs...); return err },
			func(i int) error { return batches[i].Wait(ctx) }))
	}
	median := func(times []time.Duration) float64 {
		slices.Sort(times)
		return float64(times[len(times)/2]) / (size * lanes)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(plainTimes), "raw-ns/request")
	b.ReportMetric(median(dispatchedTimes), "dispatch-ns/request")
	b.ReportMetric(median(dispatchedTimes)/median(plainTimes), "ratio")
}
