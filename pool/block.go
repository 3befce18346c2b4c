package pool

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

// ErrFreed means that a block was freed twice. Any other use of a freed block panics with it.
var ErrFreed = errors.New("pool: the block has been freed")

// Block is memory from a [Pool], aligned to at least 64 bytes. It may be copied; freeing
// one copy frees all. The zero Block is empty.
type Block struct {
	region         *region
	offset, length int
	chunk          *chunk
	// frees is the chunk's count at the time that it was handed out.
	frees uint64
}

// Len returns the size that was asked for.
func (b Block) Len() int { return b.length }

// Bytes returns the block's memory, which must not be used after Free.
func (b Block) Bytes() []byte { return b.Slice().Bytes() }

// Slice returns the block for requests on QPs of the pool's first PD.
func (b Block) Slice() uverbs.Slice { return b.slice(0) }

// SliceFor returns the block for requests on QPs of pd. It panics unless that is one of the pool's.
func (b Block) SliceFor(pd *uverbs.PD) uverbs.Slice {
	if b.chunk == nil {
		return uverbs.Slice{}
	}
	i := slices.Index(b.region.pool.pds, pd)
	if i < 0 {
		panic(invalid("%v is not one of those given to New", pd))
	}
	return b.slice(i)
}

func (b Block) slice(pd int) uverbs.Slice {
	switch {
	case b.chunk == nil:
		return uverbs.Slice{}
	case b.freed():
		panic(ErrFreed)
	}
	return b.region.mrs[pd].Slice(b.offset, b.offset+b.length)
}

func (b Block) freed() bool { return b.chunk.frees.Load() != b.frees }

// Free gives the block back. The requests that use it must have ended, and so must the peers'.
// A second Free returns [ErrFreed] and does nothing, even if the memory is another block's by then.
func (b Block) Free() error {
	if b.chunk == nil {
		return nil
	}
	p := b.region.pool
	p.mu.Lock()
	if b.freed() {
		p.mu.Unlock()
		return ErrFreed
	}
	p.stats.InUse -= b.chunk.class.size()
	p.stats.Blocks--
	p.chunks.give(b.chunk)
	last := p.closed && p.stats.Blocks == 0
	p.mu.Unlock()
	if last {
		return p.release()
	}
	return nil
}

func (b Block) String() string {
	if b.chunk != nil && b.freed() {
		return "freed block"
	}
	return fmt.Sprintf("block of %d bytes", b.length)
}
