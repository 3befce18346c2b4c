//go:build linux && cgo

package sidebyside

// #include <stdint.h>
// int64_t time_nothing(void);
import "C"

import "time"

var epoch = time.Now()

// Now reads only the monotonic clock, as C's now does.
func Now() time.Duration { return time.Since(epoch) }

// TimeNothing is [Library.Idle] for Go.
func TimeNothing() time.Duration {
	start := Now()
	return Now() - start
}

// TimeNothingInC is [Library.Idle] for C.
func TimeNothingInC() time.Duration { return time.Duration(C.time_nothing()) }

// Timed takes the result of a C function that returns nanoseconds, or -1 after a fault.
func Timed[T ~int64](nanoseconds T) (time.Duration, bool) {
	return time.Duration(nanoseconds), nanoseconds >= 0
}
