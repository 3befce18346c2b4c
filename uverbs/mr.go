package uverbs

import (
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/netlink"
)

// LKey is the key by which local requests name a region.
type LKey = netlink.LKey

// RKey is the key by which a peer's requests name a region or a window.
type RKey = netlink.RKey

// MR is a memory region: memory that the device may use. It is safe for
// concurrent use. The memory stays in place and alive until the region is
// released, whatever references the program drops.
type MR struct {
	// region comes first: providers see a *MR as a *driver.Region.
	region driver.Region
	tag    tag
	permit atomicPermit
	addr   uint64
	length uint64
	memory []byte

	rkey    RKey
	access  Access
	pd      *PD
	pinner  runtime.Pinner
	mapping *mapping
	res     resource
	// start is the address in this process, or the offset in a dma-buf.
	start uint64

	// The ledger's mutex guards these.
	inRevoked link[*MR]
	freed     bool
}

// Bytes returns the region's memory, or nil for a dma-buf. Bytes that a request
// uses belong to the device from the post until its completion is polled.
func (mr *MR) Bytes() []byte { return mr.memory }

// Len returns the region's length in bytes.
func (mr *MR) Len() int { return int(mr.length) }

// Access returns what the region was registered for.
func (mr *MR) Access() Access { return mr.access }

// LKey returns the region's local key.
func (mr *MR) LKey() LKey { return LKey(mr.region.LKey) }

// Remote describes the whole region for a peer.
func (mr *MR) Remote() Remote { return mr.Slice(0, mr.Len()).Remote() }

// All returns the whole region, for use in a request.
func (mr *MR) All() Slice { return mr.Slice(0, mr.Len()) }

// Split cuts the region into buffers of size bytes, and leaves out a shorter
// remainder. An index makes a good ID for a request. It panics unless size > 0.
func (mr *MR) Split(size int) []Slice {
	if size <= 0 {
		panic("uverbs: MR.Split: the size is not positive")
	}
	buffers := make([]Slice, mr.Len()/size)
	for i := range buffers {
		buffers[i] = mr.Slice(i*size, (i+1)*size)
	}
	return buffers
}

// Slice returns bytes lo to hi of the region, for use in a request. Like a slice
// expression, it panics unless 0 <= lo <= hi <= Len().
func (mr *MR) Slice(lo, hi int) Slice { return Slice{mr.addr, mr.length, mr}.Slice(lo, hi) }

// SliceOf returns p for use in a request, and whether p lies within [MR.Bytes]. An
// empty p always does.
func (mr *MR) SliceOf(p []byte) (Slice, bool) {
	if len(p) == 0 {
		return Slice{}, true
	}
	offset := abi.Address(p) - mr.start
	if offset > uint64(len(mr.memory)) || len(p) > len(mr.memory)-int(offset) {
		return Slice{}, false
	}
	return mr.Slice(int(offset), int(offset)+len(p)), true
}

// Word returns the eight bytes at offset, which must be aligned in memory, as a
// word that can be polled while a peer writes it or uses atomics on it. Seeing a
// value says nothing about other bytes: adapters may place a message's bytes,
// and those of successive writes, in any order. The word lasts as long as [MR.Bytes].
func (mr *MR) Word(offset int) (*atomic.Uint64, error) {
	const op = "address a word"
	if offset < 0 || offset > len(mr.memory)-wordSize {
		return nil, mr.res.dev.fail(op, fmt.Errorf("offset %d in %d bytes: %w", offset, len(mr.memory), ErrOutOfRange))
	}
	word := mr.memory[offset : offset+wordSize]
	if abi.Address(word)%wordSize != 0 {
		return nil, mr.res.dev.fail(op, invalid.Errorf("offset %d is not aligned to %d bytes in memory", offset, wordSize))
	}
	return abi.View[atomic.Uint64](word), nil
}

// Close deregisters the region. While an uncompleted request or a bound window
// uses it, Close returns [ErrInUse] and the region stays registered until that
// ends; new requests cannot use it either way. See also [MR.Revoke].
func (mr *MR) Close() error { return mr.res.close() }

func (mr *MR) shut() {
	mr.permit.Store(0)
	mr.pd.uses.holdWhileQueued(&mr.res, mr.tag)
}

func (mr *MR) destroy() error { return mr.res.dev.kernel.DestroyMR(mr.res.handle) }

func (mr *MR) free() {
	mr.pd.uses.freeTag(mr.tag)
	mr.pinner.Unpin()
	mappings.release(mr.mapping)
	l := &mr.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	mr.inRevoked.leave()
	mr.freed = true
}

// Slice is a range of a region. The zero Slice is empty. Requests refuse one whose
// region has been closed.
type Slice struct {
	addr, length uint64
	mr           *MR
}

// Len returns the slice's length in bytes.
func (s Slice) Len() int { return int(s.length) }

// Slice returns bytes lo to hi of s. It panics unless 0 <= lo <= hi <= Len().
func (s Slice) Slice(lo, hi int) Slice {
	if uint64(lo) > uint64(hi) || uint64(hi) > s.length {
		panic(boundsError{lo, hi, s.length})
	}
	return Slice{s.addr + uint64(lo), uint64(hi - lo), s.mr}
}

// Bytes returns the slice's memory, or nil for part of a dma-buf.
func (s Slice) Bytes() []byte {
	if s.mr == nil || s.mr.memory == nil {
		return nil
	}
	return s.mr.memory[s.addr-s.mr.addr:][:s.length:s.length]
}

// Remote describes the slice for a peer. The key is the whole region's, so this
// does not confine the peer to the slice. A window does, except on rxe, which
// checks only the region's bounds.
func (s Slice) Remote() Remote {
	if s.length == 0 {
		return Remote{Addr: s.addr, Access: NoAccess}
	}
	return Remote{Addr: s.addr, Len: s.length, Key: s.mr.rkey, Access: s.mr.access.granted()}
}

// boundsError is a value, not a message, so that Slice can be inlined.
type boundsError struct {
	lo, hi int
	length uint64
}

func (e boundsError) Error() string {
	return fmt.Sprintf("uverbs: slice bounds out of range [%d:%d] with length %d", e.lo, e.hi, e.length)
}
