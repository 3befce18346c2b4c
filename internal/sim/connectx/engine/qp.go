package engine

import (
	"fmt"
	"time"
)

// Transport is a QP's kind of service.
type Transport uint8

// The transports, numbered as MLX5_QP_ST_*.
const (
	RC         Transport = 0x0
	UC         Transport = 0x1
	UD         Transport = 0x2
	XRC        Transport = 0x3 // it initiates if it has a send ring, and responds from its domain
	DCI        Transport = 0x5 // a DC initiator
	DCT        Transport = 0x6 // a DC target, which [Device.CreateDCT] makes
	SMI        Transport = 0x7 // QP 0
	GSI        Transport = 0x8 // QP 1
	KeyUpdates Transport = 0xc // the kernel's QP for registering memory
	// Frames is an Ethernet queue, which [Device.CreateFrameQueue] makes.
	Frames Transport = 0xff
)

func (t Transport) datagram() bool { return t == UD || t == SMI || t == GSI }

// addressed reports whether each request says where it goes.
func (t Transport) addressed() bool { return t.datagram() || t == DCI }

// hears reports whether a QP takes what one of another transport sends.
func (t Transport) hears(from Transport) bool {
	if t == DCT || from == DCI {
		return t == DCT && from == DCI
	}
	return t == from || t.datagram() && from.datagram()
}

// State is a QP's state.
type State uint8

// The states, numbered as enum mlx5_qp_state.
const (
	StateReset     State = 0
	StateInit      State = 1
	StateRTR       State = 2
	StateRTS       State = 3
	StateSendError State = 4
	StateError     State = 6
)

// QPConfig is what is fixed when a QP is created.
type QPConfig struct {
	Transport Transport
	Buffer    Buffer // the receive ring, then the send ring
	Record    uint64 // the doorbell record's bus address
	UAR       uint32
	UserIndex uint32 // returned in its completions

	SendBlocks int // 64-byte blocks in the send ring: a power of two, or zero
	RQ         ReceiveRing
	SRQ        uint32 // zero for none
	XRCD       uint32 // an XRC QP's domain, which stands in for both

	SendCQ, ReceiveCQ uint32 // needed if it can send, or receive

	// ScatterSend and ScatterReceive are the largest fetched and received
	// payloads that go into the CQE: 0, 32 or 64 bytes.
	ScatterSend, ScatterReceive int

	RealTime      bool // stamps completions by the real-time clock
	BlockLoopback bool // does not receive its own multicasts
	Kernel        bool // may probe for write combining; stays out of the log and of mischief
}

type qp struct {
	QPConfig
	dev               *Device
	number            uint32
	sendCQ, receiveCQ *cq
	srq               *srq
	domain            *domain
	accessKey         uint64 // a DC target's
	transportDomain   uint32 // an Ethernet send queue's
	stripsVLAN        bool
	timer             *time.Timer
	bus               meter
	// awaited is where the fabric lists q while it waits without a limit.
	awaited uint32
	groups  map[[16]byte]struct{}
	progress
}

// progress is what a reset clears.
type progress struct {
	state       State
	attr        QPAttr
	established bool

	sent, announced uint16 // send blocks executed, and covered by a doorbell
	received        uint16

	// These describe the WQE at the head of the send queue.
	attempts, timeouts, rnrs int
	target                   uint32 // the DC target that it names
	stall                    stall

	waiting bool
	backoff time.Duration
}

// CreateQP returns the new QP's number.
func (d *Device) CreateQP(config QPConfig) (uint32, error) {
	d.lock()
	defer d.unlock()
	q := d.newQP(config)
	if err := q.check(); err != nil {
		return 0, err
	}
	return q.register()
}

func (d *Device) newQP(config QPConfig) *qp {
	return &qp{QPConfig: config, dev: d, bus: d.meter(config.Kernel)}
}

// register gives q a number, if all that it names exists.
func (q *qp) register() (_ uint32, err error) {
	if err = q.link(); err != nil {
		return 0, err
	}
	if q.number, err = q.dev.qps.add(q); err != nil {
		return 0, err
	}
	q.countUses(+1)
	return q.number, nil
}

func (q *qp) check() error {
	switch q.Transport {
	case RC, UC, UD, SMI, GSI, KeyUpdates:
	case XRC, DCI:
		if q.SRQ != 0 || q.RQ.Stride != 0 {
			return fmt.Errorf("%w: transport %#x has no receive queue", ErrParameter, q.Transport)
		}
	default:
		return fmt.Errorf("%w: transport %#x", ErrParameter, q.Transport)
	}
	return q.checkRings()
}

func (q *qp) checkRings() error {
	if q.SendBlocks&(q.SendBlocks-1) != 0 || q.SendBlocks > 1<<LogMaxQueueSize {
		return fmt.Errorf("%w: send ring of %d blocks", ErrParameter, q.SendBlocks)
	}
	if q.SendBlocks == 0 && q.RQ.Stride == 0 {
		return nil
	}
	return firstError(q.RQ.check(), q.Buffer.check(q.RQ.bytes()+q.SendBlocks*blockSize), q.dev.checkRecord(q.Record))
}

// link finds the objects that q's configuration names.
func (q *qp) link() (err error) {
	d := q.dev
	if q.SendBlocks > 0 {
		if _, err = d.uars.get(q.UAR); err != nil {
			return err
		}
		if q.sendCQ, err = d.cqs.get(q.SendCQ); err != nil {
			return err
		}
	}
	if q.Transport == XRC {
		q.domain, err = d.domains.get(q.XRCD)
		return err
	}
	if q.SRQ != 0 {
		if q.srq, err = d.srqs.get(q.SRQ); err != nil {
			return err
		}
	}
	if q.SRQ != 0 || q.RQ.Stride > 0 {
		q.receiveCQ, err = d.cqs.get(q.ReceiveCQ)
	}
	return err
}

func (q *qp) countUses(delta int) {
	for _, c := range []*cq{q.sendCQ, q.receiveCQ} {
		if c != nil {
			c.users += delta
		}
	}
	if q.srq != nil {
		q.srq.users += delta
	}
	if q.domain != nil {
		q.domain.users += delta
	}
}

// QueryQP returns a QP's state and attributes.
func (d *Device) QueryQP(number uint32) (State, QPAttr, error) {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return 0, QPAttr{}, err
	}
	return q.state, q.attr, nil
}

// DestroyQP destroys a QP without completing its work.
func (d *Device) DestroyQP(number uint32) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return err
	}
	if q.Transport == DCT && q.state != StateError {
		return ErrState
	}
	q.stopWaiting()
	q.endStall()
	q.releaseCompletions()
	q.countUses(-1)
	for _, number := range []uint32{q.awaited, q.number} {
		if len(d.fabric.waiting[number]) == 0 {
			delete(d.fabric.waiting, number)
		}
	}
	q.touch()
	for _, p := range d.ports {
		p.forget(q)
	}
	return d.qps.remove(number)
}

// fail moves q to the error state. Its work is flushed when the fabric is unlocked.
func (q *qp) fail() {
	if q.state != StateError {
		q.state = StateError
		q.touch()
		q.dev.fabric.failed = append(q.dev.fabric.failed, q)
	}
}

func (q *qp) finishFailing() {
	q.stopWaiting()
	q.backoff = 0
	if q.SendBlocks > 0 && q.readSendCounter() {
		q.runSends()
	}
	q.flushReceives()
	if q.srq != nil && q.Transport != DCT {
		q.releaseCompletions()
		q.dev.raise(EventLastWQE, q.number)
	}
}

// flushReceives also watches for more, since posting one rings no doorbell.
func (q *qp) flushReceives() {
	if q.srq != nil || q.RQ.Stride == 0 {
		return
	}
	for range q.dev.posted(q.Record, q.received, q.RQ) {
		q.failReceive(receive{counter: q.received}, flushed)
		q.received++
		q.backoff = 0
	}
	q.awaitChange()
}

func (q *qp) completeSend(e *completion, counter uint16, s syndrome) {
	cqeQP.Set(e.entry[:], uint64(q.number))
	q.complete(q.sendCQ, q.UserIndex, e, counter, s)
}

func (q *qp) completeReceive(r receive, e *completion, s syndrome) {
	c, index := q.inbox(r)
	cqeQP.Set(e.entry[:], uint64(q.number))
	q.complete(c, index, e, r.counter, s)
}

// complete fills in what every CQE has, and delivers it.
func (q *qp) complete(c *cq, index uint32, e *completion, counter uint16, s syndrome) {
	entry := e.entry[:]
	cqeUserIndex.Set(entry, uint64(index))
	cqeCounter.Set(entry, uint64(counter))
	switch d := q.dev; {
	case s != success:
		cqeSyndrome.Set(entry, uint64(s))
	case q.RealTime:
		d.realStamp = max(time.Now().UnixNano(), d.realStamp+1)
		cqeTimestamp.Set(entry, encodeRealTime(time.Unix(0, d.realStamp)))
	default:
		d.tickStamp = max(d.Ticks(), d.tickStamp+1)
		cqeTimestamp.Set(entry, d.tickStamp)
	}
	c.push(e)
	if c.overrun && q.state != StateError {
		q.dev.raise(EventQPFatal, q.number)
		q.fail()
	}
}
