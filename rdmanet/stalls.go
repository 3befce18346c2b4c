package rdmanet

import (
	"container/list"
	"net/netip"
	"sync"
	"time"
)

const (
	// patience is how long dialers have to confirm while a newcomer waits for their room.
	patience = 2 * time.Second
	// littlePatience is for more handshakes of a host that has just stalled one, so that
	// a long queue of its requests is soon worked off.
	littlePatience = 250 * time.Millisecond
)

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
	host netip.Addr
	// since is when the time that the dialer has to confirm starts to run.
	since time.Time
	drop  func()
}

// add enters a handshake, which drop would abort. Its end must be reported. The setup
// of its queues shows how busy this process is: the answer has yet to wait as long, and
// so has the confirmation if the dialer is as busy.
func (u *unconfirmed) add(host netip.Addr, setup time.Duration, drop func()) (end func(confirmed bool)) {
	u.mu.Lock()
	defer u.mu.Unlock()
	element := u.waiting.PushBack(&handshake{host: host, since: time.Now().Add(2 * setup), drop: drop})
	return func(confirmed bool) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.waiting.Remove(element)
		if confirmed {
			u.confirmed, u.stalled = time.Now(), netip.Addr{}
		}
	}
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
	if time.Since(oldest.since) >= limit && time.Since(u.confirmed) >= limit {
		u.stalled = oldest.host
		oldest.drop()
	}
}
