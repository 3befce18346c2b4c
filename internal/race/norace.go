//go:build !race

package race

// ToDevice does nothing without the race detector.
func ToDevice() {}

// FromDevice does nothing without the race detector.
func FromDevice() {}
