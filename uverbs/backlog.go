package uverbs

import "slices"

// backlog has the completions that left a CQ's ring but have not been delivered.
// It is how they are dropped, or kept in order, with no help from providers.
type backlog struct {
	entries []backlogEntry
	// dropped counts the entries whose claim is void. They are never the majority.
	dropped int
}

type backlogEntry struct {
	Completion
	claim *claim
}

// claim stands for a queue in the backlog, so that all its completions can be
// dropped without a search.
type claim struct {
	entries int
	void    bool
	// waiters, if set, are woken when the last entry is taken.
	waiters *waiters
}

func (c *claim) take() {
	c.entries--
	if c.entries == 0 && c.waiters != nil {
		c.waiters.wake()
	}
}

func (b *backlog) empty() bool { return len(b.entries) == b.dropped }

// add takes no claim for a shared receive, which outlives its QP.
func (b *backlog) add(wc *Completion, c *claim) {
	if c != nil {
		c.entries++
	}
	b.entries = append(b.entries, backlogEntry{*wc, c})
}

// take moves the oldest completions into wcs, and returns their number.
func (b *backlog) take(wcs []Completion) (n int) {
	taken := 0
	for ; taken < len(b.entries) && n < len(wcs); taken++ {
		switch entry := &b.entries[taken]; {
		case entry.isDropped():
			b.dropped--
			continue
		case entry.claim != nil:
			entry.claim.take()
		}
		wcs[n] = b.entries[taken].Completion
		n++
	}
	// Moving a short remainder to the front keeps the room for the next collect.
	if rest := b.entries[taken:]; len(rest) <= collectBatch {
		b.entries = append(b.entries[:0], rest...)
	} else {
		b.entries = rest
	}
	b.compact()
	return n
}

// drop drops q's completions.
func (b *backlog) drop(q *workQueue) {
	if q.claim.entries == 0 || b.empty() {
		return
	}
	b.dropped += q.claim.entries
	q.claim.void = true
	q.claim = new(claim)
	b.compact()
}

func (b *backlog) compact() {
	if 2*b.dropped > len(b.entries) {
		b.entries, b.dropped = slices.DeleteFunc(b.entries, backlogEntry.isDropped), 0
	}
}

func (e backlogEntry) isDropped() bool { return e.claim != nil && e.claim.void }

const collectBatch = 32

// collect empties the ring into the backlog. The caller holds the lock.
func (cq *CQ) collect() {
	var batch [collectBatch]Completion
	for cq.attention.Load()&cqResizing == 0 {
		found := cq.provider.Poll(providerCompletions(batch[:]))
		cq.keep(batch[:found])
		if found < len(batch) {
			return
		}
	}
}

// collectUnlessFailed is collect for a caller that holds no lock, and does not keep the CQ open.
func (cq *CQ) collectUnlessFailed() {
	cq.lock()
	defer cq.unlock()
	if cq.failure() == nil {
		cq.collect()
	}
}

// keep retires a provider's completions into the backlog.
func (cq *CQ) keep(wcs []Completion) {
	for i := range wcs {
		if from := cq.retire(&wcs[i]); from != nil && cq.attention.Load()&cqClosed == 0 {
			cq.backlog.add(&wcs[i], from.claim)
			cq.attention.Or(cqBacklog)
		}
	}
}

// purge drops the completions of a queue that the device has stopped, and keeps the
// others in order.
func (q *workQueue) purge() {
	q.cq.ringMu.Lock()
	defer q.cq.ringMu.Unlock()
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	q.cq.collect()
	q.cq.backlog.drop(q)
	q.cq.latest = &noLanes
}
