package admin

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/efa/engine"
)

// Event queues: struct efa_admin_eqe, and the register that arms one.
const (
	maxEQs = 8
	// A CQ has one event unread at most, so this leaves room for those of destroyed CQs.
	maxEQDepth = 2 * engine.MaxCQs

	eventSize        = 16
	eventPhaseByte   = 0
	eventCQ          = 8
	completionEvents = 0x1

	eqNumber = 0xffff
	eqArm    = 1 << 31
)

type eventQueue struct {
	ring           *engine.Ring
	vector         int
	armed, pending bool
}

type createEQCommand struct {
	Depth              uint16
	Vector, EntryWords uint8
	Address            uint64
	Events             uint32
}

func (a *Adapter) createEQ(c createEQCommand) (any, error) {
	if c.Depth > maxEQDepth || c.Vector >= Vectors || c.EntryWords != eventSize/registerSize || c.Events != completionEvents {
		return nil, engine.ErrParameter
	}
	ring, err := engine.NewRing(a.config.Memory, c.Address, int(c.Depth), eventSize, eventPhaseByte)
	if err != nil {
		return nil, err
	}
	a.eqMu.Lock()
	defer a.eqMu.Unlock()
	number := slices.Index(a.eqs[:], nil)
	if number < 0 {
		return nil, engine.ErrLimit
	}
	a.eqs[number] = &eventQueue{ring: ring, vector: int(c.Vector)}
	return uint16(number), nil
}

func (a *Adapter) destroyEQ(number uint16) (any, error) {
	if !a.withEQ(uint32(number), func(*eventQueue) { a.eqs[number] = nil }) {
		return nil, engine.ErrNoObject
	}
	return nil, nil
}

// withEQ calls change if the queue exists, and interrupts if it is then due.
func (a *Adapter) withEQ(number uint32, change func(*eventQueue)) bool {
	a.eqMu.Lock()
	defer a.eqMu.Unlock()
	if number >= maxEQs || a.eqs[number] == nil {
		return false
	}
	q := a.eqs[number]
	change(q)
	if q.armed && q.pending {
		q.armed, q.pending = false, false
		a.config.Interrupt(q.vector)
	}
	return true
}

func (a *Adapter) ringEQ(value uint32) {
	if !a.withEQ(value&eqNumber, func(q *eventQueue) { q.armed = value&eqArm != 0 }) {
		a.faultf("doorbell %#x of an event queue that does not exist", value)
	}
}

// raise loses the event if its queue is gone, as it is while the machine shuts down.
func (a *Adapter) raise(cq, eq uint32) {
	var event [eventSize]byte
	le.PutUint16(event[eventCQ:], uint16(cq))
	a.withEQ(eq, func(q *eventQueue) {
		q.ring.Push(event[:])
		q.pending = true
	})
}
