// Package driver is the contract between package uverbs and the providers.
//
// A provider only encodes and decodes. Package uverbs validates every request,
// counts the room in every queue, creates and destroys the kernel's objects,
// and serialises the posts on one queue and the polls of one CQ.
//
// Every control verb gives the provider a turn, in one shape: it gets the
// configuration and a [Command], and returns its own object with the sizes that
// were granted. Whatever is peculiar to a device happens inside that turn.
package driver

import (
	"math/bits"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Command runs a verb's kernel command, with the driver's part that it is given.
// If the provider fails afterwards, uverbs destroys what was created.
type Command func(kernel.DriverData) (Reply, error)

// Reply is the part of the kernel's answer that all drivers share. Each command
// fills in what it has.
type Reply struct {
	Handle kernel.Handle
	QPN    QPN
	LKey   uint32
	// Depth is a CQ's.
	Depth int
	// Sizes are a QP's or an SRQ's.
	Sizes Sizes
	// Features are those that a query of the device reports.
	Features Features
}

// Config is what a provider is given to open a device.
type Config struct {
	Context *kernel.Context
	// ABI is the version of the kernel driver's interface.
	ABI uint64
	// Conservative asks for every barrier that rdma-core has, and no speed-ups.
	Conservative bool
	// Coherent says that the device reaches memory as another CPU does, and not
	// over a bus, so Go's atomics are all the barriers that it needs.
	Coherent bool
}

// Provider opens a device. It must run start before any other command.
type Provider func(config Config, start Command) (Device, error)

// Device is the provider's side of an open device. It is safe for concurrent use.
// Embed [Plain] for the turns that need nothing from the provider.
type Device interface {
	Query(query Command) (Capabilities, error)
	NewPD(create Command) (PD, error)
	NewMR(config MRConfig, create Command) (Region, error)
	NewMW(config MWConfig, create Command) error
	NewAH(config AHConfig, create Command) (Address, error)
	NewCQ(config CQConfig, create Command) (cq CQ, depth int, err error)
	NewQP(config QPConfig, create Command) (QP, QPInfo, error)
	NewSRQ(config SRQConfig, create Command) (SRQ, Sizes, error)
	// Time converts a completion's timestamp.
	Time(clock Clock, timestamp uint64) time.Time
	// Close comes after that of every queue.
	Close()
}

// PD is what a provider keeps of a protection domain, such as its number.
type PD uint32

// MRConfig describes a region.
type MRConfig struct {
	PD PD
	// Start is the address of the memory, or an offset into a dma-buf. IOVA is what
	// requests call the first byte.
	Start, Length, IOVA uint64
	DMABuf              bool
}

// MWConfig describes a memory window.
type MWConfig struct {
	PD PD
	// List says that the window, which is of type 2 to the kernel, is to take [Capabilities.MaxBindSGEs] slices.
	Type2, List bool
}

// AHConfig describes an address handle.
type AHConfig struct {
	PD               PD
	Attr             abi.AHAttr
	Ethernet, RoCEv2 bool
}

// Plain has the turns of a driver that adds nothing to the kernel's commands.
type Plain struct{}

// NewPD implements [Device].
func (Plain) NewPD(create Command) (PD, error) { return 0, create.Bare() }

// NewMR implements [Device].
func (Plain) NewMR(_ MRConfig, create Command) (Region, error) {
	reply, err := create(kernel.DriverData{})
	return Region{LKey: reply.LKey}, err
}

// NewMW implements [Device].
func (Plain) NewMW(_ MWConfig, create Command) error { return create.Bare() }

// Time is never called on a device that has no clock.
func (Plain) Time(Clock, uint64) time.Time { return time.Time{} }

// Close has nothing to free.
func (Plain) Close() {}

// Bare runs the command with no driver's part, and drops the reply.
func (c Command) Bare() error {
	_, err := c(kernel.DriverData{})
	return err
}

// CeilPow2 returns the smallest power of two that is at least n, and at least 1.
func CeilPow2(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }
