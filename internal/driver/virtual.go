package driver

import (
	"sync"

	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Virtual is a device whose kernel is played by code in this process. It is not
// listed, and opens only by its exact name, so it is never chosen by accident.
type Virtual struct {
	// Index is set by AddVirtual, and is no other device's.
	Index  uint32
	Driver ioctl.Driver
	ABI    uint64
	Ports  int
	Open   func() (kernel.Node, error)
	// Provider, if set, takes the place of the one registered for Driver.
	Provider Provider
}

var (
	virtualsMu sync.Mutex
	virtuals   = map[string]Virtual{}
	// nextIndex starts above every index that Linux gives (core/device.c).
	nextIndex uint32 = 1 << 31
)

// AddVirtual gives a device a name that is not empty, until remove is called.
func AddVirtual(name string, device Virtual) (remove func()) {
	virtualsMu.Lock()
	defer virtualsMu.Unlock()
	device.Index = nextIndex
	nextIndex++
	virtuals[name] = device
	return func() {
		virtualsMu.Lock()
		defer virtualsMu.Unlock()
		delete(virtuals, name)
	}
}

// LookupVirtual returns the virtual device of that name, if there is one.
func LookupVirtual(name string) (Virtual, bool) {
	virtualsMu.Lock()
	defer virtualsMu.Unlock()
	device, ok := virtuals[name]
	return device, ok
}
