package engine

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"
)

// Memory is what the device can reach by DMA.
type Memory interface {
	// Slice returns the n bytes at a bus address, or nil if there are none.
	// The slice is aligned as the address is, up to four bytes.
	Slice(address uint64, n int) []byte
}

// Buffer is a ring's memory: a list of pages of one size.
type Buffer struct {
	Pages     []uint64 // bus addresses
	PageShift int
	Offset    uint64 // where the ring starts in the first page; a multiple of 64
}

// Contiguous returns the Buffer that starts at a bus address.
func Contiguous(address uint64) Buffer {
	const largerThanAnyRing = 40
	return Buffer{Pages: []uint64{address}, PageShift: largerThanAnyRing}
}

// Holds reports whether a ring of size bytes fits.
func (b Buffer) Holds(size int) bool {
	return b.Offset+uint64(size) <= uint64(len(b.Pages))<<b.PageShift
}

func (b Buffer) check(size int) error {
	if !b.Holds(size) {
		return fmt.Errorf("%w: %d pages cannot hold a ring of %d bytes", ErrParameter, len(b.Pages), size)
	}
	return nil
}

// locate returns the bus address of an offset, and the bytes left in its page.
func (b Buffer) locate(offset int) (address, left uint64) {
	at, pageSize := b.Offset+uint64(offset), uint64(1)<<b.PageShift
	return b.Pages[at/pageSize] + at%pageSize, pageSize - at%pageSize
}

// Slice returns n bytes of the buffer that do not cross a page.
func (b Buffer) Slice(m Memory, offset, n int) []byte {
	address, _ := b.locate(offset)
	return m.Slice(address, n)
}

func (d *Device) dma(address uint64, n int) []byte {
	if b := d.config.Memory.Slice(address, n); b != nil {
		return b
	}
	d.faultf("DMA of %d bytes at %#x is outside memory", n, address)
	return make([]byte, n)
}

func (d *Device) read(dst []byte, b Buffer, offset int) {
	for len(dst) > 0 {
		address, left := b.locate(offset)
		n := copy(dst, d.dma(address, int(min(left, uint64(len(dst))))))
		dst, offset = dst[n:], offset+n
	}
}

// A doorbell record is two big-endian words in the driver's memory.
const (
	recordSize = 8

	receiveCounter = 0 // in a QP's or SRQ's record
	sendCounter    = 4
	consumerIndex  = 0 // in a CQ's
	armWord        = 4
)

func (d *Device) checkRecord(address uint64) error {
	if address%4 != 0 || d.config.Memory.Slice(address, recordSize) == nil {
		return fmt.Errorf("%w: doorbell record at %#x", ErrParameter, address)
	}
	return nil
}

// word views four bytes as one word. That is sound because Memory keeps
// alignment, and records and queue entries are aligned.
func word(b []byte) *uint32 {
	return (*uint32)(unsafe.Pointer((*[4]byte)(b)))
}

// loadRecord reads a word of a doorbell record, whole and before anything that
// it announces, while the driver may be writing it.
func (d *Device) loadRecord(address uint64) uint32 {
	var b [4]byte
	binary.NativeEndian.PutUint32(b[:], atomic.LoadUint32(word(d.dma(address, len(b)))))
	return binary.BigEndian.Uint32(b[:])
}

// Publish copies a queue entry into its slot so that the last word, which
// holds the owner bit, is the last that a poller can see.
func Publish(slot, entry []byte) {
	last := len(entry) - 4
	copy(slot, entry[:last])
	atomic.StoreUint32(word(slot[last:]), binary.NativeEndian.Uint32(entry[last:]))
}

// spans is a message's place in memory.
type spans [][]byte

// copyFrom copies src to s, starting skip bytes into s.
func (s spans) copyFrom(skip int, src ...[]byte) {
	var from []byte
	for _, to := range s {
		n := min(skip, len(to))
		to, skip = to[n:], skip-n
		for len(to) > 0 {
			if len(from) == 0 {
				if len(src) == 0 {
					return
				}
				from, src = src[0], src[1:]
			}
			n := copy(to, from)
			to, from = to[n:], from[n:]
		}
	}
}

// invertLast flips every bit of the last byte.
func (s spans) invertLast() {
	last := s[len(s)-1]
	last[len(last)-1] ^= 0xff
}
