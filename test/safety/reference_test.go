//go:build linux

package safety_test

import (
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// reference is the random walk's idea of what the library owes it.
type reference struct {
	mu     sync.Mutex
	lastID uint64
	// open has the requests that have been posted, or are about to be, and may yet complete.
	open     map[uint64]*request
	tally    map[string]int
	harmless []uverbs.Status
}

// session is a connection's life up to its reset or close.
type session struct {
	// harmed is set before anything that may fail a request.
	harmed bool
	// owed counts the open requests that must complete.
	owed int
	// undelivered counts the messages that no receive has taken.
	undelivered map[message]int
}

// message is all that a receiver can tell of one.
type message struct {
	imm    uint32
	length int
}

type request struct {
	session *session
	qp      uverbs.QPN
	op      uverbs.Opcode
	// length is that of a send, or of the header before a received message.
	length int
	silent bool
}

func (req *request) tallyMessage(id uint64, change int) {
	switch req.op {
	case uverbs.OpSendImm:
		req.session.undelivered[message{uint32(id), req.length}] += change
	case uverbs.OpSend:
		req.session.undelivered[message{0, req.length}] += change
	default:
	}
}

// expect comes before a post, since any goroutine may poll the completion at once.
func (r *reference) expect(req request) (id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastID++
	r.open[r.lastID] = &req
	if !req.silent {
		req.session.owed++
	}
	req.tallyMessage(r.lastID, 1)
	return r.lastID
}

// withdraw takes back a request that the queue refused.
func (r *reference) withdraw(id uint64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	req := r.take(id)
	if req == nil {
		return fmt.Errorf("request %d was refused, but has completed", id)
	}
	req.tallyMessage(id, -1)
	return nil
}

func (r *reference) take(id uint64) *request {
	req := r.open[id]
	delete(r.open, id)
	if req != nil && !req.silent {
		req.session.owed--
	}
	return req
}

// harmlessOn returns the failures that harm to a connection can cause. A local
// protection error, above all, would mean that a region was released early.
func harmlessOn(dev *uverbs.Device) []uverbs.Status {
	peerIsGone := uverbs.StatusRetryExceeded
	switch {
	case rdmatest.IsIWARP(dev):
		peerIsGone = uverbs.StatusLocalOperation // TCP has refused it (siw_qp_sq_process).
	case rdmatest.Reliable(dev) == uverbs.SRD:
		peerIsGone = uverbs.StatusRemoteInvalidRequest
	}
	return []uverbs.Status{uverbs.StatusFlushed, uverbs.StatusRemoteAccess, peerIsGone}
}

func (r *reference) complete(wc uverbs.Completion) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	var wrong string
	switch req := r.take(wc.ID); {
	case req == nil:
		wrong = "was never posted, has completed before, or was dropped"
	case wc.QP != req.qp || wc.Op != req.op:
		wrong = fmt.Sprintf("was a %v on QP %d", req.op, req.qp)
	case wc.Status != uverbs.StatusSuccess:
		r.tally["failure"]++
		if !req.session.harmed || !slices.Contains(r.harmless, wc.Status) {
			wrong = "had no reason to fail so"
		}
	case req.silent:
		wrong = "was to succeed in silence"
	case wc.Op == uverbs.OpRecv:
		got := message{wc.Imm, wc.Len - req.length}
		req.session.undelivered[got]--
		r.tally["message"]++
		if req.session.undelivered[got] < 0 {
			wrong = "took a message that nobody sent, or took it again"
		}
	default:
		r.tally["success"]++
		if wc.Len != req.length {
			wrong = fmt.Sprintf("had %d bytes", req.length)
		}
	}
	if wrong != "" {
		return fmt.Errorf("the request %s: %+v", wrong, wc)
	}
	return nil
}

func (r *reference) harm(s *session) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.harmed = true
}

func (r *reference) owed(s *session) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return s.owed
}

// forget ends a session, after which none of its requests may complete.
func (r *reference) forget(s *session) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, req := range r.open {
		if req.session == s {
			delete(r.open, id)
		}
	}
}

func (r *reference) count(what string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tally[what]++
}
