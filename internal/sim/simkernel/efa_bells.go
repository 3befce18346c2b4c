package simkernel

import (
	"math"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	efa "github.com/goverbs/goverbs/internal/sim/efa/engine"
)

// efaBell is a doorbell in plain memory. The engine ignores it once its queue is gone.
type efaBell struct {
	word  *uint32
	queue uint32
	ring  func(queue, value uint32)
}

// unrung has bits that are reserved in every doorbell.
const unrung = math.MaxUint32

func newEFABell(memory []byte, queue uint32, ring func(queue, value uint32)) efaBell {
	bell := efaBell{abi.View[uint32](memory), queue, ring}
	*bell.word = unrung
	return bell
}

// collect returns the last value that was written since the previous call, if any was.
func (e *efaBell) collect() (value uint32, rung bool) {
	value, *e.word = *e.word, unrung
	return value, value != unrung
}

func (e *efaBell) take(p *post) { e.ring(e.queue, p.value) }

// efaQueue is a QP, or with only a number and a bell, a CQ.
type efaQueue struct {
	number            uint32
	bell, receiveBell efaBell
	device            *efaDevice
	// sends stands for the ring in the adapter's memory, of whose entries so many are on the bus.
	sends  []byte
	copied uint16
}

func (n *efaNode) doorbells(_ kernel.DriverData, made driver.Reply) doorbells {
	n.fabric.mu.Lock()
	defer n.fabric.mu.Unlock()
	return n.queues[made.Handle]
}

// rung sees only the last doorbell of a long post, so it puts the others back where the adapter needs them.
func (q *efaQueue) rung(b *bus) {
	value, rung := q.bell.collect()
	if !rung {
		return
	}
	for n := 0; q.sends != nil && q.copied != uint16(value); n, q.copied = n+1, q.copied+1 {
		if n != 0 && n%efa.MaxBatch == 0 {
			b.add(&q.bell, uint32(q.copied))
		}
		p := b.add(q, 0)
		p.offset, p.length = int(q.copied)*efa.SendEntrySize%len(q.sends), efa.SendEntrySize
		copy(p.bytes(), q.sends[p.offset:])
	}
	b.add(&q.bell, value)
}

// take gets an entry of the send ring.
func (q *efaQueue) take(p *post) { q.device.WriteSendQueue(q.number, p.offset, p.bytes()) }

func (q *efaQueue) receivesPosted(b *bus) {
	if value, rung := q.receiveBell.collect(); rung {
		b.add(&q.receiveBell, value)
	}
}

// polled does not go by what was found, since a poll also consumes the entries of closed QPs.
func (q *efaQueue) polled(b *bus, _ bool) {
	if value, rung := q.bell.collect(); rung {
		b.leave(&q.bell, value)
	}
}

func (q *efaQueue) reset() { q.copied = 0 }
