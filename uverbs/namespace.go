package uverbs

import (
	"errors"
	"net"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/netif"
)

// standing is what an entry of a GID table is to the calling thread's network
// namespace. A higher one makes a better source address.
type standing int

const (
	// foreign is another namespace's entry.
	foreign standing = iota
	// fromMAC is an interface's default GID where that is not also one of its IP
	// addresses, so that no peer can look it up.
	fromMAC
	// dormant is an address whose interface is down or has no carrier.
	dormant
	// deprecated is an address that works, but whose preferred lifetime is over.
	deprecated
	// live is any other address.
	live
)

// standing asks the kernel. The table has the entries of every namespace
// (core/cache.c), and each namespace numbers its own interfaces, so the index
// alone proves nothing.
func (e GIDEntry) standing() (standing, error) {
	ifi, err := netif.ByIndex(e.Interface)
	if errors.Is(err, netif.ErrNotFound) {
		return foreign, nil
	} else if err != nil {
		return foreign, err
	}
	addrs, err := netif.Find(e.GID.Addr())
	if err != nil {
		return foreign, err
	}
	i := slices.IndexFunc(addrs, func(a netif.Address) bool { return a.Interface == ifi.Index })
	switch {
	case i >= 0 && ifi.Flags&net.FlagRunning == 0:
		return dormant, nil
	case i >= 0 && addrs[i].Deprecated:
		return deprecated, nil
	case i >= 0:
		return live, nil
	case e.isDefaultOf(ifi):
		return fromMAC, nil
	}
	return foreign, nil
}

// isDefaultOf reports whether e is the GID that an interface has even without an
// IP address: the link-local EUI-64 of its MAC address.
func (e GIDEntry) isDefaultOf(ifi net.Interface) bool {
	const macLength, universalBit = 6, 0x02
	mac := ifi.HardwareAddr
	return ifi.Index == e.Interface && len(mac) == macLength &&
		e.GID == GID{0xfe, 0x80, 8: mac[0] ^ universalBit, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
}

// A judge returns the standing of an entry.
type judge func(GIDEntry) (standing, error)

// localGIDs remembers the standing of entries until a GID table changes. It is
// safe for concurrent use.
type localGIDs struct {
	mu    sync.Mutex
	known map[GIDEntry]standing
}

// ask is the judge that asks the kernel.
func (l *localGIDs) ask(e GIDEntry) (standing, error) {
	// InfiniBand and simulated devices have no interface, and so no namespace.
	if e.Interface == 0 {
		return live, nil
	}
	l.mu.Lock()
	if l.known == nil {
		l.known = map[GIDEntry]standing{}
	}
	// If the table changes meanwhile, the answer goes to a map that is forgotten.
	known := l.known
	l.mu.Unlock()

	s, err := e.standing()
	if err != nil {
		return foreign, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	known[e] = s
	return s, nil
}

// recall is the judge that asks only about entries that it has not seen.
func (l *localGIDs) recall(e GIDEntry) (standing, error) {
	l.mu.Lock()
	s, seen := l.known[e]
	l.mu.Unlock()
	if seen {
		return s, nil
	}
	return l.ask(e)
}

// forget is for a change of a port or its table.
func (l *localGIDs) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.known = nil
}
