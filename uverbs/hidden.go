package uverbs

import "github.com/goverbs/goverbs/internal/race"

// hiddenSend is a request that the library posts on a user's QP for its own ends.
// Whoever polls its completion stores the outcome here, and delivers nothing. The
// fields are guarded by the lock of the send CQ.
type hiddenSend struct {
	state  hiddenState
	number uint32
	next   *hiddenSend
	// cause is the failure's completion, or for a flush the one that led to it.
	cause Completion
}

type hiddenState uint8

const (
	hiddenSucceeded hiddenState = iota
	hiddenPending
	hiddenFailed
	// hiddenFlushed means that the QP had failed before the request ended.
	hiddenFlushed
	// hiddenDropped means that the QP was reset or closed.
	hiddenDropped
)

// hiddenSends lists a queue's pending hidden requests, oldest first.
type hiddenSends struct{ first, last *hiddenSend }

func (l *hiddenSends) push(h *hiddenSend, number uint32) {
	*h = hiddenSend{state: hiddenPending, number: number}
	if l.first == nil {
		l.first = h
	} else {
		l.last.next = h
	}
	l.last = h
}

func (l *hiddenSends) pop(state hiddenState) *hiddenSend {
	h := l.first
	l.first, h.state = h.next, state
	return h
}

func (l *hiddenSends) drop() {
	for l.first != nil {
		l.pop(hiddenDropped)
	}
}

// postHidden posts wr, and reports its end in h. The caller holds the queue's lock.
func (qp *QP) postHidden(h *hiddenSend, wr SendWR) reason {
	s, batch := &qp.send, []SendWR{wr}
	if _, why := s.fit(1); why != accepted {
		return why
	}
	if why := s.admit(s.head, &batch[0]); why != accepted {
		return why
	}
	// The device signals it all the same; this keeps it from retireFast.
	s.receipts[s.slot(s.head)].flags |= uint8(Unsignaled)
	s.cq.lock()
	s.hidden.push(h, s.head)
	s.cq.unlock()
	s.head, s.silent = s.head+1, 0
	race.ToDevice()
	return s.rang(qp.provider.PostSend(providerSends(batch), false))
}

// retireHidden ends the hidden requests that wc has retired, and reports whether
// wc is one's own. Any other has lost its completion to an overrun, and is known
// to have succeeded only if this later request has.
func (qp *QP) retireHidden(wc *Completion) (own bool) {
	s := &qp.send
	for s.hidden.first != nil && int32(s.tail-s.hidden.first.number) > 0 {
		h := s.hidden.pop(hiddenSucceeded)
		own = h.number+1 == s.tail
		switch {
		case wc.Status == StatusSuccess:
		case wc.Status == StatusFlushed && qp.stopping():
			// Some QPs pass through the error state as they are reset or closed.
			h.state = hiddenDropped
		case wc.Status == StatusFlushed:
			h.state, h.cause = hiddenFlushed, qp.cause()
		default:
			h.state, h.cause = hiddenFailed, *wc
		}
	}
	return own
}
