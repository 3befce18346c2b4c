//go:build !amd64 && !arm64

package mmio

// Supported reports whether this architecture has the barriers that devices
// need. Where it has not, the functions of this package panic.
const Supported = false

const unsupported = "mmio: unsupported architecture"

func ring(*uint32, uint32, *uint64, uint64)                       { panic(unsupported) }
func burst(*uint32, uint32, *uint64, *Block, *Block, *Block, int) { panic(unsupported) }
func burstOne(*uint32, uint32, *uint64, *Block)                   { panic(unsupported) }

// LoadFence panics on this architecture.
func LoadFence() { panic(unsupported) }

// Acquire panics on this architecture.
func Acquire() { panic(unsupported) }

// Publish panics on this architecture.
func Publish(*uint32, uint32) { panic(unsupported) }
