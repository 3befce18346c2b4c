//go:build linux

package safety_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// With one processor, a goroutine that yields gets it back only when the spinner
// yields too, or is preempted after 10 ms. At that rate these turns would outlast
// the context.
func TestSpinningWaitStarvesNobody(t *testing.T) {
	const turns = 20_000
	dev := rdmatest.Open(t)
	cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Spin: time.Hour}))(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	ctx, cancel := context.WithCancel(rdmatest.Context(t))
	go func() {
		defer cancel()
		for i := 0; i < turns && ctx.Err() == nil; i++ {
			runtime.Gosched()
		}
	}()
	if _, err := cq.Wait(ctx, make([]uverbs.Completion, 1)); !errors.Is(err, context.Canceled) {
		t.Fatalf("the other goroutine never finished: %v", err)
	}
}
