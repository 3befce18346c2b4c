package engine

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestModeration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		complete := func(n int) {
			for range n {
				r.a.post(r.a.build(opNop))
				r.a.expect(0)
			}
		}
		wantEvents := func(when string, want int) {
			synctest.Wait()
			r.mu.Lock()
			defer r.mu.Unlock()
			if len(r.events) != want {
				t.Fatalf("%d events %s, want %d", len(r.events), when, want)
			}
		}
		r.number(0, r.ModerateCQ(r.a.cqn, Moderation{Count: 3, Period: time.Millisecond}))
		r.a.arm(r.uar, 0, 0)
		complete(2)
		wantEvents("short of the count", 0)
		complete(1)
		wantEvents("at the count", 1)

		r.a.arm(r.uar, 1, 3)
		time.Sleep(time.Second)
		complete(1)
		time.Sleep(time.Millisecond - 1)
		wantEvents("within the period", 1)
		time.Sleep(time.Nanosecond)
		wantEvents("after the period", 2)

		r.number(0, r.ModerateCQ(r.a.cqn, Moderation{Period: time.Millisecond}))
		r.a.arm(r.uar, 2, 4)
		complete(1)
		wantEvents("without a count", 3)

		r.number(0, r.ModerateCQ(r.a.cqn, Moderation{Count: 3, Period: time.Millisecond}))
		r.a.arm(r.uar, 3, 4)
		r.number(0, firstError(r.DestroyQP(r.a.qpn), r.DestroyCQ(r.a.cqn)))
		time.Sleep(time.Second)
		wantEvents("after the queue's end", 3)
	})
}
