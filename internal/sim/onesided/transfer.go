// Package onesided moves the data of RDMA writes, reads and atomics for the device models.
package onesided

import (
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/race"
)

const (
	wordSize = 8
	// batchWords spreads the cost of a call, which the race detector makes high.
	batchWords = 64
)

// A Transfer is the data of a write, a read or an atomic. The responder's memory is
// shared: its owner has posted nothing, and may rightly be using it. So its aligned
// words are never torn, and the race detector is not told. The local memory belongs
// to the device, and the detector sees its use.
type Transfer struct {
	Shared, Local [][]byte
	Writes        bool
}

// Run moves length bytes, in order.
func (t Transfer) Run(length int) { t.run(0, length) }

// run moves bytes lo to hi.
func (t Transfer) run(lo, hi int) {
	shared, local := cursor{spans: t.Shared, offset: lo}, cursor{spans: t.Local, offset: lo}
	var batch [batchWords]uint64
	for lo < hi {
		span := shared.next(hi - lo)
		lo += len(span)
		for len(span) > 0 {
			words := batch[:min(len(span)/wordSize, batchWords)]
			size := len(words) * wordSize
			switch whole := size != 0 && unaligned(span) == 0; {
			case whole && t.Writes:
				local.read(bytesOf(words))
				storeWords(span, words)
			case whole:
				loadWords(words, span)
				local.write(bytesOf(words))
			case t.Writes:
				storeByte(&span[0], local.next(1)[0])
				size = 1
			default:
				local.next(1)[0] = loadByte(&span[0])
				size = 1
			}
			span = span[size:]
		}
	}
}

// A cursor is an offset from the start of one of some spans.
type cursor struct {
	spans         [][]byte
	index, offset int
}

// peek returns the bytes up to the end of a span. There must be some left.
func (c *cursor) peek() []byte {
	for c.offset >= len(c.spans[c.index]) {
		c.offset -= len(c.spans[c.index])
		c.index++
	}
	return c.spans[c.index][c.offset:]
}

// next steps over at least one byte and at most limit, and returns them.
func (c *cursor) next(limit int) []byte {
	rest := c.peek()
	rest = rest[:min(limit, len(rest))]
	c.offset += len(rest)
	return rest
}

func (c *cursor) read(to []byte) {
	for len(to) > 0 {
		to = to[copy(to, c.next(len(to))):]
	}
}

func (c *cursor) write(from []byte) {
	for len(from) > 0 {
		from = from[copy(c.next(len(from)), from):]
	}
}

// bytesOf is sound because it views the same memory, and bytes need no alignment.
func bytesOf(words []uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), len(words)*wordSize)
}

// unaligned returns the distance from the start of b to the next aligned word.
func unaligned(b []byte) int { return int(-uintptr(unsafe.Pointer(unsafe.SliceData(b))) % wordSize) }

// The conversions below are sound because callers pass whole, aligned words. The
// race detector would see an atomic access even here, and runs only where a plain
// one is whole too.

//go:norace
func storeWords(b []byte, from []uint64) {
	to := unsafe.Slice((*uint64)(unsafe.Pointer(&b[0])), len(from))
	for i, value := range from {
		if race.Enabled {
			to[i] = value
		} else {
			atomic.StoreUint64(&to[i], value)
		}
	}
}

//go:norace
func loadWords(to []uint64, b []byte) {
	from := unsafe.Slice((*uint64)(unsafe.Pointer(&b[0])), len(to))
	for i := range to {
		if race.Enabled {
			to[i] = from[i]
		} else {
			to[i] = atomic.LoadUint64(&from[i])
		}
	}
}

//go:norace
func storeByte(b *byte, value byte) { *b = value }

//go:norace
func loadByte(b *byte) byte { return *b }
