// Package driver is the contract between package uverbs and the providers.
//
// A provider only encodes and decodes. Package uverbs validates every request,
// counts the room in every queue, creates and destroys the kernel's objects,
// and serialises the calls on one send queue, one receive queue or one CQ.
package driver

import (
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Command runs a kernel command for which the provider supplies the driver's
// part. If the provider fails afterwards, uverbs destroys what was created.
type Command func(kernel.DriverData) error

// Config is what a provider is given to open a device.
type Config struct {
	Context *kernel.Context
	// ABI is the version of the kernel driver's interface.
	ABI uint64
	// Conservative asks for every barrier that rdma-core has, and no shortcuts.
	Conservative bool
	// Coherent says that the device reaches memory as another CPU does, and not
	// over a bus, so Go's atomics are all the barriers that it needs.
	Coherent bool
}

// Provider opens a device. It must run start before any other command.
type Provider func(config Config, start Command) (Device, error)

var (
	providersMu sync.Mutex
	providers   = map[ioctl.Driver]Provider{}
)

// Register makes p the provider for the devices of a kernel driver.
func Register(id ioctl.Driver, p Provider) {
	providersMu.Lock()
	defer providersMu.Unlock()
	providers[id] = p
}

// Lookup returns the provider for a kernel driver, or nil.
func Lookup(id ioctl.Driver) Provider {
	providersMu.Lock()
	defer providersMu.Unlock()
	return providers[id]
}

// Capabilities are those that the kernel's general query does not report.
type Capabilities struct {
	// Nop says that QP.PostSend takes OpNop. Otherwise QP.Unfinished works.
	Nop bool
	// MaxInline is the most that any QP can take.
	MaxInline                       int
	WideCQEs                        bool
	DrainState                      bool
	FreeRunningClock, RealTimeClock bool
	// LastReceiveEvent says that a failed QP flushes what it took from its SRQ,
	// and then raises the event.
	LastReceiveEvent bool
	InvalidateOnUC   bool
	DMABuf           bool
}

// Device is the provider's side of an open device. It is safe for concurrent use.
type Device interface {
	Capabilities() Capabilities
	NewPD(create Command) error
	NewCQ(config CQConfig, create func(kernel.DriverData) (kernel.Handle, error)) (CQ, error)
	NewQP(config QPConfig, create func(kernel.DriverData) (kernel.Handle, QPN, error)) (QP, QPInfo, error)
	NewSRQ(config SRQConfig, create Command) (SRQ, error)
	NewAH(config AHConfig, create Command) (Address, error)
	// Time converts a completion's timestamp.
	Time(clock Clock, timestamp uint64) time.Time
	// Close comes after that of every queue.
	Close()
}

// Clock is the source of a CQ's timestamps.
type Clock uint8

// The clocks.
const (
	NoClock Clock = iota
	FreeRunningClock
	RealTimeClock
)

// CQConfig describes a completion queue.
type CQConfig struct {
	Depth int
	Wide  bool
	// Ethernet says that the device's ports are RoCE.
	Ethernet bool
	Clock    Clock
}

// CQ is a ring of completions.
type CQ interface {
	// Poll decodes and consumes up to len(wcs) entries.
	Poll(wcs []Completion) int
	// Arm asks for an event at the next completion, or at the next solicited
	// one. It is told how many events have been read so far.
	Arm(events uint32, solicitedOnly bool) error
	// Resize replaces the ring. It returns any entries that the old one still
	// held. After an error that matches [ErrRingLost], Poll finds nothing more.
	Resize(depth int, resize Command) ([]Completion, error)
	// Close frees the ring, after the kernel's object is gone.
	Close()
}

// ErrRingLost reports a resize that the kernel made but the provider could not follow.
var ErrRingLost = errors.New("the completion queue was lost while being resized")

// QPIndex is a small number by which completions name their QP.
type QPIndex uint32

// MaxQPIndex is the largest QPIndex.
const MaxQPIndex = 1<<23 - 2

// QPN is a queue pair number.
type QPN uint32

// QPType is a transport: enum ib_uverbs_qp_type.
type QPType uint8

// The transports.
const (
	RC QPType = abi.IB_UVERBS_QPT_RC
	UC QPType = abi.IB_UVERBS_QPT_UC
	UD QPType = abi.IB_UVERBS_QPT_UD
)

// QPConfig describes a queue pair. With a shared receive queue, RecvDepth is zero.
type QPConfig struct {
	Index                QPIndex
	Type                 QPType
	SendDepth, RecvDepth int
	SendSGEs, RecvSGEs   int
	MaxInline            int
	Windows              bool
}

// QPInfo is what uverbs needs to know of a provider's queue pair.
type QPInfo struct {
	// Requests, if not nil, holds the number of the request at each position of
	// the send ring. Its length is a power of two, and the provider keeps it current.
	Requests []uint16
	// ECEVendor and ECEOptions are what the QP offers in enhanced connection establishment.
	ECEVendor, ECEOptions uint32
	// Negotiate, if the device has such options, makes a move between states that
	// proposes some, and returns those that the device took.
	Negotiate func(options uint32, modify Command) (uint32, error)
}

// QP is a send ring and a receive ring. Batches are never empty, and always fit.
type QP interface {
	// PostSend posts a batch with one doorbell. If signalLast is set, the last
	// request completes visibly whatever its flags. Even after an error, the
	// batch counts as posted.
	PostSend(wrs []SendWR, signalLast bool) error
	// PostOrdinary is PostSend for a connected QP's sends, writes and reads that
	// invalidate nothing, and each have either inline bytes or a Local that is not empty.
	PostOrdinary(wrs []SendWR, signalLast bool) error
	PostBind(bind Bind) error
	// PostRecv is told whether each request has just a Local that is not empty.
	PostRecv(wrs []RecvWR, ordinary bool)
	// FlushReceives is called when the QP is known to be in the error state and
	// may have receives that the device has not looked at.
	FlushReceives()
	// Unfinished returns how many posted sends the device still works on. A failed
	// one whose completion may not have been written yet counts too.
	Unfinished() uint32
	// Resume follows the move from the drained state back to sending.
	Resume() error
	// Reset follows the kernel's move to the reset state.
	Reset()
	// Close frees the rings, after the kernel's object is gone.
	Close()
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct{ Depth, SGEs int }

// FreeSlots lists the unused slots of a shared receive queue in the order of
// their next use. There are as many slots as the smallest power of two above the
// depth, so one is always left over.
type FreeSlots struct {
	Ring []uint32
	Head uint32
}

// At returns the slot that the i-th request of a batch takes.
func (f FreeSlots) At(i int) uint32 { return f.Ring[(f.Head+uint32(i))&uint32(len(f.Ring)-1)] }

// SRQ is a receive ring whose requests complete in any order.
type SRQ interface {
	PostRecv(wrs []RecvWR, slots FreeSlots)
	SetLimit(modify Command) error
	// Close frees the ring, after the kernel's object is gone.
	Close()
}

// AHConfig describes an address handle.
type AHConfig struct {
	Attr             abi.AHAttr
	Ethernet, RoCEv2 bool
}

// LimitError reports a configured size that the device cannot provide.
func LimitError(field string, asked, limit int) error {
	return fmt.Errorf("%s is %d, above the limit of %d: %w", field, asked, limit, syscall.EINVAL)
}

// PinError marks the failure of a command that pins memory, so that uverbs can
// explain the locked-memory limit.
type PinError struct {
	Bytes int
	Err   error
}

func (e *PinError) Error() string { return e.Err.Error() }
func (e *PinError) Unwrap() error { return e.Err }

// CeilPow2 returns the smallest power of two that is at least n, and at least 1.
func CeilPow2(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }
