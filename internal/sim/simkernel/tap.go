package simkernel

import (
	"runtime"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// openTapped opens the mlx5 provider behind a tap. Doorbells in plain memory reach
// nobody, so the tap puts on the bus what each call wrote to records and registers.
func openTapped(config driver.Config, start driver.Command) (driver.Device, error) {
	config.Coherent = true
	provider, err := driver.Lookup(abi.RDMA_DRIVER_MLX5)(config, start)
	if err != nil {
		return nil, err
	}
	return &tappedDevice{provider, config.Context.Node.(*node)}, nil
}

type tappedDevice struct {
	driver.Device
	node *node
}

// record returns the one at the address in a request that has just succeeded.
func (d *tappedDevice) record(address uint64) *record {
	d.node.fabric.mu.Lock()
	defer d.node.fabric.mu.Unlock()
	return d.node.records[address]
}

func (d *tappedDevice) NewCQ(config driver.CQConfig, create func(kernel.DriverData) (kernel.Handle, error)) (driver.CQ, error) {
	var address uint64
	cq, err := d.Device.NewCQ(config, func(data kernel.DriverData) (kernel.Handle, error) {
		address = abi.View[abi.Mlx5CreateCQ](data.In).DBAddr
		return create(data)
	})
	if err != nil {
		return nil, err
	}
	return &tappedCQ{cq, &d.node.fabric.bus, d.record(address)}, nil
}

func (d *tappedDevice) NewQP(config driver.QPConfig, create func(kernel.DriverData) (kernel.Handle, driver.QPN, error)) (driver.QP, driver.QPInfo, error) {
	var address uint64
	qp, info, err := d.Device.NewQP(config, func(data kernel.DriverData) (kernel.Handle, driver.QPN, error) {
		address = abi.View[abi.Mlx5CreateQP](data.In).DBAddr
		return create(data)
	})
	if err != nil {
		return nil, info, err
	}
	return &tappedQP{qp, &d.node.fabric.bus, d.record(address)}, info, nil
}

func (d *tappedDevice) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, error) {
	var address uint64
	srq, err := d.Device.NewSRQ(config, func(data kernel.DriverData) error {
		address = abi.View[abi.Mlx5CreateSRQ](data.In).DBAddr
		return create(data)
	})
	if err != nil {
		return nil, err
	}
	return &tappedSRQ{srq, &d.node.fabric.bus, d.record(address)}, nil
}

type tappedCQ struct {
	driver.CQ
	bus    *bus
	record *record
}

func (c *tappedCQ) Poll(wcs []driver.Completion) int {
	n := c.CQ.Poll(wcs)
	if n != 0 {
		c.record.update(recordCount)
	} else if c.bus.busy.Load() {
		runtime.Gosched() // A spinning caller may have the CPU that the engine needs.
	}
	return n
}

func (c *tappedCQ) Arm(events uint32, solicitedOnly bool) error {
	return c.bus.ring(c.record, func() error { return c.CQ.Arm(events, solicitedOnly) })
}

func (c *tappedCQ) Resize(depth int, resize driver.Command) ([]driver.Completion, error) {
	defer c.record.update(recordCount)
	return c.CQ.Resize(depth, resize)
}

type tappedQP struct {
	driver.QP
	bus    *bus
	record *record
}

func (q *tappedQP) PostSend(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostSend(wrs, signalLast) })
}

func (q *tappedQP) PostOrdinary(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostOrdinary(wrs, signalLast) })
}

func (q *tappedQP) PostBind(bind driver.Bind) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostBind(bind) })
}

func (q *tappedQP) PostRecv(wrs []driver.RecvWR, ordinary bool) {
	q.QP.PostRecv(wrs, ordinary)
	q.bus.announce(q.record)
}

func (q *tappedQP) Reset() {
	q.QP.Reset()
	q.record.update(recordCount)
	q.record.update(recordRung)
}

type tappedSRQ struct {
	driver.SRQ
	bus    *bus
	record *record
}

func (s *tappedSRQ) PostRecv(wrs []driver.RecvWR, slots driver.FreeSlots) {
	s.SRQ.PostRecv(wrs, slots)
	s.bus.announce(s.record)
}
