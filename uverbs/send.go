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
	shortcuts   [256]shortcut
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
	s := &qp.send
	s.lock()
	why := accepted
	if !s.fits(len(wrs)) {
		n, why = s.fit(len(wrs))
		wrs = wrs[:n]
	}
	if n = s.admitOrdinary(s.head, wrs); n < len(wrs) {
		n, why = s.admitRest(wrs, n, why)
	}
	if n > 0 {
		wrs = wrs[:n]
		silent := uint32(0)
		if wrs[n-1].Flags&Unsignaled != 0 {
			silent = s.silentAfter(wrs)
		}
		signalLast := s.advance(uint32(n), silent)
		race.ToDevice()
		if qp.provider.PostSend(providerSends(wrs), signalLast) != nil && why == accepted {
			why = s.whyNoDoorbell()
		}
	}
	s.unlock()
	return n, s.refuse(why)
}

// admitRest goes on from wrs[n]. It returns how many are accepted in all, and the
// reason for stopping there, which is why if it reached the end.
func (s *sendQueue) admitRest(wrs []SendWR, n int, why reason) (int, reason) {
	for ; n < len(wrs); n += s.admitOrdinary(s.head+uint32(n), wrs[n:]) {
		if refused := s.admit(s.head+uint32(n), &wrs[n]); refused != accepted {
			return n, refused
		}
		n++
	}
	return n, why
}

// silentAfter returns how many requests in a row will have no completion once wrs are posted.
func (s *sendQueue) silentAfter(wrs []SendWR) uint32 {
	for i := len(wrs) - 1; i >= 0; i-- {
		if wrs[i].Flags&Unsignaled == 0 {
			return uint32(len(wrs) - 1 - i)
		}
	}
	return s.silent + uint32(len(wrs))
}

// advance counts n posted requests, after which the last silent have no
// completion, and reports whether the very last must get one after all. Keeping
// such runs to half the queue means that a full queue always awaits a completion.
func (s *sendQueue) advance(n, silent uint32) (signalLast bool) {
	s.head += n
	if signalLast = silent > s.depth/2; signalLast {
		silent = 0
	}
	s.silent = silent
	return signalLast
}

func (s *sendQueue) whyNoDoorbell() reason {
	if s.gate.Load() != 0 {
		return s.whyShut()
	}
	return refusedDoorbell
}
