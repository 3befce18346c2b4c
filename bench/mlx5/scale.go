//go:build linux && cgo

package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/uverbs"
)

// crowdCase is a number of QPs of the default configuration on one locked CQ.
type crowdCase struct {
	qps    int
	target float64
}

var crowdCases = []crowdCase{{qps: 1}, {qps: 1000}, {qps: 10000, target: 0.8}}

func (c crowdCase) name() string { return fmt.Sprintf("poll, QPs on one CQ: %d", c.qps) }

// crowd is one library's QPs on a CQ. Its members are numbered as they join.
type crowd interface {
	join(config uverbs.QPConfig) (*adapter, error)
	// write posts a write whose ID is the member's number.
	write(member int) bool
	// pollBurst reports false at a wrong count.
	pollBurst() (time.Duration, bool)
	// polled reports whether completion i of the burst is the success of the member's write.
	polled(i, member int) bool
	Idle() time.Duration
	Close()
}

type goverbsCrowd struct {
	*host
	qps []*uverbs.QP
	wcs [burst]uverbs.Completion
}

func (g *goverbsCrowd) join(config uverbs.QPConfig) (*adapter, error) {
	qp, err := g.connect(config)
	if err != nil {
		return nil, err
	}
	g.qps = append(g.qps, qp)
	return g.adapter(qp, write), nil
}

func (g *goverbsCrowd) write(member int) bool {
	return g.qps[member].Write(uint64(member), g.mr.Slice(0, messageSize), remote) == nil
}

func (g *goverbsCrowd) pollBurst() (time.Duration, bool) {
	cq := g.cq
	start := sidebyside.Now()
	for n := 0; n < burst; n += burstBatch {
		if found, err := cq.Poll(g.wcs[n:][:burstBatch]); err != nil || found != burstBatch {
			return 0, false
		}
	}
	return sidebyside.Now() - start, true
}

func (g *goverbsCrowd) polled(i, member int) bool {
	wc := &g.wcs[i]
	return wc.Status == uverbs.StatusSuccess && wc.ID == uint64(member) && wc.QP == g.qps[member].Number()
}

// crowdContender is a crowd with its adapters and its times so far.
type crowdContender struct {
	name string
	crowd
	adapters      []*adapter
	bursts, idles sidebyside.Samples
}

// pass posts writes on the members in one order, and completes and polls them in another.
func (c *crowdContender) pass(posting, completing []int) error {
	for _, member := range posting {
		if !c.write(member) {
			return errors.New("a request was refused")
		}
	}
	for members := range slices.Chunk(completing, burst) {
		for _, member := range members {
			if err := c.adapters[member].complete(); err != nil {
				return err
			}
		}
		polling, ok := c.pollBurst()
		for i, member := range members {
			ok = ok && c.polled(i, member)
		}
		if !ok {
			return errors.New("a poll gave the wrong count, ID, QP or status")
		}
		c.bursts, c.idles = append(c.bursts, polling), append(c.idles, c.Idle())
	}
	return nil
}

// crowds are goverbs and libmlx5, with QPs of the same shape.
type crowds [2]*crowdContender

func openCrowds(qps int) (crowds, error) {
	h, err := openHost(uverbs.CQConfig{})
	if err != nil {
		return crowds{}, err
	}
	l, err := openRig(benchCase{work: write, batch: burstBatch})
	if err != nil {
		h.Close()
		return crowds{}, err
	}
	ours := &goverbsCrowd{host: h}
	both := crowds{{name: "goverbs", crowd: ours}, {name: "libmlx5", crowd: &libmlx5Crowd{libmlx5: l}}}
	err = both[0].grow(qps, uverbs.QPConfig{})
	if err == nil {
		err = both[1].grow(qps, ours.qps[0].Config())
	}
	if err == nil {
		err = both[0].adapters[0].sameShape(both[1].adapters[0])
	}
	if err != nil {
		both.Close()
	}
	return both, err
}

func (c *crowdContender) grow(qps int, config uverbs.QPConfig) error {
	for range qps {
		a, err := c.join(config)
		if err != nil {
			return err
		}
		c.adapters = append(c.adapters, a)
	}
	return nil
}

func (both crowds) Close() {
	for _, c := range both {
		c.Close()
	}
}

// compareCrowds times Poll alone. Both libraries see the same orders, which are
// random, so that neither posting nor prefetching warms the cache.
func compareCrowds(c crowdCase, duration time.Duration) (sidebyside.Result, error) {
	both, err := openCrowds(c.qps)
	if err != nil {
		return sidebyside.Result{}, err
	}
	defer both.Close()
	// Each QP has a turn, and some have more, so that the bursts are whole.
	turns := make([]int, (c.qps+burst-1)/burst*burst)
	for i := range turns {
		turns[i] = i % c.qps
	}
	random := rand.New(rand.NewPCG(1, 1))
	for end, more := sidebyside.Now()+duration, true; more; more = sidebyside.Now() < end {
		posting := slices.Clone(turns)
		random.Shuffle(len(turns), func(i, j int) { turns[i], turns[j] = turns[j], turns[i] })
		for _, contender := range both {
			if err := contender.pass(posting, turns); err != nil {
				return sidebyside.Result{}, fmt.Errorf("%s: %w", contender.name, err)
			}
		}
	}
	// The cheapest bursts are those that happened to find their QPs in the cache.
	costOf := func(c *crowdContender) sidebyside.Cost {
		return sidebyside.Cost{Poll: (c.bursts.Median() - c.idles.Median()) / burst}
	}
	return sidebyside.Result{Name: c.name(), Target: c.target, Go: costOf(both[0]), C: costOf(both[1])}, nil
}
