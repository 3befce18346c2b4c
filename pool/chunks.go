package pool

import (
	"math/bits"
	"sync/atomic"
)

// class is the logarithm of a size.
type class uint8

const (
	smallestClass class = 6
	smallestBlock       = 1 << smallestClass
)

func (c class) size() int { return 1 << c }

func classFor(size int) class    { return max(class(bits.Len(uint(size-1))), smallestClass) }
func classWithin(size int) class { return class(bits.Len(uint(size)) - 1) }

// chunk is a range of a region that is free, is a block, or is split in halves. It is kept
// apart from the registered memory, which peers may overwrite.
type chunk struct {
	// frees only grows, also if the chunk comes to stand for another range. That gives away a stale Block.
	frees  atomic.Uint64
	region *region
	offset int
	class  class
	free   bool
	// whole is what this is a half of, and buddy the other half, if any.
	whole, buddy   *chunk
	previous, next *chunk
}

// chunks is a buddy allocator.
type chunks struct {
	// free has a list for each class, whose first was freed last.
	free [bits.UintSize]*chunk
	// spare stand for no range.
	spare []*chunk
}

// add cuts a new region into powers of two, the largest first so that each is aligned.
func (cs *chunks) add(r *region, size int) {
	for offset := 0; size-offset >= smallestBlock; {
		c := &chunk{region: r, offset: offset, class: classWithin(size - offset)}
		cs.list(c)
		offset += c.class.size()
	}
}

// take splits the smallest free chunk that will do. It returns nil if there is none.
func (cs *chunks) take(wanted class) *chunk {
	for _, c := range cs.free[wanted:] {
		if c == nil {
			continue
		}
		cs.unlist(c)
		for c.class > wanted {
			low, high := cs.half(c, 0), cs.half(c, 1)
			low.buddy, high.buddy = high, low
			cs.list(high)
			c = low
		}
		return c
	}
	return nil
}

func (cs *chunks) half(whole *chunk, which int) (c *chunk) {
	if last := len(cs.spare) - 1; last >= 0 {
		c, cs.spare = cs.spare[last], cs.spare[:last]
	} else {
		c = new(chunk)
	}
	c.whole, c.region, c.class = whole, whole.region, whole.class-1
	c.offset = whole.offset + which*c.class.size()
	return c
}

// give undoes take, and joins the halves that are then both free.
func (cs *chunks) give(c *chunk) {
	c.frees.Add(1)
	for ; c.buddy != nil && c.buddy.free; c = c.whole {
		cs.unlist(c.buddy)
		cs.spare = append(cs.spare, c.buddy, c)
	}
	cs.list(c)
}

func (cs *chunks) list(c *chunk) {
	c.free, c.previous, c.next = true, nil, cs.free[c.class]
	if c.next != nil {
		c.next.previous = c
	}
	cs.free[c.class] = c
}

func (cs *chunks) unlist(c *chunk) {
	c.free = false
	if c.previous == nil {
		cs.free[c.class] = c.next
	} else {
		c.previous.next = c.next
	}
	if c.next != nil {
		c.next.previous = c.previous
	}
}
