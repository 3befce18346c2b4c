package engine

import "slices"

const atomicSize = 8

// message is a request on its way to a responder.
type message struct {
	operation
	opcode    opcode
	from      *qp
	local     spans // the payload, or where the response goes
	length    uint64
	remote    pointer
	immediate uint32
	solicited bool

	operand, compare uint64

	path      Path   // of a datagram or a DC request
	qkey      uint32 // of a datagram
	srqNumber uint32 // of an XRC request

	// The responder serves it from these.
	srq *srq
	pd  uint32

	corrupt  bool
	rnrTimer uint8 // the responder's, if it had no receive
}

func (q *qp) readSendCounter() bool {
	counter := uint16(q.dev.loadRecord(q.Record + sendCounter))
	if int(counter-q.sent) > q.SendBlocks {
		q.dev.faultf("QP %#x: the doorbell record moves from block %#x to %#x in a ring of %d", q.number, q.sent, counter, q.SendBlocks)
		return false
	}
	q.announced = counter
	return true
}

// fetch copies the WQE at a block index out of the ring.
func (q *qp) fetch(index uint16) wqe {
	w := q.dev.fabric.scratch.send[:]
	size := segmentSize
	for block := 0; block*blockSize < size; block++ {
		slot := (int(index) + block) % q.SendBlocks
		q.dev.read(w[block*blockSize:][:blockSize], q.Buffer, q.RQ.bytes()+slot*blockSize)
		size = max(size, ctrlSegments.Int(w)*segmentSize)
	}
	return w[:size]
}

// runSends executes or flushes announced WQEs until one has to wait.
func (q *qp) runSends() {
	for q.sent != q.announced && q.state >= StateRTS && (q.state != StateRTS || !q.waiting) {
		w := q.fetch(q.sent)
		blocks := uint16(blocksFor(len(w)))
		if blocks > q.announced-q.sent {
			q.dev.faultf("QP %#x: the WQE at block %#x runs past the doorbell record", q.number, q.sent)
			return
		}
		e, s := completion{kind: cqeRequest}, flushed
		if q.state == StateRTS {
			s = q.attempt(w, &e)
			if q.waiting {
				return
			}
		}
		if s != success {
			e = completion{kind: cqeRequestError}
			q.failSend()
		}
		if s != success || ctrlSignaled.Bool(w) {
			cqeSendOpcode.Set(e.entry[:], uint64(w.opcode()))
			q.completeSend(&e, q.sent, s)
		}
		q.sent += blocks
		q.attempts, q.timeouts, q.rnrs = 0, 0, 0
		q.endStall()
	}
}

// failSend stops the whole of a reliable QP, but only the send queue of others.
func (q *qp) failSend() {
	switch {
	case q.state != StateRTS:
	case q.Transport == UC || q.Transport.datagram():
		q.state = StateSendError
	default:
		q.fail()
	}
}

// attempt executes w once. If it has to be tried again, q is left waiting.
func (q *qp) attempt(w wqe, e *completion) syndrome {
	q.attempts++
	if q.attempts == 1 {
		q.backoff = 0
		q.recordSend(w)
	}
	switch s := q.execute(w, e); s {
	case absent:
		if !q.awaitLocalPage(w) {
			return localProtection
		}
		fallthrough
	case paging:
		q.awaitChange()
		return s
	case unanswered:
		q.awaitAnswer()
		return s
	case notReady:
		return q.awaitResponder(q.dev.fabric.scratch.message.rnrTimer)
	default:
		return s
	}
}

func (q *qp) execute(w wqe, e *completion) syndrome {
	if q.Transport == Frames && q.Kernel {
		return success
	}
	if q.timeouts > q.attr.Retries {
		return retriesExceeded
	}
	if q.stalled(false) {
		return paging
	}
	o := operations[w.opcode()]
	switch {
	case !slices.Contains(o.transports, q.Transport),
		o.right == RemoteAtomic && q.dev.config.NoAtomics,
		ctrlModifier.Bool(w), !ctrlSegments.Bool(w),
		ctrlQP.Uint32(w) != q.number, uint16(ctrlIndex.Get(w)) != q.sent:
		return localOperation
	case w.opcode() == opNop:
		return success
	case w.opcode() == opUMR:
		return q.modifyKey(w)
	}

	p, ok := w.split(q.Transport, o)
	if !ok || q.Transport.addressed() && !avExtended.Bool(p.av) {
		return localOperation
	}
	m := &q.dev.fabric.scratch.message
	if s := q.compose(m, w, o, p); s != success {
		return s
	}
	cqeByteCount.Set(e.entry[:], m.length)
	if q.Transport == Frames {
		return q.sendFrame(m, p.eth)
	}
	if q.Transport.datagram() {
		q.sendDatagram(m, p.av)
		return success
	}
	if o.fetches() && ctrlSignaled.Bool(w) && m.length <= uint64(q.scatterSendLimit()) {
		e.payload = q.dev.fabric.scratch.small[:m.length]
		m.local = append(m.local[:0], e.payload)
	}
	var s syndrome
	if q.Transport == DCI {
		s = q.sendDynamic(m, p.av)
	} else {
		s = q.sendConnected(m)
	}
	if s == success && o.fetches() && e.payload == nil {
		q.bus.scatter(p.data, m.length)
	}
	return s
}

// scatterSendLimit declines to scatter into 128-byte CQEs, as an adapter may:
// libmlx5 would look for the bytes at the wrong offset (mlx5_parse_cqe).
func (q *qp) scatterSendLimit() int {
	if q.sendCQ.EntrySize != cqeSize {
		return 0
	}
	return min(q.ScatterSend, cqeData.End())
}

func (q *qp) compose(m *message, w wqe, o operation, p parts) syndrome {
	right, local := LocalRead, &q.dev.fabric.scratch.local
	if o.fetches() {
		right = LocalWrite
	}
	length, s := q.gather(local, p.data, right)
	if s != success {
		return s
	}
	*m = message{
		operation: o, opcode: w.opcode(), from: q, local: *local, length: length,
		immediate: ctrlImmediate.Uint32(w), solicited: ctrlSolicited.Bool(w),
	}
	if q.Transport == XRC {
		m.srqNumber = xrcSRQ.Uint32(p.xrc)
	}
	if o.right != 0 {
		m.remote = pointer{remoteKey.Uint32(p.remote), remoteAddress.Get(p.remote), length}
	}
	if o.right == RemoteAtomic {
		if length != atomicSize {
			return localLength
		}
		m.operand, m.compare = atomicOperand.Get(p.atomic), atomicCompare.Get(p.atomic)
	}
	return success
}

// gather sets s to the memory that a send WQE's data segments name.
func (q *qp) gather(s *spans, list []byte, right Access) (length uint64, _ syndrome) {
	*s = (*s)[:0]
	limit := uint64(1) << q.attr.LogMaxMessage
	if q.Transport == KeyUpdates {
		limit = 1 << LogMaxMessage // page lists cross no link
	}
	for len(list) > 0 {
		if dataInline.Bool(list) {
			data, rest, ok := inlineBytes(list)
			if !ok || right != LocalRead {
				return 0, localOperation
			}
			length += uint64(len(data))
			if length > limit {
				return 0, localLength
			}
			*s, list = append(*s, data), rest
			continue
		}
		r := decodePointer(list)
		length += r.length
		if length > limit {
			return 0, localLength
		}
		u := use{pd: q.attr.PD, qp: q.number, right: right, anyPD: q.Transport == KeyUpdates}
		if outcome := q.dev.translate(s, r, u); outcome != success {
			return 0, outcome
		}
		if right == LocalRead {
			q.bus.read(r.length)
		}
		list = list[segmentSize:]
	}
	return length, success
}

// sendConnected carries m to the peer of a connected QP.
func (q *qp) sendConnected(m *message) syndrome {
	mtu := uint64(q.attr.MTU)
	next := (q.attr.SendPSN + uint32(max(1, (m.length+mtu-1)/mtu))) & indexMask
	peer := q.peer()
	if peer != nil && (!q.port().carries(peer.port(), min(m.length, mtu)) || q.dev.interfere(m)) {
		peer = nil
	}

	if q.Transport == UC {
		q.attr.SendPSN = next
		if peer != nil {
			peer.attr.ReceivePSN = next
			peer.respond(m)
		}
		return success
	}

	// Out of sequence, or with nowhere to send the answer, it is as good as lost.
	if peer == nil || peer.attr.ReceivePSN != q.attr.SendPSN || peer.peer() != q {
		return unanswered
	}
	s := peer.respond(m)
	if s == success {
		q.attr.SendPSN, peer.attr.ReceivePSN = next, next
	}
	return s
}

// peer returns the QP that takes a connected QP's packets, or nil.
func (q *qp) peer() *qp {
	if to := q.port().route(&q.attr.Path); to != nil {
		if peer := to.find(q.attr.RemoteQP); peer.accepts(to, q) {
			return peer
		}
	}
	return nil
}

// carries reports whether a packet's payload fits both ends of a link.
func (p *port) carries(to *port, payload uint64) bool {
	return payload <= uint64(min(p.MTU, to.MTU))
}
