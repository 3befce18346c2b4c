package uverbs

import (
	"fmt"
	"net"
	"slices"
	"sync"
)

// isLocal reports whether a RoCE entry belongs to the calling thread's network
// namespace. The kernel lists the entries of every namespace (core/cache.c), and
// each namespace numbers its own interfaces, so the index alone proves nothing.
func (e GIDEntry) isLocal() (bool, error) {
	addrs, err := (&net.Interface{Index: e.Interface}).Addrs()
	if err != nil {
		return false, fmt.Errorf("list this network namespace's addresses: %w", err)
	}
	held := slices.ContainsFunc(addrs, func(addr net.Addr) bool {
		prefix, ok := addr.(*net.IPNet)
		return ok && prefix.IP.Equal(e.GID[:])
	})
	if addr := e.GID.Addr(); held || addr.Is4() || !addr.IsLinkLocalUnicast() {
		return held, nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return false, fmt.Errorf("list this network namespace's interfaces: %w", err)
	}
	return slices.ContainsFunc(interfaces, e.isDefaultOf), nil
}

// isDefaultOf reports whether e is the GID that an interface has even without an
// IP address: the link-local EUI-64 of its MAC address.
func (e GIDEntry) isDefaultOf(ifi net.Interface) bool {
	const macLength, universalBit = 6, 0x02
	mac := ifi.HardwareAddr
	return ifi.Index == e.Interface && len(mac) == macLength &&
		e.GID.guid() == GUID{mac[0] ^ universalBit, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
}

// localGIDs remembers the last answer of isLocal for each slot of the GID tables.
// It is safe for concurrent use.
type localGIDs struct {
	mu      sync.Mutex
	answers map[gidSlot]localAnswer
}

type gidSlot struct{ port, index int }

type localAnswer struct {
	entry GIDEntry
	local bool
}

// A locator reports whether an entry of a port's table is in this network namespace.
type locator func(port int, e GIDEntry) (bool, error)

// ask is the locator that asks the kernel.
func (l *localGIDs) ask(port int, e GIDEntry) (bool, error) {
	local, err := e.isLocal()
	if err != nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.answers == nil {
		l.answers = map[gidSlot]localAnswer{}
	}
	l.answers[gidSlot{port, e.Index}] = localAnswer{e, local}
	return local, nil
}

// recall is the locator that asks only about entries that it has not seen.
func (l *localGIDs) recall(port int, e GIDEntry) (bool, error) {
	l.mu.Lock()
	answer := l.answers[gidSlot{port, e.Index}]
	l.mu.Unlock()
	if answer.entry == e {
		return answer.local, nil
	}
	return l.ask(port, e)
}
