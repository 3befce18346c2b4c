package simkernel

import (
	"runtime"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Watch puts on the bus what the provider writes to records and registers.
func (n *node) Watch(provider driver.Device) driver.Device { return &watchedDevice{provider, n} }

type watchedDevice struct {
	driver.Device
	node *node
}

// record returns the one at the address in a request that has just succeeded.
func (d *watchedDevice) record(address uint64) *record {
	d.node.fabric.mu.Lock()
	defer d.node.fabric.mu.Unlock()
	return d.node.records[address]
}

func (d *watchedDevice) NewCQ(config driver.CQConfig, create func(kernel.DriverData) (kernel.Handle, error)) (driver.CQ, error) {
	var address uint64
	cq, err := d.Device.NewCQ(config, func(data kernel.DriverData) (kernel.Handle, error) {
		address = abi.View[abi.Mlx5CreateCQ](data.In).DBAddr
		return create(data)
	})
	if err != nil {
		return nil, err
	}
	return &watchedCQ{cq, &d.node.fabric.bus, d.record(address)}, nil
}

func (d *watchedDevice) NewQP(config driver.QPConfig, create func(kernel.DriverData) (kernel.Handle, driver.QPN, error)) (driver.QP, driver.QPInfo, error) {
	var address uint64
	qp, info, err := d.Device.NewQP(config, func(data kernel.DriverData) (kernel.Handle, driver.QPN, error) {
		address = abi.View[abi.Mlx5CreateQP](data.In).DBAddr
		return create(data)
	})
	if err != nil {
		return nil, info, err
	}
	return &watchedQP{qp, &d.node.fabric.bus, d.record(address)}, info, nil
}

func (d *watchedDevice) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, error) {
	var address uint64
	srq, err := d.Device.NewSRQ(config, func(data kernel.DriverData) error {
		address = abi.View[abi.Mlx5CreateSRQ](data.In).DBAddr
		return create(data)
	})
	if err != nil {
		return nil, err
	}
	return &watchedSRQ{srq, &d.node.fabric.bus, d.record(address)}, nil
}

type watchedCQ struct {
	driver.CQ
	bus    *bus
	record *record
}

func (c *watchedCQ) Poll(wcs []driver.Completion) int {
	n := c.CQ.Poll(wcs)
	if n != 0 {
		c.record.update(recordCount)
	} else if c.bus.busy.Load() {
		runtime.Gosched() // A spinning caller may have the CPU that the engine needs.
	}
	return n
}

func (c *watchedCQ) Arm(events uint32, solicitedOnly bool) error {
	return c.bus.ring(c.record, func() error { return c.CQ.Arm(events, solicitedOnly) })
}

func (c *watchedCQ) Resize(depth int, resize driver.Command) ([]driver.Completion, error) {
	defer c.record.update(recordCount)
	return c.CQ.Resize(depth, resize)
}

type watchedQP struct {
	driver.QP
	bus    *bus
	record *record
}

func (q *watchedQP) PostSend(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostSend(wrs, signalLast) })
}

func (q *watchedQP) PostOrdinary(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostOrdinary(wrs, signalLast) })
}

func (q *watchedQP) PostBind(bind driver.Bind) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostBind(bind) })
}

func (q *watchedQP) PostRecv(wrs []driver.RecvWR, ordinary bool) {
	q.QP.PostRecv(wrs, ordinary)
	q.bus.announce(q.record)
}

func (q *watchedQP) Reset() {
	q.QP.Reset()
	q.record.update(recordCount)
	q.record.update(recordRung)
}

type watchedSRQ struct {
	driver.SRQ
	bus    *bus
	record *record
}

func (s *watchedSRQ) PostRecv(wrs []driver.RecvWR, slots driver.FreeSlots) {
	s.SRQ.PostRecv(wrs, slots)
	s.bus.announce(s.record)
}
