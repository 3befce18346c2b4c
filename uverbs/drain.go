package uverbs

import (
	"context"
	"time"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// Drain waits until every send posted before the call has ended, unsignalled ones
// too, so that their memory can be reused or closed. Completions that it finds on
// the way stay in the CQ for Poll and Wait, in order.
//
// Drain does not say whether the sends succeeded; their completions and [QP.Err]
// do. If ctx ends first, it returns ctx.Err(), and the sends go on.
func (qp *QP) Drain(ctx context.Context) error { return qp.drain(ctx, "drain", 0) }

// WaitRoom waits until the send queue has room for a request. It is the answer to
// [ErrQueueFull] when the outstanding requests may all be [Unsignaled], so that
// [CQ.Wait] would have nothing to return. It treats completions as Drain does.
func (qp *QP) WaitRoom(ctx context.Context) error {
	return qp.drain(ctx, "wait for room on", qp.send.depth-1)
}

// drain waits until all but the newest spare of the sends posted so far have retired.
func (qp *QP) drain(ctx context.Context, op string, spare uint32) error {
	s, cq := &qp.send, qp.send.cq
	s.lock()
	goal := drainGoal{s.head - spare, s.resets}
	s.unlock()

	pool := &qp.res.dev.waiterPool
	w := pool.get()
	cq.waiters.add(w)
	defer pool.put(w)
	defer cq.waiters.remove(w)

	const firstDelay, longestDelay = 50 * time.Microsecond, 10 * time.Millisecond
	for delay := firstDelay; ; delay = min(2*delay, longestDelay) {
		if err := cq.arm(armedAny); err != nil {
			return err
		}
		progress, err := qp.drainStep(goal)
		if err != nil {
			return &Error{Op: op + " " + qp.res.name, Device: qp.res.dev.info.Name, Err: err}
		}
		var lookAgain <-chan time.Time
		switch progress {
		case drained:
			return nil
		case awaitingSilence:
			lookAgain = time.After(delay)
		case awaitingCompletion:
		}
		select {
		case <-w:
		case <-lookAgain:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// drainGoal is the number of the first request that a Drain does not wait for.
type drainGoal struct{ request, resets uint32 }

type drainProgress uint8

const (
	drained drainProgress = iota
	awaitingCompletion
	// awaitingSilence means that no completion will announce the end.
	awaitingSilence
)

func (qp *QP) drainStep(goal drainGoal) (drainProgress, error) {
	s, cq := &qp.send, qp.send.cq
	s.lock()
	defer s.unlock()
	cq.lock()
	defer cq.unlock()
	reached := func(request uint32) bool { return int32(request-goal.request) >= 0 }
	switch failure := cq.failure(); {
	case s.gate.Load()&gateClosed != 0:
		return 0, errClosed
	case failure != nil:
		return 0, failure.Err
	case s.resets != goal.resets, reached(s.tail):
		return drained, nil
	case s.gate.Load() != 0, cq.attention.Load()&cqResizing != 0:
		return awaitingCompletion, nil // The reset or resize will wake us.
	}

	// Asking before collecting means that completions of finished sends are found.
	finished := s.tail
	if !qp.res.dev.caps.Nop {
		finished = s.head - qp.provider.Unfinished()
	}
	cq.collect()
	switch {
	case reached(s.tail):
		return drained, nil
	case reached(s.head - s.silent):
		return awaitingCompletion, nil
	case qp.res.dev.caps.Nop:
		return awaitingCompletion, qp.postNop()
	case reached(finished):
		race.FromDevice()
		s.tail, s.silent = goal.request, s.head-goal.request
		s.settleRetired(StatusSuccess)
		return drained, nil
	}
	return awaitingSilence, nil
}

// postNop asks for a completion that covers the silent requests before it. A full
// queue awaits a completion already, after which there is room.
func (qp *QP) postNop() error {
	s := &qp.send
	if s.limit = s.tail + s.depth; s.head == s.limit {
		return nil
	}
	s.records[s.slot(s.head)] = record{next: s.head + 1, op: opNop, flags: Unsignaled}
	s.head, s.silent = s.head+1, 0
	race.ToDevice()
	return qp.provider.PostSend(nopRequest, true)
}

var nopRequest = []driver.SendWR{{Op: driver.OpNop}}
