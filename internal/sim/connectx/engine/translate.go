package engine

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// use is an attempt to reach memory.
type use struct {
	pd, qp uint32
	right  Access
	depth  int
	// anyPD is for the QP that updates keys. Linux 5.10's mlx5_ib leaves that in one
	// PD and reads page lists with a key of another, so an adapter cannot compare them.
	anyPD bool
}

func (u use) writes() bool { return u.right&(LocalRead|RemoteRead) == 0 }

// beneath is what u comes to for the keys that another lists. That one grants the
// remote rights, so these need only the local ones.
func (u use) beneath() use {
	if u.writes() {
		u.right = LocalWrite
	} else {
		u.right = LocalRead
	}
	u.depth++
	return u
}

// usable returns the key if it is valid for u, or nil.
func (d *Device) usable(key uint32, u use) *MKey {
	m := d.keys.objects[key>>variantBits]
	if m == nil || m.Free || m.Variant != uint8(key) || m.PD != u.pd && !u.anyPD ||
		m.QP != AnyQP && m.QP != u.qp || m.Access&u.right != u.right {
		return nil
	}
	return m
}

// translate appends to s the memory that r names. It returns localProtection if the
// key does not allow the use, and absent if a page is missing.
func (d *Device) translate(s *spans, r pointer, u use) syndrome {
	m := d.usable(r.key, u)
	if m == nil || u.depth > MaxIndirection {
		return localProtection
	}
	offset := r.address - m.Start
	if !m.Unbounded && (r.address < m.Start || offset > m.Length || r.length > m.Length-offset) {
		return localProtection
	}
	switch m.Mode {
	case Physical:
		*s = append(*s, d.dma(r.address, int(r.length)))
		return success
	case Paged, Tiled:
		return d.walkPages(s, m, offset, r.length, u)
	}
	if len(m.Translation) >= segmentSize && dataKey.Get(m.Translation) == repeatKey {
		return d.walkRepeats(s, m.Translation, offset, r.length, u.beneath())
	}
	return d.walkRanges(s, m, offset, r.length, u.beneath())
}

func (d *Device) walkPages(s *spans, m *MKey, offset, length uint64, u use) syndrome {
	pageSize, entrySize := uint64(1)<<m.PageShift, uint64(pageEntrySize)
	if m.Mode == Tiled {
		entrySize = segmentSize
	}
	offset += m.Start % pageSize
	for length > 0 {
		index, within := offset/pageSize, offset%pageSize
		if index >= uint64(len(m.Translation))/entrySize {
			return localProtection
		}
		n := min(length, pageSize-within)
		if outcome := d.reachPage(s, m.Translation[index*entrySize:][:entrySize], within, n, u); outcome != success {
			return outcome
		}
		offset, length = offset+n, length-n
	}
	return success
}

// reachPage appends n bytes of the page or tile that an entry stands for.
func (d *Device) reachPage(s *spans, entry []byte, within, n uint64, u use) syndrome {
	if len(entry) == segmentSize {
		tile := decodePointer(entry)
		if tile.key == NullKey {
			return absent
		}
		return d.translate(s, pointer{tile.key, tile.address + within, n}, u.beneath())
	}
	page := binary.BigEndian.Uint64(entry)
	if page&pageReadable == 0 || u.writes() && page&pageWritable == 0 {
		return absent
	}
	*s = append(*s, d.dma(page&^pageEntryFlags+within, int(n)))
	return success
}

func (d *Device) walkRanges(s *spans, m *MKey, offset, length uint64, u use) syndrome {
	for list := m.Translation; length > 0; list = list[segmentSize:] {
		if len(list) < segmentSize {
			return localProtection
		}
		r := decodePointer(list)
		if offset >= r.length {
			offset -= r.length
			continue
		}
		r.address, r.length = r.address+offset, min(length, r.length-offset)
		if outcome := d.translate(s, r, u); outcome != success {
			return outcome
		}
		offset, length = 0, length-r.length
	}
	return success
}

// repeatKey, in place of the first key of an indirect list, makes that a pattern.
const repeatKey = 0x400

// libmlx5's struct mlx5_wqe_umr_repeat_block_seg and struct mlx5_wqe_umr_repeat_ent_seg.
var (
	repeatBytes   = ifc.Octets(0, 4)
	repeatCount   = ifc.Octets(8, 4)
	repeatEntries = ifc.Octets(14, 2)

	strideStep  = ifc.Octets(0, 2)
	strideBytes = ifc.Octets(2, 2)
)

// walkRepeats follows a pattern that takes some bytes from each entry in turn, and
// then again one stride further on.
func (d *Device) walkRepeats(s *spans, pattern []byte, offset, length uint64, u use) syndrome {
	period, size := repeatBytes.Get(pattern), (1+repeatEntries.Int(pattern))*segmentSize
	if size > len(pattern) {
		return localProtection
	}
	var sum uint64
	for list := pattern[segmentSize:size]; len(list) > 0; list = list[segmentSize:] {
		sum += strideBytes.Get(list)
	}
	if total := period * repeatCount.Get(pattern); sum != period || offset >= total || length > total-offset {
		return localProtection
	}
	for round, skip := offset/period, offset%period; length > 0; round++ {
		for list := pattern[segmentSize:size]; len(list) > 0 && length > 0; list = list[segmentSize:] {
			n := strideBytes.Get(list)
			if skip >= n {
				skip -= n
				continue
			}
			r := pointer{dataKey.Uint32(list), dataAddress.Get(list) + round*strideStep.Get(list) + skip, min(length, n-skip)}
			if outcome := d.translate(s, r, u); outcome != success {
				return outcome
			}
			skip, length = 0, length-r.length
		}
	}
	return success
}
