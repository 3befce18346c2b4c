//go:build linux && cgo

package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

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

func (s samples) median() float64 {
	slices.Sort(s)
	return float64(s[len(s)/2])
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
type cost struct{ Post, Poll float64 }

func (c cost) total() float64 { return c.Post + c.Poll }

func (c *contender) cost() cost {
	if c == nil {
		return cost{}
	}
	return cost{(c.posts.low() - c.idles.low()) / depth, (c.polls.low() - c.idles.low()) / depth}
}

// row is a case with its contenders.
type row struct {
	benchCase
	contenders []*contender
	// These are among the contenders. With timestamps or DC there is no cgo or lazy.
	ours, cgo, lazy *contender
	waysToPost      []*contender
}

func (r *row) open() error {
	ours, adapter, err := openGoverbs(r.benchCase)
	if err != nil {
		return err
	}
	r.ours = &contender{name: "goverbs", library: ours, adapter: adapter}
	r.contenders = []*contender{r.ours}
	add := func(name string, wrap func(libmlx5) library) *contender {
		theirs, a, failure := openLibmlx5(r.benchCase, ours.qp.Config())
		if failure != nil {
			err = cmp.Or(err, failure)
			return nil
		}
		c := &contender{name: name, library: wrap(theirs), adapter: a}
		r.contenders = append(r.contenders, c)
		err = cmp.Or(err, adapter.sameShape(a))
		return c
	}
	// Only ibv_wr_* can name a DC target.
	if r.work == dcWrite {
		r.waysToPost = append(r.waysToPost, add("ibv_wr_*", func(l libmlx5) library { return libmlx5WR{l} }))
		return err
	}
	if !r.timestamps {
		r.cgo = add("cgo", func(l libmlx5) library { return shim{l} })
		r.lazy = add("ibv_start_poll", func(l libmlx5) library { return libmlx5Lazy{l} })
	}
	call := cmp.Or(map[work]string{recv: "ibv_post_recv", sharedRecv: "ibv_post_srq_recv"}[r.work], "ibv_post_send")
	r.waysToPost = append(r.waysToPost, add(call, func(l libmlx5) library { return l }))
	if !r.work.receives() {
		r.waysToPost = append(r.waysToPost, add("ibv_wr_*", func(l libmlx5) library { return libmlx5WR{l} }))
	}
	return err
}

func (r *row) close() {
	for _, c := range r.contenders {
		c.close()
	}
}

// result is what a case cost. C is libmlx5 with its cheaper way to post, API.
type result struct {
	Name             string
	Target           float64
	Go, Cgo, Lazy, C cost
	API              string
}

func (r result) ratio() float64 { return r.Go.total() / r.C.total() }

func (r *row) result() result {
	best := slices.MinFunc(r.waysToPost, func(a, b *contender) int { return cmp.Compare(a.cost().total(), b.cost().total()) })
	return result{Name: r.name, Target: r.target, Go: r.ours.cost(), Cgo: r.cgo.cost(), Lazy: r.lazy.cost(), C: best.cost(), API: best.name}
}

// roundsPerTrial is enough to warm the caches, and short of a time slice.
const roundsPerTrial = 16

// compare gives every contender of every case a trial in turn, until the time is
// up, so that a busy spell of the machine falls on all alike.
func compare(cases []benchCase, duration time.Duration) ([]result, error) {
	rows := make([]row, len(cases))
	defer func() {
		for _, r := range rows {
			r.close()
		}
	}()
	for i, c := range cases {
		rows[i].benchCase = c
		if err := rows[i].open(); err != nil {
			return nil, fmt.Errorf("%s: %w", c.name, err)
		}
	}
	for end, more := now()+duration, len(rows) > 0; more; more = now() < end {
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
				return fmt.Errorf("%s: %s: %w", r.name, c.name, err)
			}
		}
	}
	return nil
}
