package uverbs

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/goverbs/goverbs/internal/driver"
)

// Revoke is [MR.Close], but ends the peers' access before it returns, whatever uses
// the region. Windows that are bound to it, or have a bind to it outstanding, are closed.
// It may follow a Close that gave [ErrInUse].
//
// The device may give a later region of the PD the same key, and that may get the same
// addresses. To keep a peer out of that one too, close its QPs first, or give it a PD of its own.
//
// Outstanding requests that use the region may fail, and with them their QP. The memory
// stays in place until they have ended, which [MR.Released] tells. Until then, a region
// that they could mistake for this one, as with [AllocOptions.ZeroBased], is refused
// with ErrInUse.
//
// On [IWARP], a peer's read that has begun may go on, even after [MR.Released]. Let
// peers there read only [OffHeap] memory, whose pages the program never has again.
//
// A region of an [ImplicitMR] has no key of its own to end. Its windows are closed, and the rest is as with Close.
func (mr *MR) Revoke() error {
	d := mr.res.dev
	mr.res.withdraw()
	// rxe keeps a region for as long as a window is bound to it.
	for _, mw := range mr.windows() {
		if err := mw.res.revoke(); err != nil {
			return err
		}
	}
	if mr.sharesKey() {
		return mr.Close()
	}
	d.ledger.mu.Lock()
	if !mr.freed && mr.res.holds.Load() != 0 {
		d.ledger.revoked.push(&mr.inRevoked, mr)
	}
	d.ledger.mu.Unlock()
	return mr.res.revoke()
}

// Released returns a channel that is closed once the region has been closed or revoked,
// and its last request has ended. The device then has no use for the memory,
// unless another region has it too.
func (mr *MR) Released() <-chan struct{} { return mr.res.released }

// revoke closes r, and destroys the kernel's object at once. Only the rest of the
// release waits for r's holds.
func (r *resource) revoke() error {
	r.withdraw()
	l := &r.dev.ledger
	l.mu.Lock()
	for r.destroying {
		l.changed.Wait()
	}
	var err error
	if !r.gone {
		err = r.alone(func() error { return r.destroyUnlessRemoved("revoke") })
	}
	l.mu.Unlock()
	if closing := r.close(); !errors.Is(closing, ErrInUse) {
		return closing
	}
	return err
}

// windows finds those that hold a region which can no longer be bound. A bind moves
// from its queue to its window, so looking in that order misses none.
func (mr *MR) windows() (found []*MW) {
	if mr.access&WindowBind == 0 || mr.res.holds.Load() == 0 {
		return nil
	}
	ours := func(change windowChange) bool { return change.holds(mr) }
	users := mr.res.dev.ledger.snapshot(&mr.pd.res.users)
	for _, user := range users {
		if qp, ok := user.object.(*QP); ok && qp.config.Windows {
			qp.send.freeze()
			for _, change := range qp.send.changes {
				if ours(change) {
					found = append(found, change.window)
				}
			}
			qp.send.thaw()
		}
	}
	for _, user := range users {
		if mw, ok := user.object.(*MW); ok {
			mw.mu.Lock()
			if ours(mw.bound) || slices.ContainsFunc(mw.abandoned, ours) {
				found = append(found, mw)
			}
			mw.mu.Unlock()
		}
	}
	return found
}

// checkRevoked refuses a new region that a revoked one's requests could reach, since the
// device may give it the same key. That does no harm if an address means the same byte
// in both. Otherwise the adapter checks the PD and the range, but the CPU, which copies
// for ScatterToCQE, checks neither.
func (mr *MR) checkRevoked(config driver.MRConfig) error {
	l := &mr.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	for old := range l.revoked.all() {
		alike := old.memory != nil && mr.memory != nil && old.start-old.addr == config.Start-config.IOVA
		overlaps := old.pd == mr.pd && old.addr < config.IOVA+mr.length && config.IOVA < old.addr+old.length
		// An implicit key has no memory of its own, but its addresses are the process's.
		alike = alike || mr.length == math.MaxUint64 && old.memory != nil && old.start == old.addr
		if !alike && (overlaps || old.pd.scatters.Load()) {
			return fmt.Errorf("its addresses may be %w by requests on the revoked %s; wait for MR.Released", ErrInUse, old.res.name)
		}
	}
	return nil
}
