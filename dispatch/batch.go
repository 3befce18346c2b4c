package dispatch

import (
	"context"
	"fmt"
)

// Batch is the requests of one [Queue.Submit]. It may be copied, and waited for any number of
// times, from any goroutines. The zero Batch has succeeded.
// One that nobody waits for ends all the same.
type Batch struct {
	record     *record
	generation uint64
}

// outcome needs the mutex of the record's sends.
func (b Batch) outcome() (ended bool, err error) {
	switch r := b.record; {
	case r.generation != b.generation:
		return true, nil // Only the record of a success is used again.
	case r.polled < r.posted:
		return false, nil
	default:
		return true, r.err
	}
}

func (b Batch) ended() bool {
	ended, _ := b.outcome()
	return ended
}

// Wait returns when all the requests have ended: nil, or a [RequestError] for the first that
// failed. If ctx ends before that, it returns a [PendingError], and the requests go on.
func (b Batch) Wait(ctx context.Context) error {
	if b.record == nil {
		return nil
	}
	s := b.record.sends
	s.mu.Lock()
	s.pollUntil(b.ended)
	ended, err := b.outcome()
	if !ended {
		s.await(ctx, b)
		ended, err = b.outcome()
	}
	s.mu.Unlock()
	if !ended {
		return &PendingError{Batch: b, Err: ctx.Err()}
	}
	return err
}

// Done returns a channel that is closed when all the requests have ended, and the
// device has let go of their memory. Wait then returns at once.
func (b Batch) Done() <-chan struct{} {
	if b.record != nil {
		s := b.record.sends
		s.mu.Lock()
		defer s.mu.Unlock()
		if !b.ended() {
			return s.done(b.record)
		}
	}
	done := make(chan struct{})
	close(done)
	return done
}

func (b Batch) String() string {
	if b.record != nil {
		s := b.record.sends
		s.mu.Lock()
		defer s.mu.Unlock()
		if r := b.record; !b.ended() {
			return fmt.Sprintf("batch with %d requests outstanding on %v", r.posted-r.polled, r.queue.qp)
		}
	}
	return "ended batch"
}
