package siw

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// ring is a queue shared with the kernel. It has no indexes: the producer marks an entry
// valid, and the consumer clears the mark. Only CPUs touch it, so Go's atomics order it.
type ring[Entry any] struct {
	entries []Entry
	// index is our end: the producer of requests, or the consumer of completions.
	index  uint32
	memory []byte
}

// mapRing maps count entries, which must hold depth, and the extra bytes that follow them.
func mapRing[Entry any](d *device, key uint64, count uint32, depth, extra int) (ring[Entry], error) {
	if bits.OnesCount32(count) != 1 || int64(count) < int64(depth) {
		return ring[Entry]{}, fmt.Errorf("the kernel's ring has %d slots, not a power of two with room for %d", count, depth)
	}
	size := int(count) * abi.Size[Entry]()
	memory, err := d.kernel.Map(key, size+extra, sys.Read|sys.Write)
	if err != nil {
		return ring[Entry]{}, err
	}
	return ring[Entry]{entries: abi.ViewAll[Entry](memory[:size]), memory: memory}, nil
}

func (r *ring[Entry]) at(index uint32) *Entry { return &r.entries[index&uint32(len(r.entries)-1)] }

// next returns the entry at our end, and steps past it.
func (r *ring[Entry]) next() *Entry {
	r.index++
	return r.at(r.index - 1)
}

// markOf returns the word that has an entry's flags. Go has no narrower atomics, so it
// includes the fields beside them. In each kind of entry, it follows the ID.
func markOf[Entry any](entry *Entry) *atomic.Uint32 {
	const afterID = 8
	return abi.View[atomic.Uint32](abi.Bytes(entry)[afterID:])
}

// requestMark is that word for a valid send or receive.
func requestMark(flags uint16, slices, opcode uint8) uint32 {
	word := [4]byte{2: slices, 3: opcode}
	binary.NativeEndian.PutUint16(word[:], flags|abi.SIW_WQE_VALID)
	return binary.NativeEndian.Uint32(word[:])
}

// The bit of the word that says that a request, or a completion, is valid.
var (
	validRequest    = requestMark(0, 0, 0)
	validCompletion = binary.NativeEndian.Uint32([]byte{abi.SIW_WQE_VALID, 0, 0, 0})
)
