package driver

import (
	"errors"
	"fmt"
)

// Lacker is who lacks something that a program asked for.
type Lacker string

// The usual ones, beside [KernelBefore].
const (
	TheDevice   Lacker = "the device"
	TheProvider Lacker = "goverbs' provider for this device"
)

// KernelBefore is a Linux older than the given version.
func KernelBefore(version string) Lacker { return Lacker("a kernel before Linux " + version) }

// Lacks returns an error that matches [errors.ErrUnsupported].
func (l Lacker) Lacks(what string) error {
	return fmt.Errorf("%s lacks %s: %w", l, what, errors.ErrUnsupported)
}

// ErrRingLost reports a resize that the kernel made but the provider could not follow.
var ErrRingLost = errors.New("the completion queue was lost while being resized")

// PinError marks the failure of a command that pins memory, so that uverbs can
// explain the locked-memory limit.
type PinError struct {
	Bytes int
	Err   error
}

func (e *PinError) Error() string { return e.Err.Error() }
func (e *PinError) Unwrap() error { return e.Err }
