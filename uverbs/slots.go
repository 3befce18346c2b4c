package uverbs

import (
	"math/bits"

	"github.com/goverbs/goverbs/internal/driver"
)

// resetSlots frees them all. A QP's queue gives them out in the order in which they come back.
func (q *workQueue) resetSlots() {
	for slot := range q.slots.Count() {
		q.slots[slot] = uint32(slot)
	}
	if q.pool.free != nil {
		q.pool.reset(q.slots)
	}
}

// requeue promises a slot to the request that is a whole ring ahead of tail. The caller moves the tail on.
func (q *workQueue) requeue(tail, slot uint32) {
	q.slots[uint(tail+q.mask+1)&uint(len(q.slots)-1)] = slot
}

// slotPool gives a shared queue's requests their slots. It goes round them in
// ascending order and passes over those still taken, whatever the order in which
// they come back, because adapters prefetch ascending runs. The lock that guards
// the queue's tail guards it too.
type slotPool struct {
	// free has a bit for each slot that no request has, or has been promised.
	free []uint64
	// assigned is the number of the last request that has a slot.
	assigned uint32
}

// newSlots returns nil for an ordered queue. Otherwise it leaves half the
// depth spare if limit allows, since a full queue could only repeat the order of completion.
func newSlots(order driver.Order, depth, limit int) driver.Slots {
	if order == driver.Ordered || depth == 0 {
		return nil
	}
	count := driver.CeilPow2(depth + depth/2 + 1)
	if count-1 > limit {
		count = driver.CeilPow2(depth + 1)
	}
	return make(driver.Slots, 2*count)
}

// reset gives request zero the first slot, and frees the others.
func (p *slotPool) reset(slots driver.Slots) {
	p.free, p.assigned, slots[0] = make([]uint64, (slots.Count()+63)/64), 0, 0
	for slot := 1; slot < slots.Count(); slot++ {
		p.put(uint32(slot))
	}
}

func (p *slotPool) put(slot uint32) { p.free[slot/64] |= 1 << (slot % 64) }

// assign gives slots to the requests up to last, for which there must be enough.
func (p *slotPool) assign(slots driver.Slots, last uint32) {
	slot := slots.Of(p.assigned)
	for request := p.assigned; request != last; {
		// A word stays in a register while its slots are given out.
		word := slot / 64
		ahead := p.free[word] >> (slot % 64)
		behind := p.free[word] ^ ahead<<(slot%64)
		for ; ahead != 0 && request != last; slot, ahead = slot+1, ahead>>1 {
			if ahead&1 == 0 { // Counting zeros is slow on some CPUs.
				taken := uint32(bits.TrailingZeros64(ahead))
				slot, ahead = slot+taken, ahead>>(taken%64)
			}
			request++
			slots[uint(request)&uint(len(slots)-1)] = slot
		}
		p.free[word] = behind | ahead<<(slot%64)
		slot = (word + 1) & uint32(len(p.free)-1) * 64
	}
	p.assigned = last
}
