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

// tap wraps the command that creates a queue, to learn its record. The requests for
// all three kinds start with the addresses of the ring and of the record.
func (d *tappedDevice) tap(create driver.Command, found **record) driver.Command {
	return func(data kernel.DriverData) (driver.Reply, error) {
		reply, err := create(data)
		d.node.fabric.mu.Lock()
		defer d.node.fabric.mu.Unlock()
		*found = d.node.records[abi.View[struct{ ring, record uint64 }](data.In).record]
		return reply, err
	}
}

func (d *tappedDevice) NewCQ(config driver.CQConfig, create driver.Command) (_ driver.CQ, depth int, err error) {
	c := &tappedCQ{bus: &d.node.fabric.bus}
	c.CQ, depth, err = d.Device.NewCQ(config, d.tap(create, &c.record))
	return c, depth, err
}

func (d *tappedDevice) NewQP(config driver.QPConfig, create driver.Command) (_ driver.QP, info driver.QPInfo, err error) {
	q := &tappedQP{bus: &d.node.fabric.bus}
	q.QP, info, err = d.Device.NewQP(config, d.tap(create, &q.record))
	return q, info, err
}

func (d *tappedDevice) NewSRQ(config driver.SRQConfig, create driver.Command) (_ driver.SRQ, granted driver.Sizes, err error) {
	s := &tappedSRQ{bus: &d.node.fabric.bus}
	s.SRQ, granted, err = d.Device.NewSRQ(config, d.tap(create, &s.record))
	return s, granted, err
}

// The queues lend their arguments on, as uverbs does, so that a test can see that
// they keep none of them.

type tappedCQ struct {
	driver.CQ
	bus    *bus
	record *record
}

func (c *tappedCQ) Poll(wcs []driver.Completion) int {
	n := c.CQ.Poll(driver.Lend[driver.Completion](wcs))
	c.polled(n != 0)
	return n
}

func (c *tappedCQ) PollOne() (ticket, timestamp uint64, length uint32, op driver.Opcode) {
	ticket, timestamp, length, op = c.CQ.PollOne()
	c.polled(op != 0)
	return ticket, timestamp, length, op
}

func (c *tappedCQ) polled(found bool) {
	if found {
		c.record.update(recordCount)
	} else if c.bus.busy.Load() {
		runtime.Gosched() // A spinning caller may have the CPU that the engine needs.
	}
}

func (c *tappedCQ) Arm(events uint32, solicitedOnly bool) error {
	return c.bus.ring(c.record, func() error { return c.CQ.Arm(events, solicitedOnly) })
}

func (c *tappedCQ) Resize(depth int, resize driver.Command) ([]driver.Completion, int, error) {
	defer c.record.update(recordCount)
	return c.CQ.Resize(depth, resize)
}

type tappedQP struct {
	driver.QP
	bus    *bus
	record *record
}

func (q *tappedQP) PostSend(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostSend(driver.Lend[driver.SendWR](wrs), signalLast) })
}

func (q *tappedQP) PostFast(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostFast(driver.Lend[driver.SendWR](wrs), signalLast) })
}

func (q *tappedQP) PostOne(op driver.Opcode, addr uint64, length, lkey uint32, remote uint64, rkey uint32) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostOne(op, addr, length, lkey, remote, rkey) })
}

func (q *tappedQP) PostInline(op driver.Opcode, data []byte, remote uint64, rkey uint32) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostInline(op, driver.Lend[byte](data), remote, rkey) })
}

func (q *tappedQP) PostOneRecv(addr uint64, length, lkey uint32) {
	q.QP.PostOneRecv(addr, length, lkey)
	q.bus.announce(q.record)
}

func (q *tappedQP) PostBind(bind driver.Bind, slices []driver.Slice) error {
	return q.bus.ring(q.record, func() error { return q.QP.PostBind(bind, slices) })
}

func (q *tappedQP) PostRecv(wrs []driver.RecvWR, fast bool) {
	q.QP.PostRecv(driver.Lend[driver.RecvWR](wrs), fast)
	q.bus.announce(q.record)
}

func (q *tappedQP) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	moved, err := q.QP.Modify(change, modify)
	if err == nil && change.To == driver.StateReset && q.record != nil {
		q.record.update(recordCount)
		q.record.update(recordRung)
	}
	return moved, err
}

type tappedSRQ struct {
	driver.SRQ
	bus    *bus
	record *record
}

func (s *tappedSRQ) PostOneRecv(addr uint64, length, lkey uint32) {
	s.SRQ.PostOneRecv(addr, length, lkey)
	s.bus.announce(s.record)
}

func (s *tappedSRQ) PostRecv(wrs []driver.RecvWR) {
	s.SRQ.PostRecv(driver.Lend[driver.RecvWR](wrs))
	s.bus.announce(s.record)
}

func (s *tappedSRQ) Repost(slot uint32) {
	s.SRQ.Repost(slot)
	s.bus.announce(s.record)
}
