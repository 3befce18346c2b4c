//go:build linux && cgo

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

// The parts of a send entry, from the kernel's include/linux/mlx5.
const (
	controlSize, srqSize, addressSize = 16, 16, 48
	inlineBit, extendedBit            = 1 << 31, 1 << 31
)

var opcodes = [...]uint8{write: 0x08, inlineWrite: 0x08, datagram: 0x0a, fetchAdd: 0x12, xrcWrite: 0x08, dcWrite: 0x08}

// adapter plays the device for either library, and holds both to the same bytes.
type adapter struct {
	qp   *plainmlx5.QP
	work work
	// want is what every entry must hold, after its control segment or link if it has one.
	want []byte
}

// newAdapter fills message, which the library is to send from or receive into.
func newAdapter(qp *plainmlx5.QP, w work, message []byte, localKey uint32) *adapter {
	copy(message, "0123456789abcdef")
	qp.SendCQ.Clock = timestamp
	be := binary.BigEndian
	target := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, remoteAddr), remoteKey), 0)
	data := func(length uint32) []byte {
		return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, length), localKey), abi.Address(message))
	}
	address := func(key uint64) []byte {
		start := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, key), extendedBit|remoteQP), remoteLID)
		return append(start, make([]byte, addressSize-len(start))...)
	}
	var want []byte
	switch w {
	case write:
		want = slices.Concat(target, data(messageSize))
	case inlineWrite:
		want = slices.Concat(target, be.AppendUint32(nil, inlineBit|messageSize), message)
	case recv, sharedRecv:
		want = data(messageSize)
	case datagram:
		want = slices.Concat(address(remoteQKey<<32), data(messageSize))
	case xrcWrite:
		want = slices.Concat(be.AppendUint32(nil, remoteSRQ), make([]byte, srqSize-4), target, data(messageSize))
	case dcWrite:
		want = slices.Concat(address(remoteDCKey), target, data(messageSize))
	case fetchAdd:
		want = slices.Concat(target, be.AppendUint64(be.AppendUint64(nil, addend), 0), data(wordSize))
	}
	return &adapter{qp, w, want}
}

// shape lists the number and size of the entries in each ring.
func (a *adapter) shape() (shape [4][2]int) {
	rings := []plainmlx5.Ring{a.qp.SendRing, a.qp.RecvRing, a.qp.SendCQ.Ring}
	if a.work == xrcWrite {
		// Ours has room for atomics, of two blocks. libmlx5 is told that none will come, and keeps the smaller ring.
		rings[0].Entries = 0
	}
	if a.qp.SRQ != nil {
		// How many spare entries an SRQ has is each library's own choice.
		rings = append(rings, plainmlx5.Ring{EntrySize: a.qp.SRQ.Ring.EntrySize})
	}
	for i, ring := range rings {
		shape[i] = [2]int{ring.Entries, ring.EntrySize}
	}
	return shape
}

func (a *adapter) sameShape(theirs *adapter) error {
	if a.shape() != theirs.shape() {
		return fmt.Errorf("the rings differ: ours are %v, and libmlx5's %v", a.shape(), theirs.shape())
	}
	return nil
}

// complete checks and completes one request.
func (a *adapter) complete() error {
	if a.work.receives() {
		r, ok := a.qp.TakeRecv()
		if !ok || !bytes.Equal(r.Entry, a.want) {
			return fmt.Errorf("the adapter found the receive [%x], not [%x]", r.Entry, a.want)
		}
		return a.qp.CompleteRecv(r, messageSize, plainmlx5.Success)
	}
	s, ok := a.qp.TakeSend()
	if !ok || s.Opcode != opcodes[a.work] || !s.Signaled || !bytes.HasPrefix(s.Entry[controlSize:], a.want) {
		return fmt.Errorf("the adapter found the send [%x], not a signalled %v with [%x]", s.Entry, a.work, a.want)
	}
	return a.qp.CompleteSend(s, plainmlx5.Success)
}

func (a *adapter) CompleteRound() (err error) {
	for n := 0; n < depth && err == nil; n++ {
		err = a.complete()
	}
	return err
}

func (a *adapter) Settled() error {
	_, sends := a.qp.TakeSend()
	_, recvs := a.qp.TakeRecv()
	if unpolled := a.qp.SendCQ.Unpolled(); sends || recvs || unpolled != 0 {
		return fmt.Errorf("left over: sends %t, receives %t, %d completions", sends, recvs, unpolled)
	}
	return nil
}
