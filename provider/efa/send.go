package efa

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/mmio"
)

// An entry is struct efa_io_tx_wqe: four words of header, and four of slices or inline bytes.
const entrySize, headerWords, inlineSize, maxSendSlices = 64, 4, 32, 2

// The control bits of an entry's first word, after the request's ID.
const (
	opSend, opRead, opWrite = 0, 1, 2

	opShift     = 16
	withImm     = 1 << 20
	withInline  = 1 << 21
	entryPhase  = 1 << 24
	alwaysThere = 1<<23 | 1<<26 | 1<<27 | 1<<28 // a header, first, last, and signalled
)

var controls = [driver.Opcodes]uint64{
	driver.OpSend: opSend << opShift, driver.OpSendImm: opSend<<opShift | withImm, driver.OpRead: opRead << opShift,
	driver.OpWrite: opWrite << opShift, driver.OpWriteImm: opWrite<<opShift | withImm,
}

type sendRing struct {
	// staged has the entries of one doorbell, since the ring takes only whole ones.
	staged [16]mmio.Block
	ring   *mmio.Mapping
	bell   mmio.Doorbell
	slots  driver.Slots
	// phase changes with each lap.
	phase           uint64
	posted, entries uint32
	maxBatch        int
	// unread takes what a burst stores for adapters that have a record.
	unread uint32
}

func (q *qp) PostSend(wrs []driver.SendWR, _ bool) error {
	r := &q.send
	for len(wrs) != 0 {
		at := r.posted & (r.entries - 1)
		n := min(len(wrs), r.maxBatch, int(r.entries-at))
		for i := range n {
			encode(&r.staged[i], &wrs[i], r.phase|uint64(r.slots.Of(r.posted+uint32(i))))
		}
		part := r.ring.Register(int(at)*entrySize, n*entrySize)
		part.Burst(&r.unread, 0, r.staged[:], 0, n)
		if wrs, r.posted = wrs[n:], r.posted+uint32(n); at+uint32(n) == r.entries {
			r.phase ^= entryPhase
		}
		r.bell.Ring(uint32(uint16(r.posted)))
	}
	return nil
}

// encode starts from the bits of the first word that depend on the ring.
func encode(entry *mmio.Block, wr *driver.SendWR, first uint64) {
	control := controls[wr.Op]
	*entry = mmio.Block{1: wr.To.AH[0] << 32, 2: uint64(wr.To.QKey)}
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
			words[2*count], words[2*count+1] = s.Len|uint64(s.Region.LKey&keyMask)<<32, s.Addr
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
	entry[0] = first | control | alwaysThere | uint64(uint16(wr.To.QP))<<32 | uint64(count)<<48
}
