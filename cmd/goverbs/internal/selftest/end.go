package selftest

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// pollersPerCQ goroutines compete for each CQ's completions.
const pollersPerCQ = 2

// end is one of the test's two ends. They do the same work.
type end struct {
	dev    *adapter.Adapter
	client bool

	plan    plan
	peer    *machine
	source  uverbs.GIDEntry
	atomics bool
	cqs     []*uverbs.CQ
	lanes   []*lane
	byQP    map[uverbs.QPN]*lane

	start             time.Time
	elapsed           time.Duration
	operations, bytes atomic.Int64
}

func (e *end) run(ctx context.Context, c *peer.Channel, p plan, timeout time.Duration) error {
	cores, err := e.agree(ctx, c, p)
	if err != nil {
		return err
	}
	if err := e.connect(ctx, c, cores, timeout); err != nil {
		return err
	}
	if err := e.stress(ctx, timeout); err != nil {
		return err
	}
	// Neither end passes, or closes its QPs, until the other has finished.
	_, err = peer.Swap(ctx, c, "passed")
	return err
}

// agree settles the work, and returns our number of cores.
func (e *end) agree(ctx context.Context, c *peer.Channel, p plan) (cores int, err error) {
	type hello struct {
		Machine machine
		Plan    plan
	}
	ours := describe(e.dev)
	theirs, err := peer.Swap(ctx, c, hello{ours, p})
	if err != nil {
		return 0, err
	}
	if !e.client {
		p = theirs.Plan
	}
	if err := p.check(); err != nil {
		return 0, err
	}
	p.QPs = cmp.Or(p.QPs, max(minQPs, 2*min(max(ours.Cores, theirs.Machine.Cores), maxQPs/2)))
	e.plan, e.peer, e.atomics = p, new(theirs.Machine.printable()), ours.Atomics && theirs.Machine.Atomics
	e.source, err = e.dev.AgreeOnSource(ctx, c, e.client)
	return ours.Cores, err
}

func (e *end) connect(ctx context.Context, c *peer.Channel, cores int, timeout time.Duration) error {
	const fewestCQs = 2
	cqs := min(e.plan.QPs, max(fewestCQs, cores/pollersPerCQ))
	for range cqs {
		// Queues are dealt to CQs singly or in pairs, so one may get two above the average.
		cq, err := e.dev.NewCQ(uverbs.CQConfig{Depth: (e.plan.QPs/cqs + 2) * (sendDepth + recvDepth)})
		if err != nil {
			return err
		}
		e.cqs = append(e.cqs, cq)
	}
	var links []*adapter.Link
	e.byQP = map[uverbs.QPN]*lane{}
	for i := range e.plan.QPs {
		l, err := newLane(e, i)
		if err != nil {
			return err
		}
		e.lanes, e.byQP[l.qp.Number()] = append(e.lanes, l), l
		links = append(links, adapter.LinkOf(l.qp))
		links[i].Offered = l.mr.Remote()
	}
	// Patient, since every core is busy, and with Soft-RoCE those are the adapter too.
	options := uverbs.ConnectOptions{AckTimeout: time.Second / 2}
	if e.plan.Lossless {
		options = uverbs.ConnectOptions{AckTimeout: min(timeout/4, time.Minute), Retries: uverbs.NoRetries}
	}
	err := adapter.Connect(ctx, c, links, options)
	for i, link := range links {
		e.lanes[i].remote = link.Remote
	}
	return err
}

// stress runs every lane to its end, or until one fails.
func (e *end) stress(ctx context.Context, timeout time.Duration) error {
	ctx, stop := peer.Watch(ctx, timeout, &e.operations)
	defer stop()
	ctx, fail := context.WithCancelCause(ctx)
	var pollers, lanes sync.WaitGroup
	defer pollers.Wait()
	defer fail(nil)

	e.start = time.Now()
	for _, cq := range e.cqs {
		for range pollersPerCQ {
			pollers.Go(func() { fail(e.dispatch(ctx, cq)) })
		}
	}
	for _, l := range e.lanes {
		lanes.Go(func() {
			if err := l.run(ctx); err != nil {
				fail(fmt.Errorf("QP %d of %d, round %d: %w", l.index+1, len(e.lanes), l.round+1, err))
			}
		})
	}
	lanes.Wait()
	e.elapsed = time.Since(e.start)
	return context.Cause(ctx)
}

// dispatch hands a CQ's completions to their lanes, until something fails.
func (e *end) dispatch(ctx context.Context, cq *uverbs.CQ) error {
	var wcs [8]uverbs.Completion
	for {
		n, err := cq.Wait(ctx, wcs[:])
		if err != nil {
			return err
		}
		for _, wc := range wcs[:n] {
			l := e.byQP[wc.QP]
			if l == nil {
				return fmt.Errorf("a completion for a QP that is not ours: %+v", wc)
			}
			select {
			case l.completions <- wc:
			default:
				return fmt.Errorf("QP %d has more completions than requests: %+v", l.index+1, wc)
			}
		}
	}
}

// over reports whether this end has had enough after so many rounds.
func (e *end) over(rounds uint64) bool {
	if e.plan.Rounds > 0 {
		return rounds >= uint64(e.plan.Rounds)
	}
	return time.Since(e.start) >= e.plan.Duration
}
