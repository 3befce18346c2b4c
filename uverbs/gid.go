package uverbs

import (
	"encoding/hex"
	"net/netip"
	"strings"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/netlink"
)

// GUID is an adapter's 64-bit identifier, in the order of the wire.
type GUID = netlink.GUID

// GID is a port's global address. On RoCE it is an IP address.
type GID [16]byte

// GIDFromAddr returns the GID of an IP address, or zero for the zero Addr.
func GIDFromAddr(addr netip.Addr) GID { return addr.As16() }

// ParseGID reads an IPv4 address, an IPv6 address in any notation, with or
// without brackets and zone, or 32 hexadecimal digits, with or without 0x and
// colons between the bytes.
func ParseGID(text string) (GID, error) {
	gid, _, ok := parseGID(text)
	if !ok {
		return GID{}, &Error{Op: "parse GID", Err: invalid.Errorf("%.64q is neither an IP address nor 32 hexadecimal digits", text)}
	}
	return gid, nil
}

func parseGID(text string) (gid GID, zone string, ok bool) {
	bare := strings.TrimSpace(text)
	if len(bare) > 2 && bare[0] == '[' && bare[len(bare)-1] == ']' {
		bare = bare[1 : len(bare)-1]
	}
	addr, err := netip.ParseAddr(bare)
	if err == nil {
		return GIDFromAddr(addr), addr.Zone(), true
	}
	raw, err := hex.DecodeString(strings.ReplaceAll(strings.TrimPrefix(strings.ToLower(bare), "0x"), ":", ""))
	if err != nil || len(raw) != len(gid) {
		return GID{}, "", false
	}
	return GID(raw), "", true
}

// Addr returns the GID as an IP address, which is IPv4 if the GID maps one.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// IsZero reports whether g is unset.
func (g GID) IsZero() bool { return g == GID{} }

// String returns the GID in IPv6 notation.
func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText returns the form of String.
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText accepts what [ParseGID] does.
func (g *GID) UnmarshalText(text []byte) error {
	parsed, err := ParseGID(string(text))
	if err == nil {
		*g = parsed
	}
	return err
}

// subnet is an InfiniBand GID's prefix, and guid the rest.
func (g GID) subnet() [8]byte { return [8]byte(g[:8]) }
func (g GID) guid() GUID      { return GUID(g[8:]) }

// GIDType is the protocol that a GID is used with. Zero means unknown, or any.
type GIDType uint8

// The types of GID.
const (
	GIDTypeIB GIDType = iota + 1
	GIDTypeRoCEv1
	GIDTypeRoCEv2
)

func (t GIDType) String() string {
	return nameOf([]string{"any", "IB", "RoCEv1", "RoCEv2"}, "GIDType", t)
}
