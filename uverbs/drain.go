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
	if qp.send.depth == 0 {
		return qp.res.dev.fail("wait for room on "+qp.res.name, qp.send.explain(refusedAbsent))
	}
	return qp.drain(ctx, "wait for room on", qp.send.depth-1)
}

// drain waits until no more than spare of the sends posted so far are outstanding.
func (qp *QP) drain(ctx context.Context, op string, spare uint32) error {
	goal := qp.send.goal(spare)
	return qp.pursue(ctx, op, []*CQ{qp.send.cq}, func() (drainProgress, error) { return qp.drainStep(goal) })
}

// pursue takes a step whenever the CQs or the QP have news, until one says drained.
func (qp *QP) pursue(ctx context.Context, op string, cqs []*CQ, step func() (drainProgress, error)) error {
	w := qp.res.dev.waiterPool.join(cqs, qp)
	defer w.leave()

	const firstDelay, longestDelay = 50 * time.Microsecond, 10 * time.Millisecond
	for delay := firstDelay; ; delay = min(2*delay, longestDelay) {
		for _, cq := range cqs {
			if err := cq.arm(armedAny); err != nil {
				return err
			}
		}
		progress, err := step()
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
		case <-w.woken:
		case <-lookAgain:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// drainGoal is met when the sends before request have retired, or the QP has been
// reset since.
type drainGoal struct {
	request, resets uint32
	// anyOrder says that as many later ones will do.
	anyOrder bool
}

func (s *sendQueue) goal(spare uint32) drainGoal {
	s.lock()
	defer s.unlock()
	return drainGoal{request: s.head - spare, resets: s.resets, anyOrder: spare != 0}
}

func (g drainGoal) within(count uint32) bool { return int32(count-g.request) >= 0 }

func (g drainGoal) met(s *sendQueue) bool {
	return s.resets != g.resets || g.within(s.tail) && (g.anyOrder || s.retiredBefore(g.request))
}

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
	switch failure := cq.failure(); {
	case s.gate.Load()&gateClosed != 0:
		return 0, errClosed
	case failure != nil:
		return 0, failure.Err
	case goal.met(s):
		return drained, nil
	case s.gate.Load()&gateOverrun != 0:
		return 0, errOverrunAdvice
	case s.gate.Load()&^gateShutdown != 0, cq.attention.Load()&cqResizing != 0:
		return awaitingCompletion, nil // The reset or resize will wake us.
	}

	// Asking before collecting means that completions of finished sends are found.
	finished, hasNop := s.tail, qp.encodes(driver.OpNop)
	if s.silent != 0 && !hasNop {
		finished = s.head - qp.provider.Unfinished()
	}
	cq.collect()
	switch {
	case goal.met(s):
		return drained, nil
	case goal.within(s.head - s.silent):
		return awaitingCompletion, nil
	case hasNop:
		return awaitingCompletion, qp.postNop()
	case goal.within(finished):
		race.FromDevice()
		s.retireUpTo(goal.request, true)
		s.silent = s.head - goal.request
		return drained, nil
	}
	return awaitingSilence, nil
}

// postNop asks for a completion that covers the silent requests before it. A full
// queue awaits a completion already, after which there is room.
func (qp *QP) postNop() error {
	s := &qp.send
	s.raiseLimit()
	if s.head == s.limit {
		return nil
	}
	s.receipts[s.slot(s.head)] = receipt{next: s.head + 1, op: opNop, flags: uint8(Unsignaled)}
	s.head, s.silent = s.head+1, 0
	s.tally.nops++
	race.ToDevice()
	return qp.provider.PostSend(nopRequest, true)
}

var nopRequest = []driver.SendWR{{Op: driver.OpNop}}
