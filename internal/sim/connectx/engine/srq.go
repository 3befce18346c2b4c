package engine

import "fmt"

// ReceiveRing gives the shape of a ring of receive WQEs.
type ReceiveRing struct {
	LogSize int
	Stride  int // bytes in a WQE; zero if there is no ring
}

func (r ReceiveRing) bytes() int { return r.Stride << r.LogSize }

func (r ReceiveRing) check() error {
	if r.LogSize > LogMaxQueueSize || r.Stride > MaxReceiveWQE || r.Stride%segmentSize != 0 {
		return fmt.Errorf("%w: receive ring of 2^%d entries of %d bytes", ErrParameter, r.LogSize, r.Stride)
	}
	return nil
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	ReceiveRing
	Buffer Buffer
	Record uint64 // the doorbell record's bus address
	PD     uint32
	Limit  uint16

	// An SRQ in an XRC domain completes its receives in a CQ, and under an index, of its own.
	XRCD, CQ, UserIndex uint32
}

// srq is a linked list of WQEs, which the driver extends at its tail.
type srq struct {
	SRQConfig
	number   uint32
	domain   *domain
	cq       *cq
	users    int
	head     uint16
	consumed uint16
}

// CreateSRQ returns the new queue's number.
func (d *Device) CreateSRQ(config SRQConfig) (uint32, error) {
	d.lock()
	defer d.unlock()
	if config.Stride <= segmentSize {
		return 0, fmt.Errorf("%w: SRQ entries of %d bytes", ErrParameter, config.Stride)
	}
	s := &srq{SRQConfig: config}
	err := firstError(config.check(), config.Buffer.check(config.bytes()), d.checkRecord(config.Record), s.linkXRC(d))
	if err != nil {
		return 0, err
	}
	if s.number, err = d.srqs.add(s); err != nil {
		return 0, err
	}
	s.countUses(+1)
	return s.number, nil
}

// ArmSRQ asks for one event when fewer than limit WQEs are left.
func (d *Device) ArmSRQ(number uint32, limit uint16) error {
	d.lock()
	defer d.unlock()
	s, err := d.srqs.get(number)
	if err == nil {
		s.Limit = limit
	}
	return err
}

// QuerySRQ describes a queue. Its Limit is zero once the event has been raised.
func (d *Device) QuerySRQ(number uint32) (SRQConfig, error) {
	d.lock()
	defer d.unlock()
	s, err := d.srqs.get(number)
	if err != nil {
		return SRQConfig{}, err
	}
	return s.SRQConfig, nil
}

// DestroySRQ destroys a queue that no QP uses.
func (d *Device) DestroySRQ(number uint32) error {
	d.lock()
	defer d.unlock()
	s, err := d.srqs.get(number)
	switch {
	case err != nil:
		return err
	case s.users > 0:
		return ErrInUse
	case s.cq != nil:
		s.cq.release(len(s.cq.held))
		d.fabric.changed = true // Senders may be waiting for its receives.
	}
	s.countUses(-1)
	return d.srqs.remove(number)
}

// receive is a receive WQE taken from its queue.
type receive struct {
	list    []byte // data segments
	counter uint16 // how the completion identifies it
	pd      uint32
	srq     *srq // nil if it is from the QP's own ring
}

// posted returns how many receives the driver has posted beyond consumed.
func (d *Device) posted(record uint64, consumed uint16, ring ReceiveRing) uint16 {
	n := uint16(d.loadRecord(record+receiveCounter)) - consumed
	if int(n) > 1<<ring.LogSize {
		d.faultf("doorbell record at %#x announces %d receives in a ring of %d", record, n, 1<<ring.LogSize)
		return 0
	}
	return n
}

// takeReceive takes from s, or if that is nil from q's own ring.
func (q *qp) takeReceive(s *srq) (receive, bool) {
	if s != nil {
		return q.takeShared(s)
	}
	d := q.dev
	if q.RQ.Stride == 0 || d.posted(q.Record, q.received, q.RQ) == 0 {
		return receive{}, false
	}
	r := receive{list: d.fabric.scratch.receive[:q.RQ.Stride], counter: q.received, pd: q.attr.PD}
	slot := int(q.received) % (1 << q.RQ.LogSize)
	d.read(r.list, q.Buffer, slot*q.RQ.Stride)
	q.bus.read(uint64(len(r.list)))
	q.received++
	q.recordReceive(slot, r.list, 0)
	return r, true
}

func (q *qp) takeShared(s *srq) (receive, bool) {
	d := q.dev
	left := d.posted(s.Record, s.consumed, s.ReceiveRing)
	if left == 0 {
		return receive{}, false
	}
	if int(s.head) >= 1<<s.LogSize {
		d.faultf("SRQ %#x links to entry %d in a ring of %d", s.number, s.head, 1<<s.LogSize)
		return receive{}, false
	}
	entry := d.fabric.scratch.receive[:s.Stride]
	d.read(entry, s.Buffer, int(s.head)*s.Stride)
	q.bus.read(uint64(len(entry)))
	r := receive{list: entry[segmentSize:], counter: s.head, pd: s.PD, srq: s}
	q.recordReceive(int(s.head), entry, segmentSize)
	s.head = uint16(srqNext.Get(entry))
	s.consumed++
	if left-1 < s.Limit {
		s.Limit = 0
		d.raise(EventSRQLimit, s.number)
	}
	return r, true
}

func firstError(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}
