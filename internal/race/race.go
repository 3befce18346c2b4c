//go:build race

package race

import (
	"runtime"
	"unsafe"
)

// Enabled says that the race detector is built in.
const Enabled = true

// device stands for every device: what one QP sends may be received, and so
// observed, through any other in the process.
var device byte

// ToDevice marks the point where earlier writes are handed to a device.
func ToDevice() { runtime.RaceReleaseMerge(unsafe.Pointer(&device)) }

// FromDevice marks the point where a completion was seen.
func FromDevice() { runtime.RaceAcquire(unsafe.Pointer(&device)) }
