package ucma

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/cmid"
)

// The layouts are those of linux/in.h and linux/in6.h.
func TestSockaddr(t *testing.T) {
	family := func(n uint16) []byte { return binary.NativeEndian.AppendUint16(nil, n) }
	for _, test := range []struct {
		addr cmid.Addr
		want []byte
	}{
		{cmid.Addr{}, nil},
		{
			cmid.Addr{AddrPort: netip.MustParseAddrPort("192.0.2.1:7471")},
			slices.Concat(family(2), []byte{0x1d, 0x2f, 192, 0, 2, 1}, make([]byte, 8)),
		},
		{
			cmid.Addr{AddrPort: netip.MustParseAddrPort("[fe80::102]:1"), Scope: 0x01020304},
			slices.Concat(family(10), []byte{0, 1, 0, 0, 0, 0}, []byte{0xfe, 0x80, 14: 1, 2}, binary.NativeEndian.AppendUint32(nil, 0x01020304)),
		},
	} {
		encoded, size := encodeAddr(test.addr)
		if !bytes.Equal(encoded[:size], test.want) || !bytes.Equal(encoded[size:], make([]byte, len(encoded[size:]))) {
			t.Errorf("%v is %d bytes of %x, want %x", test.addr, size, encoded, test.want)
		}
		if got := decodeAddr(encoded); got != test.addr {
			t.Errorf("%x is %v, want %v", encoded, got, test.addr)
		}
	}
}
