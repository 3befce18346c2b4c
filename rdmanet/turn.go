package rdmanet

import "sync"

// A turn lets one Read, or one Write, go on at a time, in the order of their calls. A
// mutex would stop the clock of a testing/synctest bubble while a call waits for it.
// Its methods need the connection's lock.
type turn struct {
	// callers counts the one whose turn it is, and those that wait.
	callers int
	handed  sync.Cond
}

func (t *turn) take() {
	t.callers++
	if t.callers > 1 {
		t.handed.Wait()
	}
}

func (t *turn) pass() {
	t.callers--
	t.handed.Signal()
}
