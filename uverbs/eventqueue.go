package uverbs

import "sync"

const maxUnreadEvents = 4096

type queuedEvent struct {
	Event
	inQueue, inResource link[*queuedEvent]
}

// eventQueue holds events until they are read, or their object is closed, in
// bounded memory.
type eventQueue struct {
	mu           sync.Mutex
	unread       list[*queuedEvent]
	length, lost int
	ended        bool
	// arrived is closed and replaced at each event.
	arrived chan struct{}
}

func (q *eventQueue) init() { q.arrived = make(chan struct{}) }

// push takes nil for an event that is about no resource.
func (q *eventQueue) push(event Event, about *resource) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ended || about != nil && about.isClosed() {
		return
	}
	if q.length == maxUnreadEvents {
		q.remove(q.unread.front())
		q.lost++
	}
	e := &queuedEvent{Event: event}
	q.unread.push(&e.inQueue, e)
	if about != nil {
		about.events.push(&e.inResource, e)
	}
	q.length++
	q.ended = event.Type == EventDeviceFatal
	close(q.arrived)
	q.init()
}

func (q *eventQueue) remove(e *queuedEvent) {
	e.inQueue.leave()
	e.inResource.leave()
	q.length--
}

// drop removes the events about a resource that has been closed.
func (q *eventQueue) drop(about *resource) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for e := range about.events.all() {
		q.remove(e)
	}
}

// pop returns the next event, or else a channel that is closed when one may have
// come, and whether none ever will.
func (q *eventQueue) pop() (event Event, arrived <-chan struct{}, ended bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	next := q.unread.front()
	if next == nil {
		return Event{}, q.arrived, q.ended
	}
	q.remove(next)
	next.Lost, q.lost = q.lost, 0
	return next.Event, nil, false
}
