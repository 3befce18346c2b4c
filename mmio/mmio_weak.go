//go:build arm64 || ppc64le || riscv64

package mmio

// Acquire orders the atomic load that found an entry written by the device
// before the loads that read the entry.
func Acquire() { LoadFence() }

// Publish stores value in record so that the device sees it after all earlier
// writes, and so that all earlier reads are done by then.
//
//go:noescape
func Publish(record *uint32, value uint32)

// Publish's barrier orders a store to a register too.
func store(register *uint32, value uint32) { Publish(register, value) }
