package simkernel

import (
	"math/rand/v2"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

const (
	wordSize     = 8
	wordsPerHalf = engine.HalfSize / wordSize
)

// uar is a page of registers in plain memory. Whatever differs from blank has
// been written since it was last looked at.
type uar struct {
	number uint32
	words  *[engine.UARSize / wordSize]uint64
}

// blank is random, so that no payload in a BlueFlame copy can be made to match it.
var blank = rand.Uint64()

func newUAR(number uint32) *uar {
	u := &uar{number, abi.View[[engine.UARSize / wordSize]uint64](abi.Aligned(engine.UARSize, engine.UARSize))}
	for i := range u.words {
		u.words[i] = blank
	}
	return u
}

// The words of a doorbell record. The first counts receives posted or completions
// consumed. The second goes with a doorbell: it counts send blocks, or arms a CQ.
const recordCount, recordRung = 0, 1

// record is a queue's doorbell record. The engine reads a copy, which moves on as
// posts are delivered, and which the race detector sees being handed over.
type record struct {
	adapter  *Adapter
	original *[2]uint32
	copy     [2]atomic.Uint32
	// uar is where the queue's doorbells are rung, if it has any.
	uar *uar
	// qp is the queue's number if it is a QP.
	qp uint32
}

func (n *node) newRecord(address uint64, u *uar) *record {
	original := abi.View[[2]uint32](processMemory{}.Slice(address, abi.Size[[2]uint32]()))
	return &record{adapter: n.Adapter, original: original, uar: u}
}

func (r *record) address() uint64    { return abi.Address(abi.Bytes(r.original)) }
func (r *record) busAddress() uint64 { return abi.Address(abi.Bytes(&r.copy)) }

// update brings a word of the copy up to date at once.
func (r *record) update(word int) { r.copy[word].Store(r.original[word]) }

// doorbells relies on the requests for all three kinds of queue starting with the
// addresses of the ring and of the record. A queue that has none gets a nil record.
func (n *node) doorbells(data kernel.DriverData, _ driver.Reply) doorbells {
	n.fabric.mu.Lock()
	defer n.fabric.mu.Unlock()
	return n.records[abi.View[struct{ ring, record uint64 }](data.In).record]
}

func (r *record) rung(b *bus) {
	r.collect(b, engine.ArmOffset)
	for offset := engine.FirstRegister; offset < engine.UARSize; offset += engine.HalfSize {
		r.collect(b, offset)
	}
}

// collect queues what has been written to the register at offset, if anything.
func (r *record) collect(b *bus, offset int) {
	register := r.uar.words[offset/wordSize:][:wordsPerHalf]
	if register[0] == blank {
		return
	}
	p := b.add(r, r.original[recordRung])
	p.offset = offset
	for i, written := range register {
		p.written[i], register[i] = written, blank
		if written != blank {
			p.length = (i + 1) * wordSize
		}
	}
}

func (r *record) receivesPosted(b *bus) { b.add(r, r.original[recordCount]) }

func (r *record) polled(_ *bus, found bool) {
	if found {
		r.update(recordCount)
	}
}

func (r *record) reset() {
	if r != nil {
		r.update(recordCount)
		r.update(recordRung)
	}
}

// take gets a new value for a word of the record, and what was then written to a
// register. Receives write nothing.
func (r *record) take(p *post) {
	switch a := r.adapter; {
	case a.removed:
	case p.length == 0:
		r.copy[recordCount].Store(p.value)
		a.engine.ReceivesPosted(r.qp)
	default:
		a.engine.ReplayUAR(&r.copy[recordRung], p.value, r.uar.number, p.offset, p.bytes())
	}
}
