package simkernel

import (
	"net/netip"
	"slices"
	"testing"
)

func TestAddressesAvoidTheMachinesNetworks(t *testing.T) {
	prefixes := func(texts ...string) (all []netip.Prefix) {
		for _, text := range texts {
			all = append(all, netip.MustParsePrefix(text))
		}
		return all
	}
	book := addressBook{ranges: prefixes("254.0.0.0/29", "254.1.0.0/24", "0.128.0.0/30")}
	networks := prefixes("254.0.0.2/32", "254.0.0.5/30", "254.1.7.7/16", "::1/128")
	var got []string
	for addr, ok := book.take(networks); ok; addr, ok = book.take(networks) {
		got = append(got, addr.String())
	}
	if want := []string{"254.0.0.1", "254.0.0.3", "0.128.0.1", "0.128.0.2", "0.128.0.3"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
