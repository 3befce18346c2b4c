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

// reserved are in 240.0.0.0/4 and 0.0.0.0/8, which RFCs 1112 and 1122 keep from hosts. Some
// private networks use the first all the same, from its low end or as a whole.
var reserved = []netip.Prefix{netip.MustParsePrefix("254.0.0.0/8"), netip.MustParsePrefix("0.128.0.0/9")}

// addressBook hands out each address of its ranges once, so that a late dial never
// reaches another adapter. It is safe for concurrent use.
type addressBook struct {
	mu sync.Mutex
	// ranges are those that are not used up. Each starts at the last address that was tried.
	ranges []netip.Prefix
}

var addresses = addressBook{ranges: slices.Clone(reserved)}

// take returns an address that is in none of the networks, or false if none is left.
func (b *addressBook) take(networks []netip.Prefix) (netip.Addr, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for ; len(b.ranges) > 0; b.ranges = b.ranges[1:] {
		first := b.ranges[0]
		for addr := first.Addr().Next(); first.Contains(addr); addr = addr.Next() {
			if !slices.ContainsFunc(networks, func(p netip.Prefix) bool { return p.Contains(addr) }) {
				b.ranges[0] = netip.PrefixFrom(addr, first.Bits())
				return addr, true
			}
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
