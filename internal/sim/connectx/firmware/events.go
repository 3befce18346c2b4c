package firmware

import (
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

const (
	logMaxEQs = 6
	eqeSize   = 64

	// An EQ's doorbells in its UAR. Both carry its consumer index.
	eqArmOffset    = 0x40
	eqUpdateOffset = 0x48

	eventCommand engine.EventType = 0x0a

	portDown       = 1
	portActive     = 4
	cqOverrunError = 1
)

// The input of CREATE_EQ.
var (
	eqLogSize     = ifc.Bits(0xe3, 5)
	eqUAR         = ifc.Bits(0xe8, 24)
	eqVector      = ifc.Bits(0x134, 12)
	eqLogPageSize = ifc.Bits(0x143, 5)
	eqEventMask   = ifc.Bits(0x2c0, 64)
)

var (
	eqDoorbellNumber = ifc.Octets(0, 1)
	eqDoorbellIndex  = ifc.Octets(1, 3)
)

// struct mlx5_eqe in include/linux/mlx5/device.h.
var (
	eqeType         = ifc.Octets(1, 1)
	eqeSubtype      = ifc.Octets(3, 1)
	eqeCommandSlots = ifc.Octets(32, 4)
	eqeFailedCQ     = ifc.Octets(32, 4)
	eqePort         = ifc.Bits(0x140, 4)
	eqeCQSyndrome   = ifc.Octets(43, 1)
	eqeObject       = ifc.Octets(56, 4)
	eqeOwner        = ifc.Bits(0x1ff, 1)
)

type eq struct {
	buffer             engine.Buffer
	logSize, vector    int
	uar                uint32
	mask               uint64
	producer, consumer uint32
	armed              bool
}

func (q *eq) outstanding() uint32 {
	return (q.producer - q.consumer) % (1 << eqDoorbellIndex.Width)
}

// eventQueues has a lock because the engine's timers raise events too.
type eventQueues struct {
	config *Config

	mu     sync.Mutex
	queues [1 << logMaxEQs]*eq
}

func (e *eventQueues) reset() {
	e.mu.Lock()
	defer e.mu.Unlock()
	clear(e.queues[:])
}

func (f *Firmware) createEQ(r request) error {
	q := &eq{
		buffer:  pages(r.in, eqLogPageSize.Int(r.in), 0),
		logSize: eqLogSize.Int(r.in),
		vector:  eqVector.Int(r.in),
		uar:     eqUAR.Uint32(r.in),
		mask:    eqEventMask.Get(r.in),
	}
	if q.vector >= Vectors || q.logSize > engine.LogMaxCQSize || !q.buffer.Holds(eqeSize<<q.logSize) {
		return engine.ErrParameter
	}
	e := &f.events
	e.mu.Lock()
	defer e.mu.Unlock()
	for number := 1; number < len(e.queues); number++ {
		if e.queues[number] == nil {
			e.queues[number] = q
			return r.created(uint32(number), nil)
		}
	}
	return engine.ErrLimit
}

func (f *Firmware) destroyEQ(r request) error {
	e := &f.events
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.get(r.object()) == nil {
		return engine.ErrNoObject
	}
	e.queues[r.object()] = nil
	return nil
}

func (e *eventQueues) get(number uint32) *eq {
	if number >= uint32(len(e.queues)) {
		return nil
	}
	return e.queues[number]
}

// uarOf returns the UAR of an EQ, which is the kernel's own.
func (e *eventQueues) uarOf(number uint32) (uint32, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if q := e.get(number); q != nil {
		return q.uar, nil
	}
	return 0, engine.ErrNoObject
}

func (e *eventQueues) subscriber(t engine.EventType) *eq {
	for _, q := range &e.queues {
		if q != nil && q.mask&(1<<t) != 0 {
			return q
		}
	}
	return nil
}

func (e *eventQueues) wants(t engine.EventType) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.subscriber(t) != nil
}

func (e *eventQueues) commandDone(slot int) {
	var entry [eqeSize]byte
	eqeCommandSlots.Set(entry[:], 1<<slot)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.post(e.subscriber(eventCommand), eventCommand, entry[:])
}

// forward passes an event of the engine on to the driver.
func (e *eventQueues) forward(event engine.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var entry [eqeSize]byte
	q := e.subscriber(event.Type)
	switch event.Type {
	case engine.EventCompletion:
		q = e.get(event.Vector)
		eqeObject.Set(entry[:], uint64(event.Object))
	case engine.EventPageFault:
		encodePageFault(entry[:], event.Page)
	case engine.EventCQOverrun:
		eqeFailedCQ.Set(entry[:], uint64(event.Object))
		eqeCQSyndrome.Set(entry[:], cqOverrunError)
	case engine.EventPortChange:
		eqePort.Set(entry[:], uint64(event.Object))
		eqeSubtype.Set(entry[:], portDown)
		if event.Up {
			eqeSubtype.Set(entry[:], portActive)
		}
	default:
		eqeObject.Set(entry[:], uint64(event.Object))
	}
	e.post(q, event.Type, entry[:])
}

// post drops an event that has no queue.
func (e *eventQueues) post(q *eq, t engine.EventType, entry []byte) {
	if q == nil {
		return
	}
	slot := q.buffer.Slice(e.config.Memory, int(q.producer%(1<<q.logSize))*eqeSize, eqeSize)
	if slot == nil || q.outstanding() >= 1<<q.logSize {
		e.config.Fault(fmt.Errorf("event %#x is lost: its queue is full or outside memory", uint8(t)))
		return
	}
	eqeType.Set(entry, uint64(t))
	eqeOwner.Set(entry, uint64(q.producer>>q.logSize))
	engine.Publish(slot, entry)
	q.producer++
	e.signal(q)
}

func (e *eventQueues) ring(uar uint32, arm bool, doorbell []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	q := e.get(eqDoorbellNumber.Uint32(doorbell))
	if q == nil || q.uar != uar {
		e.config.Fault(fmt.Errorf("doorbell %x names no EQ of UAR %#x", doorbell, uar))
		return
	}
	q.consumer = eqDoorbellIndex.Uint32(doorbell)
	q.armed = q.armed || arm
	e.signal(q)
}

func (e *eventQueues) signal(q *eq) {
	if q.armed && q.outstanding() > 0 {
		q.armed = false
		e.config.Interrupt(q.vector)
	}
}
