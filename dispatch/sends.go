package dispatch

import (
	"context"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

// sends keeps track of the batches of a dispatcher's queues. Its methods expect mu
// to be held, unless they take it.
type sends struct {
	cq    *uverbs.CQ
	depth int

	mu      sync.Mutex
	room    room
	records []*record
	idle    []*record
	poller  poller
}

// record is the state of one batch after another.
type record struct {
	sends *sends
	slot  uint32
	// wake has room for the one signal that a sleep gets.
	wake chan struct{}

	generation uint64
	queue      *Queue
	// size is the room that the batch needs, and has is where it has it so far.
	size int
	has  holding
	// The batch has ended when polled reaches posted.
	posted, polled int
	// err is not nil for a failure, and is about the request at failedAt.
	err      error
	failedAt int

	// watched says that the poller is wanted for it, and asleep that a goroutine awaits wake.
	watched, asleep bool
	done            chan struct{}
	link
}

// requestID inverts the bits, so that the small IDs of stray requests match nothing.
func requestID(owner uint32, index int) uint64 { return ^(uint64(owner)<<32 | uint64(index)) }

func splitID(id uint64) (owner uint32, index int) { return uint32(^id >> 32), int(^id & (1<<31 - 1)) }

func (s *sends) init(cq *uverbs.CQ) {
	s.cq, s.depth, s.room.free = cq, cq.Depth(), cq.Depth()
	s.poller.init(cq.Config())
}

// begin returns a batch that has its room, and is about to be posted.
func (s *sends) begin(ctx context.Context, q *Queue, size int) (Batch, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if q.err != nil {
		return Batch{}, q.err
	}
	if len(s.idle) == 0 {
		s.records = append(s.records, nil)
		s.renew(uint32(len(s.records) - 1))
	}
	last := len(s.idle) - 1
	r := s.idle[last]
	s.idle = s.idle[:last]
	r.queue, r.size = q, size
	if err := s.takeRoom(ctx, r); err != nil {
		s.end(r)
		return Batch{}, err
	}
	r.posted = size
	q.posted.push(r)
	s.scheduleSweep()
	return Batch{r, r.generation}, nil
}

func (s *sends) renew(slot uint32) {
	r := &record{sends: s, slot: slot, wake: make(chan struct{}, 1)}
	s.records[slot], s.idle = r, append(s.idle, r)
}

// cutShort follows a post that stopped at a refusal.
func (s *sends) cutShort(b Batch, refusal *RequestError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.ended() {
		return // It was dropped.
	}
	r := b.record
	r.posted = refusal.Index
	r.fail(refusal)
	if r.polled == r.posted {
		s.end(r)
	}
}

func (r *record) fail(err *RequestError) {
	if r.err == nil || err.Index < r.failedAt {
		r.err, r.failedAt = err, err.Index
	}
}

// retire counts completions, which the caller has polled in its turn.
func (s *sends) retire(wcs []uverbs.Completion) {
	for i := range wcs {
		wc := &wcs[i]
		slot, index := splitID(wc.ID)
		if uint(slot) >= uint(len(s.records)) {
			continue
		}
		r := s.records[slot]
		if wc.Status != uverbs.StatusSuccess && r != nil && (r.err == nil || index < r.failedAt) {
			s.explain(r, index, *wc)
		}
		if r == nil || r.polled == r.posted {
			continue // It was dropped.
		}
		r.polled++
		if r.polled == r.posted {
			s.end(r)
		}
	}
}

// explain lets go of the mutex, since finding a cause may take system calls.
func (s *sends) explain(r *record, index int, wc uverbs.Completion) {
	s.mu.Unlock()
	wc.ID = uint64(index)
	err := &RequestError{Index: index, Err: s.cq.Explain(wc)}
	s.mu.Lock()
	if r.polled < r.posted {
		r.fail(err)
	}
}

// end gives back a batch's room, and tells whoever waits for it.
func (s *sends) end(r *record) {
	s.giveRoom(r)
	s.rouse(r)
	if r.done != nil {
		close(r.done)
	}
	r.queue, r.done = nil, nil
	switch {
	case r.err == nil:
		r.generation++
		r.posted, r.polled = 0, 0
		if !r.asleep {
			s.idle = append(s.idle, r)
		}
	case s.records[r.slot] == r:
		s.renew(r.slot) // The old record stays with the Batch, to tell its error.
	}
}

// await returns when the batch or ctx has ended.
func (s *sends) await(ctx context.Context, b Batch) {
	r := b.record
	if r.asleep {
		done := s.done(r)
		s.mu.Unlock()
		defer s.mu.Lock()
		select {
		case <-done:
		case <-ctx.Done():
		}
		return
	}
	s.sleep(ctx, r, nil)
	if r.generation != b.generation {
		s.idle = append(s.idle, r) // Its channel was ours until now.
	}
}

// sleep lets go of the mutex until r is roused, ctx ends or stopping is closed.
func (s *sends) sleep(ctx context.Context, r *record, stopping <-chan struct{}) {
	s.watch(r)
	r.asleep = true
	s.mu.Unlock()
	select {
	case <-r.wake:
	case <-ctx.Done():
	case <-stopping:
	}
	s.mu.Lock()
	r.asleep = false
	if len(r.wake) != 0 {
		<-r.wake
	}
}

func (s *sends) done(r *record) <-chan struct{} {
	s.watch(r)
	if r.done == nil {
		r.done = make(chan struct{})
	}
	return r.done
}

// watch has the CQ polled until r is roused.
func (s *sends) watch(r *record) {
	if !r.watched {
		r.watched = true
		s.poller.want(1)
	}
}

func (s *sends) rouse(r *record) {
	if r.watched {
		r.watched = false
		s.poller.want(-1)
	}
	if r.asleep {
		r.wake <- struct{}{}
	}
}

// beginStop refuses a queue's new batches, and has the CQ polled until endStop.
func (s *sends) beginStop(q *Queue, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q.err = cause
	close(q.stopping)
	s.poller.want(1)
}

func (s *sends) endStop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.poller.want(-1)
}

// awaitAll waits for the batches of a queue that is stopping.
func (s *sends) awaitAll(q *Queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for r := q.posted.first; r != nil; r = q.posted.first {
		s.await(context.Background(), Batch{r, r.generation})
	}
}

// dropAll ends the batches of a QP that was closed before they had completed.
func (s *sends) dropAll(q *Queue, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for r := q.posted.first; r != nil; r = q.posted.first {
		r.fail(&RequestError{Index: r.polled, Err: cause})
		r.posted = r.polled
		// A poller may still have a completion with this slot in hand, so it is never used again.
		s.records[r.slot] = nil
		s.end(r)
	}
}
