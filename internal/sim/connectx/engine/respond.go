package engine

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/sim/onesided"
)

// respond executes any request but a datagram at its destination, and returns
// the answer. A UC requester never hears it.
func (q *qp) respond(m *message) syndrome {
	if q.state == StateRTR && !q.established {
		q.established = true
		q.dev.raise(EventEstablished, q.number)
	}
	m.rnrTimer = q.attr.RNRTimer
	ours, theirs := uint64(q.attr.MTU), uint64(m.from.attr.MTU)
	switch {
	case !q.admit(m),
		ours != theirs && m.length > min(ours, theirs),
		q.attr.Access&m.right != m.right,
		m.right == RemoteAtomic && (m.remote.address%atomicSize != 0 || q.dev.config.NoAtomics):
		return q.refuse(remoteInvalid, EventInvalidRequest)
	case m.from.stalled(true):
		return paging
	case m.right == 0:
		return q.respondToSend(m)
	}

	// An empty transfer names no memory, so its key is not checked.
	target := &q.dev.fabric.scratch.remote
	*target = (*target)[:0]
	outcome := success
	if m.length > 0 {
		outcome = q.dev.translate(target, m.remote, use{pd: m.pd, qp: q.number, right: m.right})
	}
	switch allowed := outcome == success; {
	case outcome == absent && q.awaitRemotePage(m):
		return notReady
	case m.opcode == opWriteImmediate && (allowed || q.Transport != UC):
		return q.respondToWriteImmediate(m, *target, allowed)
	case !allowed:
		return q.refuse(remoteAccess, EventAccessError)
	case m.right == RemoteAtomic:
		q.swap(m, *target)
	default:
		q.access(m, *target)
	}
	return success
}

// refuse fails a reliable responder over a request that consumed no receive.
// An unreliable one just drops the request, and a DC target has others to serve.
func (q *qp) refuse(s syndrome, why EventType) syndrome {
	if q.Transport != UC && q.Transport != DCT {
		q.dev.raise(why, q.number)
		q.fail()
	}
	return s
}

// place moves the payload, which ends where dst does.
func (m *message) place(dst spans, skip int, src spans) {
	dst.copyFrom(skip, src...)
	m.spoil(dst)
}

// access executes an RDMA write or read of q's memory.
func (q *qp) access(m *message, target spans) {
	t, length := onesided.Transfer{Shared: target, Local: m.local, Writes: m.right == RemoteWrite}, int(m.length)
	if q.dev.reordering {
		t.RunBackwards(length)
	} else {
		t.Run(length)
	}
	if t.Writes {
		q.bus.write(m.length)
		m.spoil(target)
	} else {
		q.bus.read(m.length)
		m.spoil(m.local)
	}
}

// spoil does any mischief that is due to a payload that has been placed.
func (m *message) spoil(dst spans) {
	if m.corrupt {
		// Counted only now, since a message that is refused places nothing.
		m.corrupt = false
		m.from.dev.mischief.Corrupt--
		dst.invertLast()
	}
}

// swap executes an atomic. Memory holds values in the host's byte order, which
// is the mode that the kernel selects.
func (q *qp) swap(m *message, target spans) {
	var before, after [atomicSize]byte
	onesided.Transfer{Shared: target, Local: spans{before[:]}}.Run(atomicSize)
	value := binary.NativeEndian.Uint64(before[:])
	q.bus.read(atomicSize)
	if adds := m.opcode == opFetchAdd; adds || value == m.compare {
		result := m.operand
		if adds {
			result += value
		}
		binary.NativeEndian.PutUint64(after[:], result)
		onesided.Transfer{Shared: target, Local: spans{after[:]}, Writes: true}.Run(atomicSize)
		q.bus.write(atomicSize)
	}
	m.place(m.local, 0, spans{before[:]})
}

func (q *qp) respondToWriteImmediate(m *message, target spans, allowed bool) syndrome {
	r, ok := q.takeReceive(m.srq)
	if !ok {
		return notReady
	}
	if !allowed {
		q.failReceive(r, localAccess)
		return remoteAccess
	}
	q.access(m, target)
	e := m.completion(m.length)
	q.completeReceive(r, &e, success)
	return success
}

func (q *qp) respondToSend(m *message) syndrome {
	r, ok := q.takeReceive(m.srq)
	if !ok {
		return notReady
	}
	target, s := q.scatter(r, m.length)
	if s == absent && q.awaitReceivePage(m, r) {
		return notReady
	}
	if s != success {
		q.failReceive(r, s)
		if s == localLength {
			return remoteInvalid
		}
		return remoteOperation
	}
	if m.opcode == opSendInvalidate {
		key := q.dev.usable(m.immediate, use{pd: m.pd, qp: q.number})
		if key == nil || !key.RemoteInvalidate {
			q.failReceive(r, localAccess)
			return remoteAccess
		}
		key.Free, key.QP = true, AnyQP
	}

	e := m.completion(m.length)
	if c, _ := q.inbox(r); m.length <= uint64(min(q.ScatterReceive, c.EntrySize/2)) {
		e.payload = q.dev.fabric.scratch.small[:m.length]
		target = append(target[:0], e.payload)
	} else {
		q.bus.scatter(r.list, m.length)
	}
	m.place(target, 0, m.local)
	q.completeReceive(r, &e, success)
	return success
}

// scatter returns the first length bytes of a receive's memory. Segments that
// the message does not reach are not checked.
func (q *qp) scatter(r receive, length uint64) (spans, syndrome) {
	target := &q.dev.fabric.scratch.remote
	*target = (*target)[:0]
	for list := r.list; length > 0; list = list[segmentSize:] {
		if len(list) == 0 || dataKey.Get(list) == EndOfList {
			return nil, localLength
		}
		p := decodePointer(list)
		p.length = min(p.length, length)
		if s := q.dev.translate(target, p, use{pd: r.pd, qp: q.number, right: LocalWrite}); s != success {
			return nil, s
		}
		length -= p.length
	}
	return *target, success
}

func (q *qp) failReceive(r receive, s syndrome) {
	if s == absent {
		s = localProtection
	}
	if q.Transport != DCT {
		q.fail()
	}
	q.completeReceive(r, &completion{kind: cqeResponseError}, s)
}

// completion starts the CQE of the receive that m consumed.
func (m *message) completion(length uint64) completion {
	e := completion{kind: m.received, solicited: m.solicited}
	entry, from := e.entry[:], m.from
	cqeByteCount.Set(entry, length)
	cqeSourceQP.Set(entry, uint64(from.number))
	if from.Transport == GSI {
		cqeSourceQP.Set(entry, gsiNumber)
	}
	if m.received == cqeSend {
		cqeImmediate.Set(entry, uint64(from.pkey()))
	} else {
		cqeImmediate.Set(entry, uint64(m.immediate))
	}
	if p := from.port(); !p.Ethernet {
		cqeSourceLID.Set(entry, uint64(p.LID))
		cqeSL.Set(entry, uint64(from.attr.Path.SL))
		if from.Transport == DCI {
			cqeSL.Set(entry, uint64(m.path.SL))
		}
	}
	return e
}
