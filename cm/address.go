package cm

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/netif"
)

// withHost gives a source that has no host, or a wildcard, the wildcard of its
// destination's family. Without a port either, it is no source at all.
func withHost(source netip.AddrPort, destination netip.Addr) netip.AddrPort {
	switch {
	case source.IsValid() && !source.Addr().Unmap().IsUnspecified():
		return source
	case source.Port() == 0:
		return netip.AddrPort{}
	case destination.Is4():
		return netip.AddrPortFrom(netip.IPv4Unspecified(), source.Port())
	}
	return netip.AddrPortFrom(netip.IPv6Unspecified(), source.Port())
}

// inProcessNamespace asks about interfaces in the network namespace that the IDs are
// in. The caller's thread may be in another, but then no new goroutine runs on it.
func inProcessNamespace(ask func() (net.Interface, error)) (ifi net.Interface, err error) {
	var asking sync.WaitGroup
	asking.Go(func() { ifi, err = ask() })
	asking.Wait()
	return ifi, err
}

func lacksZone(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "" }

// withZone gives an address the zone if it needs one.
func withZone(addr netip.AddrPort, zone string) netip.AddrPort {
	if !lacksZone(addr.Addr()) {
		return addr
	}
	return netip.AddrPortFrom(addr.Addr().WithZone(zone), addr.Port())
}

// toKernel turns a zone, by name or number, into an interface index.
func toKernel(addr netip.AddrPort) (cmid.Addr, error) {
	ip := addr.Addr().Unmap()
	converted := cmid.Addr{AddrPort: netip.AddrPortFrom(ip.WithZone(""), addr.Port())}
	switch {
	case lacksZone(ip):
		return converted, invalid.Errorf("a link-local address needs its interface, as in %v%%eth0", ip)
	case ip.Zone() == "":
		return converted, nil
	}
	ifi, err := inProcessNamespace(func() (net.Interface, error) { return netif.ByZone(ip.Zone()) })
	if err != nil {
		return converted, fmt.Errorf("zone %q: %w", ip.Zone(), err)
	}
	converted.Scope = uint32(ifi.Index)
	return converted, nil
}

func fromKernel(addr cmid.Addr) netip.AddrPort {
	if addr.Scope == 0 {
		return addr.AddrPort
	}
	ifi, _ := inProcessNamespace(func() (net.Interface, error) { return netif.ByIndex(int(addr.Scope)) })
	return withZone(addr.AddrPort, cmp.Or(ifi.Name, fmt.Sprint(addr.Scope)))
}
