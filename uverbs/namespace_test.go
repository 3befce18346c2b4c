package uverbs

import (
	"errors"
	"net"
	"syscall"
	"testing"
)

func TestChooseLocalGID(t *testing.T) {
	const host, pod, otherPod = 2, 7, 8
	table := []GIDEntry{
		{GID: gid(t, "192.0.2.1"), Type: GIDTypeRoCEv2, Interface: host, Index: 0},
		{GID: gid(t, "2001:db8::1"), Type: GIDTypeRoCEv2, Interface: host, Index: 1},
		{GID: gid(t, "198.51.100.1"), Type: GIDTypeRoCEv2, Interface: otherPod, Index: 2},
		{GID: gid(t, "198.51.100.1"), Type: GIDTypeRoCEv2, Interface: pod, Index: 3},
	}
	const none = -1
	for name, c := range map[string]struct {
		here         int
		want         GIDEntry
		peer         string
		index, asked int
	}{
		"the host asks once":            {here: host, peer: "::", index: 0, asked: 1},
		"a pod takes its own":           {here: pod, peer: "192.0.2.9", index: 3, asked: 3},
		"the host leaves a pod's":       {here: host, peer: "198.51.100.9", index: 0, asked: 3},
		"only the host has that family": {here: pod, peer: "2001:db8::2", index: none, asked: 1},
		"an interface of the host":      {here: pod, want: GIDEntry{Interface: host}, peer: "::", index: none, asked: 2},
		"a whole entry is obeyed":       {here: pod, want: table[2], peer: "::", index: 2},
		"an address is obeyed":          {here: pod, want: GIDEntry{GID: table[0].GID}, peer: "::", index: 0},
		"an address that two pods have": {here: pod, want: GIDEntry{GID: table[2].GID}, peer: "::", index: 3, asked: 2},
		"the same, from the host":       {here: host, want: GIDEntry{GID: table[2].GID}, peer: "::", index: 2, asked: 2},
	} {
		asked := 0
		got, err := chooseGID(table, c.want, gid(t, c.peer), func(e GIDEntry) (standing, error) {
			asked++
			if e.Interface == c.here {
				return live, nil
			}
			return foreign, nil
		})
		if errors.Is(err, ErrNoGID) {
			got.Index = none
		} else if err != nil {
			t.Fatal(err)
		}
		if got.Index != c.index || asked != c.asked {
			t.Errorf("%s: chose index %d after %d questions, want %d after %d", name, got.Index, asked, c.index, c.asked)
		}
	}
	if _, err := chooseGID(table, GIDEntry{}, GID{}, func(GIDEntry) (standing, error) { return foreign, syscall.EMFILE }); !errors.Is(err, syscall.EMFILE) {
		t.Errorf("a failure to ask became %v", err)
	}
}

// The addresses are the example in RFC 2464, section 4.
func TestDefaultGID(t *testing.T) {
	entry := GIDEntry{GID: gid(t, "fe80::3656:78ff:fe9a:bcde"), Interface: 2}
	mac := net.HardwareAddr{0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde}
	if !entry.isDefaultOf(net.Interface{Index: 2, HardwareAddr: mac}) {
		t.Errorf("%v is not the default of %v", entry, mac)
	}
	for _, other := range []net.Interface{{Index: 3, HardwareAddr: mac}, {Index: 2, HardwareAddr: make(net.HardwareAddr, 6)}, {Index: 2}} {
		if entry.isDefaultOf(other) {
			t.Errorf("%v is the default of %+v", entry, other)
		}
	}
}
