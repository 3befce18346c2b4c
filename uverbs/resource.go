package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/kernel"
)

// object is what differs between kinds of resource as they are closed.
type object interface {
	// shut makes the data path refuse the object, and has the requests that
	// still use it take holds.
	shut()
	// destroy destroys the kernel's object.
	destroy() error
	// free releases memory, once the device has no access to it.
	free()
}

// resource is the lifetime of one object. It is released when it has been closed
// and has neither users (objects made from it) nor holds (requests, or windows).
type resource struct {
	dev    *Device
	object object
	name   string
	token  kernel.Token
	handle kernel.Handle
	needs  []*resource
	once   sync.Once
	holds  atomic.Int32

	// The rest is guarded by the ledger's mutex.
	calls, users             int
	holder                   string
	closed, destroying, gone bool
}

// tag is the short form of a token that queues record. Tags repeat after four
// billion objects, which at worst delays a release. Zero means no object.
type tag uint32

func (r *resource) tag() tag { return max(tag(r.token), 1) }

// lastToken makes tokens unique in the process, so that an object of another
// device is never taken for one of ours.
var lastToken atomic.Uint64

func (r *resource) init(d *Device, o object, name string, needs ...*resource) {
	r.dev, r.object, r.name, r.needs = d, o, name, needs
	r.token = kernel.Token(lastToken.Add(1))
}

// ledger lists a device's resources. Its mutex is never held over a system call,
// nor while another is taken.
type ledger struct {
	mu      sync.Mutex
	changed sync.Cond
	all     map[kernel.Token]*resource
	// waiting has the resources that were closed while in use.
	waiting map[*resource]struct{}
	// windows has each window under the fixed part of its key.
	windows map[RKey]*MW
	calls   int
	closed  bool
	// transient says that the device is to be closed once it has no resources.
	transient bool
	// letGo asks the background goroutine to look at the waiting resources.
	letGo waiter
}

func (l *ledger) init() {
	l.changed.L = &l.mu
	l.all = map[kernel.Token]*resource{}
	l.waiting = map[*resource]struct{}{}
	l.windows = map[RKey]*MW{}
	l.letGo = make(waiter, 1)
}

func (l *ledger) lookup(token kernel.Token) *resource {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.all[token]
}

func (l *ledger) snapshot() []*resource {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.all))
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
			return invalidf("the %s was made from another Device", r.name)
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

// create runs the control call that makes r, and enters r in the ledger.
func (r *resource) create(op string, call func() error) error {
	return r.dev.control(op, func() error {
		if err := call(); err != nil {
			return err
		}
		l := &r.dev.ledger
		l.mu.Lock()
		l.all[r.token] = r
		for _, needed := range r.needs {
			needed.users++
		}
		l.mu.Unlock()
		if r.dev.removed.Load() {
			r.markRemoved()
		}
		return nil
	}, r.needs...)
}

// control runs a control call on r.
func (r *resource) control(op string, call func() error) error { return r.dev.control(op, call, r) }

func (r *resource) close() error {
	r.once.Do(func() {
		l := &r.dev.ledger
		l.mu.Lock()
		r.closed = true
		for r.calls > 0 {
			l.changed.Wait()
		}
		l.mu.Unlock()
		r.object.shut()
	})
	err := r.release()
	r.dev.releaseWaiting()
	r.dev.closeIfUnused()
	return err
}

// release destroys a closed resource, or leaves it waiting for its users.
func (r *resource) release() error {
	d, l := r.dev, &r.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	for r.destroying {
		l.changed.Wait()
	}
	if r.gone {
		return nil
	}
	if !r.idle() {
		l.waiting[r] = struct{}{}
		return &Error{
			Op: "close " + r.name, Device: d.info.Name,
			Err: fmt.Errorf("%w by %s; it is released when that lets go", ErrInUse, r.user()),
		}
	}

	r.destroying = true
	l.mu.Unlock()
	err := d.fail("close "+r.name, r.object.destroy())
	// The kernel has destroyed a removed device's objects itself.
	if err == nil || errors.Is(err, ErrDeviceRemoved) {
		r.object.free()
		err = nil
	}
	l.mu.Lock()
	r.destroying = false
	l.changed.Broadcast()

	delete(l.waiting, r)
	if err == nil {
		r.forget()
	}
	return err
}

func (r *resource) isClosed() bool {
	r.dev.ledger.mu.Lock()
	defer r.dev.ledger.mu.Unlock()
	return r.closed
}

func (r *resource) idle() bool { return r.users == 0 && r.holds.Load() == 0 }

func (r *resource) forget() {
	r.gone = true
	delete(r.dev.ledger.all, r.token)
	for _, needed := range r.needs {
		needed.users--
	}
}

// user names something that keeps r from being released.
func (r *resource) user() string {
	if r.users > 0 {
		for _, other := range r.dev.ledger.all {
			if slices.Contains(other.needs, r) {
				return other.name
			}
		}
	}
	return r.holder
}

// hold delays r's release until a matching letGo.
func (r *resource) hold(holder string) {
	r.holds.Add(1)
	r.dev.ledger.mu.Lock()
	r.holder = holder
	r.dev.ledger.mu.Unlock()
}

// letGo ends a hold. It runs inside Poll, so it leaves the system call to others.
func (r *resource) letGo() {
	if r.holds.Add(-1) == 0 && r.isClosed() {
		r.dev.ledger.letGo.wake()
	}
}

func (d *Device) releaseInBackground() {
	for {
		select {
		case <-d.ledger.letGo:
			d.releaseWaiting()
			if d.ledger.closeIfUnused() {
				// Closing waits for this goroutine.
				go d.Close() //nolint:errcheck // Nobody is left to tell.
			}
		case <-d.closed:
			return
		}
	}
}

// releaseWaiting releases the resources whose last user has let go. One that the
// kernel refuses to destroy stays for the next Close of it or of the device.
func (d *Device) releaseWaiting() {
	for {
		var ready []*resource
		d.ledger.mu.Lock()
		for r := range d.ledger.waiting {
			if r.idle() {
				ready = append(ready, r)
			}
		}
		d.ledger.mu.Unlock()
		if ready == nil {
			return
		}
		for _, r := range ready {
			_ = r.release()
		}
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
	if d.ledger.closeIfUnused() {
		// With nothing to destroy, only close(2) could fail, and frees the descriptor even then.
		_ = d.Close()
	}
}

// closeIfUnused refuses further calls, and reports true, at most once.
func (l *ledger) closeIfUnused() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.transient || l.closed || l.calls > 0 || len(l.all) > 0 {
		return false
	}
	l.closed = true
	return true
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

	// QPs go first, so that no region has to search them; then the youngest.
	all := l.snapshot()
	rank := func(r *resource) kernel.Token {
		if _, ok := r.object.(*QP); ok {
			return 0
		}
		return ^r.token
	}
	slices.SortFunc(all, func(a, b *resource) int { return cmp.Compare(rank(a), rank(b)) })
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
			delete(l.waiting, r)
			r.forget()
			leftovers = append(leftovers, r)
		}
	}
	return leftovers, failure
}
