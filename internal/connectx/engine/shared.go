package engine

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/race"
)

// A copier is a way to copy bytes. The target of a write, a read or an atomic is
// shared: its owner has posted nothing, and may rightly be looking at it. So its
// aligned words are never torn, and the race detector is not told. Memory that a
// request names locally belongs to the device, and the detector sees its use.
type copier uint8

const (
	copyPlain copier = iota
	copyToShared
	copyFromShared
)

const wordSize = 8

// copy takes slices of one length.
func (c copier) copy(to, from []byte) {
	switch c {
	case copyPlain:
		copy(to, from)
	case copyToShared:
		i := 0
		for lead := unaligned(to); i < len(to); {
			if i >= lead && len(to)-i >= wordSize {
				storeWord(to[i:], binary.NativeEndian.Uint64(from[i:]))
				i += wordSize
			} else {
				storeByte(&to[i], from[i])
				i++
			}
		}
	case copyFromShared:
		i := 0
		for lead := unaligned(from); i < len(from); {
			if i >= lead && len(from)-i >= wordSize {
				binary.NativeEndian.PutUint64(to[i:], loadWord(from[i:]))
				i += wordSize
			} else {
				to[i] = loadByte(&from[i])
				i++
			}
		}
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
