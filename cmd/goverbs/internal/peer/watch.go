package peer

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

// Watch returns a context that ends when progress has not changed for timeout.
// Nothing else tells a receiver that its peer has stopped, or a message is lost.
func Watch(ctx context.Context, timeout time.Duration, progress *atomic.Int64) (context.Context, context.CancelFunc) {
	// Counting looks, not time, forgives a pause of this process itself.
	const looks = 8
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		tick, last := time.Tick(timeout/looks), progress.Load()
		for idle := 0; idle < looks; {
			select {
			case <-ctx.Done():
				return
			case <-tick:
			}
			idle++
			if now := progress.Load(); now != last {
				idle, last = 0, now
			}
		}
		cancel(fmt.Errorf("no progress for %v: a message was lost, or the peer has stopped", timeout))
	}()
	return ctx, func() { cancel(nil) }
}
