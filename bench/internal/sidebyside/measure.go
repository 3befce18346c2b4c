//go:build linux && cgo

package sidebyside

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

// Depth is the number of requests in a round.
const Depth = 256

// Library is one way to do the work of a case. Each reads the clock itself, so
// that C does not pay for being called from Go.
type Library interface {
	// Number gives the batch consecutive IDs.
	Number(firstID uint64)
	// Post fills the queue. It reports false if a request was refused.
	Post() (time.Duration, bool)
	// Poll empties the CQ. It reports false at a wrong count or completion.
	Poll() (time.Duration, bool)
	// Idle is the cost of reading the clock.
	Idle() time.Duration
	Close()
}

// Adapter plays the device for a library. It must not allocate.
type Adapter interface {
	// CompleteRound checks and completes the requests of a round.
	CompleteRound() error
	// Settled checks that nothing more was posted, and that everything was polled.
	Settled() error
}

// Samples are the times of equal pieces of work.
type Samples []time.Duration

// Low returns the fifth percentile, in nanoseconds. Other programs only ever add time.
func (s Samples) Low() float64 {
	slices.Sort(s)
	return float64(s[len(s)/20])
}

// Median returns the median, in nanoseconds.
func (s Samples) Median() float64 {
	slices.Sort(s)
	return float64(s[len(s)/2])
}

// Contender is a library with its adapter and its times so far.
type Contender struct {
	Name string
	Library
	Adapter             Adapter
	rounds              uint64
	posts, polls, idles Samples
}

// round posts, completes and polls a full queue.
func (c *Contender) round() (posting, polling time.Duration, err error) {
	// An ID that is left from an earlier round will not pass.
	c.rounds++
	c.Number(c.rounds * Depth)
	posting, ok := c.Post()
	if !ok {
		return 0, 0, errors.New("a request was refused")
	}
	if err := c.Adapter.CompleteRound(); err != nil {
		return 0, 0, err
	}
	polling, ok = c.Poll()
	if !ok {
		return 0, 0, errors.New("a poll gave the wrong count or completion")
	}
	return posting, polling, c.Adapter.Settled()
}

// roundsPerTrial is enough to warm the caches, and short of a time slice.
const roundsPerTrial = 16

func (c *Contender) trial() error {
	for range roundsPerTrial {
		posting, polling, err := c.round()
		if err != nil {
			return err
		}
		c.posts, c.polls, c.idles = append(c.posts, posting), append(c.polls, polling), append(c.idles, c.Idle())
	}
	return nil
}

// allocations returns how many a round makes.
func (c *Contender) allocations() (count int, err error) {
	count = int(testing.AllocsPerRun(roundsPerTrial, func() {
		if err == nil {
			_, _, err = c.round()
		}
	}))
	return count, err
}

// Cost is in nanoseconds for each request.
type Cost struct{ Post, Poll float64 }

// Total is that of post and poll together.
func (c Cost) Total() float64 { return c.Post + c.Poll }

// Cost returns that of the trials so far.
func (c *Contender) Cost() Cost {
	return Cost{(c.posts.Low() - c.idles.Low()) / Depth, (c.polls.Low() - c.idles.Low()) / Depth}
}

// Row is a case with its contenders.
type Row struct {
	Name string
	// Target is the most that post and poll should cost, as a share of C's, or zero.
	Target float64
	// Contenders has goverbs first.
	Contenders []*Contender
	// Judge returns the cost that counts for C, and the row's cells under [Benchmark.Notes].
	Judge func() (Cost, string)
}

// Close closes the contenders.
func (r *Row) Close() {
	for _, c := range r.Contenders {
		c.Close()
	}
}

// Result is what a case cost.
type Result struct {
	Name   string
	Target float64
	Go, C  Cost
	// Allocations are Go's in a round. They and Notes are absent from a case that is not a [Row].
	Allocations int
	Notes       string
}

func (r Result) ratio() float64 { return r.Go.Total() / r.C.Total() }

// Compare opens a row for each case, and gives every contender of every row a trial in
// turn until the time is up, so that a busy spell of the machine falls on all alike.
// It leaves out a case for which open finds that C has no way, and says [errors.ErrUnsupported].
func Compare[Case any](cases []Case, open func(Case) (Row, error), duration time.Duration) ([]Result, error) {
	var rows []Row
	for _, c := range cases {
		r, err := open(c)
		defer r.Close() //nolint:staticcheck // A row that failed may have opened some contenders.
		if err == nil {
			rows = append(rows, r)
		} else if err != errors.ErrUnsupported { //nolint:errorlint // A failed call's EOPNOTSUPP would match too.
			return nil, fmt.Errorf("%s: %w", r.Name, err)
		}
	}
	for end, more := Now()+duration, len(rows) > 0; more; more = Now() < end {
		for _, r := range rows {
			for _, c := range r.Contenders {
				if err := c.trial(); err != nil {
					return nil, fmt.Errorf("%s: %s: %w", r.Name, c.Name, err)
				}
			}
		}
	}
	var results []Result
	for _, r := range rows {
		ours := r.Contenders[0]
		allocations, err := ours.allocations()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.Name, err)
		}
		theirs, notes := r.Judge()
		results = append(results, Result{r.Name, r.Target, ours.Cost(), theirs, allocations, notes})
	}
	return results, nil
}
