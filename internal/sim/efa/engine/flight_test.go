package engine

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// completionOrder posts a full queue of writes, so many to a doorbell.
func completionOrder(t *testing.T, seed uint64, batch int) (ids []int) {
	run(t, SRD, seed, func(_ *testing.T, a, _ *end) {
		for range depth / batch {
			a.post(slices.Repeat([]wqe{a.write(1)}, batch)...)
		}
		wait()
		ids, _ = a.drain(a.qp.SendSubCQ)
	})
	return ids
}

func TestSeedDecidesTheOrder(t *testing.T) {
	for _, batch := range []int{1, MaxBatch} {
		order := completionOrder(t, 1, batch)
		if slices.IsSorted(order) || len(slices.Compact(slices.Sorted(slices.Values(order)))) != depth || len(order) != depth {
			t.Errorf("batches of %d complete as %d, want each once and out of order", batch, order)
		}
		if again := completionOrder(t, 1, batch); !slices.Equal(order, again) {
			t.Errorf("one seed gave %d, then %d", order, again)
		}
		if slices.Equal(order, completionOrder(t, 2, batch)) {
			t.Errorf("two seeds gave %d", order)
		}
	}
}

func TestRNRRetries(t *testing.T) {
	run(t, SRD, 0, func(t *testing.T, a, b *end) {
		for _, retries := range []uint8{0, 3} {
			before := a.Counters().Transmitted.Messages
			a.setRetries(retries)
			a.post(a.send(1))
			a.expectSends(10)
			if tries := a.Counters().Transmitted.Messages - before; tries != uint64(retries)+1 {
				t.Errorf("%d tries with %d retries", tries, retries)
			}
		}
		a.setRetries(6)
		a.post(a.send(1))
		time.Sleep(3 * Delay)
		b.receive(1)
		a.expectSends(0)
	})
}

func TestWhatEndsAWaitForAReceive(t *testing.T) {
	for name, c := range map[string]struct {
		change func(a, b *end)
		want   []byte
	}{
		"a receive":       {func(_, b *end) { b.receive(1) }, []byte{0}},
		"the peer's QP":   {func(_, b *end) { b.must(b.DestroyQP(b.qp.Number)) }, []byte{9}},
		"the peer's fate": {func(_, b *end) { b.move(StateError) }, []byte{9}},
		"the network":     {func(a, _ *end) { a.SetIsolated(true) }, []byte{13}},
		"the error state": {func(a, _ *end) { a.move(StateError); a.post(a.send(1)) }, []byte{1, 1}},
		"the region":      {func(a, b *end) { a.must(a.Deregister(a.localKey)); b.receive(1) }, []byte{5}},
		"a twin handle":   {func(a, b *end) { a.meet(b); a.must(a.DestroyAH(a.pd, a.ah)); a.post(a.read(1)) }, []byte{1, 0}},
		"reset":           {func(a, b *end) { a.move(StateReset); b.receive(1) }, nil},
		"destruction":     {func(a, b *end) { a.must(a.DestroyQP(a.qp.Number)); b.receive(1); a.post(a.send(1)) }, nil},
		"a pause":         {func(a, b *end) { a.move(StateSQD); b.receive(1); a.expectSends(); a.move(StateRTS) }, []byte{0}},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, SRD, 0, func(_ *testing.T, a, b *end) {
				a.post(a.send(1))
				a.expectSends()
				c.change(a, b)
				a.expectSends(c.want...)
			})
		})
	}
}

func TestPayloadIsReadOnDelivery(t *testing.T) {
	run(t, SRD, 0, func(t *testing.T, a, b *end) {
		a.post(a.write(1).with8(2, 0x92)) // with an immediate
		a.expectSends()
		a.memory[dataAt] = 7
		b.receive(0)
		a.expectSends(0)
		if got := b.memory[dataAt]; got != 7 {
			t.Errorf("got %d, want what the buffer held last", got)
		}
	})
}

func TestArmingNeedsTheNextSequenceNumber(t *testing.T) {
	run(t, UD, 0, func(t *testing.T, a, _ *end) {
		for i, step := range []struct {
			doorbell uint32
			events   int
		}{{1 << 31, 1}, {1<<31 | 1, 1}, {1<<29 | 2, 1}, {1<<31 | 1<<29 | 3, 2}} {
			a.RingCQ(a.cq, step.doorbell)
			if a.post(a.send(1)); a.events != step.events {
				t.Errorf("step %d: %d events, want %d", i, a.events, step.events)
			}
		}
	})
}

// Simulated devices count the allocations of the whole process.
func TestIndexesWrapWithoutAllocating(t *testing.T) {
	run(t, SRD, 0, func(t *testing.T, a, b *end) {
		completed := 0
		allocs := testing.AllocsPerRun(1<<16/MaxBatch+1, func() {
			for range MaxBatch {
				a.stage(a.send(8))
			}
			a.ring()
			for range MaxBatch {
				b.receive(8)
			}
			time.Sleep(Delay)
			synctest.Wait()
			for entry := a.poll(a.qp.SendSubCQ); entry != nil && entry[2] == 0; entry = a.poll(a.qp.SendSubCQ) {
				completed++
			}
			a.RingCQ(a.cq, uint32(uint16(completed)))
		})
		if want := 1<<16 + 2*MaxBatch; completed != want || allocs != 0 {
			t.Errorf("%d of %d completed, with %v allocations for each batch", completed, want, allocs)
		}
	})
}
