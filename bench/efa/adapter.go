//go:build linux && cgo

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sim/plainefa"
)

// cqRings is one, for which libefa has a shorter poll.
const cqRings = 1

// The parts of an entry, from the kernel's hw/efa/efa_io_defs.h.
const (
	headerSize, sendID, phaseByte, recvID = 32, 0, 3, 8

	opRead, opWrite, inlineBit, headerBit = 1, 2, 1 << 5, 1 << 7
	wholeAndSignalled                     = 1<<2 | 1<<3 | 1<<4
	onlyDescriptor                        = 1<<30 | 1<<31
)

var le = binary.LittleEndian

// adapter plays the device for either library, and holds both to the same bytes.
type adapter struct {
	qp   *plainefa.QP
	work work
	// want is what every entry must hold, but for its ID and phase.
	want    []byte
	taken   [depth][]byte
	status  uint8
	arrival plainefa.Arrival
}

// newAdapter fills message, which the library is to send from or receive into.
func newAdapter(qp *plainefa.QP, w work, message []byte, localKey uint32) *adapter {
	copy(message, "0123456789abcdef")
	slice := func(key uint32, addr uint64) []byte {
		return le.AppendUint64(le.AppendUint32(le.AppendUint32(nil, messageSize), key), addr)
	}
	entry := func(control uint8, count uint16, data ...[]byte) []byte {
		header := le.AppendUint16(le.AppendUint16([]byte{0, 0, headerBit | control, wholeAndSignalled}, remoteQP), count)
		header = le.AppendUint32(le.AppendUint32(le.AppendUint32(header, 0), handle), remoteQKey)
		whole := make([]byte, plainefa.SendSize)
		copy(whole, header)
		copy(whole[headerSize:], slices.Concat(data...))
		return whole
	}
	local, remote := slice(localKey, abi.Address(message)), slice(remoteKey, remoteAddr)
	a := &adapter{qp: qp, work: w, arrival: plainefa.Arrival{Length: messageSize, Handle: handle, SourceQP: remoteQP}}
	switch w {
	case send, udSend:
		a.want = entry(0, 1, local)
	case inlineSend:
		a.want = entry(inlineBit, messageSize, message)
	case read:
		a.want = entry(opRead, 1, remote, local)
	case write:
		a.want = entry(opWrite, 1, remote, local)
	case recv:
		a.want = le.AppendUint32(le.AppendUint16(le.AppendUint16(le.AppendUint64(nil, abi.Address(message)), 0), messageSize), onlyDescriptor|localKey)
	}
	return a
}

// shape lists the sizes of the QP's rings. That of a completion is each library's own choice.
func (a *adapter) shape() [2]int { return [2]int{a.qp.Send.Size, a.qp.Recv.Size} }

// take returns the next entry or nil, and its ID. It makes want fit them.
func (a *adapter) take() (entry []byte, id uint16) {
	at := recvID
	if a.work == recv {
		entry = a.qp.TakeRecv()
	} else {
		var phase uint8
		entry, phase = a.qp.TakeSend()
		at, a.want[phaseByte] = sendID, wholeAndSignalled|phase
	}
	if entry != nil {
		id = le.Uint16(entry[at:])
		le.PutUint16(a.want[at:], id)
	}
	return entry, id
}

// CompleteRound completes out of order, as SRD does.
func (a *adapter) CompleteRound() error {
	var used [1 << 16 / 64]uint64
	for i := range a.taken {
		entry, id := a.take()
		switch {
		case !bytes.Equal(entry, a.want):
			return fmt.Errorf("the adapter found [%x], not a %v with [%x]", entry, a.work, a.want)
		case used[id/64]>>(id%64)&1 != 0:
			return fmt.Errorf("two requests have the ID %d", id)
		}
		a.taken[i] = entry
		used[id/64] |= 1 << (id % 64)
	}
	for i := range a.taken {
		if entry := a.taken[i^shuffle]; a.work == recv {
			a.qp.CompleteRecv(entry, a.status, a.arrival)
		} else {
			a.qp.CompleteSend(entry, a.status)
		}
	}
	return nil
}

func (a *adapter) Settled() error {
	send, _ := a.qp.TakeSend()
	if recv, unpolled := a.qp.TakeRecv(), a.qp.Send.CQ.Unpolled(); send != nil || recv != nil || unpolled != 0 {
		return fmt.Errorf("left over: send [%x], receive [%x], %d completions", send, recv, unpolled)
	}
	return nil
}
