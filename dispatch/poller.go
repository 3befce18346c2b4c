package dispatch

import (
	"context"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// poller gives one goroutine at a time its turn at the send CQ. A waiter polls for
// itself if it can, which spares a quick request two switches of goroutine. The
// dispatcher's own goroutine takes over while anybody sleeps.
type poller struct {
	taken bool
	// demand counts the reasons to go on polling.
	demand int
	// turn passes the turn to the dispatcher's goroutine.
	turn chan struct{}
	// tries is how often a waiter polls before it sleeps.
	tries int
	// sweeper sees to batches that nobody waits for. sweeping says that it is set,
	// and polled that a waiter has polled since.
	sweeper          *time.Timer
	sweeping, polled bool
	// wcs belongs to whoever has the turn.
	wcs [pollSize]uverbs.Completion
}

func (p *poller) init(config uverbs.CQConfig) {
	// About as long as a round trip takes on an adapter.
	const tries = 256
	p.turn, p.tries = make(chan struct{}, 1), tries
	if config.Spin < 0 {
		p.tries = 1
	}
}

func (p *poller) want(change int) {
	p.demand += change
	if p.demand > 0 {
		p.handOver()
	}
}

func (p *poller) handOver() {
	if !p.taken {
		p.taken = true
		p.turn <- struct{}{}
	}
}

// sweepDelay is long enough for most batches to get a waiter, who polls more cheaply.
const sweepDelay = 10 * time.Millisecond

// scheduleSweep has the CQ polled soon if anything is outstanding, even if nobody waits.
func (s *sends) scheduleSweep() {
	p := &s.poller
	if p.sweeping || s.room.free == s.depth {
		return
	}
	p.sweeping, p.polled = true, false
	if p.sweeper == nil {
		p.sweeper = time.AfterFunc(sweepDelay, s.sweep)
	}
	p.sweeper.Reset(sweepDelay)
}

func (s *sends) sweep() {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &s.poller
	p.sweeping = false
	if p.polled {
		s.scheduleSweep()
	} else if s.room.free != s.depth {
		p.handOver()
	}
}

// pollUntil polls for a short while, unless another goroutine does so.
func (s *sends) pollUntil(ready func() bool) {
	p := &s.poller
	if p.taken {
		return
	}
	p.taken = true
	for tries := p.tries; tries > 0 && !ready(); {
		p.polled = true
		s.mu.Unlock()
		n := 0
		for ; n == 0 && tries > 0; tries-- {
			n, _ = s.cq.Poll(p.wcs[:]) // An error stays, for serve to meet.
		}
		s.mu.Lock()
		s.retire(p.wcs[:n])
	}
	p.taken = false
	p.want(0)
	s.scheduleSweep()
}

// serve polls whenever it has the turn, until the CQ fails or closing is closed.
func (s *sends) serve(closing <-chan struct{}) error {
	p := &s.poller
	for {
		select {
		case <-p.turn:
		case <-closing:
			return errClosed
		}
		for wanted := true; wanted; {
			n, err := s.cq.Wait(context.Background(), p.wcs[:])
			if err != nil {
				return err
			}
			s.mu.Lock()
			s.retire(p.wcs[:n])
			wanted = p.demand > 0
			p.taken = wanted
			s.scheduleSweep()
			s.mu.Unlock()
		}
	}
}
