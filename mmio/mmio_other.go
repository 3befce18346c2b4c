//go:build !amd64 && !arm64 && !ppc64le && !riscv64

package mmio

import (
	"sync/atomic"
	"unsafe"
)

// Supported reports whether this architecture has the barriers that devices
// need. Where it has not, this package orders memory among CPUs only, which
// serves a simulated device and no real one.
func Supported() bool { return false }

func ring(record *uint32, value uint32, register *uint64, word uint64) {
	Publish(record, value)
	atomic.StoreUint64(register, word)
}

func burst(record *uint32, value uint32, register *uint64, from, first, last *Block, count int) {
	Publish(record, value)
	// Sound: Burst checked that the register holds count blocks, and from, first
	// and last are elements of one slice.
	to := unsafe.Slice((*Block)(unsafe.Pointer(register)), count)
	for i := range to {
		for j, word := range from {
			atomic.StoreUint64(&to[i][j], word)
		}
		if from == last {
			from = first
		} else {
			from = &unsafe.Slice(from, 2)[1]
		}
	}
}

func burstOne(record *uint32, value uint32, register *uint64, block *Block) {
	burst(record, value, register, block, block, block, 1)
}

// LoadFence orders earlier loads before later ones.
func LoadFence() { fence.Add(1) }

var fence atomic.Uint32

// Acquire orders the atomic load that found an entry written by the device
// before the loads that read the entry. Among CPUs, that load has done so.
func Acquire() {}

// Publish stores value in record so that the device sees it after all earlier
// writes, and so that all earlier reads are done by then.
func Publish(record *uint32, value uint32) { atomic.StoreUint32(record, value) }

func store(register *uint32, value uint32) { Publish(register, value) }
