package engine

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/race"
)

const wordSize = 8

// A transfer is the data of a write, a read or an atomic. The responder's memory is
// shared: its owner has posted nothing, and may rightly be using it. So its aligned
// words are never torn, and the race detector is not told. The local memory belongs
// to the device, and the detector sees its use.
type transfer struct {
	shared, local spans
	writes        bool
}

// run moves bytes lo to hi.
func (t transfer) run(lo, hi int) {
	shared, local := cursor{spans: t.shared, offset: lo}, cursor{spans: t.local, offset: lo}
	for lo < hi {
		span := shared.next(hi - lo)
		lo += len(span)
		for len(span) > 0 {
			size := wordSize
			switch whole := len(span) >= wordSize && unaligned(span) == 0; {
			case whole && t.writes:
				storeWord(span, local.readWord())
			case whole:
				local.writeWord(loadWord(span))
			case t.writes:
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
	spans         spans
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

func (c *cursor) readWord() uint64 {
	var word [wordSize]byte
	for n := 0; n < wordSize; {
		n += copy(word[n:], c.next(wordSize-n))
	}
	return binary.NativeEndian.Uint64(word[:])
}

func (c *cursor) writeWord(value uint64) {
	var word [wordSize]byte
	binary.NativeEndian.PutUint64(word[:], value)
	for n := 0; n < wordSize; {
		n += copy(c.next(wordSize-n), word[n:])
	}
}

// unaligned returns the distance from the start of b to the next aligned word.
func unaligned(b []byte) int { return int(-uintptr(unsafe.Pointer(unsafe.SliceData(b))) % wordSize) }

// The conversions below are sound because callers pass whole, aligned words. The
// race detector would see an atomic access even here, and runs only where a plain
// one is whole too.

//go:norace
func storeWord(b []byte, value uint64) {
	if word := (*uint64)(unsafe.Pointer(&b[0])); race.Enabled {
		*word = value
	} else {
		atomic.StoreUint64(word, value)
	}
}

//go:norace
func loadWord(b []byte) uint64 {
	word := (*uint64)(unsafe.Pointer(&b[0]))
	if race.Enabled {
		return *word
	}
	return atomic.LoadUint64(word)
}

//go:norace
func storeByte(b *byte, value byte) { *b = value }

//go:norace
func loadByte(b *byte) byte { return *b }
