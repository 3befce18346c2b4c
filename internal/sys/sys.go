// Package sys makes the library's system calls. Differences between operating
// systems end here: elsewhere than on Linux, every call fails with
// [errors.ErrUnsupported].
package sys

import "sync/atomic"

// FD is a file descriptor.
type FD int

// Protection says how a mapping may be accessed.
type Protection int

// Protections of a mapping.
const (
	Read Protection = 1 << iota
	Write
)

// Backing is the kind of memory behind an anonymous mapping.
type Backing int

// Backings of an anonymous mapping. Shared pages survive any madvise, which
// could detach private ones from a device that has them pinned.
const (
	Private Backing = iota
	Shared
	SharedHuge
)

// LockedMemory is what counts against RLIMIT_MEMLOCK.
type LockedMemory struct {
	Limit     uint64
	Unlimited bool
	// Pinned is VmPin in the kernel's words, or empty without /proc.
	Pinned string
}

// Call names a system call that acquires something.
type Call string

var fault atomic.Pointer[func(Call) error]

// InjectFaults has decide consulted before each call that acquires something,
// until the returned function is called. An error from decide fails the call.
// It exists for tests.
func InjectFaults(decide func(Call) error) (restore func()) {
	fault.Store(&decide)
	return func() { fault.Store(nil) }
}

// Injected returns the error, if any, that a test wants from call.
func Injected(call Call) error {
	if decide := fault.Load(); decide != nil {
		return (*decide)(call)
	}
	return nil
}

const hugePageShift = 21

// HugePageSize is the size of the pages behind a [SharedHuge] mapping, whose
// length must be a multiple of it.
const HugePageSize = 1 << hugePageShift
