package uverbs

import (
	"sync"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

// indexTable gives out the indexes by which completions name their QP or SRQ.
type indexTable[T any] struct {
	driver.Table[T]

	mu     sync.Mutex
	used   driver.Index
	vacant []driver.Index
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
	t.used++
	return t.used - 1, nil
}

// vacate frees an index that no CQ mentions any more.
func (t *indexTable[T]) vacate(index driver.Index) {
	t.Set(index, nil)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.vacant = append(t.vacant, index)
}

// numberedQP returns nil for a QP that is gone.
func (d *Device) numberedQP(number QPN) *QP {
	d.ledger.mu.Lock()
	defer d.ledger.mu.Unlock()
	return d.ledger.qps[number]
}
