package engine

import "github.com/goverbs/goverbs/internal/sim/onesided"

// execute runs a request whole, and returns the status of its completion. The payload
// is read only now, so a driver that reuses a buffer before then sends the wrong bytes.
func (q *qp) execute(e *sendEntry) status {
	d := q.dev
	a := d.ahs.find(e.ah())
	switch op := e.opcode(); {
	case op > opWrite, op != opSend && (q.transport == UD || e.has(sendInline)), op == opRead && e.has(sendImmediate):
		return unsupportedOp
	case a == nil || a.pd != q.pd:
		return invalidAH
	}
	local := &d.fabric.local
	*local = (*local)[:0]
	if s := q.gather(local, e); s != success {
		return s
	}

	size := local.size()
	s := q.transmit(a, e, *local)
	if q.transport == UD { // which never hears from the other side
		s = success
	}
	if s == success {
		[...]*Tally{opSend: &d.counters.Sends, opRead: &d.counters.Reads, opWrite: &d.counters.Writes}[e.opcode()].add(size)
	}
	return s
}

// gather adds a request's own memory to local.
func (q *qp) gather(local *spans, e *sendEntry) status {
	switch {
	case e.opcode() != opSend:
		b, right := e.buffer(1), Access(0)
		if e.opcode() == opRead {
			right = LocalWrite
		}
		if e.count() != MaxRDMASlices || b.length != e.buffer(0).length || b.length > MaxRDMA {
			return localBadLength
		}
		if !q.resolve(local, b, right) {
			return invalidLocalKey
		}
	case e.has(sendInline):
		if e.count() > MaxInline {
			return localBadLength
		}
		*local = append(*local, e.data()[:e.count()])
	case e.count() > MaxSendSlices:
		return localBadLength
	default:
		for i := range e.count() {
			if !q.resolve(local, e.buffer(i), 0) {
				return invalidLocalKey
			}
		}
		if local.size() > MTU {
			return localBadLength
		}
	}
	return success
}

func (q *qp) transmit(a *ah, e *sendEntry, local spans) status {
	d, carried := q.dev, local.size()
	if e.opcode() == opRead {
		carried = 0
	}
	d.counters.Transmitted.add(carried)
	peer := d.fabric.find(a.gid)
	if peer == nil || peer != d && (d.isolated || peer.isolated) {
		if a.answered {
			return unresponsive
		}
		return unreachable
	}
	a.answered = a.answered || q.transport == SRD
	peer.counters.Arrived.add(carried)

	s := remoteBadQP
	if to := peer.qps.find(e.destination()); to != nil && to.accepts(q, e) {
		s = to.respond(q, e, local)
	}
	if q.transport == UD && (s == remoteBadQP || s == remoteNotReady) {
		peer.counters.Dropped++
	}
	return s
}

func (q *qp) accepts(from *qp, e *sendEntry) bool {
	return q.transport == from.transport && q.State >= StateRTR && q.State != StateError && q.QKey == e.qkey()
}

// respond is the responder's half of a request, whose own memory is at payload.
func (q *qp) respond(from *qp, e *sendEntry, payload spans) status {
	d, op, size := q.dev, e.opcode(), payload.size()
	back := q.pd.ahs[from.dev.config.GID]
	target := &d.fabric.remote
	*target = (*target)[:0]
	switch {
	case op != opSend && back == nil:
		return remoteUnknownPeer
	case op == opRead && !q.resolve(target, e.buffer(0), RemoteRead), op == opWrite && !q.resolve(target, e.buffer(0), RemoteWrite):
		return remoteBadAddress
	case op == opRead:
		d.access(onesided.Transfer{Shared: *target, Local: payload}, size)
		d.counters.ReadsServed.add(size)
		d.counters.Transmitted.add(size)
		from.dev.counters.Arrived.add(size)
		return success
	case (op == opSend || e.has(sendImmediate)) && q.rq.count == 0:
		return remoteNotReady
	case op == opWrite:
		d.access(onesided.Transfer{Shared: *target, Local: payload, Writes: true}, size)
		d.counters.WritesServed.add(size)
		if !e.has(sendImmediate) {
			return success
		}
	}

	r := q.rq.take()
	c := completion{
		id: r.id, opcode: op, receive: true, length: size, ah: unknownAH, sourceQP: from.Number,
		hasImmediate: e.has(sendImmediate), immediate: e.immediate(),
	}
	if back != nil {
		c.ah = back.number
	} else if q.receiveCQ.Sources {
		c.source = &from.dev.config.GID
	}
	answer := success
	if op == opSend {
		c.status, answer = q.scatter(r, target, payload)
		c.length += len(q.header())
	}
	q.complete(c)
	return answer
}

// access executes a read or write of the device's memory.
func (d *Device) access(t onesided.Transfer, size int) {
	if d.reordering {
		t.RunBackwards(size)
	} else {
		t.Run(size)
	}
}

// header is what comes before a message in its receive.
func (q *qp) header() []byte {
	if q.transport == UD {
		return junkHeader
	}
	return nil
}

// scatter puts a message in a receive, and returns the status at each end.
func (q *qp) scatter(r *receive, target *spans, payload spans) (receiver, sender status) {
	for _, b := range r.buffers[:r.count] {
		if !q.resolve(target, b, LocalWrite) {
			return invalidLocalKey, remoteAbort
		}
	}
	if len(q.header())+payload.size() > target.size() {
		return localBadLength, remoteBadLength
	}
	target.fill(q.header()).fill(payload...)
	q.dev.counters.Receives.add(payload.size())
	return success, success
}
