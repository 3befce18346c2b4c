package cm

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/addresses"
	"github.com/goverbs/goverbs/internal/cmid"
)

func TestSpellingsOfAnAddress(t *testing.T) {
	for address, want := range map[string]cmid.Addr{
		"192.0.2.1:7471":          {AddrPort: netip.MustParseAddrPort("192.0.2.1:7471")},
		"[::ffff:192.0.2.1]:7471": {AddrPort: netip.MustParseAddrPort("192.0.2.1:7471")},
		"[2001:DB8:0::1]:":        {AddrPort: netip.MustParseAddrPort("[2001:db8::1]:0")},
		"[fe80::1%1]:1":           {AddrPort: netip.MustParseAddrPort("[fe80::1]:1"), Scope: 1},
		":65535":                  {AddrPort: netip.MustParseAddrPort("[::]:65535")},
		"0.0.0.0:1":               {AddrPort: netip.MustParseAddrPort("0.0.0.0:1")},
	} {
		found, err := addresses.Lookup(t.Context(), address)
		if err != nil || len(found) != 1 {
			t.Fatalf("%s is %v, %v", address, found, err)
		}
		if got, err := toKernel(found[0]); err != nil || got != want {
			t.Errorf("%s is %v in scope %d, %v", address, got, got.Scope, err)
		}
	}
}

func TestBadZones(t *testing.T) {
	if _, err := toKernel(netip.MustParseAddrPort("[fe80::1]:1")); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("without a zone: %v", err)
	}
	if _, err := toKernel(netip.MustParseAddrPort("[fe80::1%no-such-link]:1")); err == nil {
		t.Error("an unknown interface is accepted")
	}
}
