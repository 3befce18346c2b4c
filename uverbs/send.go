package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// sendQueue adds to a workQueue what only sends need. Its fields are the poster's.
type sendQueue struct {
	// silent counts the requests since the last one that will have a completion.
	silent uint32
	// resets counts the times that request numbers began anew.
	resets uint32
	// refused holds, for each opcode, why it cannot be posted now.
	refused     [driver.Opcodes]reason
	maxReadSGEs uint32
	datagram    bool
	shortcuts   [driver.Opcodes]shortcut
	workQueue
}

// PostSend posts requests in order, with one doorbell, and returns how many it
// posted. If that is not all, the error is about wrs[n], and the rest are untouched.
// If it is all, an error means that the device is gone and will not run them.
//
// Each posted request has exactly one completion, unless it is [Unsignaled] and
// succeeds, or the QP is reset or closed first. The memory of its slices belongs
// to the device until then.
func (qp *QP) PostSend(wrs ...SendWR) (n int, err error) {
	// The compiler takes an atomic load through a request for a write to it, and
	// would then copy the string in Inline: []byte(s).
	s, batch := &qp.send, lend[SendWR](wrs)
	if s.locked {
		s.mu.Lock()
	}
	if n = len(batch); n > 0 && (s.fits(n) || s.fitsNow(n)) && s.admitOrdinary(batch) {
		signalLast := false
		if batch[n-1].Flags&Unsignaled == 0 {
			s.head, s.silent = s.head+uint32(n), 0
		} else {
			signalLast = s.advance(batch)
		}
		race.ToDevice()
		if qp.provider.PostOrdinary(providerSends(batch), signalLast) != nil {
			err = s.refuse(s.whyNoDoorbell())
		}
	} else {
		n, err = qp.postAnySend(batch)
	}
	if s.locked {
		s.mu.Unlock()
	}
	return n, err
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
		if qp.provider.PostSend(providerSends(wrs[:n]), signalLast) != nil && why == accepted {
			why = s.whyNoDoorbell()
		}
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
	if s.silent += uint32(len(wrs) - i); s.silent <= s.depth/2 {
		return false
	}
	s.silent = 0
	return true
}

func (s *sendQueue) whyNoDoorbell() reason {
	if s.gate.Load() != 0 {
		return s.whyShut()
	}
	return refusedDoorbell
}
