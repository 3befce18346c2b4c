package driver

import (
	"sync"
	"sync/atomic"
)

// Table finds something by a small index, without a lock. The zero Table is empty.
type Table[T any] struct {
	// entries is replaced as it grows.
	entries atomic.Pointer[[]atomic.Pointer[T]]
	mu      sync.Mutex
}

// At returns nil for an index that has not been set.
func (t *Table[T]) At(index Index) *T {
	if entries := t.entries.Load(); entries != nil && uint(index) < uint(len(*entries)) {
		return (*entries)[index].Load()
	}
	return nil
}

// Set replaces the value at index.
func (t *Table[T]) Set(index Index, value *T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var entries []atomic.Pointer[T]
	if current := t.entries.Load(); current != nil {
		entries = *current
	}
	if int(index) >= len(entries) {
		grown := make([]atomic.Pointer[T], 2*index+1)
		for i := range entries {
			grown[i].Store(entries[i].Load())
		}
		entries = grown
		t.entries.Store(&grown)
	}
	entries[index].Store(value)
}
