package simkernel

import (
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
)

// host is what the connection manager keeps for an adapter, each of which has a
// machine to itself. The fabric's lock guards it.
type host struct {
	ids   map[*id]struct{}
	ports map[service]*id
	// lastPort counts the ports that were chosen.
	lastPort int
	// byPeer and byQP have the IDs that have a peer, until their connections end.
	byPeer map[*id]*id
	byQP   map[remoteQP]*id

	refusing bool
	holds    int
	held     []message
}

type service struct {
	space cmid.PortSpace
	port  uint16
}

type remoteQP struct {
	adapter *Adapter
	number  uint32
}

func newHost() host {
	return host{ids: map[*id]struct{}{}, ports: map[service]*id{}, byPeer: map[*id]*id{}, byQP: map[remoteQP]*id{}}
}

// The default of net.ipv4.ip_local_port_range.
const firstLocalPort, localPorts = 32768, 60999 - 32768 + 1

// choosePort returns a free port, or zero.
func (h *host) choosePort(space cmid.PortSpace) uint16 {
	for range localPorts {
		port := uint16(firstLocalPort + h.lastPort)
		h.lastPort = (h.lastPort + 1) % localPorts
		if h.ports[service{space, port}] == nil {
			return port
		}
	}
	return 0
}

// bind gives an ID one of the adapter's ports, or for zero, any.
func (a *Adapter) bind(i *id, port uint16) error {
	h := &a.host
	if port == 0 {
		port = h.choosePort(i.space)
	}
	switch {
	case port == 0:
		return syscall.EADDRNOTAVAIL
	case h.ports[service{i.space, port}] != nil:
		return syscall.EADDRINUSE
	}
	h.ports[service{i.space, port}], h.ids[i] = i, struct{}{}
	i.adapter, i.local = a, netip.AddrPortFrom(a.addr, port)
	i.enter(bound)
	return nil
}

func (h *host) release(i *id) {
	delete(h.ids, i)
	deleteIf(h.ports, service{i.space, i.local.Port()}, i)
}

// meet makes the sender of a request or a reply the ID's peer.
func (h *host) meet(i *id, m message) {
	i.peer, i.heard = m.from, m
	h.byPeer[m.from] = i
	if i.space == cmid.Connected {
		h.byQP[m.qp()] = i
	}
}

func (h *host) forget(i *id) {
	deleteIf(h.byPeer, i.peer, i)
	deleteIf(h.byQP, i.heard.qp(), i)
}

func deleteIf[K comparable](table map[K]*id, key K, owner *id) {
	if table[key] == owner {
		delete(table, key)
	}
}

// SetRefusing has the adapter refuse every request and lookup, or stops that.
func (a *Adapter) SetRefusing(refusing bool) {
	a.fabric.lock()
	defer a.fabric.mu.Unlock()
	a.host.refusing = refusing
}

// HoldMessages delays the connection manager's messages to the adapter, until
// ReleaseMessages has been called as often.
func (a *Adapter) HoldMessages() {
	a.fabric.lock()
	defer a.fabric.mu.Unlock()
	a.host.holds++
}

// ReleaseMessages undoes HoldMessages.
func (a *Adapter) ReleaseMessages() {
	a.fabric.lock()
	defer a.fabric.mu.Unlock()
	h := &a.host
	h.holds--
	// An answer that comes meanwhile must not overtake the rest.
	for h.holds == 0 && len(h.held) > 0 && !a.removed {
		m := h.held[0]
		h.held = h.held[1:]
		a.receive(m)
	}
}
