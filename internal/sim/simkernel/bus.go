package simkernel

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
)

// A post is a write on its way to an adapter. Its recipient knows what it means.
type post struct {
	to             recipient
	value          uint32
	offset, length int
	written        [wordsPerHalf]uint64
}

func (p *post) bytes() []byte { return abi.Bytes(&p.written)[:p.length] }

// A recipient hands posts to its engine, under the fabric's lock.
type recipient interface{ take(*post) }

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
func (b *bus) ring(d doorbells, call func() error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := call()
	d.rung(b)
	return err
}

// announce queues the news of receives.
func (b *bus) announce(d doorbells) {
	b.mu.Lock()
	defer b.mu.Unlock()
	d.receivesPosted(b)
}

// add queues a post, which the caller may fill in while it holds the bus's lock.
func (b *bus) add(to recipient, value uint32) *post {
	b.queued = append(b.queued, post{to: to, value: value})
	if !b.busy.Swap(true) {
		go b.start()
	}
	return &b.queued[len(b.queued)-1]
}

// leave queues a post that starts no work, and so can wait for one that does.
func (b *bus) leave(to recipient, value uint32) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queued = append(b.queued, post{to: to, value: value})
}

// deliver hands over what is queued. The caller holds the fabric's lock.
func (b *bus) deliver() {
	b.mu.Lock()
	posts := b.queued
	b.queued = b.spare
	b.mu.Unlock()
	for i := range posts {
		p := &posts[i]
		p.to.take(p)
		p.to = nil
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
