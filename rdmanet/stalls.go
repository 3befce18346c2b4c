package rdmanet

import (
	"container/list"
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/throttle"
)

const (
	// patience is how long dialers have to confirm while a newcomer waits for their room.
	patience = 2 * time.Second
	// littlePatience is for more handshakes of a host that has just stalled one, so that
	// a long queue of its requests is soon worked off.
	littlePatience = 250 * time.Millisecond
	// patiencePerDial is added for each dial that this process has under way to the same
	// address. One thread makes the calls of both ends, so such a crowd delays itself.
	patiencePerDial = 50 * time.Millisecond
)

// ownDials counts this process's dials that are under way, by destination.
var ownDials = dialCounts{to: map[netip.AddrPort]int{}}

type dialCounts struct {
	mu sync.Mutex
	to map[netip.AddrPort]int
}

// bare gives the spellings of an address one key.
func bare(address netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(address.Addr().Unmap().WithZone(""), address.Port())
}

func (d *dialCounts) add(address netip.AddrPort, delta int) {
	address = bare(address)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.to[address] += delta
	if d.to[address] == 0 {
		delete(d.to, address)
	}
}

func (d *dialCounts) count(address netip.AddrPort) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.to[bare(address)]
}

// unconfirmed are the handshakes that a listener has answered, and that wait for their
// dialers. It is safe for concurrent use.
type unconfirmed struct {
	mu sync.Mutex
	// waiting has a *handshake for each, the oldest first.
	waiting list.List
	// confirmed is when a dialer last confirmed, and stalled the host of the last
	// handshake that was dropped since.
	confirmed time.Time
	stalled   netip.Addr
}

type handshake struct {
	host  netip.Addr
	local netip.AddrPort
	// since is when the dialer's time began to run, or zero if it has yet to.
	since time.Time
	drop  func()
}

// add enters a handshake, which drop would abort by ending ctx. Its end must be reported.
func (u *unconfirmed) add(ctx context.Context, host netip.Addr, local netip.AddrPort, drop func()) (end func(confirmed bool)) {
	h := &handshake{host: host, local: local, drop: drop}
	go u.startClock(ctx, h)
	u.mu.Lock()
	defer u.mu.Unlock()
	element := u.waiting.PushBack(h)
	return func(confirmed bool) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.waiting.Remove(element)
		if confirmed {
			u.confirmed, u.stalled = time.Now(), netip.Addr{}
		}
	}
}

// startClock does not blame a dialer for the time that control calls queue in this
// process. It takes as many turns as the answer does, and a dialer here to confirm.
func (u *unconfirmed) startClock(ctx context.Context, h *handshake) {
	const turns = 3
	for range turns {
		if throttle.Do(ctx, func() error { return nil }) != nil {
			return
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	h.since = time.Now()
}

func (u *unconfirmed) any() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.waiting.Len() > 0
}

// dropStalled drops the oldest handshake if it has stalled. None has while others are
// being confirmed: newcomers then get their turn, and a slow dialer may just be busy.
func (u *unconfirmed) dropStalled() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.waiting.Len() == 0 {
		return
	}
	oldest, limit := u.waiting.Front().Value.(*handshake), patience
	if oldest.host == u.stalled {
		limit = littlePatience
	}
	limit += time.Duration(ownDials.count(oldest.local)) * patiencePerDial
	if !oldest.since.IsZero() && time.Since(oldest.since) >= limit && time.Since(u.confirmed) >= limit {
		u.stalled = oldest.host
		oldest.drop()
	}
}
