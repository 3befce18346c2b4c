package uverbs

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/lock"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	_ [0]func()
	// Depth is how many completions can wait to be polled. The default is 256.
	// The sum of the depths of the queues that complete here is always enough.
	// Less is allowed, but a CQ that overflows fails for good with [ErrOverrun],
	// and so do its QPs. An error flushes every request, unsignalled ones too, and
	// with [QPConfig.ScatterToCQE] some of those take an entry even if they succeed.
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
	mu     lock.Mutex
	locked bool
	// slotted says that all the device's queues are.
	slotted   bool
	attention atomic.Uint32
	provider  driver.CQ
	qps       *driver.Table[lanes]
	// latest is the QP of the last lone completion, or noLanes.
	latest  *lanes
	backlog backlog
	// warmed keeps the compiler from dropping the loads of warm.
	warmed uint32
	armed  arming

	waiters waiters
	// events counts the completion events read for this CQ.
	events atomic.Uint32
	// flushing counts the failed QPs whose receives complete here.
	flushing atomic.Int32

	// demand is the sum of the depths of the queues that complete here.
	demand atomic.Int64
	depth  atomic.Int32

	// ringMu keeps the ring in place for control calls that must read it. It guards
	// the ring's capacity, of which reserved entries are the library's.
	ringMu             sync.Mutex
	capacity, reserved int

	config CQConfig
	// The errors of Poll are made in advance, so that it never allocates.
	errClosed, errRemoved, errOverrun Error
	res                               resource
}

var errOverrunAdvice = fmt.Errorf("%w: completions were lost; create a deeper CQ, or poll sooner", ErrOverrun)

// NewCQ creates a completion queue.
func (d *Device) NewCQ(config CQConfig) (*CQ, error) {
	config.Depth = cmp.Or(config.Depth, min(2*defaultDepth, d.attr.MaxCQDepth))
	cq := d.newCQ(config)
	if err := cq.res.create("create CQ", cq.create); err != nil {
		return nil, err
	}
	return cq, nil
}

func (d *Device) newCQ(config CQConfig) *CQ {
	pollError := func(cause error) Error { return Error{Op: "poll CQ", Device: d.info.Name, Err: cause} }
	cq := &CQ{
		locked: !config.SingleOwner, slotted: d.caps.Slotted, qps: &d.qps.Table, latest: &noLanes, config: config,
		errClosed: pollError(errClosed), errRemoved: pollError(ErrDeviceRemoved), errOverrun: pollError(errOverrunAdvice),
	}
	cq.res.init(d, cq, "CQ")
	return cq
}

func (c CQConfig) check(d *Device) error {
	needs := map[Clock]Features{FreeRunningClock: FeatureFreeRunningClock, RealTimeClock: FeatureRealTimeClock}[c.Clock]
	if c.WideEntries {
		needs |= FeatureWideEntries
	}
	return firstError(
		invalid.Range("Depth", c.Depth, d.attr.MaxCQDepth),
		invalid.Range("Vector", c.Vector, d.attr.Vectors-1),
		invalid.Range("Clock", int(c.Clock), int(RealTimeClock)),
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
	request := kernel.CQRequest{Token: cq.res.token, Vector: uint32(config.Vector), Channel: channel}
	if config.Clock != NoClock {
		request.Flags = abi.IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION
	}
	ring := driver.CQConfig{
		Depth: config.Depth, Wide: config.WideEntries, Clock: driver.Clock(config.Clock), Ethernet: d.ports[0].LinkLayer == Ethernet,
		Asked: new(config.Depth), Events: &cq.events, Wake: cq.waiters.wake,
	}
	cq.provider, cq.capacity, err = d.provider.NewCQ(ring, cq.res.creating(func(data kernel.DriverData) (driver.Reply, error) {
		request.Depth = uint32(*ring.Asked)
		handle, depth, err := d.kernel.CreateCQ(request, data)
		return driver.Reply{Handle: handle, Depth: count(depth)}, err
	}))
	cq.depth.Store(int32(cq.capacity))
	return err
}

// Config returns the configuration that the queue was created with, with the
// default depth filled in.
func (cq *CQ) Config() CQConfig { return cq.config }

// Depth returns how many completions the queue holds, which may be more than was asked for.
func (cq *CQ) Depth() int { return int(cq.depth.Load()) }

// Moderate has the device wake a sleeping [CQ.Wait] only after count completions, or a period
// after the first, which trades latency for fewer interrupts. The period is rounded up to
// microseconds. Zero for either ends that. Polling sees completions at once either way.
func (cq *CQ) Moderate(count int, period time.Duration) error {
	return cq.res.control("moderate CQ", func() error {
		d := cq.res.dev
		if err := firstError(d.require(FeatureModeration),
			invalid.Range("count", count, d.attr.MaxModerationCount), invalid.Range("period", period, d.attr.MaxModerationPeriod)); err != nil {
			return err
		}
		return d.kernel.ModerateCQ(cq.res.handle, uint16(count), uint16((period+time.Microsecond-1)/time.Microsecond))
	})
}

// Close closes the queue, drops its completions and wakes its waiters. It returns
// [ErrInUse] while a QP or an SRQ uses it.
func (cq *CQ) Close() error { return cq.res.close() }

func (cq *CQ) shut() {
	cq.mu.Lock()
	cq.attention.Or(cqClosed)
	cq.backlog = backlog{}
	cq.mu.Unlock()
	cq.waiters.wake()
}

func (cq *CQ) destroy() error { return cq.res.dev.kernel.DestroyCQ(cq.res.handle) }
func (cq *CQ) free()          { cq.provider.Close() }

func (cq *CQ) overrun() bool { return cq.attention.Load()&cqOverrun != 0 }

// markOverrun also stops the QPs that complete here, as an adapter would at their next completion.
func (cq *CQ) markOverrun() {
	before := cq.attention.Or(cqOverrun)
	if before&cqOverrun != 0 {
		return
	}
	for _, user := range cq.res.dev.ledger.snapshot(&cq.res.users) {
		if qp, ok := user.object.(*QP); ok {
			qp.checkOverrun()
		}
	}
	cq.waiters.wake()
}

func (qp *QP) checkOverrun() {
	if qp.send.cq.overrun() || qp.recv.cq.overrun() {
		qp.send.gate.Or(gateOverrun)
		qp.recv.gate.Or(gateOverrun)
		qp.failure.announce()
		qp.waiters.wake()
	}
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
