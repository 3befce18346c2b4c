package uverbs

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

// indexTable finds the QP or SRQ that a completion names, without a lock.
type indexTable[T any] struct {
	current atomic.Pointer[indexView[T]]

	mu     sync.Mutex
	used   driver.Index
	vacant []driver.Index
}

// indexView is the table at one size. Growing replaces it.
type indexView[T any] []atomic.Pointer[T]

func (t *indexTable[T]) init() { t.current.Store(new(indexView[T])) }

func (t *indexTable[T]) at(index driver.Index) *T {
	if view := *t.current.Load(); uint(index) < uint(len(view)) {
		return view[index].Load()
	}
	return nil
}

// reserve returns an unused index.
func (t *indexTable[T]) reserve() (driver.Index, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.vacant) - 1; last >= 0 {
		index := t.vacant[last]
		t.vacant = t.vacant[:last]
		return index, nil
	}
	if err := invalid.Range("the number of queues", int(t.used)+1, int(driver.MaxIndex)+1); err != nil {
		return 0, err
	}
	if old := *t.current.Load(); int(t.used) == len(old) {
		grown := make(indexView[T], 2*len(old)+1)
		for i := range old {
			grown[i].Store(old[i].Load())
		}
		t.current.Store(&grown)
	}
	t.used++
	return t.used - 1, nil
}

func (t *indexTable[T]) set(index driver.Index, owner *T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.current.Load())[index].Store(owner)
}

// vacate frees an index that no CQ mentions any more.
func (t *indexTable[T]) vacate(index driver.Index) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.current.Load())[index].Store(nil)
	t.vacant = append(t.vacant, index)
}

// numberedQP returns nil for a QP that is gone.
func (d *Device) numberedQP(number QPN) *QP {
	d.ledger.mu.Lock()
	defer d.ledger.mu.Unlock()
	return d.ledger.qps[number]
}
