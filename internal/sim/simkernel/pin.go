package simkernel

import (
	"os"
	"runtime/debug"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/race"
)

// checkPages fails as pinning would, if a page cannot be read, or written if that is
// asked. No operating system has to be asked: it tries each, and catches the fault.
func checkPages(start, length uint64, writable bool) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = syscall.EFAULT
		}
	}()
	const wordMask = 3
	size := uint64(os.Getpagesize())
	for at := start &^ wordMask; at < start+length; at = (at/size + 1) * size {
		if !race.Enabled || !inRaceHeap(at) {
			touch(abi.View[uint32](processMemory{}.Slice(at, abi.Size[uint32]())), writable)
		}
	}
	return nil
}

// inRaceHeap reports whether an address is in the range to which the race detector
// confines the Go heap, all of which is writable.
func inRaceHeap(address uint64) bool { return address >= 0xc0<<32 && address < 0xe0<<32 }

// touch changes nothing, even while the word's owner writes it. Only under the race
// detector is that less than certain: there a fault in an atomic operation is fatal.
//
//go:norace
//go:noinline
func touch(word *uint32, write bool) uint32 {
	switch {
	case write && race.Enabled:
		*word = touch(word, false)
	case write:
		return atomic.AddUint32(word, 0)
	}
	return *word
}
