package netlink

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// Counter is a named count.
type Counter struct {
	_     struct{}
	Name  string
	Value uint64
}

var noCounters = map[syscall.Errno]error{syscall.EINVAL: fmt.Errorf("the driver has no counters: %w", errors.ErrUnsupported)}

// Counters returns the counters that a port's driver keeps, with the optional ones
// that are enabled. If it keeps none, the error is [errors.ErrUnsupported]. See
// also [TrafficCounters].
func (c *Conn) Counters(ctx context.Context, device DeviceIndex, port int) ([]Counter, error) {
	r := request{what: "read the counters of", command: abi.RDMA_NLDEV_CMD_STAT_GET, device: some(device), port: some(port), causes: noCounters}
	counters, err := get(ctx, c, r, decodeCounters)
	if !errors.Is(err, errors.ErrUnsupported) {
		return counters, err
	}
	// The kernel says the same when the driver fails to read them. Listing their
	// names does not involve the hardware.
	switch _, unlisted := c.counterStatuses(ctx, device, port); {
	case unlisted == nil:
		r.causes = map[syscall.Errno]error{syscall.EINVAL: errors.New("the driver has counters, but failed to read them")}
		return nil, c.explain(ctx, r, syscall.EINVAL)
	case !errors.Is(unlisted, errors.ErrUnsupported):
		return nil, unlisted
	}
	return nil, err
}

func decodeCounters(r record) []Counter {
	r.require(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS)
	return entries(r, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY, func(r record) Counter {
		r.require(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE)
		return Counter{Name: r.text(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME), Value: u64[uint64](r, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE).Value}
	})
}

// OptionalCounter is a counter that costs something, and so counts only on request.
type OptionalCounter struct {
	_       struct{}
	Name    string
	Enabled bool
}

// OptionalCounters lists the optional counters of a port. It needs Linux 5.16.
func (c *Conn) OptionalCounters(ctx context.Context, device DeviceIndex, port int) ([]OptionalCounter, error) {
	statuses, err := c.counterStatuses(ctx, device, port)
	var counters []OptionalCounter
	for _, status := range statuses {
		counters = append(counters, OptionalCounter{Name: status.name, Enabled: status.enabled.Value})
	}
	return counters, err
}

// SetOptionalCounters enables the named optional counters, and disables the rest.
func (c *Conn) SetOptionalCounters(ctx context.Context, device DeviceIndex, port int, names ...string) error {
	statuses, err := c.counterStatuses(ctx, device, port)
	if err != nil {
		return err
	}
	r := request{what: "set the optional counters of", command: abi.RDMA_NLDEV_CMD_STAT_SET, device: some(device), port: some(port)}
	var indices []uint32
	for _, name := range names {
		i := slices.IndexFunc(statuses, func(s counterStatus) bool { return s.name == name })
		if i < 0 {
			return c.explain(ctx, r, fmt.Errorf("there is no optional counter %q", name))
		}
		indices = append(indices, statuses[i].index)
	}
	r.attrs = func(attrs *netlink.AttributeEncoder) {
		attrs.Nested(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, func(attrs *netlink.AttributeEncoder) error {
			for _, index := range indices {
				attrs.Uint32(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_INDEX, index)
			}
			return nil
		})
	}
	return c.change(ctx, r)
}

type counterStatus struct {
	name    string
	index   uint32
	enabled Optional[bool] // absent unless the counter is optional
}

func (c *Conn) counterStatuses(ctx context.Context, device DeviceIndex, port int) ([]counterStatus, error) {
	return get(ctx, c, request{
		what: "list the optional counters of", command: abi.RDMA_NLDEV_CMD_STAT_GET_STATUS, device: some(device), port: some(port),
		causes: map[syscall.Errno]error{
			syscall.EINVAL: fmt.Errorf("the driver has no counters, or Linux is older than 5.16: %w", errors.ErrUnsupported),
		},
	}, decodeCounterStatuses)
}

func decodeCounterStatuses(r record) []counterStatus {
	r.require(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS)
	all := entries(r, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY, func(r record) counterStatus {
		r.require(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_INDEX)
		return counterStatus{
			name:    r.text(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME),
			index:   u32[uint32](r, abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_INDEX).Value,
			enabled: r.flag(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_DYNAMIC),
		}
	})
	return slices.DeleteFunc(all, func(s counterStatus) bool { return !s.enabled.Valid })
}

// How QPs come to be in a set (enum rdma_nl_counter_mode).
const (
	modeAuto   = 1
	modeManual = 2
)

// CounterSet counts for some QPs, apart from the rest of their port.
type CounterSet struct {
	_    struct{}
	ID   CounterSetID
	Port int
	// Automatic says that [Conn.SetGrouping] made it. QPType and Owner are then
	// what its QPs have in common.
	Automatic bool
	QPType    Optional[QPType]
	Owner     Owner
	// QPs has their numbers.
	QPs      []QPN
	Counters []Counter
}

// CounterSets lists a device's per-QP counters.
func (c *Conn) CounterSets(ctx context.Context, device DeviceIndex) iter.Seq2[CounterSet, error] {
	return dump(ctx, c, request{
		what: "list the QP counters of", command: abi.RDMA_NLDEV_CMD_STAT_GET, device: some(device), attrs: aboutQPs(nil),
	}, decodeCounterSets)
}

func decodeCounterSets(r record) []CounterSet {
	return entries(r, abi.RDMA_NLDEV_ATTR_STAT_COUNTER, abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ENTRY, func(r record) CounterSet {
		r.require(abi.RDMA_NLDEV_ATTR_PORT_INDEX)
		return CounterSet{
			ID:        decodeCounterID(r),
			Port:      u32[int](r, abi.RDMA_NLDEV_ATTR_PORT_INDEX).Value,
			Automatic: u32[uint32](r, abi.RDMA_NLDEV_ATTR_STAT_MODE).Value == modeAuto,
			QPType:    u8[QPType](r, abi.RDMA_NLDEV_ATTR_RES_TYPE),
			Owner:     decodeOwner(r),
			QPs: entries(r, abi.RDMA_NLDEV_ATTR_RES_QP, abi.RDMA_NLDEV_ATTR_RES_QP_ENTRY, func(r record) QPN {
				r.require(abi.RDMA_NLDEV_ATTR_RES_LQPN)
				return u32[QPN](r, abi.RDMA_NLDEV_ATTR_RES_LQPN).Value
			}),
			Counters: decodeCounters(r),
		}
	})
}

func decodeCounterID(r record) CounterSetID {
	r.require(abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ID)
	return u32[CounterSetID](r, abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ID).Value
}

// aboutQPs encodes a request about QP counters, whose attributes are all numbers.
func aboutQPs(numbers map[uint16]uint32) func(*netlink.AttributeEncoder) {
	return func(attrs *netlink.AttributeEncoder) {
		attrs.Uint32(abi.RDMA_NLDEV_ATTR_STAT_RES, abi.RDMA_NLDEV_ATTR_RES_QP)
		for attr, number := range numbers {
			attrs.Uint32(attr, number)
		}
	}
}

// CountQP gives a QP a [CounterSet] of its own, and returns the set's ID. The port's
// [Grouping] must be zero. A QP that is in a set already gives syscall.EEXIST.
//
// A driver that cannot count by QP, has no set left or is refused by its firmware
// gives [errors.ErrUnsupported]: the kernel does not tell these apart.
func (c *Conn) CountQP(ctx context.Context, device DeviceIndex, port int, qp QPN) (set CounterSetID, err error) {
	r := request{
		what: fmt.Sprintf("count QP %d of", qp), command: abi.RDMA_NLDEV_CMD_STAT_SET, device: some(device), port: some(port),
		attrs: aboutQPs(map[uint16]uint32{abi.RDMA_NLDEV_ATTR_STAT_MODE: modeManual, abi.RDMA_NLDEV_ATTR_RES_LQPN: uint32(qp)}),
		causes: map[syscall.Errno]error{
			syscall.ENOENT: errors.New("there is no such QP"),
			syscall.EINVAL: errors.New("the port groups its QPs automatically, or the QP is on another port"),
			syscall.ENOMEM: fmt.Errorf("the driver gave no counter set: %w", errors.ErrUnsupported),
		},
	}
	set, err = get(ctx, c, r, decodeCounterID)
	if errors.Is(err, syscall.ENOMEM) {
		// The kernel says this of any failure to bind (alloc_and_bind in core/counters.c).
		for existing, unlisted := range c.CounterSets(ctx, device) {
			if unlisted == nil && existing.Port == port && slices.Contains(existing.QPs, qp) {
				return 0, c.explain(ctx, r, fmt.Errorf("it is in set %d already (%w)", existing.ID, syscall.EEXIST))
			}
		}
	}
	return set, err
}

// UncountQP takes a QP out of a set. The set goes with its last QP.
func (c *Conn) UncountQP(ctx context.Context, device DeviceIndex, port int, qp QPN, set CounterSetID) error {
	return c.change(ctx, request{
		what: fmt.Sprintf("stop counting QP %d of", qp), command: abi.RDMA_NLDEV_CMD_STAT_DEL, device: some(device), port: some(port),
		attrs:  aboutQPs(map[uint16]uint32{abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ID: uint32(set), abi.RDMA_NLDEV_ATTR_RES_LQPN: uint32(qp)}),
		causes: map[syscall.Errno]error{syscall.ENOENT: errors.New("there is no such QP")},
	})
}

// Grouping says which of a port's new QPs the kernel puts in one [CounterSet].
// With zero it makes no sets.
type Grouping uint32

// What QPs must have in common. The values can be combined.
const (
	ByQPType Grouping = 1 << iota
	ByPID
)

// Grouping returns how a port groups its new QPs.
func (c *Conn) Grouping(ctx context.Context, device DeviceIndex, port int) (Grouping, error) {
	return get(ctx, c, request{
		what: "read the QP grouping of", command: abi.RDMA_NLDEV_CMD_STAT_GET, device: some(device), port: some(port),
		attrs: aboutQPs(map[uint16]uint32{abi.RDMA_NLDEV_ATTR_STAT_MODE: modeAuto}),
	}, func(r record) Grouping { return u32[Grouping](r, abi.RDMA_NLDEV_ATTR_STAT_AUTO_MODE_MASK).Value })
}

// SetGrouping sets how a port groups its new QPs.
func (c *Conn) SetGrouping(ctx context.Context, device DeviceIndex, port int, by Grouping) error {
	return c.change(ctx, request{
		what: "set the QP grouping of", command: abi.RDMA_NLDEV_CMD_STAT_SET, device: some(device), port: some(port),
		attrs:  aboutQPs(map[uint16]uint32{abi.RDMA_NLDEV_ATTR_STAT_MODE: modeAuto, abi.RDMA_NLDEV_ATTR_STAT_AUTO_MODE_MASK: uint32(by)}),
		causes: map[syscall.Errno]error{syscall.EBUSY: errors.New("the port still has counter sets")},
	})
}
