package uverbs

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
)

// qpTable finds the QP that a completion names, without a lock.
type qpTable struct {
	current atomic.Pointer[qpView]

	mu       sync.Mutex
	used     driver.QPIndex
	vacant   []driver.QPIndex
	byNumber map[QPN]*QP
}

// qpView is the table at one size. Growing replaces it.
type qpView []atomic.Pointer[QP]

func (t *qpTable) init() {
	t.current.Store(new(qpView))
	t.byNumber = map[QPN]*QP{}
}

func (t *qpTable) view() qpView { return *t.current.Load() }

func (v qpView) at(index driver.QPIndex) *QP {
	if uint(index) >= uint(len(v)) {
		return nil
	}
	return v[index].Load()
}

// reserve returns an unused index.
func (t *qpTable) reserve() (driver.QPIndex, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.vacant) - 1; last >= 0 {
		index := t.vacant[last]
		t.vacant = t.vacant[:last]
		return index, nil
	}
	if t.used > driver.MaxQPIndex {
		return 0, driver.LimitError("the number of QPs", int(t.used)+1, int(t.used))
	}
	if old := t.view(); int(t.used) == len(old) {
		grown := make(qpView, 2*len(old)+1)
		for i := range old {
			grown[i].Store(old[i].Load())
		}
		t.current.Store(&grown)
	}
	t.used++
	return t.used - 1, nil
}

func (t *qpTable) set(index driver.QPIndex, qp *QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.view()[index].Store(qp)
	t.byNumber[qp.number] = qp
}

// numbered is for explaining a failure; it returns nil for a QP that is gone.
func (t *qpTable) numbered(number QPN) *QP {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byNumber[number]
}

// vacate frees an index that no CQ mentions any more.
func (t *qpTable) vacate(index driver.QPIndex) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// A new QP may have the number already.
	if qp := t.view()[index].Swap(nil); qp != nil && t.byNumber[qp.number] == qp {
		delete(t.byNumber, qp.number)
	}
	t.vacant = append(t.vacant, index)
}
