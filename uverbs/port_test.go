package uverbs

import (
	"errors"
	"strings"
	"syscall"
	"testing"
)

// The device has no kernel, which would answer these with a bare errno.
func TestPortWithoutRoCE(t *testing.T) {
	d := &Device{info: DeviceInfo{Ports: 1}, ports: []Port{{Number: 1, State: PortActive, LinkLayer: Ethernet}}}
	if table, err := d.queryGIDs(1); len(table) != 0 || err != nil {
		t.Errorf("the table is %v, %v", table, err)
	}
	_, byDefault := d.choosePort(0)
	_, byNumber := d.choosePort(1)
	_, source := d.findGID(1, GIDEntry{}, GID{})
	for _, err := range []error{byDefault, byNumber, source} {
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "enable_roce") {
			t.Errorf("got %v", err)
		}
	}
	if !errors.Is(source, ErrNoGID) {
		t.Errorf("%v is not ErrNoGID", source)
	}
}

func TestPathToUnassignedLID(t *testing.T) {
	for lid, want := range map[LID]error{0: syscall.EINVAL, 1: nil, 0xc000: nil, 0xffff: syscall.EINVAL} {
		if err := (Path{LID: lid}).check(InfiniBand); !errors.Is(err, want) {
			t.Errorf("LID %#x: got %v, want %v", lid, err, want)
		}
	}
}
