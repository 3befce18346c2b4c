//go:build linux && cgo

package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

type work int

func (w work) String() string {
	return [...]string{write: "WRITE", inlineWrite: "inline WRITE", recv: "RECV"}[w]
}

type benchCase struct {
	singleOwner bool
	batch       int
	work        work
	// literals has Go write each send anew as it posts, as ibv_wr_* must.
	literals bool
}

func allCases() (cases []benchCase) {
	for _, singleOwner := range []bool{true, false} {
		for _, batch := range []int{1, 16} {
			for _, w := range []work{write, inlineWrite, recv} {
				cases = append(cases, benchCase{singleOwner: singleOwner, batch: batch, work: w})
			}
		}
	}
	return cases
}

func (c benchCase) String() string {
	mode := "locked"
	if c.singleOwner {
		mode = "single owner"
	}
	return fmt.Sprintf("%s, batch %d, %v", mode, c.batch, c.work)
}

// target is the most that post and poll should cost, as a share of libmlx5's.
func (c benchCase) target() float64 {
	if !c.singleOwner && c.batch == 1 {
		return 1
	}
	return 0.65
}

// library is one way to do the work of a case. Each reads the clock itself, so
// that C does not pay for being called from Go.
type library interface {
	// number gives the batch consecutive IDs.
	number(firstID uint64)
	// post fills the queue. It reports false if a request was refused.
	post() (time.Duration, bool)
	// poll empties the CQ. It reports false at a wrong count, ID or status.
	poll() (time.Duration, bool)
	// idle is the cost of reading the clock.
	idle() time.Duration
	close()
}

var epoch = time.Now()

// now reads only the monotonic clock, as the C side does.
func now() time.Duration { return time.Since(epoch) }

func timeNothing() time.Duration {
	start := now()
	return now() - start
}

// samples are the times of equal pieces of work.
type samples []time.Duration

// low returns the fifth percentile, in nanoseconds. Other programs only ever add time.
func (s samples) low() float64 {
	slices.Sort(s)
	return float64(s[len(s)/20])
}

// contender is a library with its adapter and its times so far.
type contender struct {
	name string
	library
	adapter             *adapter
	posts, polls, idles samples
}

// round posts, completes and polls a full queue.
func (c *contender) round() error {
	// An ID that is left from an earlier round will not pass.
	c.number(uint64(len(c.posts)+1) * depth)
	posting, ok := c.post()
	if !ok {
		return errors.New("a request was refused")
	}
	for range depth {
		if err := c.adapter.complete(); err != nil {
			return err
		}
	}
	polling, ok := c.poll()
	if !ok {
		return errors.New("a poll gave the wrong count, ID or status")
	}
	c.posts, c.polls, c.idles = append(c.posts, posting), append(c.polls, polling), append(c.idles, c.idle())
	return c.adapter.settled()
}

// cost is in nanoseconds for each request.
type cost struct{ post, poll float64 }

func (c cost) total() float64 { return c.post + c.poll }

func (c *contender) cost() cost {
	return cost{(c.posts.low() - c.idles.low()) / depth, (c.polls.low() - c.idles.low()) / depth}
}

// row is a case with its contenders: goverbs, the cgo shim, the lazy poll, then
// C's ways to post.
type row struct {
	benchCase
	contenders []*contender
}

func (r *row) open() error {
	ours, adapter, err := openGoverbs(r.benchCase)
	if err != nil {
		return err
	}
	r.contenders = []*contender{{name: "goverbs", library: ours, adapter: adapter}}
	add := func(name string, wrap func(libmlx5) library) error {
		theirs, a, err := openLibmlx5(r.benchCase)
		if err != nil {
			return err
		}
		r.contenders = append(r.contenders, &contender{name: name, library: wrap(theirs), adapter: a})
		if a.shape() != adapter.shape() {
			return fmt.Errorf("the rings differ: ours are %v, and libmlx5's %v", adapter.shape(), a.shape())
		}
		return nil
	}
	plain := func(l libmlx5) library { return l }
	if err := errors.Join(
		add("cgo", func(l libmlx5) library { return shim{l} }),
		add("ibv_start_poll", func(l libmlx5) library { return libmlx5Lazy{l} }),
	); err != nil {
		return err
	}
	if r.work == recv {
		return add("ibv_post_recv", plain)
	}
	return errors.Join(add("ibv_post_send", plain), add("ibv_wr_*", func(l libmlx5) library { return libmlx5WR{l} }))
}

// result is what a case cost. C is libmlx5 with its cheaper way to post, and ibv_poll_cq.
type result struct {
	benchCase
	goverbs, cgo, lazy, c cost
	api                   string
}

func (r *row) result() result {
	best := slices.MinFunc(r.contenders[3:], func(a, b *contender) int { return cmp.Compare(a.cost().total(), b.cost().total()) })
	return result{r.benchCase, r.contenders[0].cost(), r.contenders[1].cost(), r.contenders[2].cost(), best.cost(), best.name}
}

// roundsPerTrial is enough to warm the caches, and short of a time slice.
const roundsPerTrial = 16

// compare gives every contender of every case a trial in turn, until the time is
// up, so that a busy spell of the machine falls on all alike.
func compare(cases []benchCase, duration time.Duration) ([]result, error) {
	rows := make([]row, len(cases))
	defer func() {
		for _, r := range rows {
			for _, c := range r.contenders {
				c.close()
			}
		}
	}()
	for i, c := range cases {
		rows[i].benchCase = c
		if err := rows[i].open(); err != nil {
			return nil, fmt.Errorf("%v: %w", c, err)
		}
	}
	for end, more := now()+duration, true; more; more = now() < end {
		for _, r := range rows {
			if err := r.trial(); err != nil {
				return nil, err
			}
		}
	}
	results := make([]result, len(rows))
	for i := range rows {
		results[i] = rows[i].result()
	}
	return results, nil
}

func (r *row) trial() error {
	for _, c := range r.contenders {
		for range roundsPerTrial {
			if err := c.round(); err != nil {
				return fmt.Errorf("%v: %s: %w", r.benchCase, c.name, err)
			}
		}
	}
	return nil
}
