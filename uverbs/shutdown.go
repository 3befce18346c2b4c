package uverbs

import (
	"context"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/invalid"
)

var errShutdown = errors.New("the program shut the QP down")

// Shutdown fails the QP, and returns once every request has ended and its completion has
// been polled, so that [QP.Close] has nothing to drop. From the call until a reset, posts
// are refused with [ErrState]. An SRQ's receives are not waited for: they outlive the QP.
//
// Another goroutine must poll the CQs meanwhile, which rules out SingleOwner. If ctx ends
// first, Shutdown returns ctx.Err(), and may be called again.
func (qp *QP) Shutdown(ctx context.Context) error {
	const op = "shut down"
	s := &qp.send
	var goal drainGoal
	var idle bool
	err := qp.control(op+" "+qp.res.name, func() error {
		if qp.config.SingleOwner {
			return invalid.Errorf("nobody else may poll with SingleOwner; call Fail, and poll until Stats shows nothing outstanding")
		}
		qp.recv.quiesce(gateShutdown)
		s.quiesce(gateShutdown)
		goal = s.goal(0)
		idle = qp.state == StateReset || qp.transport.Unstoppable
		if idle {
			return nil
		}
		return qp.fail(errShutdown)
	})
	if err != nil || idle {
		return err
	}
	return qp.pursue(ctx, op, []*CQ{s.cq, qp.recv.cq}, func() (drainProgress, error) {
		progress, err := qp.drainStep(goal)
		if err != nil || progress != drained {
			return progress, err
		}
		sent, received := s.delivered(&qp.waiters), qp.recv.delivered(&qp.waiters)
		switch failure := qp.recv.cq.failure(); {
		case failure != nil:
			return 0, failure.Err
		case qp.recv.gate.Load()&(gateOverrun|gateRemoved|gateClosed) != 0:
			return 0, qp.recv.explain(qp.recv.whyShut())
		case qp.recv.gate.Load()&gateState != 0, s.goal(0).resets != goal.resets:
			return 0, fmt.Errorf("%w: the QP was reset, which has dropped its requests", ErrState)
		case sent && received:
			return drained, nil
		}
		return awaitingCompletion, nil
	})
}

// delivered reports whether every completion of a queue that posts no more has been
// polled. If the last is left in the backlog, taking it wakes the waiters.
func (q *workQueue) delivered(w *waiters) bool {
	q.freeze()
	defer q.thaw()
	if q.cq.failure() != nil {
		return false
	}
	q.cq.collect()
	q.claim.waiters = w
	return q.head == q.tail && q.claim.entries == 0
}
