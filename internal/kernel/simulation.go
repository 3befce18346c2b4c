package kernel

import (
	"io"
	"os"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Simulation is a Node that needs no operating system. Its descriptors are mere
// numbers, and its device shares the Go heap.
type Simulation interface {
	Node
	// Memory returns what mapping the node at offset would.
	Memory(offset uint64) ([]byte, error)
	// Events opens the event file that a command gave the number fd.
	Events(fd sys.FD) io.ReadCloser
	// PKeys returns what sysfs would say of a port's partition table.
	PKeys(port int) []uint16
}

// Simulated reports whether the node is a [Simulation].
func (c *Context) Simulated() bool { return c.Simulation != nil }

// Map maps length bytes of the device.
func (c *Context) Map(offset uint64, length int, protection sys.Protection) ([]byte, error) {
	if c.Simulated() {
		return c.Simulation.Memory(offset)
	}
	return sys.Map(c.FD(), offset, length, protection)
}

// MapAnonymous returns zeroed private memory that starts at a page. The caller
// keeps the slice for as long as the device uses it.
func (c *Context) MapAnonymous(length int) ([]byte, error) {
	if c.Simulated() {
		return abi.Aligned(length, os.Getpagesize()), nil
	}
	return sys.MapAnonymous(length, sys.Private)
}

// Unmap releases what Map or MapAnonymous returned. A nil slice is ignored.
func (c *Context) Unmap(memory []byte) {
	if !c.Simulated() {
		sys.Unmap(memory)
	}
}

// openEvents takes over an event file. Reads fail with [os.ErrClosed] once it is closed.
func (c *Context) openEvents(fd sys.FD, name string) (io.ReadCloser, error) {
	if c.Simulated() {
		return c.Simulation.Events(fd), nil
	}
	file, err := sys.Pollable(fd, name)
	if err != nil {
		return nil, err
	}
	return file, nil
}
