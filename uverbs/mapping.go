package uverbs

import (
	"iter"
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// mapping is memory that the library mapped for a region. Any PD of any device may
// register part of it again, so it belongs to the process, and is unmapped after
// the last region on it is released.
type mapping struct {
	memory []byte
	node   kernel.Node
	// regions is guarded by the table's mutex.
	regions int
}

// span numbers the pieces of 2 MiB that make up the address space.
type span uint64

func spanOf(memory []byte) span { return span(abi.Address(memory) >> 21) }

// mappingTable finds a mapping by any address in it. Each is listed under every
// span that it touches, so a search meets a few hundred at the most.
type mappingTable struct {
	mu    sync.Mutex
	spans map[span]map[*mapping]struct{}
}

var mappings = mappingTable{spans: map[span]map[*mapping]struct{}{}}

func (m *mapping) spans() iter.Seq[span] {
	return func(yield func(span) bool) {
		for s := spanOf(m.memory); s <= spanOf(m.memory[len(m.memory)-1:]); s++ {
			if !yield(s) {
				return
			}
		}
	}
}

// add takes over memory that node has mapped, for one region.
func (t *mappingTable) add(memory []byte, node kernel.Node) *mapping {
	m := &mapping{memory: memory, node: node, regions: 1}
	t.mu.Lock()
	defer t.mu.Unlock()
	for s := range m.spans() {
		if t.spans[s] == nil {
			t.spans[s] = map[*mapping]struct{}{}
		}
		t.spans[s][m] = struct{}{}
	}
	return m
}

// share counts one more region on the mapping that memory lies in. It returns nil
// if the memory is not the library's.
func (t *mappingTable) share(memory []byte) *mapping {
	t.mu.Lock()
	defer t.mu.Unlock()
	for m := range t.spans[spanOf(memory)] {
		if abi.Address(memory)-abi.Address(m.memory) < uint64(len(m.memory)) {
			m.regions++
			return m
		}
	}
	return nil
}

// release undoes add or share.
func (t *mappingTable) release(m *mapping) {
	if m == nil {
		return
	}
	last := t.removeRegion(m)
	if last {
		m.node.Unmap(m.memory)
	}
}

func (t *mappingTable) removeRegion(m *mapping) (last bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	m.regions--
	if m.regions > 0 {
		return false
	}
	for s := range m.spans() {
		delete(t.spans[s], m)
		if len(t.spans[s]) == 0 {
			delete(t.spans, s)
		}
	}
	return true
}
