package dispatch

import (
	"cmp"
	"context"
)

// room is the free slots of a send queue or of the CQ, and the batches that wait for them.
// A batch gets room in its queue first, so that one behind a slow peer holds up no other queue.
type room struct {
	free    int
	waiting line
}

// holding says where a batch has room.
type holding uint8

const (
	nowhere holding = iota
	inQueue
	inBoth
)

func (m *room) admits(size int) bool { return m.waiting.first == nil && size <= m.free }

// next gives room to the batch that has waited longest, if it fits.
func (m *room) next() *record {
	r := m.waiting.first
	if r == nil || r.size > m.free {
		return nil
	}
	r.leave()
	m.free -= r.size
	r.has++
	return r
}

// takeRoom waits for r's room. After an error, r may have part of it.
func (s *sends) takeRoom(ctx context.Context, r *record) error {
	q := r.queue
	if q.room.admits(r.size) && s.room.admits(r.size) {
		q.room.free -= r.size
		s.room.free -= r.size
		r.has = inBoth
		return nil
	}
	q.room.waiting.push(r)
	s.admit(q)
	s.pollUntil(func() bool { return r.has == inBoth })
	if r.has != inBoth {
		s.sleep(ctx, r, q.stopping)
	}
	return cmp.Or(q.err, ctx.Err())
}

func (s *sends) giveRoom(r *record) {
	r.leave()
	if r.has >= inQueue {
		r.queue.room.free += r.size
	}
	if r.has == inBoth {
		s.room.free += r.size
	}
	r.has = nowhere
	s.admit(r.queue)
}

// admit moves on the batches that wait, after a change in q's room or the CQ's.
func (s *sends) admit(q *Queue) {
	for r := q.room.next(); r != nil; r = q.room.next() {
		s.room.waiting.push(r)
	}
	for r := s.room.next(); r != nil; r = s.room.next() {
		s.rouse(r)
	}
}

// line lists records, oldest first. Unlike container/list, it does not allocate.
type line struct{ first, last *record }

// link is a record's place in at most one line.
type link struct {
	line           *line
	previous, next *record
}

func (l *line) push(r *record) {
	r.link = link{line: l, previous: l.last}
	if l.last == nil {
		l.first = r
	} else {
		l.last.next = r
	}
	l.last = r
}

func (k *link) leave() {
	if k.line == nil {
		return
	}
	if k.previous == nil {
		k.line.first = k.next
	} else {
		k.previous.next = k.next
	}
	if k.next == nil {
		k.line.last = k.previous
	} else {
		k.next.previous = k.previous
	}
	*k = link{}
}
