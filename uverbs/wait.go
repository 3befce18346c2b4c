package uverbs

import (
	"context"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/goverbs/goverbs/internal/invalid"
)

// Wait is like [CQ.Poll], but returns at least one completion or an error. It
// spins briefly, then sleeps without holding a thread. If ctx ends first, it
// returns ctx.Err(), and posted requests go on.
//
// Unsignaled requests that succeed do not end the wait; to wait for their slots,
// use [QP.WaitRoom].
func (cq *CQ) Wait(ctx context.Context, wcs []Completion) (int, error) {
	_, n, err := wait(ctx, []*CQ{cq}, wcs, armedAny)
	return n, err
}

// Next is [CQ.Wait] for one completion. If that is a failure, it also returns
// the error of [CQ.Explain].
func (cq *CQ) Next(ctx context.Context) (Completion, error) {
	var wcs [1]Completion
	if _, err := cq.Wait(ctx, wcs[:]); err != nil {
		return Completion{}, err
	}
	return wcs[0], cq.Explain(wcs[0])
}

// WaitSolicited is like [CQ.Wait], but once asleep it stays so until a receive
// fails, or completes for a message that was sent with [Solicited]. It then
// returns the earlier completions too. It may return sooner: if completions are
// already waiting, if another call on this CQ has asked for the next one, or while
// one of its QPs is in the error state.
//
// On rxe, a QP that fails by itself may not wake it.
func (cq *CQ) WaitSolicited(ctx context.Context, wcs []Completion) (int, error) {
	_, n, err := wait(ctx, []*CQ{cq}, wcs, armedSolicited)
	return n, err
}

// WaitAny is [CQ.Wait] on several queues, which may belong to different devices.
// It returns the one that has completions or has failed, and starves none. It
// spins for as long as the first queue would.
func WaitAny(ctx context.Context, cqs []*CQ, wcs []Completion) (*CQ, int, error) {
	if len(cqs) == 0 {
		return nil, 0, &Error{Op: "wait", Err: invalid.Errorf("there is no CQ to wait on")}
	}
	i, n, err := wait(ctx, cqs, wcs, armedAny)
	if i < 0 {
		return nil, n, err
	}
	return cqs[i], n, err
}

// wait returns the index of the CQ that ended the wait, or -1.
func wait(ctx context.Context, cqs []*CQ, wcs []Completion, mode armMode) (index, n int, err error) {
	if len(wcs) == 0 {
		return -1, 0, cqs[0].res.dev.fail("wait", invalid.Errorf("there is no room for a completion"))
	}
	if len(cqs) > 1 {
		index = rand.IntN(len(cqs))
	}
	var failure error
	failed, err := await(ctx, cqs, nil, mode, func() bool {
		for range cqs {
			n, failure = cqs[index].Poll(wcs)
			if n > 0 || failure != nil {
				return true
			}
			index++
			if index == len(cqs) {
				index = 0
			}
		}
		return false
	})
	if err != nil {
		return failed, 0, err
	}
	return index, n, failure
}

// await returns once ready, which looks at the CQs, is true. It spins, and then
// sleeps until one of them has an event, or qp, if not nil, is reset or closed.
// With an error comes the index of the CQ that it is about, or -1.
func await(ctx context.Context, cqs []*CQ, qp *QP, mode armMode, ready func() bool) (int, error) {
	if ready() || mode == armedAny && spin(ctx, cqs[0].config.Spin, ready) {
		return -1, nil
	}
	w := cqs[0].res.dev.waiterPool.join(cqs, qp)
	defer w.leave()
	for {
		for i, cq := range cqs {
			if err := cq.arm(mode); err != nil {
				return i, err
			}
		}
		// A completion from before the arming raises no event.
		if ready() {
			return -1, nil
		}
		if !w.woken.await(ctx.Done()) {
			return -1, ctx.Err()
		}
		if ready() {
			return -1, nil
		}
	}
}

// spin calls ready until it is true or the time is up, yielding now and then.
// It gives up if the clock stands still, as that of a testing/synctest bubble does.
func spin(ctx context.Context, duration time.Duration, ready func() bool) bool {
	const defaultSpin, pollsPerYield, earlyLook = 20 * time.Microsecond, 128, 4
	if duration == 0 && runtime.GOMAXPROCS(0) > 1 {
		duration = defaultSpin
	}
	if duration <= 0 {
		return false
	}
	for start := time.Now(); ctx.Err() == nil; {
		for i := range pollsPerYield {
			if ready() {
				return true
			}
			// Polls are slow while many waiters queue for one CQ's lock.
			if i == earlyLook && time.Since(start) >= duration {
				return false
			}
		}
		runtime.Gosched()
		if spent := time.Since(start); spent == 0 || spent >= duration {
			break
		}
	}
	return false
}
