package uverbs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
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
	// inKernel says that the kernel has an object under handle.
	inKernel bool
	needs    []*resource
	once     sync.Once
	holds    atomic.Int32
	// released, if not nil, is closed last of all.
	released chan struct{}

	// events has the unread ones about the object, under the event queue's mutex.
	events list[*queuedEvent]

	// The rest is guarded by the ledger's mutex.
	calls  int
	users  list[*resource]
	holder string
	// waiting says that Close found the resource in use.
	closed, waiting, destroying, gone bool
	// These are its places among the users of its needs, and in the ledger's lists.
	asUser       []link[*resource]
	inAll, inDue link[*resource]
}

// lastToken makes tokens unique in the process, so that an object of another
// device is never taken for one of ours.
var lastToken atomic.Uint64

func (r *resource) init(d *Device, o object, name string, needs ...*resource) {
	r.dev, r.object, r.name, r.needs = d, o, name, needs
	r.token, r.asUser = kernel.Token(lastToken.Add(1)), make([]link[*resource], len(needs))
}

// create runs the control call that makes r.
func (r *resource) create(op string, call func() error) error {
	return r.dev.control(op, func() error { return r.build(call) }, r.needs...)
}

// build enters r in the ledger once call has made it. If the call fails after the
// kernel has done its part, that is undone.
func (r *resource) build(call func() error) error {
	if err := call(); err != nil {
		_ = r.destroy()
		return err
	}
	r.dev.ledger.add(r)
	if r.dev.removed.Load() {
		r.markRemoved()
	}
	return nil
}

// creating wraps the kernel's command that creates r, for the provider's turn.
func (r *resource) creating(create driver.Command) driver.Command {
	return func(data kernel.DriverData) (driver.Reply, error) {
		reply, err := create(data)
		r.handle, r.inKernel = reply.Handle, err == nil
		return reply, err
	}
}

func (r *resource) destroy() error {
	if !r.inKernel {
		return nil
	}
	err := r.object.destroy()
	r.inKernel = err != nil
	return err
}

// control runs a control call on r.
func (r *resource) control(op string, call func() error) error { return r.dev.control(op, call, r) }

// withdraw is the part of closing that never has to wait for a user.
func (r *resource) withdraw() {
	r.once.Do(func() {
		l := &r.dev.ledger
		l.mu.Lock()
		r.closed = true
		for r.calls > 0 {
			l.changed.Wait()
		}
		l.mu.Unlock()
		r.dev.events.drop(r)
		r.object.shut()
	})
}

func (r *resource) close() error {
	r.withdraw()
	err := r.release()
	r.dev.releaseDue()
	r.dev.closeIfUnused()
	return err
}

// release destroys a closed resource, or leaves it waiting for its users. One that
// the kernel refuses to destroy stays for the next Close of it or of the device.
func (r *resource) release() error {
	d, l := r.dev, &r.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	for r.destroying {
		l.changed.Wait()
	}
	// It stays due until the end, so that other closers wait for it.
	defer r.inDue.leave()
	if r.gone {
		return nil
	}
	r.waiting = !r.idle()
	if r.waiting {
		return &Error{
			Op: "close " + r.name, Device: d.info.Name,
			Err: fmt.Errorf("%w by %s; it is released when that lets go", ErrInUse, r.user()),
		}
	}

	err := r.alone(func() error {
		err := r.destroyUnlessRemoved("close")
		if err == nil {
			r.object.free()
		}
		return err
	})
	if err == nil {
		l.remove(r)
		r.announceRelease()
	}
	return err
}

func (r *resource) announceRelease() {
	if r.released != nil {
		close(r.released)
	}
}

// alone runs step outside the ledger's mutex, which the caller holds, while r's other closers wait.
func (r *resource) alone(step func() error) error {
	l := &r.dev.ledger
	r.destroying = true
	l.mu.Unlock()
	err := step()
	l.mu.Lock()
	r.destroying = false
	l.changed.Broadcast()
	return err
}

func (r *resource) destroyUnlessRemoved(op string) error {
	// The kernel has destroyed a removed device's objects itself.
	if err := r.dev.fail(op+" "+r.name, r.destroy()); !errors.Is(err, ErrDeviceRemoved) {
		return err
	}
	return nil
}

func (r *resource) isClosed() bool {
	r.dev.ledger.mu.Lock()
	defer r.dev.ledger.mu.Unlock()
	return r.closed
}

func (r *resource) idle() bool { return r.users.first == nil && r.holds.Load() == 0 }

// user names something that keeps r from being released.
func (r *resource) user() string {
	if user := r.users.front(); user != nil {
		return user.name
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
	left := r.holds.Add(-1)
	if left != 0 {
		return
	}
	l := &r.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	due := l.markDue(r)
	if due {
		l.chores.wake()
	}
}
