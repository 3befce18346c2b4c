package uverbs

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

// A full queue is refilled as its requests end, each within a few places of its turn.
func TestSlotsGoRoundInAscendingRuns(t *testing.T) {
	for _, depth := range []int{1, 50, 85, 127, 128, 1000} {
		const overtaking, requests = 8, 20_000
		random, slots := rand.New(rand.NewPCG(1, 1)), newSlots(driver.Slotted, depth, 1<<15)
		var pool slotPool
		var taken []uint32
		pool.reset(slots)
		breaks := 0
		for request := range uint32(requests) {
			if len(taken) == depth {
				i := random.IntN(min(overtaking, depth))
				pool.put(taken[i])
				taken = slices.Delete(taken, i, i+1)
			}
			pool.assign(slots, request+uint32(depth-len(taken)))
			slot := slots.Of(request)
			if slices.Contains(taken, slot) {
				t.Fatalf("depth %d: request %d got slot %d, which is taken", depth, request, slot)
			}
			taken = append(taken, slot)
			if slots.Of(request+1) != (slot+1)%uint32(slots.Count()) {
				breaks++
			}
		}
		if breaks > requests/10 {
			t.Errorf("depth %d: %d of %d requests break a run", depth, breaks, requests)
		}
	}
}
