package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	_ [0]func()
	// Depth is how many completions can wait to be polled. The default is 256.
	// The sum of the depths of the queues that complete here is always enough.
	// Less is allowed, but a CQ that overflows fails for good with [ErrOverrun];
	// remember that an error flushes every request, unsignalled ones too.
	Depth int
	// SingleOwner leaves out all locking from the CQ and from the QPs and SRQs
	// that use it, which must set it too. One goroutine at a time may then use
	// them, and the same goes for closing them, the Device, and any region, window
	// or address handle of their PDs. So give each owner a PD of its own.
	SingleOwner bool
	// Spin is how long Wait polls before it sleeps. The default is 20 µs, or none
	// if GOMAXPROCS is 1. Negative means none.
	Spin time.Duration
	// Vector chooses among the device's completion interrupts, from 0.
	Vector int
	// Clock gives completions a Timestamp.
	Clock Clock
	// WideEntries makes the device write entries of 128 bytes, not 64, which
	// suits CPUs whose cache lines are that long.
	WideEntries bool
}

// The bits of a CQ's attention word. Any of them takes Poll off its fast path.
const (
	cqBacklog uint32 = 1 << iota
	cqResizing
	cqOverrun
	cqRemoved
	cqClosed
)

// CQ is a completion queue. It is safe for concurrent use, unless created with
// SingleOwner; each completion goes to one caller.
type CQ struct {
	// mu guards polling, unless the queue has a single owner.
	mu        sync.Mutex
	locked    bool
	attention atomic.Uint32
	provider  driver.CQ
	qps       *qpTable
	// backlog has completions that left the ring but have not been delivered.
	backlog []Completion
	armed   arming

	waiters waiters
	// events counts the completion events read for this CQ.
	events atomic.Uint32
	// flushing counts the failed QPs whose receives complete here.
	flushing atomic.Int32

	// ringMu keeps the ring in place for control calls that must read it.
	ringMu sync.Mutex
	depth  atomic.Int32
	config CQConfig
	// The errors of Poll are made in advance, so that it never allocates.
	errClosed, errRemoved, errOverrun Error
	res                               resource
}

var errOverrunAdvice = fmt.Errorf("%w: completions were lost; create a deeper CQ, or poll sooner", ErrOverrun)

// NewCQ creates a completion queue.
func (d *Device) NewCQ(config CQConfig) (*CQ, error) {
	config.Depth = cmp.Or(config.Depth, 2*defaultDepth)
	pollError := func(cause error) Error { return Error{Op: "poll CQ", Device: d.info.Name, Err: cause} }
	cq := &CQ{
		locked: !config.SingleOwner, qps: &d.qps, config: config,
		errClosed: pollError(errClosed), errRemoved: pollError(ErrDeviceRemoved), errOverrun: pollError(errOverrunAdvice),
	}
	cq.res.init(d, cq, "CQ")
	if err := cq.res.create("create CQ", cq.create); err != nil {
		return nil, err
	}
	return cq, nil
}

func (c CQConfig) check(d *Device) error {
	needs := map[Clock]Features{FreeRunningClock: FeatureFreeRunningClock, RealTimeClock: FeatureRealTimeClock}[c.Clock]
	if c.WideEntries {
		needs |= FeatureWideEntries
	}
	return firstError(
		checkRange("Depth", c.Depth, d.attr.MaxCQDepth),
		checkRange("Vector", c.Vector, d.attr.Vectors-1),
		checkRange("Clock", int(c.Clock), int(RealTimeClock)),
		d.require(needs))
}

func (cq *CQ) create() error {
	d, config := cq.res.dev, cq.config
	if err := config.check(d); err != nil {
		return err
	}
	channel, err := d.channel(config.Vector)
	if err != nil {
		return err
	}
	request := kernel.CQRequest{Token: cq.res.token, Depth: uint32(config.Depth), Vector: uint32(config.Vector), Channel: channel}
	if config.Clock != NoClock {
		request.Flags = abi.IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION
	}
	created := false
	ring := driver.CQConfig{
		Depth: config.Depth, Wide: config.WideEntries, Clock: driver.Clock(config.Clock), Ethernet: d.ports[0].LinkLayer == Ethernet,
	}
	cq.provider, err = d.provider.NewCQ(ring,
		func(data kernel.DriverData) (kernel.Handle, error) {
			handle, depth, err := d.kernel.CreateCQ(request, data)
			cq.res.handle, created = handle, err == nil
			cq.depth.Store(int32(depth))
			return handle, err
		})
	if err != nil && created {
		_ = cq.destroy()
	}
	return err
}

// Config returns the configuration that the queue was created with, with the
// default depth filled in.
func (cq *CQ) Config() CQConfig { return cq.config }

// Depth returns how many completions the queue holds, which may be more than was asked for.
func (cq *CQ) Depth() int { return int(cq.depth.Load()) }

// Resize changes the queue's depth, without losing or reordering completions.
func (cq *CQ) Resize(depth int) error {
	return cq.res.control("resize CQ", func() error {
		d := cq.res.dev
		if depth < 1 {
			return invalidf("the depth is %d; a CQ needs at least 1", depth)
		}
		if err := checkRange("depth", depth, d.attr.MaxCQDepth); err != nil {
			return err
		}
		cq.ringMu.Lock()
		defer cq.ringMu.Unlock()
		// Emptying the ring first lets it shrink below what was waiting in it.
		cq.mu.Lock()
		cq.collect()
		cq.attention.Or(cqResizing)
		cq.mu.Unlock()

		left, err := cq.provider.Resize(depth, func(data kernel.DriverData) error {
			actual, err := d.kernel.ResizeCQ(cq.res.handle, uint32(depth), data)
			if err == nil {
				cq.depth.Store(int32(actual))
			}
			return err
		})

		cq.mu.Lock()
		cq.keep(lend[Completion](left))
		if errors.Is(err, driver.ErrRingLost) {
			cq.attention.Or(cqOverrun)
		}
		cq.attention.And(^cqResizing)
		cq.mu.Unlock()
		cq.waiters.wake()
		return err
	})
}

// Close closes the queue, drops its completions and wakes its waiters. It returns
// [ErrInUse] while a QP uses it.
func (cq *CQ) Close() error { return cq.res.close() }

func (cq *CQ) shut() {
	cq.mu.Lock()
	cq.attention.Or(cqClosed)
	cq.backlog = nil
	cq.mu.Unlock()
	cq.waiters.wake()
}

func (cq *CQ) destroy() error { return cq.res.dev.kernel.DestroyCQ(cq.res.handle) }
func (cq *CQ) free()          { cq.provider.Close() }

// raise marks the queue as failed.
func (cq *CQ) raise(bit uint32) {
	cq.attention.Or(bit)
	cq.waiters.wake()
}

func (cq *CQ) lock() {
	if cq.locked {
		cq.mu.Lock()
	}
}

func (cq *CQ) unlock() {
	if cq.locked {
		cq.mu.Unlock()
	}
}
