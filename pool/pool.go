// Package pool hands out blocks of registered memory, so that a program registers
// a few large regions and not each buffer.
//
//	p, err := pool.New(pool.Config{Access: uverbs.RemoteWrite, Limit: 1 << 30}, pd)
//	block, err := p.Alloc(len(message))
//	copy(block.Bytes(), message)
//	// Post block.Slice(), and once the request has ended:
//	err = block.Free()
//
// Blocks come in size classes, which are the powers of two from 64 bytes. Free
// neighbours join again, so memory moves between the classes as it is needed.
//
// All blocks of a region have one key. A peer that is given a block can reach
// the others, and can reach the block after it has been freed.
package pool

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

// ErrExhausted means that no free block is large enough, and that the pool has reached its Limit.
var ErrExhausted = errors.New("pool: exhausted")

var errClosed = fmt.Errorf("pool: use after Close: %w", os.ErrClosed)

func invalid(format string, args ...any) error {
	return fmt.Errorf("pool: %s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// Config describes a pool. Limit is required.
type Config struct {
	_ [0]func()
	// Access is what the regions grant.
	Access uverbs.Access
	// Limit is the most bytes that the pool allocates. It never gives any back before Close.
	Limit int
	// RegionSize is how much the pool grows by. The default is 64 MiB, or Limit if that is less.
	// The largest block is the greatest power of two that fits in it.
	RegionSize int
	// Memory is where the regions live.
	Memory uverbs.Memory
}

// Pool is an allocator of registered memory. It is safe for concurrent use.
type Pool struct {
	config Config
	pds    []*uverbs.PD

	// growing is held while a region is registered or closed, which keeps no free block from anybody.
	growing sync.Mutex
	regions []*region

	// mu guards the rest. It is taken after growing.
	mu     sync.Mutex
	chunks chunks
	stats  Stats
	closed bool
}

// region is one piece of memory, as it is registered with each of the PDs.
type region struct {
	pool *Pool
	mrs  []*uverbs.MR
}

// Stats is a pool's use of memory.
type Stats struct {
	_ struct{}
	// Registered is the bytes of the regions, and InUse those of the blocks' size classes.
	Registered, InUse int
	// Blocks is how many have yet to be freed.
	Blocks int
}

// New creates a pool, with its first region. Each region is registered with all the
// PDs, which may be of different devices.
func New(config Config, pds ...*uverbs.PD) (*Pool, error) {
	const defaultRegionSize, hugePage = 64 << 20, 2 << 20
	config.RegionSize = cmp.Or(config.RegionSize, min(defaultRegionSize, config.Limit))
	switch {
	case len(pds) == 0 || slices.Contains(pds, nil):
		return nil, invalid("it needs at least one PD, and none may be nil")
	case config.Limit < smallestBlock:
		return nil, invalid("Limit is %d, below the smallest block of %d bytes", config.Limit, smallestBlock)
	case config.RegionSize < smallestBlock || config.RegionSize > config.Limit:
		return nil, invalid("RegionSize is %d, not from %d to the Limit of %d", config.RegionSize, smallestBlock, config.Limit)
	case config.Memory == uverbs.HugePages && (config.RegionSize|config.Limit)%hugePage != 0:
		return nil, invalid("with HugePages, Limit and RegionSize must be multiples of 2 MiB")
	}
	p := &Pool{config: config, pds: slices.Clone(pds)}
	if err := p.grow(config.RegionSize); err != nil {
		return nil, err
	}
	return p, nil
}

// Alloc returns a block of size bytes, which may hold old data. It registers another region if
// it must, and never waits for a Free: at the Limit, the error matches [ErrExhausted].
func (p *Pool) Alloc(size int) (Block, error) {
	if largest := classWithin(p.config.RegionSize).size(); size < 1 || size > largest {
		return Block{}, invalid("size is %d, not from 1 to the largest block of %d bytes", size, largest)
	}
	if block, err := p.take(size); block.chunk != nil || err != nil {
		return block, err
	}
	p.growing.Lock()
	defer p.growing.Unlock()
	for {
		// Others may have grown the pool, or used up what we added.
		if block, err := p.take(size); block.chunk != nil || err != nil {
			return block, err
		}
		stats := p.Stats()
		more := min(p.config.RegionSize, p.config.Limit-stats.Registered)
		if more < classFor(size).size() {
			return Block{}, fmt.Errorf("%w: no room for %d bytes, with %d in use of a Limit of %d", ErrExhausted, size, stats.InUse, p.config.Limit)
		}
		if err := p.grow(more); err != nil {
			return Block{}, err
		}
	}
}

// take returns the zero Block if none is free.
func (p *Pool) take(size int) (Block, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return Block{}, errClosed
	}
	c := p.chunks.take(classFor(size))
	if c == nil {
		return Block{}, nil
	}
	p.stats.InUse += c.class.size()
	p.stats.Blocks++
	return Block{region: c.region, offset: c.offset, length: size, chunk: c, frees: c.frees.Load()}, nil
}

func (p *Pool) grow(size int) error {
	first, err := p.pds[0].AllocWithOptions(size, p.config.Access, uverbs.AllocOptions{Memory: p.config.Memory})
	if err != nil {
		return err
	}
	r := &region{p, []*uverbs.MR{first}}
	for _, pd := range p.pds[1:] {
		mr, err := pd.Share(first, p.config.Access)
		if err != nil {
			return errors.Join(err, r.close())
		}
		r.mrs = append(r.mrs, mr)
	}
	p.regions = append(p.regions, r)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.chunks.add(r, size)
	p.stats.Registered += size
	return nil
}

func (r *region) close() (err error) {
	for _, mr := range r.mrs {
		err = errors.Join(err, mr.Close())
	}
	return err
}

// Stats returns the pool's present use of memory.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

func (p *Pool) String() string {
	stats := p.Stats()
	return fmt.Sprintf("pool with %d of %d bytes in use, up to %d", stats.InUse, stats.Registered, p.config.Limit)
}

// Close closes the regions, as [uverbs.MR.Close] does. While blocks have yet to be freed, it
// returns [uverbs.ErrInUse], and the last Free closes the regions. Alloc fails either way.
func (p *Pool) Close() error {
	p.mu.Lock()
	p.closed = true
	blocks := p.stats.Blocks
	p.mu.Unlock()
	if blocks != 0 {
		return fmt.Errorf("pool: close: %w by %d blocks; it is released when they are freed", uverbs.ErrInUse, blocks)
	}
	return p.release()
}

func (p *Pool) release() (err error) {
	p.growing.Lock()
	defer p.growing.Unlock()
	for _, r := range p.regions {
		err = errors.Join(err, r.close())
	}
	p.regions = nil
	p.mu.Lock()
	defer p.mu.Unlock()
	p.chunks, p.stats = chunks{}, Stats{}
	return err
}
