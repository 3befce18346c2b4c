//go:build linux && cgo

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

// The parts of a send entry, from the kernel's include/linux/mlx5/qp.h.
const (
	controlSize = 16
	opcodeWrite = 0x08
	inlineBit   = 1 << 31
)

// adapter plays the device for either library, and holds both to the same bytes.
type adapter struct {
	qp   *plainmlx5.QP
	work work
	// want is what every entry must hold, after its control segment if it has one.
	want []byte
}

// newAdapter fills message, which the library is to send from or receive into.
func newAdapter(qp *plainmlx5.QP, w work, message []byte, localKey uint32) *adapter {
	copy(message, "0123456789abcdef")
	be := binary.BigEndian
	var want []byte
	if w != recv {
		want = be.AppendUint32(be.AppendUint32(be.AppendUint64(want, remoteAddr), remoteKey), 0)
	}
	if w == inlineWrite {
		want = append(be.AppendUint32(want, inlineBit|messageSize), message...)
	} else {
		want = be.AppendUint64(be.AppendUint32(be.AppendUint32(want, messageSize), localKey), abi.Address(message))
	}
	return &adapter{qp, w, want}
}

// shape lists the number and size of the entries in each ring.
func (a *adapter) shape() (shape [3][2]int) {
	for i, ring := range []plainmlx5.Ring{a.qp.SendRing, a.qp.RecvRing, a.qp.SendCQ.Ring} {
		shape[i] = [2]int{ring.Entries, ring.EntrySize}
	}
	return shape
}

// complete checks and completes one request.
func (a *adapter) complete() error {
	if a.work == recv {
		r, ok := a.qp.TakeRecv()
		if !ok || !bytes.Equal(r.Entry, a.want) {
			return fmt.Errorf("the adapter found the receive [%x], not [%x]", r.Entry, a.want)
		}
		return a.qp.CompleteRecv(r, messageSize, plainmlx5.Success)
	}
	s, ok := a.qp.TakeSend()
	if !ok || s.Opcode != opcodeWrite || !s.Signaled || !bytes.HasPrefix(s.Entry[controlSize:], a.want) {
		return fmt.Errorf("the adapter found the send [%x], not a signalled write with [%x]", s.Entry, a.want)
	}
	return a.qp.CompleteSend(s, plainmlx5.Success)
}

// settled checks that nothing more was posted, and that everything was polled.
func (a *adapter) settled() error {
	_, sends := a.qp.TakeSend()
	_, recvs := a.qp.TakeRecv()
	if unpolled := a.qp.SendCQ.Unpolled(); sends || recvs || unpolled != 0 {
		return fmt.Errorf("left over: sends %t, receives %t, %d completions", sends, recvs, unpolled)
	}
	return nil
}
