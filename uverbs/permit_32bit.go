//go:build 386 || arm || mips || mipsle

package uverbs

import (
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/driver"
)

// atomicPermit holds an object's [permit].
type atomicPermit struct{ atomic.Uint64 }

// Load hides its receiver from escape analysis. On these architectures the
// compiler takes a 64-bit atomic operation to keep its operand, and so would move
// to the heap whatever a request points to: its scatter list and inline bytes.
func (p *atomicPermit) Load() uint64 {
	// Sound: the slice is p alone, and a load keeps no pointer.
	return driver.Lend[atomic.Uint64](unsafe.Slice(p, 1))[0].Load()
}
