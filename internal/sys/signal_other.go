//go:build !linux

package sys

// HoldSignals has no call to protect.
func HoldSignals() (release func()) { return func() {} }
