package uverbstest_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// sleepInEveryWait has each call that can sleep do so, until its deadline or its retries end.
func sleepInEveryWait(t *testing.T) {
	a, b := connected(t, uverbs.ConnectOptions{AckTimeout: time.Second, Retries: 1})
	remote := rdmatest.Must(a.QP.NewRemoteIO(b.MR.Remote(), uverbs.RemoteIOConfig{}))(t)
	spinning := rdmatest.Must(a.dev.NewCQ(uverbs.CQConfig{Spin: time.Hour}))(t)
	b.SetReachable(false)
	a.write(t, b, "anyone?")
	for name, wait := range map[string]func(context.Context) error{
		"Next":          func(ctx context.Context) error { return errorOf(a.CQ.Next(ctx)) },
		"spinning Next": func(ctx context.Context) error { return errorOf(spinning.Next(ctx)) },
		"ReadAt":        func(ctx context.Context) error { return errorOf(remote.WithContext(ctx).ReadAt(make([]byte, 1), 0)) },
		"Drain":         a.QP.Drain,
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		if err := wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s gave %v, want the deadline", name, err)
		}
		cancel()
	}
	a.expectStatus(t, uverbs.StatusRetryExceeded)
}

// Using a bubble's channel from another bubble, or from outside, is fatal.
func TestWaitsInBubbles(t *testing.T) {
	for range 3 {
		synctest.Test(t, sleepInEveryWait)
		a, b := connected(t, patient)
		a.write(t, b, "outside")
		rdmatest.Check(t, a.QP.Drain(rdmatest.Context(t)))
	}
}

// A bubble's clock stands still while a goroutine runs, or waits for a mutex.
func TestReorderingInBubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := connected(t, patient)
		b.SetReordering(true)
		if !sawEndFirst(t, a, b, untilSeen) {
			t.Error("the end never came first")
		}
		a.write(t, b, "in two halves, backwards")
		runtime.Gosched()
		if wcs := a.poll(t); len(wcs) != 1 {
			t.Errorf("got completions %+v, want one", wcs)
		}
	})
}
