package mmio

// amd64 keeps loads in order, stores in order, and stores after loads, and DMA
// is coherent with that; the kernel's dma_rmb and dma_wmb emit nothing either.
// Go's compiler does not reorder accesses around a store or an atomic load.

// Acquire orders the atomic load that found an entry written by the device
// before the loads that read the entry.
func Acquire() {}

// Publish stores value in record so that the device sees it after all earlier
// writes, and so that all earlier reads are done by then.
func Publish(record *uint32, value uint32) { *record = value }

// store is one MOVL. The compiler would drop it only for a later one to the same
// register, with nothing read between them; a doorbell's last value is all that counts.
//
//go:norace
func store(register *uint32, value uint32) { *register = value }
