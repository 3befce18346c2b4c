package dispatch_test

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/dispatch"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

var seeds = flag.Uint64("seeds", 2, "how many seeds the random test runs")

const walkers, stepsEach, walkDepth = 6, 120, 5

// A seed fixes what each goroutine chooses, though not how they interleave. Each request is a
// numbered message, so the peer is a witness of what became of it. So is the QP's own count.
func TestRandomEndings(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			dev := rdmatest.Open(t)
			w := &world{
				t: t, ctx: rdmatest.Context(t), near: newHost(t, dev, uverbs.CQConfig{Depth: 7}), far: newHost(t, dev, uverbs.CQConfig{}),
				arrived: map[uint64]int{}, tally: map[string]int{},
			}
			for i := range w.links {
				w.renew(i)
			}
			var all sync.WaitGroup
			for n := range uint64(walkers) {
				all.Go(func() {
					random := rand.New(rand.NewPCG(seed, n))
					for range stepsEach {
						w.step(random)
					}
				})
			}
			all.Wait()
			check(t, errors.Join(w.near.Close(), w.far.Close()))
			w.audit()
		})
	}
}

type world struct {
	t         *testing.T
	ctx       context.Context
	near, far *host
	links     [3]atomic.Pointer[link]
	numbers   atomic.Uint64

	mu      sync.Mutex
	all     []*link
	batches []submission
	arrived map[uint64]int
	tally   map[string]int
}

type link struct {
	near, far *dispatch.Queue
	// dropped says that the QP was closed behind the queue's back.
	dropped atomic.Bool
}

// submission is a batch, and the outcome that its first wait gave.
type submission struct {
	dispatch.Batch
	link   *link
	first  uint64
	size   int
	waited bool
	err    error
}

func (w *world) renew(i int) {
	w.mu.Lock()
	l := &link{near: must(w.near.attach(uverbs.QPConfig{SendDepth: walkDepth}))(w.t), far: must(w.far.attach(uverbs.QPConfig{}))(w.t)}
	buffers := w.far.mr.Split(8)[4*len(w.all):][:4]
	w.all = append(w.all, l)
	w.mu.Unlock()
	check(w.t, l.far.Receive(buffers, func(m dispatch.Message) error {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.arrived[binary.BigEndian.Uint64(m.Data)]++
		return nil
	}))
	rdmatest.Connect(w.t, l.near.QP(), l.far.QP(), uverbs.ConnectOptions{AckTimeout: time.Minute, RNRTimer: time.Millisecond})
	if old := w.links[i].Swap(l); old != nil {
		check(w.t, errors.Join(old.near.Close(), old.far.Close()))
	}
}

func (w *world) step(random *rand.Rand) {
	i := random.IntN(len(w.links))
	l := w.links[i].Load()
	switch random.IntN(50) {
	case 0:
		_ = l.near.QP().Fail(errors.New("chance")) // It may be closed by now.
		w.submit(random, l)
		w.renew(i)
	case 1:
		l.dropped.Store(true)
		check(w.t, l.near.QP().Close())
		w.renew(i)
	case 2, 3:
		w.renew(i)
	default:
		w.submit(random, l)
	}
}

func (w *world) submit(random *rand.Rand, l *link) {
	s := submission{link: l, size: 1 + random.IntN(walkDepth)}
	s.first = w.numbers.Add(uint64(s.size)) - uint64(s.size)
	wrs := make([]uverbs.SendWR, s.size)
	for i := range wrs {
		wrs[i] = uverbs.SendWR{Op: uverbs.OpSend, Inline: binary.BigEndian.AppendUint64(nil, s.first+uint64(i))}
	}
	if random.IntN(20) == 0 {
		wrs[random.IntN(s.size)].Op = 0
	}
	// The context ends before, during or after the wait for room, or never.
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	patience := random.IntN(4)
	if patience == 0 {
		defer time.AfterFunc(time.Duration(random.IntN(300))*time.Microsecond, cancel).Stop()
	}
	s.Batch, s.err = l.near.Submit(ctx, wrs...)
	if patience == 1 {
		cancel()
	}
	outcome := "not posted"
	if s.err != nil {
		s.size = 0
	} else if outcome = "not awaited"; random.IntN(8) != 0 {
		s.err = s.Wait(ctx)
		_, pending := errors.AsType[*dispatch.PendingError](s.err)
		s.waited = !pending
		switch {
		case pending:
			outcome = "pending"
		case s.err != nil:
			outcome = "failure"
		default:
			outcome = "success"
		}
	}
	if errors.Is(s.err, context.DeadlineExceeded) {
		w.t.Errorf("a batch is lost: %v", s.err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.batches = append(w.batches, s)
	w.tally[outcome]++
}

func (w *world) audit() {
	t := w.t
	ended, cancel := context.WithCancel(w.ctx)
	cancel()
	succeeded, mayArrive := map[*link]uint64{}, map[uint64]bool{}
	for _, s := range w.batches {
		err, good := s.Wait(ended), s.size
		if failure, ok := errors.AsType[*dispatch.RequestError](err); ok {
			good = failure.Index
		} else if err != nil {
			t.Fatalf("a batch outlived Close: %v", err)
		}
		if s.waited && !errors.Is(err, s.err) {
			t.Errorf("a batch ended with %v, and again with %v", s.err, err)
		}
		if errors.Is(err, os.ErrClosed) {
			w.tally["closed"]++
		}
		for i := range s.size {
			number := s.first + uint64(i)
			mayArrive[number] = true
			if i < good && w.arrived[number] == 0 {
				t.Errorf("message %d succeeded, but never arrived", number)
			}
		}
		succeeded[s.link] += uint64(good)
	}
	for number, times := range w.arrived {
		if times != 1 || !mayArrive[number] {
			t.Errorf("message %d arrived %d times; posted: %t", number, times, mayArrive[number])
		}
	}
	for _, l := range w.all {
		// A QP that was closed first may have polled successes that its batches never heard of.
		if stats := l.near.QP().Stats().Send; stats.Outstanding != 0 || stats.Bytes < 8*succeeded[l] || stats.Bytes > 8*succeeded[l] && !l.dropped.Load() {
			t.Errorf("%d requests succeeded, but the QP has %+v", succeeded[l], stats)
		}
	}
	for _, outcome := range []string{"success", "failure", "pending", "not posted", "not awaited", "closed"} {
		if w.tally[outcome] == 0 {
			t.Errorf("no batch was %s", outcome)
		}
	}
	t.Log(w.tally)
}
