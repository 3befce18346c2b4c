package cm

import (
	"net/netip"
	"testing"

	"github.com/goverbs/goverbs/internal/cmid"
)

// Loopback stands for an interface that has been given a simulated adapter's address.
func TestSimulatedDeviceHasNoInterface(t *testing.T) {
	p := place{local: netip.MustParseAddrPort("127.0.0.1:7471"), device: cmid.Device{Name: "uverbstest0"}}
	if ifi := p.netInterface(); ifi.Index != 0 {
		t.Errorf("got %+v", ifi)
	}
}
