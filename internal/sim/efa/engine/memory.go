package engine

import (
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"
)

var le = binary.LittleEndian

// Memory is what the device can reach by DMA.
type Memory interface {
	// Slice returns the n bytes at a bus address, or nil if there are none.
	// The slice is aligned as the address is, up to four bytes.
	Slice(address uint64, n int) []byte
}

// Access is a set of rights, with the bits of efa_admin_reg_mr_cmd.
type Access uint8

// The rights beyond reading locally.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
)

// RegionConfig describes memory to register.
type RegionConfig struct {
	PD            uint32
	Start, Length uint64 // as work requests address it
	Access        Access
	PageShift     int
	Pages         []uint64 // bus addresses; Start has the same offset in the first
}

// PageCount returns how many pages the region touches.
func (c RegionConfig) PageCount() uint64 {
	return (c.Start+c.Length-1)>>c.PageShift - c.Start>>c.PageShift + 1
}

type region struct {
	RegionConfig
	pd *pd
}

// A key is a region's number and a mark, so that zero is no key and neither kind
// passes for the other. A local key has 24 bits.
const (
	localKeyMark  = 1 << 23
	remoteKeyMark = 1 << 31
)

// Register returns the keys of a new region.
func (d *Device) Register(c RegionConfig) (localKey, remoteKey uint32, err error) {
	d.lock()
	defer d.unlock()
	p, err := d.pds.get(c.PD)
	switch {
	case err != nil:
		return 0, 0, err
	case c.Length == 0 || c.Start+c.Length-1 < c.Start:
		return 0, 0, fmt.Errorf("%w: region of %d bytes at %#x", ErrParameter, c.Length, c.Start)
	case c.Access&^(LocalWrite|RemoteWrite|RemoteRead) != 0:
		return 0, 0, fmt.Errorf("%w: rights %#x", ErrParameter, c.Access)
	case uint64(len(c.Pages)) != c.PageCount():
		return 0, 0, fmt.Errorf("%w: %d pages for a region of %d", ErrParameter, len(c.Pages), c.PageCount())
	case slices.ContainsFunc(c.Pages, func(page uint64) bool { return page%(1<<c.PageShift) != 0 }):
		return 0, 0, fmt.Errorf("%w: a page is not aligned", ErrParameter)
	}
	number, err := d.regions.add(&region{c, p})
	if err != nil {
		return 0, 0, err
	}
	p.users++
	return number ^ localKeyMark, number ^ remoteKeyMark, nil
}

// Deregister destroys a region. Requests in flight that use it will fail.
func (d *Device) Deregister(localKey uint32) error {
	d.lock()
	defer d.unlock()
	r, err := d.regions.get(localKey ^ localKeyMark)
	if err != nil {
		return err
	}
	r.pd.users--
	d.regions.remove(localKey ^ localKeyMark)
	return nil
}

// A buffer is a range of a region, as a work request names it.
type buffer struct {
	address     uint64
	length, key uint32
}

// resolve adds the memory behind b to s, if its key gives the QP a right to it.
// An empty buffer needs a good key too.
func (q *qp) resolve(s *spans, b buffer, right Access) bool {
	mark := uint32(localKeyMark)
	if right&(RemoteRead|RemoteWrite) != 0 {
		mark = remoteKeyMark
	}
	r, left := q.dev.regions.find(b.key^mark), uint64(b.length)
	if r == nil || r.pd != q.pd || r.Access&right != right ||
		b.address < r.Start || left > r.Length || b.address-r.Start > r.Length-left {
		return false
	}
	pageSize := uint64(1) << r.PageShift
	for at := r.Start%pageSize + b.address - r.Start; left > 0; {
		n := min(left, pageSize-at%pageSize)
		*s = append(*s, q.dev.dma(r.Pages[at/pageSize]+at%pageSize, int(n)))
		at, left = at+n, left-n
	}
	return true
}

func (d *Device) dma(address uint64, n int) []byte {
	if b := d.config.Memory.Slice(address, n); b != nil {
		return b
	}
	d.faultf("DMA of %d bytes at %#x is outside memory", n, address)
	return make([]byte, n)
}

// spans is a message's place in memory.
type spans [][]byte

func (s spans) size() (n int) {
	for _, span := range s {
		n += len(span)
	}
	return n
}

// fill copies src to s, which has room, and returns what is left of s. The first
// span that is left is shortened in place.
func (s spans) fill(src ...[]byte) spans {
	for _, from := range src {
		for len(from) > 0 {
			n := copy(s[0], from)
			if from, s[0] = from[n:], s[0][n:]; len(s[0]) == 0 {
				s = s[1:]
			}
		}
	}
	return s
}

// A Ring is a queue that the device fills, and that a driver follows by the phase
// bit in the first word of each entry. The bit is set on the first lap.
type Ring struct {
	slots     []byte
	entrySize int
	phaseByte int
	next      int
	oddLap    bool
}

// NewRing returns the ring at a bus address. Its phase is the lowest bit of phaseByte.
func NewRing(m Memory, address uint64, depth, entrySize, phaseByte int) (*Ring, error) {
	if powerOfTwo(depth) && address%4 == 0 {
		if slots := m.Slice(address, depth*entrySize); slots != nil {
			return &Ring{slots: slots, entrySize: entrySize, phaseByte: phaseByte}, nil
		}
	}
	return nil, fmt.Errorf("%w: ring of %d entries at %#x", ErrParameter, depth, address)
}

// Push writes as much of entry as a slot holds, whether or not the driver has read
// the slot. The word with the phase is the last that a poller can see.
func (r *Ring) Push(entry []byte) {
	slot := r.slots[r.next:][:r.entrySize]
	first := [4]byte(entry)
	if !r.oddLap {
		first[r.phaseByte] |= 1
	}
	copy(slot[len(first):], entry[len(first):])
	// This is sound because NewRing checked the alignment, which Memory keeps.
	atomic.StoreUint32((*uint32)(unsafe.Pointer((*[4]byte)(slot))), binary.NativeEndian.Uint32(first[:]))
	if r.next += r.entrySize; r.next == len(r.slots) {
		r.next, r.oddLap = 0, !r.oddLap
	}
}
