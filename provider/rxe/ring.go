package rxe

import (
	"fmt"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// ring is a queue shared with the kernel (sw/rxe/rxe_queue.h). Its indexes are
// stored masked, and one slot stays empty. Only CPUs touch it, so Go's atomics
// order it.
type ring struct {
	header *abi.RxeQueueBuf
	slots  []byte
	shift  uint32
	mask   uint32
	// index is our end: the producer of requests, or the consumer of completions.
	index  uint32
	memory []byte
}

// mapRing maps a ring that must have room for depth entries of size bytes.
func (d *device) mapRing(info abi.Mminfo, depth, size int) (ring, error) {
	memory, err := d.kernel.Map(info.Offset, int(info.Size), sys.Read|sys.Write)
	if err != nil {
		return ring{}, err
	}
	r, err := newRing(memory, depth, size)
	if err != nil {
		d.kernel.Unmap(memory)
	}
	return r, err
}

func newRing(memory []byte, depth, size int) (ring, error) {
	const maxShift = 16
	header := abi.View[abi.RxeQueueBuf](memory)
	r := ring{
		header: header, slots: memory[abi.Size[abi.RxeQueueBuf]():], memory: memory,
		shift: header.Log2ElemSize, mask: header.IndexMask, index: header.ConsumerIndex & header.IndexMask,
	}
	if r.shift > maxShift || 1<<r.shift < size || r.mask < uint32(depth) || (uint64(r.mask)+1)<<r.shift > uint64(len(r.slots)) {
		return ring{}, fmt.Errorf("the kernel's ring has %d slots of 2^%d bytes in %d, not room for %d of %d",
			r.mask, r.shift, len(r.slots), depth, size)
	}
	return r, nil
}

func (r *ring) slot(index uint32) []byte { return r.slots[int(index&r.mask)<<r.shift:][:1<<r.shift] }

// next returns the slot at our end, and steps past it.
func (r *ring) next() []byte {
	slot := r.slot(r.index)
	r.index = (r.index + 1) & r.mask
	return slot
}

func (r *ring) produced() { atomic.StoreUint32(&r.header.ProducerIndex, r.index) }
func (r *ring) consumed() { atomic.StoreUint32(&r.header.ConsumerIndex, r.index) }

// waiting returns how many entries the kernel has produced for us.
func (r *ring) waiting() uint32 {
	return (atomic.LoadUint32(&r.header.ProducerIndex) - r.index) & r.mask
}

// unconsumed returns how many of our entries the kernel is not done with.
func (r *ring) unconsumed() uint32 {
	return (r.index - atomic.LoadUint32(&r.header.ConsumerIndex)) & r.mask
}
