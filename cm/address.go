package cm

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/invalid"
)

// withHost gives a source that is only a port the wildcard of its destination's family.
func withHost(source netip.AddrPort, destination netip.Addr) netip.AddrPort {
	switch {
	case source.IsValid() || source.Port() == 0:
		return source
	case destination.Is4():
		return netip.AddrPortFrom(netip.IPv4Unspecified(), source.Port())
	}
	return netip.AddrPortFrom(netip.IPv6Unspecified(), source.Port())
}

// toKernel turns a zone, by name or number, into an interface index.
func toKernel(addr netip.AddrPort) (cmid.Addr, error) {
	ip := addr.Addr().Unmap()
	converted := cmid.Addr{AddrPort: netip.AddrPortFrom(ip.WithZone(""), addr.Port())}
	if ip.Zone() == "" {
		if ip.Is6() && ip.IsLinkLocalUnicast() {
			return converted, invalid.Errorf("a link-local address needs its interface, as in %v%%eth0", ip)
		}
		return converted, nil
	}
	if index, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil {
		converted.Scope = uint32(index)
		return converted, nil
	}
	named, err := net.InterfaceByName(ip.Zone())
	if err != nil {
		return converted, err
	}
	converted.Scope = uint32(named.Index)
	return converted, nil
}

// ends returns an ID's two ends. The kernel gives a request's no zone.
func ends(bound cmid.Binding) (local, remote netip.AddrPort) {
	if ip := bound.Local.Addr(); bound.Local.Scope == 0 && ip.Is6() && ip.IsLinkLocalUnicast() {
		bound.Local.Scope = interfaceWith(ip)
	}
	bound.Remote.Scope = cmp.Or(bound.Remote.Scope, bound.Local.Scope)
	return fromKernel(bound.Local), fromKernel(bound.Remote)
}

// interfaceWith returns the index of the one interface that has ip, or else zero.
func interfaceWith(ip netip.Addr) (index uint32) {
	interfaces, _ := net.Interfaces()
	for _, candidate := range interfaces {
		prefixes, _ := candidate.Addrs()
		if slices.ContainsFunc(prefixes, func(a net.Addr) bool { return strings.HasPrefix(a.String(), ip.String()+"/") }) {
			if index != 0 {
				return 0
			}
			index = uint32(candidate.Index)
		}
	}
	return index
}

func fromKernel(addr cmid.Addr) netip.AddrPort {
	if addr.Scope == 0 || !addr.Addr().IsLinkLocalUnicast() {
		return addr.AddrPort
	}
	zone := strconv.FormatUint(uint64(addr.Scope), 10)
	if named, err := net.InterfaceByIndex(int(addr.Scope)); err == nil {
		zone = named.Name
	}
	return netip.AddrPortFrom(addr.Addr().WithZone(zone), addr.Port())
}
