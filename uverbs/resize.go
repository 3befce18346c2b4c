package uverbs

import (
	"errors"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Resize changes the queue's depth, without losing or reordering completions.
func (cq *CQ) Resize(depth int) error {
	return cq.res.control("resize CQ", func() error {
		if depth < 1 {
			return invalid.Errorf("the depth is %d; a CQ needs at least 1", depth)
		}
		d := cq.res.dev
		if err := firstError(d.require(FeatureResize), invalid.Range("depth", depth, d.attr.MaxCQDepth)); err != nil {
			return err
		}
		cq.ringMu.Lock()
		defer cq.ringMu.Unlock()
		err := cq.resize(depth + cq.reserved)
		if err == nil {
			cq.depth.Store(int32(cq.capacity - cq.reserved))
		}
		return err
	})
}

// resize replaces the ring. The caller holds ringMu.
func (cq *CQ) resize(capacity int) error {
	if failure := cq.failure(); failure != nil {
		return failure.Err
	}
	// Emptying the ring first lets it shrink below what was waiting in it.
	cq.mu.Lock()
	cq.collect()
	cq.attention.Or(cqResizing)
	cq.mu.Unlock()

	left, granted, err := cq.provider.Resize(capacity, func(data kernel.DriverData) (driver.Reply, error) {
		depth, err := cq.res.dev.kernel.ResizeCQ(cq.res.handle, uint32(capacity), data)
		return driver.Reply{Depth: count(depth)}, err
	})
	if err == nil {
		cq.capacity = granted
	}
	if errors.Is(err, driver.ErrRingLost) {
		cq.markOverrun()
	}

	cq.mu.Lock()
	cq.keep(driver.Lend[Completion](left))
	cq.attention.And(^cqResizing)
	cq.mu.Unlock()
	cq.waiters.wake()
	return err
}

// reserve makes room in the CQ, beyond the depth that the program counts on, for the
// completions of q's outstanding requests, which the library is about to flush. The
// ring stays at its new size, or closing many QPs would copy it each time.
func (q *workQueue) reserve() error {
	cq := q.cq
	cq.ringMu.Lock()
	defer cq.ringMu.Unlock()
	if cq.failure() != nil || cq.demand.Load() <= int64(cq.Depth()) {
		return nil
	}
	q.freeze()
	cq.collect()
	outstanding := int(q.head - q.tail)
	q.thaw()
	if needed := cq.Depth() + cq.reserved + outstanding; needed > cq.capacity {
		if err := cq.resize(needed); err != nil {
			return err
		}
	}
	cq.reserved, q.reserved = cq.reserved+outstanding, q.reserved+outstanding
	return nil
}

func (q *workQueue) unreserve() {
	q.cq.ringMu.Lock()
	defer q.cq.ringMu.Unlock()
	q.cq.reserved, q.reserved = q.cq.reserved-q.reserved, 0
}
