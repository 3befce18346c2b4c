package uverbs

import (
	"cmp"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// sendQueue adds to a workQueue what only sends need. Its fields are the poster's.
type sendQueue struct {
	// silent counts the requests since the last one that will have a completion.
	silent uint32
	// maxSilent is the most that silent may be.
	maxSilent uint32
	// resets counts the times that request numbers began anew.
	resets uint32
	// refused holds, for each opcode, why it cannot be posted now.
	refused     [driver.Opcodes]reason
	maxReadSGEs uint32
	// maxPeer is the highest number of a destination's QP.
	maxPeer       QPN
	bareTransfers bool
	addressing    driver.Addressing
	providerFast  driver.Operations
	fastRules     [driver.Opcodes]fastRule
	workQueue
	// binding has the slices of the bind that is being posted.
	binding []Slice
}

// PostSend posts requests in order, with one doorbell, and returns how many it
// posted. If that is not all, the error is about wrs[n], and the rest are untouched.
// The exception is an error that matches EIO, which means that the doorbell failed:
// the n requests are queued, but the device may never run them.
//
// Each posted request has exactly one completion, unless it is [Unsignaled] and
// succeeds, or the QP is reset or closed first. The memory of its slices belongs
// to the device until then.
func (qp *QP) PostSend(wrs ...SendWR) (n int, err error) {
	if qp.slotted != nil && len(wrs) == 1 {
		return qp.postSlot(driver.LendOne[[1]SendWR](&wrs[0]))
	}
	// The compiler takes an atomic load through a request for a write to it, and
	// would then copy the string in Inline: []byte(s).
	s, batch := &qp.send, driver.Lend[SendWR](wrs)
	if s.locked {
		s.mu.Lock()
	}
	n = len(batch)
	if !s.hasRoom(n) {
		if !s.fitsNow(n) {
			return qp.postOthers(batch)
		}
	}
	switch {
	case n == 0, s.gate.Load() != 0:
		return qp.postOthers(batch)
	case s.ordered:
		if !s.admitFast(batch) {
			return qp.postOthers(batch)
		}
	case !s.admitSlotted(batch):
		return qp.postOthers(batch)
	}
	signalLast := false
	if batch[n-1].Flags&Unsignaled == 0 {
		s.head, s.silent = s.head+uint32(n), 0
	} else {
		signalLast = s.advance(batch)
	}
	race.ToDevice()
	err = qp.provider.PostFast(providerSends(batch), signalLast)
	if err != nil {
		return n, s.failDoorbell(err)
	}
	if s.locked {
		s.mu.Unlock()
	}
	return n, nil
}

// postOthers takes over from the fast path, and releases the queue's lock.
func (qp *QP) postOthers(wrs []SendWR) (int, error) {
	defer qp.send.unlock()
	return qp.postAnySend(wrs)
}

func (qp *QP) postAnySend(wrs []SendWR) (int, error) {
	s := &qp.send
	n, why := s.fit(len(wrs))
	for i := range wrs[:n] {
		if refused := s.admit(s.head+uint32(i), &wrs[i]); refused != accepted {
			n, why = i, refused
			break
		}
	}
	if n > 0 {
		signalLast := s.advance(wrs[:n])
		race.ToDevice()
		// A failed doorbell comes first: no room would ever be made.
		why = cmp.Or(s.rang(qp.provider.PostSend(providerSends(wrs[:n]), signalLast)), why)
	}
	return n, s.refuse(why)
}

// advance counts posted requests, and reports whether the last must get a
// completion although it is Unsignaled. Keeping runs without one to half the queue
// means that a full queue always awaits a completion.
func (s *sendQueue) advance(wrs []SendWR) (signalLast bool) {
	s.head += uint32(len(wrs))
	i := len(wrs)
	for i > 0 && wrs[i-1].Flags&Unsignaled != 0 {
		i--
	}
	if i > 0 {
		s.silent = 0
	}
	s.silent += uint32(len(wrs) - i)
	if s.silent <= s.maxSilent {
		return false
	}
	s.silent = 0
	return true
}

// rang takes the outcome of a doorbell, and keeps a failure for its refusal to show.
func (s *sendQueue) rang(err error) reason {
	switch {
	case err == nil:
		return accepted
	case s.gate.Load()&gateRemoved != 0:
		return refusedRemoved
	}
	s.doorbellMu.Lock()
	defer s.doorbellMu.Unlock()
	s.doorbell = err
	return refusedDoorbell
}

// failDoorbell takes over from the fast path, and releases the queue's lock.
func (s *sendQueue) failDoorbell(err error) error {
	defer s.unlock()
	return s.refuse(s.rang(err))
}
