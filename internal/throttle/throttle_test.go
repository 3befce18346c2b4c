package throttle

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

// inBubble gives a test lanes of its own, since Wait sees only channels made inside.
func inBubble(t *testing.T, test func(*testing.T)) {
	defer func(a, b lane) { settingUp, tearingDown = a, b }(settingUp, tearingDown)
	synctest.Test(t, func(t *testing.T) {
		settingUp, tearingDown = make(lane, cap(settingUp)), make(lane, cap(tearingDown))
		test(t)
	})
}

func TestWidth(t *testing.T) {
	for _, do := range []func(func() error) error{Undo, func(call func() error) error { return Do(context.Background(), call) }} {
		inBubble(t, func(t *testing.T) {
			var started atomic.Int32
			finish := make(chan error)
			for range width + 2 {
				go func() {
					err := do(func() error {
						started.Add(1)
						return <-finish
					})
					if !errors.Is(err, io.EOF) {
						t.Errorf("got %v, want the call's error", err)
					}
				}()
			}
			for finished := range int32(width + 2) {
				synctest.Wait()
				if got, want := started.Load(), min(width+finished, width+2); got != want {
					t.Errorf("%d calls have started after %d have ended, want %d", got, finished, want)
				}
				finish <- io.EOF
			}
		})
	}
}

func TestFullLane(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		finish := make(chan error)
		defer close(finish)
		for range width {
			go func() { _ = Do(t.Context(), func() error { return <-finish }) }()
		}
		synctest.Wait()
		if err := Undo(func() error { return io.EOF }); !errors.Is(err, io.EOF) {
			t.Errorf("Undo: got %v, want the call's error", err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 1)
		defer cancel()
		if err := Do(ctx, func() error { return io.EOF }); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Do: got %v, want the context's error", err)
		}
	})
}

func TestEndedContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for range 100 { // With room in the lane, select picks either case.
		if err := Do(ctx, func() error { return io.EOF }); !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v, want the context's error", err)
		}
	}
}
