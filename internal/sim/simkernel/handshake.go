package simkernel

import (
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
)

// The life of a connection. The authority is core/cm.c, and for the events, cma_ib_handler.

// interval is how long an end waits for an answer. The dialler allows for the path too.
func (i *id) interval() time.Duration {
	if i.heard.verb == request || i.space == cmid.Datagram {
		return roughly(responseTime)
	}
	return roughly(responseTime) + 2*roughly(packetLife)
}

func (i *id) Connect(params cmid.Params) error {
	next, room := requestSent, requestRoom
	if i.space == cmid.Datagram {
		next, room = lookupSent, lookupRoom
	}
	return i.do(func() error {
		m, err := carrying(request, params, room)
		if err == nil {
			i.retries = m.Retries
			i.repeat(next, m, i.interval(), cmid.Unreachable)
		}
		return err
	}, routeResolved)
}

// receiveRequest takes one that is no repetition.
func (a *Adapter) receiveRequest(m message) {
	h, from := &a.host, m.from
	listener := h.ports[service{from.space, from.remote.Port()}]
	unheard, refused, next := refusalFor(reasonNoListener), refusalFor(reasonByProgram), requestReceived
	if from.space == cmid.Datagram {
		unheard, refused, next = answerFor(noService), answerFor(lookupRefused), lookupReceived
	}
	switch {
	case from.space == cmid.Connected && a.refuseStale(m):
	case h.refusing:
		a.respond(m, refused)
	case listener == nil || listener.state != listening:
		a.respond(m, unheard)
	case len(listener.events) < listener.backlog:
		i := a.fabric.newID(from.space)
		i.adapter, i.local, i.remote, i.muted = a, from.remote, from.local, true
		i.path, i.retries = path{m.source, from.path.tos, from.path.mtu}, m.Retries
		i.enter(next)
		h.ids[i] = struct{}{}
		h.meet(i, m)
		event := m.event(cmid.ConnectRequest)
		event.Request = i
		listener.report(event)
	case from.space == cmid.Datagram:
		a.respond(m, refused)
	}
}

// refuseStale refuses a message that names a QP which is connected already, ends that
// connection, and reports whether it has.
func (a *Adapter) refuseStale(m message) bool {
	old := a.host.byQP[m.qp()]
	if old == nil {
		return false
	}
	a.respond(m, refusalFor(reasonStale))
	old.disconnect()
	return true
}

func (i *id) Accept(params cmid.Params) error {
	if i.space == cmid.Datagram {
		return i.answer(lookupAccepted, params)
	}
	return i.do(func() error {
		params.Retries = 0
		m, err := carrying(reply, params, replyRoom)
		if err == nil {
			i.muted = false
			i.repeat(replySent, m, i.interval(), cmid.Unreachable)
		}
		return err
	}, requestReceived)
}

func (i *id) Confirm() error {
	return i.do(func() error {
		i.enter(established)
		i.send(message{verb: confirmation})
		return nil
	}, replyReceived)
}

func (i *id) Reject(privateData []byte) error {
	if i.space == cmid.Datagram {
		return i.answer(lookupRefused, cmid.Params{PrivateData: privateData})
	}
	return i.do(func() error {
		m, err := carrying(refusal, cmid.Params{PrivateData: privateData}, refusalRoom)
		if err == nil {
			m.status = reasonByProgram
			i.enter(ended)
			i.send(m)
		}
		return err
	}, requestSent, requestReceived, replySent, replyReceived)
}

func (i *id) Disconnect() error {
	return i.do(func() error {
		switch {
		case i.state < lookupSent:
			return syscall.EINVAL
		case i.state == disconnectReceived:
			i.enter(ended)
			i.send(message{verb: disconnected})
		default:
			i.disconnect()
		}
		return nil
	})
}

func (i *id) disconnect() {
	if i.state == established {
		i.repeat(disconnectSent, message{verb: disconnect}, i.interval(), cmid.Disconnected)
	}
}

// farewell returns what an ID that is closed says, once, if anything (cm_destroy_id).
func (i *id) farewell() (_ message, ok bool) {
	switch i.state {
	case lookupReceived:
		return answerFor(lookupRefused), true
	case requestSent:
		return refusalFor(reasonTimeout), true
	case requestReceived, replySent, replyReceived:
		return refusalFor(reasonByProgram), true
	case established:
		return message{verb: disconnect}, true
	case disconnectReceived:
		return message{verb: disconnected}, true
	}
	return message{}, false
}

// receive ignores a message that the ID's state has no use for.
func (i *id) receive(m message) {
	switch v := m.verb; {
	case v == answer && i.state == lookupSent:
		i.receiveAnswer(m)

	// A repetition shows that the peer has not heard from us.
	case v == request && i.state == requestReceived, v == reply && i.state == replyReceived && m.from == i.peer:
		i.send(message{verb: patience})
	case v == reply && i.state == established && m.from == i.peer:
		i.send(message{verb: confirmation})
	case v == disconnect && i.state >= ended:
		i.adapter.respond(m, message{verb: disconnected})

	case v == patience && i.in(requestSent, replySent):
		i.attempt.interval = roughly(patienceTime) + roughly(packetLife+1)
		i.attempt.timer.Reset(i.attempt.interval)
	case v == reply && i.state == requestSent:
		i.receiveReply(m)
	case v == confirmation && i.state == replySent:
		i.enter(established)
		i.report(cmid.Event{Type: cmid.Established})
	case v == refusal && i.state >= requestSent && i.state <= disconnectSent && i.isFromPeer(m):
		i.enter(ended)
		i.report(m.event(cmid.Rejected))
	case v == disconnect && i.in(replySent, established, disconnectSent):
		i.enter(disconnectReceived)
		i.report(cmid.Event{Type: cmid.Disconnected})
	case v == disconnected && i.state == disconnectSent:
		i.enter(ended)
		i.report(cmid.Event{Type: cmid.Disconnected})
	case v == disconnected && i.state == disconnectReceived:
		i.enter(ended)
	}
}

// isFromPeer tells the peer from a second ID that a late repetition of a request has made.
func (i *id) isFromPeer(m message) bool {
	return i.peer == nil || m.from == i.peer || i.state == replySent
}

func (i *id) receiveReply(m message) {
	if i.adapter.refuseStale(m) {
		return
	}
	i.enter(replyReceived)
	i.adapter.host.meet(i, m)
	i.report(m.event(cmid.ConnectResponse))
}
