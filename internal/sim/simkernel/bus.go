package simkernel

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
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

// A post is a new value for a word of a record, and what was then written to a
// register. Receives write nothing.
type post struct {
	record         *record
	word           int
	value          uint32
	offset, length int
	written        [wordsPerHalf]uint64
}

// bus carries a fabric's posts to the engine, in order. They run on a goroutine
// that exists only while there are some: so a program that does not wait for its
// completions goes wrong as it would on an adapter, and the race detector sees that.
type bus struct {
	// mu also guards the UARs, from a provider's write until it is queued.
	mu     sync.Mutex
	queued []post
	busy   atomic.Bool
	// start is made once, so that starting the goroutine allocates nothing.
	start func()
	// spare is guarded by the fabric's lock.
	spare []post
}

// ring runs a call of the provider, and queues the doorbell that it rings.
func (b *bus) ring(r *record, call func() error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := call()
	b.collect(r, engine.ArmOffset)
	for offset := engine.FirstRegister; offset < engine.UARSize; offset += engine.HalfSize {
		b.collect(r, offset)
	}
	return err
}

// collect queues what has been written to the register at offset, if anything.
func (b *bus) collect(r *record, offset int) {
	register := r.uar.words[offset/wordSize:][:wordsPerHalf]
	if register[0] == blank {
		return
	}
	p := b.add(r, recordRung)
	p.offset = offset
	for i, written := range register {
		p.written[i], register[i] = written, blank
		if written != blank {
			p.length = (i + 1) * wordSize
		}
	}
}

// announce queues the news of receives.
func (b *bus) announce(r *record) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(r, recordCount)
}

func (b *bus) add(r *record, word int) *post {
	b.queued = append(b.queued, post{record: r, word: word, value: r.original[word]})
	if !b.busy.Swap(true) {
		go b.start()
	}
	return &b.queued[len(b.queued)-1]
}

// deliver hands over what is queued. The caller holds the fabric's lock.
func (b *bus) deliver() {
	b.mu.Lock()
	posts := b.queued
	b.queued = b.spare
	b.mu.Unlock()
	for i := range posts {
		p := &posts[i]
		switch a, word := p.record.adapter, &p.record.copy[p.word]; {
		case a.removed:
		case p.length == 0:
			word.Store(p.value)
			a.engine.ReceivesPosted(p.record.qp)
		default:
			a.engine.ReplayUAR(word, p.value, p.record.uar.number, p.offset, abi.Bytes(&p.written)[:p.length])
		}
		p.record = nil
	}
	b.spare = posts[:0]
}

func (f *Fabric) serveBus() {
	for more := true; more; {
		f.lock()
		f.mu.Unlock()
		f.bus.mu.Lock()
		more = len(f.bus.queued) != 0
		f.bus.busy.Store(more)
		f.bus.mu.Unlock()
	}
}
