package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// Write posts an [OpWrite] of local to remote. Like the other calls named after an
// operation, it is the simplest and cheapest way to post one request with no flags,
// and is otherwise the same as [QP.PostSend], which is better for batches.
func (qp *QP) Write(id uint64, local Slice, remote Remote) error {
	return qp.postSlice(OpWrite, id, local, &remote)
}

// Read posts an [OpRead] from remote into local.
func (qp *QP) Read(id uint64, local Slice, remote Remote) error {
	return qp.postSlice(OpRead, id, local, &remote)
}

// Send posts an [OpSend] of local on a connection. A datagram needs [QP.PostSend].
func (qp *QP) Send(id uint64, local Slice) error { return qp.postSlice(OpSend, id, local, &noRemote) }

// WriteInline is [QP.Write] for up to MaxInline bytes, which need no registration
// and are copied before it returns.
func (qp *QP) WriteInline(id uint64, data []byte, remote Remote) error {
	return qp.postInline(OpWrite, id, data, &remote)
}

// SendInline is to [QP.Send] what [QP.WriteInline] is to Write.
func (qp *QP) SendInline(id uint64, data []byte) error {
	return qp.postInline(OpSend, id, data, &noRemote)
}

var noRemote Remote

func (qp *QP) postSlice(op Opcode, id uint64, local Slice, remote *Remote) (err error) {
	s := &qp.send
	if s.locked {
		s.mu.Lock()
	}
	if !s.hasRoom(1) {
		if !s.fitsNow(1) {
			return qp.postLone(op, id, local, nil, remote)
		}
	}
	rule := &s.fastRules[op]
	switch {
	case s.gate.Load() != 0, rule.extra != 0, !rule.takesLength(local.length), !rule.takesRegion(local.mr, s.permit),
		rule.remote != 0 && (!remote.covers(local.length) || !remote.grants(rule.remote) && !remote.mayGrant()):
		return qp.postLone(op, id, local, nil, remote)
	}
	s.receipts[s.head&s.mask].note(s.head+1, id, op, 0, local.length, local.mr.tag)
	s.head, s.silent = s.head+1, 0
	race.ToDevice()
	err = qp.provider.PostOne(driver.Opcode(op), local.addr, uint32(local.length), local.mr.region.LKey, remote.Addr, uint32(remote.Key))
	if err != nil {
		return s.failDoorbell(err)
	}
	if s.locked {
		s.mu.Unlock()
	}
	return nil
}

func (qp *QP) postInline(op Opcode, id uint64, data []byte, remote *Remote) (err error) {
	s := &qp.send
	if s.locked {
		s.mu.Lock()
	}
	if !s.hasRoom(1) {
		if !s.fitsNow(1) {
			return qp.postLone(op, id, Slice{}, driver.Lend[byte](data), remote)
		}
	}
	rule := &s.fastRules[op]
	switch {
	case s.gate.Load() != 0, rule.extra != 0, !rule.takesInline(len(data)),
		rule.remote != 0 && (!remote.covers(uint64(len(data))) || !remote.grants(rule.remote) && !remote.mayGrant()):
		return qp.postLone(op, id, Slice{}, driver.Lend[byte](data), remote)
	}
	s.receipts[s.head&s.mask].note(s.head+1, id, op, 0, uint64(len(data)), 0)
	s.head, s.silent = s.head+1, 0
	race.ToDevice()
	err = qp.provider.PostInline(driver.Opcode(op), driver.Lend[byte](data), remote.Addr, uint32(remote.Key))
	if err != nil {
		return s.failDoorbell(err)
	}
	if s.locked {
		s.mu.Unlock()
	}
	return nil
}

// postLone takes over from the fast path, and releases the queue's lock.
func (qp *QP) postLone(op Opcode, id uint64, local Slice, data []byte, remote *Remote) error {
	_, err := qp.postOthers(driver.Lend[SendWR]([]SendWR{{ID: id, Op: op, Local: local, Inline: data, Remote: *remote}}))
	return err
}

// Recv posts one receive into local, as [QP.PostRecv] would.
func (qp *QP) Recv(id uint64, local Slice) error {
	q := &qp.recv
	if q.locked {
		q.mu.Lock()
	}
	if !q.hasRoom(1) {
		if !q.fitsNow(1) {
			return qp.recvLone(id, local)
		}
	}
	switch {
	case q.gate.Load() != 0, !q.takesRecvLength(local.length), !q.takesSink(local.mr):
		return qp.recvLone(id, local)
	}
	q.receipts[q.slot(q.head)].noteRecv(id, local.mr.tag)
	q.head++
	race.ToDevice()
	qp.provider.PostOneRecv(local.addr, uint32(local.length), local.mr.region.LKey)
	if qp.failed.Load() {
		qp.markAiling()
	}
	if q.locked {
		q.mu.Unlock()
	}
	return nil
}

// recvLone takes over from the fast path, and releases the queue's lock.
func (qp *QP) recvLone(id uint64, local Slice) error {
	qp.recv.unlock()
	_, err := qp.PostRecv(RecvWR{ID: id, Local: local})
	return err
}
