package efa

import (
	"encoding/binary"
	"math"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/mmio"
)

// An entry is struct efa_io_tx_wqe: four words of header, and four of slices or inline bytes.
const entrySize, headerWords, inlineSize, maxSendSlices = 64, 4, 32, 2

// stagedEntries is the most that one doorbell announces.
const stagedEntries = 16

// The control bits of an entry's first word, after the request's ID.
const (
	opSend, opRead, opWrite = 0, 1, 2

	opShift, peerShift, countShift = 16, 32, 48

	transferBits = (opRead | opWrite) << opShift
	withImm      = 1 << 20
	withInline   = 1 << 21
	entryPhase   = 1 << 24
	alwaysThere  = 1<<23 | 1<<26 | 1<<27 | 1<<28 // a header, first, last, and signalled
)

var controls = [driver.Opcodes]uint64{
	driver.OpSend: opSend << opShift, driver.OpSendImm: opSend<<opShift | withImm, driver.OpRead: opRead << opShift,
	driver.OpWrite: opWrite << opShift, driver.OpWriteImm: opWrite<<opShift | withImm,
}

type sendRing struct {
	// staged has the entries of one doorbell, since the ring takes only whole ones.
	staged [stagedEntries]mmio.Block
	ring   *mmio.Mapping
	bell   mmio.Doorbell
	slots  driver.Slots
	// common has the bits that every entry of this lap has.
	common       uint64
	posted, mask uint32
	maxBatch     int
	// unread takes what a burst stores for adapters that have a record.
	unread uint32
}

// PostSend stages each doorbell's entries.
func (q *qp) PostSend(wrs []driver.SendWR, _ bool) error {
	for r := &q.send; len(wrs) != 0; {
		n := r.nextBatch(len(wrs))
		for i := range n {
			encode(&r.staged[i], &wrs[i], r.common|uint64(r.slots.Of(r.posted+uint32(i))))
		}
		r.flush(n)
		wrs = wrs[n:]
	}
	return nil
}

// nextBatch returns how many of n entries can have the next doorbell.
func (r *sendRing) nextBatch(n int) int { return min(n, r.maxBatch, int(r.mask-r.posted&r.mask)+1) }

// flush copies the staged entries to the adapter, and announces them.
func (r *sendRing) flush(n int) {
	to := r.ring.Register(int(r.posted&r.mask)*entrySize, n*entrySize)
	to.Burst(&r.unread, 0, r.staged[:], 0, n)
	r.bell.Ring(r.advance(n))
}

// advance counts n entries, and returns the doorbell's value.
func (r *sendRing) advance(n int) uint32 {
	posted := r.posted + uint32(n)
	if r.posted = posted; posted&r.mask == 0 {
		r.common ^= entryPhase
	}
	return posted & math.MaxUint16
}

func (q *qp) PostSlot(wr *driver.SendWR, slot uint32) error {
	r := &q.send
	entry := &r.staged[0]
	switch first := setHeader(entry, wr, r.common|uint64(slot)); {
	case len(wr.Inline) != 0:
		setInline(entry, wr.Inline, first)
	case first&transferBits == 0:
		setMessage(entry, &wr.Local, first)
	default:
		setTransfer(entry, wr, first)
	}
	to := r.ring.Register(int(r.posted&r.mask)*entrySize, entrySize)
	to.BurstOne(&r.unread, 0, entry)
	r.bell.Ring(r.advance(1))
	return nil
}

func (q *qp) PostFast(wrs []driver.SendWR, _ bool) error {
	for r := &q.send; len(wrs) != 0; {
		n := r.nextBatch(len(wrs))
		r.stageFast(wrs[:n])
		r.flush(n)
		wrs = wrs[n:]
	}
	return nil
}

// stageFast is a function of its own, since a loop with no calls keeps its values in registers.
func (r *sendRing) stageFast(wrs []driver.SendWR) {
	staged, slots, request := r.staged[:len(wrs)], r.slots, r.posted
	for i := range staged {
		wr, entry := &wrs[i], &staged[i]
		switch first := setHeader(entry, wr, r.common|uint64(slots.Of(request+uint32(i)))); {
		case len(wr.Inline) != 0:
			setInline(entry, wr.Inline, first)
		case first&transferBits == 0:
			setMessage(entry, &wr.Local, first)
		default:
			setTransfer(entry, wr, first)
		}
	}
}

// setHeader completes the first word but for what it says of the data, and returns it.
func setHeader(entry *mmio.Block, wr *driver.SendWR, first uint64) uint64 {
	first |= controls[wr.Op%driver.Opcodes] | uint64(wr.To.QP)<<peerShift
	entry[1], entry[2] = wr.To.AH[0], uint64(wr.To.QKey)
	if first&withImm != 0 {
		entry[1] |= uint64(wr.Imm)
	}
	return first
}

func lengthAndKey(s *driver.Slice) uint64 { return s.Len | uint64(s.Region.LKey&keyMask)<<32 }

func setMessage(entry *mmio.Block, s *driver.Slice, first uint64) {
	entry[0] = first | 1<<countShift
	entry[4], entry[5], entry[6], entry[7] = lengthAndKey(s), s.Addr, 0, 0
}

func setTransfer(entry *mmio.Block, wr *driver.SendWR, first uint64) {
	entry[0] = first | 1<<countShift
	entry[4], entry[5] = wr.Local.Len|uint64(wr.Remote.Key)<<32, wr.Remote.Addr
	entry[6], entry[7] = lengthAndKey(&wr.Local), wr.Local.Addr
}

// setInline does without copy, which would be a call.
func setInline(entry *mmio.Block, data []byte, first uint64) {
	entry[0] = first | withInline | uint64(len(data))<<countShift
	*(*[4]uint64)(entry[headerWords:]) = [4]uint64{}
	word := headerWords
	for ; len(data) >= 8; word++ {
		entry[word&7], data = binary.LittleEndian.Uint64(data), data[8:]
	}
	for i, b := range data {
		entry[word&7] |= uint64(b) << (8 * i & 63)
	}
}

// encode starts from the bits of the first word that depend on the ring.
func encode(entry *mmio.Block, wr *driver.SendWR, first uint64) {
	control := controls[wr.Op]
	*entry = mmio.Block{1: wr.To.AH[0], 2: uint64(wr.To.QKey)}
	if control&withImm != 0 {
		entry[1] |= uint64(wr.Imm)
	}
	// count is of slices, or of inline bytes.
	count, words := 0, entry[headerWords:]
	transfers := wr.Op != driver.OpSend && wr.Op != driver.OpSendImm
	if transfers {
		words = words[2:]
	}
	for i, s := 0, &wr.Local; ; i, s = i+1, &wr.SGL[i] {
		if s.Len != 0 {
			words[2*count], words[2*count+1] = lengthAndKey(s), s.Addr
			count++
		}
		if i == len(wr.SGL) {
			break
		}
	}
	switch {
	case transfers:
		entry[headerWords], entry[headerWords+1] = uint64(uint32(words[0]))|uint64(wr.Remote.Key)<<32, wr.Remote.Addr
	case count == 0:
		control |= withInline
		count = copy(abi.Bytes(entry)[entrySize-inlineSize:], wr.Inline)
	}
	entry[0] = first | control | uint64(uint16(wr.To.QP))<<peerShift | uint64(count)<<countShift
}
