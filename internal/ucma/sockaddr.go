package ucma

import (
	"encoding/binary"
	"net/netip"
	"structs"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
)

// sockaddr is Linux's sockaddr_in6, or its sockaddr_in followed by zeros.
type sockaddr struct {
	_      structs.HostLayout
	family uint16
	port   [2]byte
	// ip4 is the flow label in IPv6.
	ip4   [4]byte
	ip6   [16]byte
	scope uint32
}

const (
	familyIPv4, sizeIPv4 = 2, 16
	familyIPv6, sizeIPv6 = 10, 28
)

// encodeAddr returns zeros for the zero value.
func encodeAddr(a cmid.Addr) (encoded [sizeIPv6]byte, size uint16) {
	var s sockaddr
	binary.BigEndian.PutUint16(s.port[:], a.Port())
	switch ip := a.Addr(); {
	case ip.Is4():
		s.family, s.ip4, size = familyIPv4, ip.As4(), sizeIPv4
	case ip.Is6():
		s.family, s.ip6, s.scope, size = familyIPv6, ip.As16(), a.Scope, sizeIPv6
	}
	return [sizeIPv6]byte(abi.Bytes(&s)), size
}

func decodeAddr(encoded [sizeIPv6]byte) cmid.Addr {
	var s sockaddr
	copy(abi.Bytes(&s), encoded[:])
	switch port := binary.BigEndian.Uint16(s.port[:]); s.family {
	case familyIPv4:
		return cmid.Addr{AddrPort: netip.AddrPortFrom(netip.AddrFrom4(s.ip4), port)}
	case familyIPv6:
		return cmid.Addr{AddrPort: netip.AddrPortFrom(netip.AddrFrom16(s.ip6), port), Scope: s.scope}
	}
	return cmid.Addr{}
}
