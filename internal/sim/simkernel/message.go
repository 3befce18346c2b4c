package simkernel

import (
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
)

// verb is a kind of message between connection managers.
type verb int

const (
	request      verb = iota + 1 // REQ, or for a datagram service SIDR_REQ
	reply                        // REP
	confirmation                 // RTU
	patience                     // MRA
	refusal                      // REJ
	disconnect                   // DREQ
	disconnected                 // DREP
	answer                       // SIDR_REP
)

// What include/rdma/ib_cm.h and struct cma_hdr leave for a program in each.
const requestRoom, replyRoom, refusalRoom, lookupRoom, answerRoom = 56, 196, 148, 180, 136

// Of enum ib_cm_rej_reason.
const reasonTimeout, reasonNoListener, reasonStale, reasonByProgram = 4, 8, 10, 28

// The constants of core/cma.c. Times are powers of two of 4.096 µs.
const (
	tries        = 1 + 15
	responseTime = 20
	patienceTime = 24
)

// roughly converts a time as cm_convert_to_ms does.
func roughly(code int) time.Duration { return time.Millisecond << (code - 8) }

// A message names its ends by their IDs, as the real ones do by numbers.
type message struct {
	verb
	source *Adapter
	// from is nil if no ID has sent it, and to if the sender has not heard from one.
	from, to *id
	cmid.Params
	status int32
}

func (m message) qp() remoteQP { return remoteQP{m.source, m.QP} }

// carrying returns a message with its private data padded to the room that it has.
func carrying(v verb, params cmid.Params, room int) (message, error) {
	if len(params.PrivateData) > room {
		return message{}, syscall.EINVAL
	}
	const maxRetries = 7
	params.PrivateData = slices.Concat(params.PrivateData, make([]byte, room-len(params.PrivateData)))
	params.Retries, params.RNRRetries = min(params.Retries, maxRetries), min(params.RNRRetries, maxRetries)
	return message{verb: v, Params: params}, nil
}

func refusalFor(reason int32) message {
	return message{verb: refusal, status: reason, Params: cmid.Params{PrivateData: make([]byte, refusalRoom)}}
}

// event shows a message as its receiver's program sees it.
func (m message) event(t cmid.EventType) cmid.Event {
	e := cmid.Event{Type: t, Status: m.status, Params: m.Params}
	e.PrivateData, e.ReadDepth, e.ResponderDepth = slices.Clone(m.PrivateData), m.ResponderDepth, m.ReadDepth
	return e
}

// send delivers a message before it returns, and so any answer too. The ID must
// therefore be in its next state already.
func (i *id) send(m message) {
	m.from, m.to = i, i.peer
	i.adapter.transmit(i.path.to, m)
}

// repeat sends a message until the ID leaves the state, and otherwise ends with the event.
func (i *id) repeat(s state, m message, interval time.Duration, event cmid.EventType) {
	i.enter(s)
	i.insist(func() { i.send(m) }, tries, interval, ended, event)
}

// respond answers a message for which there is no ID.
func (a *Adapter) respond(to, response message) {
	response.to = to.from
	a.transmit(to.source, response)
}

func (a *Adapter) transmit(to *Adapter, m message) {
	m.source = a
	switch {
	case to == nil || !a.reaches(to):
	case to.host.holds > 0 || len(to.host.held) > 0:
		to.host.held = append(to.host.held, m)
	default:
		to.receive(m)
	}
}

func (a *Adapter) receive(m message) {
	i := m.to
	if i == nil {
		i = a.host.byPeer[m.from]
	}
	switch {
	case i != nil:
		i.receive(m)
	case m.verb == request:
		a.receiveRequest(m)
	}
}
