package onesided

import (
	"runtime"
	"time"
)

// RunBackwards moves the second half of length bytes, and after a pause the first.
// The caller holds its fabric's lock, so that nothing overtakes the transfer.
func (t Transfer) RunBackwards(length int) {
	if length <= wordSize {
		t.run(0, length)
		return
	}
	// The cut is at the first word's edge from the middle on, and so tears none.
	cut := length / 2
	cut += (unaligned(t.Shared[0]) - cut) & (wordSize - 1)
	if cut >= length {
		cut -= wordSize
	}
	t.run(cut, length)
	pause()
	t.run(0, cut)
}

// pause lets others look at memory. If the clock stands still, it only yields: in a
// testing/synctest bubble, a sleep never ends while somebody polls or awaits our lock.
func pause() {
	const longEnoughToBeSeen, yields = time.Millisecond, 1000
	start := time.Now()
	for range yields {
		runtime.Gosched()
		if time.Since(start) != 0 {
			time.Sleep(longEnoughToBeSeen)
			return
		}
	}
}
