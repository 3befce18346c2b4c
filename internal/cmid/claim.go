package cmid

import (
	"net/netip"
	"sync"
)

// A Manager creates the IDs of one connection manager.
type Manager func(PortSpace) (ID, error)

// claims maps an address to its Manager.
var claims sync.Map

// Claim hands an address to a connection manager in this process, in place of the
// kernel's or an earlier one. No wildcard is ever claimed, so none is chosen by accident.
func Claim(addr netip.Addr, m Manager) { claims.Store(addr, m) }

// Claimant returns the manager of the first of the addresses that has been claimed.
func Claimant(addrs ...netip.Addr) (Manager, bool) {
	for _, addr := range addrs {
		if m, ok := claims.Load(addr.Unmap()); ok {
			return m.(Manager), true
		}
	}
	return nil, false
}
