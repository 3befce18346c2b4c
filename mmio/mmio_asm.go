//go:build amd64 || arm64 || ppc64le || riscv64

package mmio

// Supported reports whether this architecture has the barriers that devices
// need. Where it has not, this package orders memory among CPUs only, which
// serves a simulated device and no real one.
func Supported() bool { return true }

//go:noescape
func ring(record *uint32, value uint32, register *uint64, word uint64)

//go:noescape
func burst(record *uint32, value uint32, register *uint64, from, first, last *Block, count int)

//go:noescape
func burstOne(record *uint32, value uint32, register *uint64, block *Block)

// LoadFence is the barrier that rdma-core puts where [Acquire] belongs. It is
// never weaker, and on amd64 stronger than the architecture needs.
func LoadFence()
