//go:build !race

package race

// Enabled says that the race detector is built in.
const Enabled = false

// ToDevice does nothing without the race detector.
func ToDevice() {}

// FromDevice does nothing without the race detector.
func FromDevice() {}
