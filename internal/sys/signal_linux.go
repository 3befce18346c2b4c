package sys

import (
	"math/bits"

	"golang.org/x/sys/unix"
)

// HoldSignals blocks signals on the calling thread, which must be locked, until release is called.
func HoldSignals() (release func()) {
	var held, before unix.Sigset_t
	for i := range held.Val {
		held.Val[i] = ^held.Val[i]
	}
	// Setuid stops the whole process until every thread has taken this one.
	const setID = 33
	held.Val[(setID-1)/bits.UintSize] &^= 1 << ((setID - 1) % bits.UintSize)
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &held, &before) // Only its arguments can fail it.
	return func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }
}
