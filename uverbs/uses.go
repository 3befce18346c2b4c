package uverbs

import (
	"slices"
	"sync"
)

// tag is the small number by which receipts name a region, window or address
// handle of their PD. It is reused once the object is released. Zero means none.
type tag uint32

// place is where a request has its receipt.
type place struct {
	queue *workQueue
	slot  uint32
}

// uses finds the outstanding requests that use an object of a PD, which is what
// spares posting and polling a reference count.
//
// A post only writes tags into its receipt, and Close sorts them out: it surveys
// the requests that were posted since the last Close and are still outstanding.
// No request is surveyed twice, and no idle queue is visited, so closing n objects
// takes time in proportion to n and to the posts between them.
type uses struct {
	// mu guards the next two fields, and each queue's survey.found.
	mu sync.Mutex
	// places has, by tag less one, where surveys have found each object. The
	// requests there may have retired since.
	places []map[place]struct{}
	vacant []tag

	// active has the queues that may have posted since their last survey. No lock
	// is taken under activeMu.
	activeMu sync.Mutex
	active   list[*workQueue]
}

// survey is a queue's part in its PD's uses.
type survey struct {
	// The queue's mu guards these. Requests from reached on are yet to be surveyed.
	reached uint32
	active  bool
	// moves says that a receive has ever changed its slot.
	moves bool

	inActive link[*workQueue]
	// found has, by slot, the tags under which that place is listed.
	found map[uint32][]tag
}

func (u *uses) newTag() tag {
	u.mu.Lock()
	defer u.mu.Unlock()
	if last := len(u.vacant) - 1; last >= 0 {
		t := u.vacant[last]
		u.vacant = u.vacant[:last]
		return t
	}
	u.places = append(u.places, nil)
	return tag(len(u.places))
}

func (u *uses) freeTag(t tag) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if t != 0 {
		u.vacant = append(u.vacant, t)
	}
}

// markActive precedes the first post after a survey, which leaves the queue with no
// room until its limit is raised. That is why it costs other posts nothing.
func (q *workQueue) markActive() {
	// This runs at least once in every depth posts, so the distance cannot wrap.
	if lap := q.mask + 1; q.head-q.survey.reached > lap {
		q.survey.reached = q.head - lap - 1
	}
	if !q.survey.active {
		q.survey.active = true
		u := &q.pd.uses
		u.activeMu.Lock()
		u.active.push(&q.survey.inActive, q)
		u.activeMu.Unlock()
	}
}

// holdWhileQueued has every outstanding request that uses r, whose tag is t, hold
// it. The caller has withdrawn r's permit, so a post either is refused or is found here.
func (u *uses) holdWhileQueued(r *resource, t tag) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, q := range u.takeActive() {
		u.survey(q)
	}
	var tags []tag
	hold := func(q *workQueue, slot uint32) {
		if q.outstanding(slot) {
			if tags = q.appendTags(tags[:0], slot); slices.Contains(tags, t) {
				q.holdUntilRetired(slot, r)
			}
		}
	}
	var searched []*workQueue
	for p := range u.places[t-1] {
		q := p.queue
		q.freeze()
		switch {
		case !q.survey.moves:
			hold(q, p.slot)
		case !slices.Contains(searched, q):
			// The receive may have moved since the survey.
			searched = append(searched, q)
			for slot := range q.mask + 1 {
				hold(q, slot)
			}
		}
		q.thaw()
	}
	u.places[t-1] = nil
}

func (u *uses) takeActive() []*workQueue {
	u.activeMu.Lock()
	defer u.activeMu.Unlock()
	queues := slices.Collect(u.active.all())
	for _, q := range queues {
		q.survey.inActive.leave()
	}
	return queues
}

func (u *uses) survey(q *workQueue) {
	q.freeze()
	defer q.thaw()
	fresh := q.head - q.survey.reached
	q.survey.reached, q.survey.active, q.limit = q.head, false, q.head
	if q.ordered {
		fresh = min(fresh, q.head-q.tail)
	}
	// A slotted queue knows the slots of only its latest requests.
	lap, newer := q.mask+1, tag(0)
	for i := range min(fresh, lap) {
		slot := i
		if fresh <= lap {
			slot = q.slot(q.head - 1 - i)
		}
		// In an ordered queue, an object's newest use covers the others.
		rec := &q.receipts[slot]
		if !q.outstanding(slot) || q.ordered && rec.first == newer && rec.more == 0 {
			continue
		}
		newer = rec.first
		u.list(place{q, slot})
	}
}

// list enters p under the objects that its request uses, and under no others.
func (u *uses) list(p place) {
	s := &p.queue.survey
	if s.found == nil {
		s.found = map[uint32][]tag{}
	}
	u.unlist(p)
	s.found[p.slot] = p.queue.appendTags(s.found[p.slot][:0], p.slot)
	for _, t := range s.found[p.slot] {
		if u.places[t-1] == nil {
			u.places[t-1] = map[place]struct{}{}
		}
		u.places[t-1][p] = struct{}{}
	}
}

func (u *uses) unlist(p place) {
	for _, t := range p.queue.survey.found[p.slot] {
		delete(u.places[t-1], p)
	}
}

// forget drops every reference to a queue that will never post again.
func (u *uses) forget(q *workQueue) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for slot := range q.survey.found {
		u.unlist(place{q, slot})
	}
	q.survey.found = nil
	u.activeMu.Lock()
	defer u.activeMu.Unlock()
	q.survey.inActive.leave()
}
