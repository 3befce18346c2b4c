package conformance

import (
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.RoCE, rdmatest.InfiniBand) }

// needsKnownDevice skips a test unless the device is simulated or in a guest.
func needsKnownDevice(t *testing.T) {
	t.Helper()
	if rdmatest.Simulated() == nil {
		testenv.Guest(t)
	}
}
