// Package engine is the part of an EFA adapter that moves data: it runs the work
// requests that a driver writes to its queues, and writes their completions.
//
// It knows nothing of PCI or of the admin queue. Its owner creates objects through
// typed calls, forwards doorbells and writes to send queues, and lends it memory
// through [Memory]. Work runs inside the call that makes it possible, except for
// retries and the SRD requests that linger. Everything is safe for concurrent use.
package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
)

// Why a control call was refused.
var (
	ErrParameter = errors.New("bad parameter")
	ErrNoObject  = errors.New("no such object")
	ErrInUse     = errors.New("object is in use")
	ErrLimit     = errors.New("no more objects of this kind")
)

// Limits of a device.
const (
	MaxPDs     = 256
	MaxQPs     = 256 // the low bits of a QP's number are unique among that many
	MaxCQs     = 512
	MaxAHs     = 1024
	MaxRegions = 1 << 18

	MaxRegionPages = 1 << 22

	// MaxSendDepth is more than a ring holds: a driver must heed both, as libefa does.
	MaxSendDepth = 2 * MaxSendRing / SendEntrySize

	MinSendDepth     = 32
	MaxSendRing      = 128 << 10 // bytes
	MaxBatch         = 16        // send entries between two doorbells
	MaxInline        = 32
	MaxSendSlices    = 2
	MaxRDMASlices    = 1
	MaxReceiveRing   = 32768 // descriptors
	MaxReceiveSlices = 3
	MaxCQDepth       = 32768
	SubCQs           = 2

	MTU     = 8928 // the longest send
	MaxRDMA = 1 << 30
)

// A GID is a device's address.
type GID [16]byte

// Config describes a device.
//
// Event and Fault are called with the fabric locked, and must not call back into it.
type Config struct {
	Memory Memory
	GID    GID

	// Seed decides the order of SRD requests.
	Seed uint64

	// Event receives the completion events of armed CQs.
	Event func(cq, vector uint32)

	// Fault receives driver mistakes for which the device has no documented
	// answer, and where it might lose or garble a request.
	Fault func(error)
}

// Fabric joins devices. Its zero value is empty and ready.
type Fabric struct {
	mu      sync.Mutex
	devices []*Device
	// blocked holds the QPs with requests that wait for a receive.
	blocked []*qp
	// These hold the request being executed, so that executing allocates nothing.
	local, remote spans
}

// Device is one adapter.
type Device struct {
	fabric   *Fabric
	config   Config
	random   *rand.Rand
	pds      table[pd]
	ahs      table[ah]
	regions  table[region]
	cqs      table[cq]
	qps      table[qp]
	counters Counters

	isolated, reordering bool
	holds                int
}

// Counters are a device's totals since its reset. Only messages and bytes of
// payload count: there are no packets, headers or acknowledgements.
type Counters struct {
	// Transmitted and Arrived count requests on the wire, each try anew. Dropped
	// counts the datagrams among the latter that found no QP or no receive.
	Transmitted, Arrived Tally
	Dropped              uint64

	// These count what succeeded.
	Sends, Receives, Reads, Writes Tally
	ReadsServed, WritesServed      Tally

	FailedReads, FailedWrites uint64
}

// A Tally counts messages and their bytes.
type Tally struct{ Messages, Bytes uint64 }

func (t *Tally) add(bytes int) { t.Messages, t.Bytes = t.Messages+1, t.Bytes+uint64(bytes) }

// Attach adds a device to the fabric.
func (f *Fabric) Attach(config Config) *Device {
	d := &Device{fabric: f, config: config}
	d.Reset()
	d.lock()
	defer d.unlock()
	f.devices = append(f.devices, d)
	return d
}

func (f *Fabric) find(gid GID) *Device {
	for _, d := range f.devices {
		if d.config.GID == gid {
			return d
		}
	}
	return nil
}

// Reset destroys every object.
func (d *Device) Reset() {
	d.lock()
	defer d.unlock()
	for _, q := range d.qps.slots {
		q.object.cancel()
	}
	d.random = rand.New(rand.NewPCG(d.config.Seed, 0))
	d.pds = newTable[pd](MaxPDs, 1<<16)
	d.ahs = newTable[ah](MaxAHs, 1<<15) // clear of unknownAH
	d.regions = newTable[region](MaxRegions, localKeyMark)
	d.cqs = newTable[cq](MaxCQs, 1<<16)
	d.qps = newTable[qp](MaxQPs, 1<<16)
	d.counters = Counters{}
	d.fabric.unblock()
}

// Close takes the device off the fabric. It touches no memory afterwards.
func (d *Device) Close() {
	d.lock()
	d.fabric.devices = slices.DeleteFunc(d.fabric.devices, func(other *Device) bool { return other == d })
	d.unlock()
	d.Reset() // Peers that wait for its receives now get no answer, and not that the QP is gone.
}

// Counters returns the device's totals.
func (d *Device) Counters() Counters {
	d.lock()
	defer d.unlock()
	return d.counters
}

func (d *Device) lock()   { d.fabric.mu.Lock() }
func (d *Device) unlock() { d.fabric.mu.Unlock() }

func (d *Device) faultf(format string, args ...any) {
	d.config.Fault(fmt.Errorf(format, args...))
}

func powerOfTwo(n int) bool { return n > 0 && n&(n-1) == 0 }
