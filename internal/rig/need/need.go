// Package need holds the reasons for which a test may skip. make test fails on a
// skip that gives none of them, and on one whose need its row should have met:
// see internal/rig/cmd/guesttest/expect.go.
package need

import (
	"strings"
	"testing"
)

// A Need is something that a test cannot do without. Its text follows "needs".
type Need string

// Where the test runs.
const (
	Guest   Need = "a disposable guest"
	Host    Need = "the host"
	Boot    Need = "leave to boot guests"
	Program Need = "another program"

	NewRDMACore Need = "a newer rdma-core than Debian's"
)

// What the device under test is.
const (
	Device     Need = "an RDMA device"
	NoDevice   Need = "a machine without RDMA devices"
	TwoDevices Need = "two devices"
	SoftRoCE   Need = "Soft-RoCE"
	SoftIWARP  Need = "Soft-iWARP"
	ConnectX   Need = "a ConnectX adapter"
	RoCE       Need = "RoCE"
	InfiniBand Need = "InfiniBand"
	TwoPorts   Need = "two ports"
	TwoVectors Need = "two CPUs or two ports"
	Atomics    Need = "atomics"
	Feature    Need = "an optional feature"
	Profile    Need = "another device profile"
)

// The kernel, and how the test was built.
const (
	OldKernel    Need = "a Linux before 6.12"
	NewKernel    Need = "Linux 6.12 or later"
	Linux510     Need = "Linux 5.10"
	NewestKernel Need = "the newest Linux"
	Architecture Need = "another architecture"
	NoBarriers   Need = "an architecture without barriers"
	Race         Need = "the race detector"
	NoRace       Need = "a build without the race detector"
)

// Attribute is the key under which a skipped test reports its need to go test -json.
const Attribute = "need"

// Skip skips the test for want of n. Details are for the reader alone.
func (n Need) Skip(t testing.TB, details ...string) {
	t.Helper()
	t.Attr(Attribute, string(n))
	t.Skip(strings.Join(append([]string{"needs " + string(n)}, details...), ": "))
}
