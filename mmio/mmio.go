// Package mmio writes to device registers and orders memory that a device reads
// or writes by DMA. It serves providers; programs that use RDMA do not need it.
//
// Go code cannot touch a register safely: its atomic stores also read, its
// copies may write a byte twice, and a goroutine can move to another CPU between
// a store and the fence that flushes it. So each operation here is one assembly
// function, which the runtime never preempts. Values are stored as given;
// callers convert them to the device's byte order.
package mmio

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/sys"
)

// Mapping is a write-only mapping of a device's registers. It is safe for concurrent
// use, apart from Close.
type Mapping struct {
	memory []byte
	plain  bool
}

// Map maps length bytes of the device file fd.
func Map(fd int, offset uint64, length int) (*Mapping, error) {
	memory, err := sys.Map(sys.FD(fd), offset, length, sys.Write)
	if err != nil {
		return nil, err
	}
	return &Mapping{memory: memory}, nil
}

// Plain takes memory, aligned to 64 bytes, for registers: a mapping that the caller
// made, or ordinary memory for a simulated device. The memory stays the caller's.
func Plain(memory []byte) *Mapping { return &Mapping{memory: memory, plain: true} }

// Close unmaps the registers. Writing to one afterwards crashes the program.
func (m *Mapping) Close() {
	if !m.plain {
		sys.Unmap(m.memory)
	}
	m.memory = nil
}

// Register returns the size bytes at offset. It panics unless they lie within
// the mapping and are a whole, aligned number of 64-bit words.
func (m *Mapping) Register(offset, size int) Register {
	if size <= 0 || offset%8 != 0 || size%8 != 0 {
		panic("mmio: misaligned register")
	}
	// Sound: slicing checks the bounds, and does not read the register.
	return Register{(*uint64)(unsafe.Pointer(unsafe.SliceData(m.memory[offset : offset+size]))), size}
}

// Register is a part of a [Mapping]. Ring is safe for concurrent use on an
// uncached register; writers to a write-combining one must take turns.
type Register struct {
	address *uint64
	size    int
}

// Ring stores value in record, a word of ordinary memory that the device reads,
// and then writes word to the register in one access. The device sees earlier
// writes before the record, and the record before the register. The write has
// left the CPU when Ring returns.
func (r *Register) Ring(record *uint32, value uint32, word uint64) {
	ring(record, value, r.address, word)
}

// Block is the unit in which a CPU combines writes.
type Block [8]uint64

// Burst is like Ring, but writes count blocks of the ring buffer blocks to the
// register, each word once and in ascending order. It starts at index first, and
// wraps at the end. It panics unless the blocks exist and fit the register.
func (r *Register) Burst(record *uint32, value uint32, blocks []Block, first, count int) {
	if uint(count-1) >= uint(r.size)/uint(unsafe.Sizeof(Block{})) {
		panic("mmio: burst does not fit the register")
	}
	burst(record, value, r.address, &blocks[first], &blocks[0], &blocks[len(blocks)-1], count)
}

// BurstOne is Burst for a single block, in fewer instructions.
func (r *Register) BurstOne(record *uint32, value uint32, block *Block) {
	if r.size < int(unsafe.Sizeof(*block)) {
		panic("mmio: burst does not fit the register")
	}
	burstOne(record, value, r.address, block)
}

// Doorbell is an uncached register of 32 bits. It is safe for concurrent use.
type Doorbell struct{ address *uint32 }

// Doorbell returns the register at offset. It panics unless that is aligned and within the mapping.
func (m *Mapping) Doorbell(offset int) Doorbell {
	if offset%4 != 0 {
		panic("mmio: misaligned register")
	}
	// Sound: slicing checks the bounds, and does not read the register.
	return Doorbell{(*uint32)(unsafe.Pointer(unsafe.SliceData(m.memory[offset : offset+4])))}
}

// Ring writes value in one access. The device sees it after all earlier writes to ordinary
// memory, and after any earlier [Register.Burst].
func (d Doorbell) Ring(value uint32) { store(d.address, value) }
