package simkernel

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
)

// state joins enum rdma_cm_state, until a route is known, to enum ib_cm_state.
type state int

const (
	unbound state = iota
	bound
	listening
	resolving
	addrResolved
	routeResolved

	// From here on, an ID has a peer.
	lookupSent
	lookupReceived
	requestSent
	requestReceived
	replySent
	replyReceived
	established
	disconnectSent
	disconnectReceived
	ended

	removed
	closed
)

// id is the simulator's [cmid.ID]. The fabric's lock guards it.
type id struct {
	fabric *Fabric
	space  cmid.PortSpace
	state  state
	// adapter is nil until the ID is bound.
	adapter       *Adapter
	local, remote netip.AddrPort
	path          path
	psn           uint32
	backlog       int

	// peer is nil until the other end's first message, which heard is.
	peer  *id
	heard message
	// retries is the dialler's count, which both ends use.
	retries uint8
	// attempt is what the ID repeats for as long as it stays in its state, or nil.
	attempt *attempt

	events []cmid.Event
	// muted is set in a request that has not been accepted.
	muted bool
	// changed, if not nil, is closed to wake those that wait in Next.
	changed chan struct{}
}

// NewID creates an ID of the fabric's connection manager.
func (f *Fabric) NewID(space cmid.PortSpace) (cmid.ID, error) { return f.newID(space), nil }

func (f *Fabric) newID(space cmid.PortSpace) *id {
	const psnBits = 24
	return &id{fabric: f, space: space, psn: rand.Uint32N(1 << psnBits)}
}

func (i *id) Space() cmid.PortSpace { return i.space }

// do runs a command in one of the states, or if none is given, in any.
func (i *id) do(command func() error, states ...state) error {
	i.fabric.lock()
	defer i.fabric.mu.Unlock()
	switch {
	case i.state == closed:
		return net.ErrClosed
	case i.state == removed:
		return cmid.ErrRemoved
	case len(states) > 0 && !i.in(states...):
		return syscall.EINVAL
	}
	return command()
}

func (i *id) in(states ...state) bool { return slices.Contains(states, i.state) }

// enter ends what the ID was attempting, and from the end of a connection, has the
// host forget its peer.
func (i *id) enter(s state) {
	i.state = s
	if i.attempt != nil {
		i.attempt.timer.Stop()
		i.attempt = nil
	}
	if s >= ended && i.peer != nil {
		i.adapter.host.forget(i)
	}
}

func (i *id) report(event cmid.Event) {
	if !i.muted {
		i.events = append(i.events, event)
		i.wake()
	}
}

func (i *id) wake() {
	if i.changed != nil {
		close(i.changed)
		i.changed = nil
	}
}

func (i *id) Next(ctx context.Context) (cmid.Event, error) {
	for ctx.Err() == nil {
		event, changed, err := i.take()
		if changed == nil {
			return event, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return cmid.Event{}, ctx.Err()
}

// take returns an event, or else a channel to wait on.
func (i *id) take() (event cmid.Event, changed <-chan struct{}, err error) {
	i.fabric.mu.Lock()
	defer i.fabric.mu.Unlock()
	switch {
	case i.state == closed:
		return event, nil, net.ErrClosed
	case len(i.events) > 0:
		event = i.events[0]
		i.events = slices.Delete(i.events, 0, 1)
		return event, nil, nil
	case i.changed == nil:
		i.changed = make(chan struct{})
	}
	return event, i.changed, nil
}

func (i *id) Close() error {
	i.fabric.lock()
	defer i.fabric.mu.Unlock()
	i.close()
	return nil
}

func (i *id) close() {
	last, hasLast := i.farewell()
	i.enter(closed)
	if i.adapter != nil {
		i.adapter.host.release(i)
	}
	if hasLast {
		i.send(last)
	}
	i.dropEvents()
	i.wake()
}

// dropEvents refuses the requests that nobody has seen.
func (i *id) dropEvents() {
	unread := i.events
	i.events = nil
	for _, event := range unread {
		if request, ok := event.Request.(*id); ok {
			request.close()
		}
	}
}

// remove follows the adapter's unplugging, so no peer is told.
func (i *id) remove() {
	if i.state == closed {
		return
	}
	if i.state == listening {
		i.dropEvents()
	}
	i.enter(removed)
	i.report(cmid.Event{Type: cmid.DeviceRemoval})
}

// An attempt is something that is tried until it is answered.
type attempt struct {
	timer    *time.Timer
	interval time.Duration
}

// insist calls try now, and after each interval, until the ID leaves its state. When
// the last try has had its interval, the ID enters next, and reports a timeout.
func (i *id) insist(try func(), tries int, interval time.Duration, next state, event cmid.EventType) {
	a := &attempt{interval: interval}
	i.attempt = a
	a.timer = time.AfterFunc(interval, func() {
		i.fabric.lock()
		defer i.fabric.mu.Unlock()
		tries--
		switch {
		case i.attempt != a:
		case tries > 0:
			a.timer.Reset(a.interval)
			try()
		default:
			i.enter(next)
			i.report(cmid.Event{Type: event, Status: -int32(syscall.ETIMEDOUT)})
		}
	})
	try()
}
