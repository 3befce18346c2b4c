package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// ledger lists a device's resources. Its mutex is never held over a system call,
// nor while another is taken.
type ledger struct {
	mu      sync.Mutex
	changed sync.Cond
	// all has the resources in the order of their creation.
	all     list[*resource]
	byToken map[kernel.Token]*resource
	qps     map[QPN]*QP
	// windows has each window under the fixed part of its key.
	windows map[RKey]*MW
	// revoked has the regions whose keys are free while requests still carry them.
	revoked list[*MR]
	calls   int
	closed  bool
	// transient says that the device is to be closed once it has no resources.
	transient bool

	// due has the closed resources whose last user has let go, and ailing the QPs
	// that [QP.tend] must see to. chores wakes the goroutine that does both.
	due    list[*resource]
	ailing list[*QP]
	chores signal
}

func (l *ledger) init() {
	l.changed.L = &l.mu
	l.byToken, l.qps, l.windows = map[kernel.Token]*resource{}, map[QPN]*QP{}, map[RKey]*MW{}
	l.chores = newSignal()
}

func (l *ledger) add(r *resource) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all.push(&r.inAll, r)
	l.byToken[r.token] = r
	for i, needed := range r.needs {
		needed.users.push(&r.asUser[i], r)
	}
}

// remove runs under the mutex.
func (l *ledger) remove(r *resource) {
	r.gone = true
	r.inAll.leave()
	delete(l.byToken, r.token)
	for i, needed := range r.needs {
		r.asUser[i].leave()
		l.markDue(needed)
	}
}

// markDue queues r if nothing keeps it waiting any more. It runs under the mutex.
func (l *ledger) markDue(r *resource) bool {
	due := r.waiting && r.idle()
	if due {
		l.due.push(&r.inDue, r)
	}
	return due
}

func (l *ledger) lookup(token kernel.Token) *resource {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.byToken[token]
}

// snapshot copies a list that the mutex guards.
func (l *ledger) snapshot(resources *list[*resource]) []*resource {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(resources.all())
}

// control runs a control call, during which the device and the given resources
// stay open, so that their handles cannot come to mean something else.
func (d *Device) control(op string, call func() error, uses ...*resource) error {
	if err := d.enter(uses); err != nil {
		return &Error{Op: op, Device: d.info.Name, Err: err}
	}
	defer d.closeIfUnused()
	defer d.leave(uses)
	return d.fail(op, call())
}

func (d *Device) enter(uses []*resource) error {
	l := &d.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return fmt.Errorf("device: %w", errClosed)
	}
	for _, r := range uses {
		if r.dev != d {
			return invalid.Errorf("the %s was made from another Device", r.name)
		}
		if r.closed {
			return fmt.Errorf("%s: %w", r.name, errClosed)
		}
	}
	if d.removed.Load() {
		return ErrDeviceRemoved
	}
	l.calls++
	for _, r := range uses {
		r.calls++
	}
	return nil
}

func (d *Device) leave(uses []*resource) {
	l := &d.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls--
	for _, r := range uses {
		r.calls--
	}
	l.changed.Broadcast()
}

// doChores makes the system calls that posting and polling have found to be needed.
func (d *Device) doChores() {
	for {
		select {
		case <-d.ledger.chores:
			d.releaseDue()
			d.tendAiling()
			unused := d.ledger.closeIfUnused()
			if unused {
				// Closing waits for this goroutine.
				go d.Close() //nolint:errcheck // Nobody is left to tell.
			}
		case <-d.closed:
			return
		}
	}
}

func (d *Device) releaseDue() {
	for {
		d.ledger.mu.Lock()
		r := d.ledger.due.front()
		d.ledger.mu.Unlock()
		if r == nil {
			return
		}
		_ = r.release()
	}
}

// CloseWhenUnused has the device close itself as soon as everything made from it
// has been released, which may be now. It suits a device that has no one owner.
func (d *Device) CloseWhenUnused() {
	d.ledger.mu.Lock()
	d.ledger.transient = true
	d.ledger.mu.Unlock()
	d.closeIfUnused()
}

func (d *Device) closeIfUnused() {
	unused := d.ledger.closeIfUnused()
	if unused {
		// With nothing to destroy, only close(2) could fail, and frees the descriptor even then.
		_ = d.Close()
	}
}

// closeIfUnused refuses further calls, and reports true, at most once.
func (l *ledger) closeIfUnused() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.transient || l.closed || l.calls > 0 || l.all.first != nil {
		return false
	}
	l.closed = true
	return true
}

func (l *ledger) isClosed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.closed
}

// closeResources closes everything, and returns what could not be destroyed.
func (d *Device) closeResources() (leftovers []*resource, failure error) {
	l := &d.ledger
	l.mu.Lock()
	l.closed = true
	for l.calls > 0 {
		l.changed.Wait()
	}
	l.mu.Unlock()

	// QPs go first, so that their requests hold nothing; then the youngest.
	var qps, others []*resource
	for _, r := range slices.Backward(l.snapshot(&l.all)) {
		if _, ok := r.object.(*QP); ok {
			qps = append(qps, r)
		} else {
			others = append(others, r)
		}
	}
	all := slices.Concat(qps, others)
	for _, r := range all {
		if err := r.close(); !errors.Is(err, ErrInUse) {
			failure = firstError(failure, err)
		}
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range all {
		for r.destroying {
			l.changed.Wait()
		}
		if !r.gone {
			l.remove(r)
			leftovers = append(leftovers, r)
		}
	}
	return leftovers, failure
}
