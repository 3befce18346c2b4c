package perf

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// stream counts one QP's requests.
type stream struct {
	goal, posted, completed int64
	// unsignaled is how many were posted since the last that asked for a completion.
	unsignaled uint32
}

// A signalled request's ID holds its QP's index above the number of requests that it covers.
const indexShift = 32

// fill posts requests until the QP is full or its stream is over.
func (b *bench) fill(index int, s *stream, wrs []uverbs.SendWR) error {
	for {
		n := min(int64(len(wrs)), s.goal-s.posted, int64(b.TxDepth)-(s.posted-s.completed))
		if n == 0 {
			return nil
		}
		for i := range wrs[:n] {
			b.links[index].Direct(&wrs[i])
			s.posted++
			s.unsignaled++
			wrs[i].ID, wrs[i].Flags = uint64(index)<<indexShift|uint64(s.unsignaled), uverbs.Unsignaled
			if int(s.unsignaled) == min(b.CQMod, b.TxDepth) || s.posted == s.goal {
				wrs[i].Flags, s.unsignaled = 0, 0
			}
		}
		if _, err := b.links[index].QP.PostSend(wrs[:n]...); err != nil {
			return err
		}
	}
}

// bandwidth keeps every QP full until each has done its share, or the time is up.
func (b *bench) bandwidth(ctx context.Context, size int) (result, error) {
	wr, err := b.request(size)
	if err != nil {
		return result{}, err
	}
	wrs := slices.Repeat([]uverbs.SendWR{wr}, b.PostList)
	first := stream{goal: int64(b.Iters)}
	if b.Duration > 0 {
		first.goal = math.MaxInt64
	}
	streams := slices.Repeat([]stream{first}, b.QPs)

	var m meter
	start := time.Now()
	for i := range streams {
		if err := b.fill(i, &streams[i], wrs); err != nil {
			return result{}, err
		}
	}
	for running := len(streams); running > 0; {
		wcs, err := b.await(ctx)
		if err != nil {
			return result{}, err
		}
		elapsed, operations := time.Since(start), int64(0)
		for _, wc := range wcs {
			if wc.Op == uverbs.OpRecv {
				if err := b.postRecv(wc.ID); err != nil {
					return result{}, err
				}
				continue
			}
			index, covered := int(wc.ID>>indexShift), int64(uint32(wc.ID))
			s := &streams[index]
			s.completed += covered
			operations += covered
			if b.Duration > 0 && elapsed >= b.Duration {
				s.goal = min(s.goal, s.posted+1) // One more, which is signalled.
			}
			if s.completed == s.goal {
				running--
			} else if err := b.fill(index, s, wrs); err != nil {
				return result{}, err
			}
		}
		m.add(operations, elapsed)
		b.completed.Add(operations)
	}
	return result{Bytes: size, Iterations: m.total, Bandwidth: m.bandwidth(size)}, nil
}

// absorb replaces receives until ctx ends.
func (b *bench) absorb(ctx context.Context) error {
	for {
		wcs, err := b.await(ctx)
		if err != nil {
			return err
		}
		for _, wc := range wcs {
			if err := b.postRecv(wc.ID); err != nil {
				return err
			}
		}
	}
}
