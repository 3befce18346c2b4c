package engine

import "fmt"

// CQConfig describes a completion queue: [SubCQs] rings, one after the other.
type CQConfig struct {
	Address   uint64
	Depth     int // of each ring
	EntrySize int // ShortCQE or LongCQE
	// Sources has a receive carry the GID of a sender for which there is no handle.
	Sources bool
	// Events gives the CQ a doorbell, through which it can be armed.
	Events bool
	Vector uint32 // passed to [Config.Event]
}

type cq struct {
	CQConfig
	number uint32
	rings  [SubCQs]*Ring
	users  int
	// These count over all the rings. The doorbell has the low 16 bits of consumed.
	produced, consumed uint32
	armed              bool
	events             uint32
	held               []report
}

// A report is a completion on its way to one of a CQ's rings.
type report struct {
	entry [LongCQE]byte
	ring  int
	qp    uint32
}

// CreateCQ returns the number of a new CQ.
func (d *Device) CreateCQ(config CQConfig) (number uint32, err error) {
	d.lock()
	defer d.unlock()
	switch {
	case config.Depth > MaxCQDepth:
		return 0, fmt.Errorf("%w: CQ of %d entries", ErrParameter, config.Depth)
	case config.EntrySize != LongCQE && (config.EntrySize != ShortCQE || config.Sources):
		return 0, fmt.Errorf("%w: CQ entries of %d bytes", ErrParameter, config.EntrySize)
	}
	c := &cq{CQConfig: config}
	for i := range c.rings {
		address := config.Address + uint64(i*config.Depth*config.EntrySize)
		if c.rings[i], err = NewRing(d.config.Memory, address, config.Depth, config.EntrySize, completionPhaseByte); err != nil {
			return 0, err
		}
	}
	c.number, err = d.cqs.add(c)
	return c.number, err
}

// DestroyCQ destroys a CQ that no QP uses.
func (d *Device) DestroyCQ(number uint32) error {
	d.lock()
	defer d.unlock()
	c, err := d.cqs.get(number)
	if err != nil {
		return err
	}
	if c.users > 0 {
		return ErrInUse
	}
	d.cqs.remove(number)
	return nil
}

// RingCQ is a write to a CQ's doorbell. It is ignored if the CQ is gone.
func (d *Device) RingCQ(number, value uint32) {
	d.lock()
	defer d.unlock()
	c := d.cqs.find(number)
	if c == nil {
		return
	}
	sequence := value >> cqSequenceShift & cqSequenceBits
	advance := (value - c.consumed) & cqConsumed
	switch {
	case !c.Events:
		d.faultf("CQ %#x has no doorbell", number)
		return
	case value&^(cqConsumed|cqSequenceBits<<cqSequenceShift|cqArm) != 0:
		d.faultf("CQ %#x: doorbell %#x has reserved bits", number, value)
		return
	case advance > c.produced-c.consumed:
		d.faultf("CQ %#x: consumer index %d is not between %d and %d", number, uint16(value), uint16(c.consumed), uint16(c.produced))
		return
	}
	// The index may have gone round since the last doorbell, but no further than the rings hold.
	c.consumed = c.produced - (c.produced-value)&cqConsumed
	switch {
	case value&cqArm == 0:
	case sequence == c.events&cqSequenceBits:
		c.armed = true
		d.notify(c)
	case c.events > 0 && sequence == (c.events-1)&cqSequenceBits:
		// The driver has yet to see the event that answered this number.
	default:
		d.faultf("CQ %#x: armed with sequence number %d after %d events", number, sequence, c.events)
	}
}

func (d *Device) notify(c *cq) {
	if c.armed && c.produced != c.consumed {
		c.armed = false
		c.events++
		d.config.Event(c.number, c.Vector)
	}
}

func (q *qp) complete(c completion) {
	to, ring := q.sendCQ, q.SendSubCQ
	if c.receive {
		to, ring = q.receiveCQ, q.ReceiveSubCQ
	}
	c.qp = q.Number
	if r := (report{c.encode(), ring, q.Number}); q.dev.holds > 0 {
		to.held = append(to.held, r)
	} else {
		q.dev.deliver(to, &r)
	}
}

func (d *Device) deliver(c *cq, r *report) {
	c.rings[r.ring].Push(r.entry[:])
	c.produced++
	d.notify(c)
}
