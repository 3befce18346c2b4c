package simkernel

// Census is what is in use on an adapter, as a kernel would report it through netlink.
type Census struct {
	// Contexts counts the openings of the adapter, and IDs the connection manager's on it.
	Contexts, IDs int
	// Objects counts what the openings have made, but for their pages of registers.
	Objects int
	// Peers counts the IDs that a peer's request has made, by their local port.
	Peers map[uint16]int
}

// Census is for an adapter that has not been removed.
func (a *Adapter) Census() Census {
	a.fabric.lock()
	defer a.fabric.mu.Unlock()
	c := Census{Contexts: len(a.nodes), IDs: len(a.host.ids), Peers: map[uint16]int{}}
	for n := range a.nodes {
		c.Objects += len(n.destroyers) - len(n.uars)
	}
	for i := range a.host.ids {
		if i.heard.verb == request {
			c.Peers[i.local.Port()]++
		}
	}
	return c
}
