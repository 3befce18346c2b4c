package perf

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// rally is one end of a latency test at one size, with one request in flight at most.
type rally struct {
	*bench
	wr                     uverbs.SendWR
	posted, sent, received int
	// In write_lat, each message ends with a word that differs from the one before.
	// The word's arrival stops the clock, and says nothing of the other bytes.
	ours, theirs *atomic.Uint64
	base         uint64
}

func (b *bench) newRally(size int) (r *rally, err error) {
	r = &rally{bench: b}
	r.ours, err = b.out.Word(b.out.Len() - wordSize)
	if err != nil {
		return nil, err
	}
	r.theirs, err = b.in.Word(b.in.Len() - wordSize)
	if err != nil {
		return nil, err
	}
	if b.Test == "write_lat" {
		r.base = r.ours.Load()
	}
	return r, r.resize(size)
}

func (r *rally) resize(size int) (err error) {
	r.wr, err = r.request(size)
	return err
}

// hit posts a request, and waits for its completion.
func (r *rally) hit(ctx context.Context) error {
	r.posted++
	if r.wr.Op == uverbs.OpWrite {
		r.ours.Store(r.base + uint64(r.posted))
	}
	_, err := r.links[0].QP.PostSend(r.wr)
	for err == nil && r.sent < r.posted {
		err = r.collect(ctx)
	}
	return err
}

func (r *rally) collect(ctx context.Context) error {
	wcs, err := r.await(ctx)
	for _, wc := range wcs {
		if wc.Op != uverbs.OpRecv {
			r.sent++
			continue
		}
		r.received++
		if err := r.postRecv(wc.ID); err != nil {
			return err
		}
	}
	return err
}

// expect waits for the peer's nth message.
func (r *rally) expect(ctx context.Context, n int) (err error) {
	for r.wr.Op == uverbs.OpWrite && r.theirs.Load() != r.base+uint64(n) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	for r.wr.Op == uverbs.OpSend && err == nil && r.received < n {
		err = r.collect(ctx)
	}
	return err
}

// latency times round trips. As in perftest, a send or a write counts as half of one.
func (b *bench) latency(ctx context.Context, size int) (result, error) {
	r, err := b.newRally(size)
	if err != nil {
		return result{}, err
	}
	perSample := time.Microsecond
	if r.wr.Op == uverbs.OpSend || r.wr.Op == uverbs.OpWrite {
		perSample *= 2
	}
	micros := make([]float64, warmUp+b.Iters)
	start, last := time.Now(), time.Duration(0)
	for i := range micros {
		if err := r.hit(ctx); err != nil {
			return result{}, err
		}
		if err := r.expect(ctx, r.posted); err != nil {
			return result{}, err
		}
		now := time.Since(start)
		micros[i], last = float64(now-last)/float64(perSample), now
		b.completed.Add(1)
	}
	return result{Bytes: size, Iterations: int64(b.Iters), Latency: summarize(micros[warmUp:])}, nil
}

// echo answers each of the peer's messages with one of the same size.
func (b *bench) echo(ctx context.Context) error {
	r, err := b.newRally(b.Size)
	if err != nil {
		return err
	}
	for _, size := range b.sizes() {
		if err := r.resize(size); err != nil {
			return err
		}
		for range warmUp + b.Iters {
			if err := r.expect(ctx, r.posted+1); err != nil {
				return err
			}
			if err := r.hit(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}
