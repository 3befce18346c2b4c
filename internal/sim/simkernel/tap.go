package simkernel

import (
	"runtime"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
)

// doorbells are those of one queue. The tap says what the provider has just done.
type doorbells interface {
	// rung follows sends or an arm, and receivesPosted receives. Both hold the bus's lock.
	rung(b *bus)
	receivesPosted(b *bus)
	polled(b *bus, found bool)
	// reset follows a QP's move to that state.
	reset()
}

// A tappedNode finds the doorbells of the queue that a command has made.
type tappedNode interface {
	doorbells(kernel.DriverData, driver.Reply) doorbells
	bus() *bus
}

func (n *node) bus() *bus { return &n.fabric.bus }

// tapped puts a driver's provider behind a tap. Doorbells in plain memory reach
// nobody, so the tap puts on the bus what each call wrote to records and registers.
func tapped(id ioctl.Driver) driver.Provider {
	return func(config driver.Config, start driver.Command) (driver.Device, error) {
		config.Coherent = true
		provider, err := driver.Lookup(id)(config, start)
		if err != nil {
			return nil, err
		}
		return &tappedDevice{provider, config.Context.Node.(tappedNode)}, nil
	}
}

type tappedDevice struct {
	driver.Device
	node tappedNode
}

// tap wraps the command that creates a queue, to learn its doorbells.
func (d *tappedDevice) tap(create driver.Command, found *doorbells) driver.Command {
	return func(data kernel.DriverData) (driver.Reply, error) {
		reply, err := create(data)
		*found = d.node.doorbells(data, reply)
		return reply, err
	}
}

func (d *tappedDevice) NewCQ(config driver.CQConfig, create driver.Command) (_ driver.CQ, depth int, err error) {
	c := &tappedCQ{bus: d.node.bus()}
	c.CQ, depth, err = d.Device.NewCQ(config, d.tap(create, &c.bells))
	return c, depth, err
}

func (d *tappedDevice) NewQP(config driver.QPConfig, create driver.Command) (_ driver.QP, info driver.QPInfo, err error) {
	q := &tappedQP{bus: d.node.bus()}
	q.QP, info, err = d.Device.NewQP(config, d.tap(create, &q.bells))
	return q, info, err
}

func (d *tappedDevice) NewSRQ(config driver.SRQConfig, create driver.Command) (_ driver.SRQ, granted driver.Sizes, err error) {
	s := &tappedSRQ{bus: d.node.bus()}
	s.SRQ, granted, err = d.Device.NewSRQ(config, d.tap(create, &s.bells))
	return s, granted, err
}

// The queues lend their arguments on, as uverbs does, so that a test can see that
// they keep none of them.

type tappedCQ struct {
	driver.CQ
	bus   *bus
	bells doorbells
}

func (c *tappedCQ) Poll(wcs []driver.Completion) int {
	n := c.CQ.Poll(driver.Lend[driver.Completion](wcs))
	c.polled(n != 0)
	return n
}

func (c *tappedCQ) PollOne(wc *driver.Completion) (owner driver.Index, position, length uint32, timestamp uint64, op driver.Opcode) {
	owner, position, length, timestamp, op = c.CQ.PollOne(wc)
	c.polled(op != 0)
	return owner, position, length, timestamp, op
}

func (c *tappedCQ) polled(found bool) {
	c.bells.polled(c.bus, found)
	if !found && c.bus.busy.Load() {
		runtime.Gosched() // A spinning caller may have the CPU that the engine needs.
	}
}

func (c *tappedCQ) Arm(events uint32, solicitedOnly bool) error {
	return c.bus.ring(c.bells, func() error { return c.CQ.Arm(events, solicitedOnly) })
}

func (c *tappedCQ) Resize(depth int, resize driver.Command) ([]driver.Completion, int, error) {
	defer c.polled(true)
	return c.CQ.Resize(depth, resize)
}

type tappedQP struct {
	driver.QP
	bus   *bus
	bells doorbells
}

func (q *tappedQP) PostSend(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.bells, func() error { return q.QP.PostSend(driver.Lend[driver.SendWR](wrs), signalLast) })
}

func (q *tappedQP) PostFast(wrs []driver.SendWR, signalLast bool) error {
	return q.bus.ring(q.bells, func() error { return q.QP.PostFast(driver.Lend[driver.SendWR](wrs), signalLast) })
}

func (q *tappedQP) PostSlot(wr *driver.SendWR, slot uint32) error {
	return q.bus.ring(q.bells, func() error { return q.QP.(driver.SlottedQP).PostSlot(driver.LendOne[driver.SendWR](wr), slot) })
}

func (q *tappedQP) PostOne(op driver.Opcode, addr uint64, length, lkey uint32, remote uint64, rkey uint32) error {
	return q.bus.ring(q.bells, func() error { return q.QP.PostOne(op, addr, length, lkey, remote, rkey) })
}

func (q *tappedQP) PostInline(op driver.Opcode, data []byte, remote uint64, rkey uint32) error {
	return q.bus.ring(q.bells, func() error { return q.QP.PostInline(op, driver.Lend[byte](data), remote, rkey) })
}

func (q *tappedQP) PostOneRecv(addr uint64, length, lkey uint32) {
	q.QP.PostOneRecv(addr, length, lkey)
	q.bus.announce(q.bells)
}

func (q *tappedQP) PostBind(bind driver.Bind, slices []driver.Slice) error {
	return q.bus.ring(q.bells, func() error { return q.QP.PostBind(bind, slices) })
}

func (q *tappedQP) PostRecv(wrs []driver.RecvWR, fast bool) {
	q.QP.PostRecv(driver.Lend[driver.RecvWR](wrs), fast)
	q.bus.announce(q.bells)
}

func (q *tappedQP) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	moved, err := q.QP.Modify(change, modify)
	if err == nil && change.To == driver.StateReset {
		q.bells.reset()
	}
	return moved, err
}

type tappedSRQ struct {
	driver.SRQ
	bus   *bus
	bells doorbells
}

func (s *tappedSRQ) PostOneRecv(addr uint64, length, lkey uint32) {
	s.SRQ.PostOneRecv(addr, length, lkey)
	s.bus.announce(s.bells)
}

func (s *tappedSRQ) PostRecv(wrs []driver.RecvWR) {
	s.SRQ.PostRecv(driver.Lend[driver.RecvWR](wrs))
	s.bus.announce(s.bells)
}

func (s *tappedSRQ) Repost(slot uint32) {
	s.SRQ.Repost(slot)
	s.bus.announce(s.bells)
}
