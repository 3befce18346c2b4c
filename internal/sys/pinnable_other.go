//go:build !linux

package sys

import "math"

// Pinnable reports no limit, since nothing is pinned.
func Pinnable() uint64 { return math.MaxUint64 }
