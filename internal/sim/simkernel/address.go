package simkernel

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
)

// reserved is in 240.0.0.0/4, which RFC 1112 keeps from hosts. Some private networks
// use that all the same, from its low end.
var reserved = netip.MustParsePrefix("254.0.0.0/8")

// addressBook hands out each of a prefix's addresses once, so none outlives its adapter
// as another's. It is safe for concurrent use.
type addressBook struct {
	mu     sync.Mutex
	prefix netip.Prefix
	last   netip.Addr
}

var addresses = addressBook{prefix: reserved, last: reserved.Addr()}

// take returns an address that is in none of the networks, or false if none is left.
func (b *addressBook) take(networks []netip.Prefix) (netip.Addr, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for addr := b.last.Next(); b.prefix.Contains(addr); addr = addr.Next() {
		if !slices.ContainsFunc(networks, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			b.last = addr
			return addr, true
		}
	}
	return netip.Addr{}, false
}

// machineNetworks returns those that this machine is on, as far as it will say.
func machineNetworks() (networks []netip.Prefix) {
	addrs, _ := net.InterfaceAddrs()
	for _, addr := range addrs {
		if network, err := netip.ParsePrefix(addr.String()); err == nil {
			networks = append(networks, network)
		}
	}
	return networks
}

// closedFabric answers for the addresses of one, so that a late dial still reaches
// no real network, and the fabric can be collected.
func closedFabric(cmid.PortSpace) (cmid.ID, error) {
	return nil, fmt.Errorf("%w: the address is of a simulated fabric that has been closed", syscall.ENETUNREACH)
}
