//go:build linux

package guest_test

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/outside"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// TestSoftIWARP holds the module that was built from source to libsiw.
func TestSoftIWARP(t *testing.T) {
	if testenv.Guest(t) != "siw" {
		need.SoftIWARP.Skip(t)
	}
	device, address := testenv.Device(t), testenv.Addr(t).String()
	wantContains(t, programOutput(t, "ibv_devinfo", "-d", device), "iWARP", "PORT_ACTIVE")
	t.Run("rping", func(t *testing.T) { outside.RPing(t, address) })
	t.Run("ib_read_bw", func(t *testing.T) { outside.PerftestCM(t, "ib_read_bw -s 4096", device, address) })
	t.Run("rstream", func(t *testing.T) {
		// Verified, and blocking, since the two ends share one CPU.
		args := strings.Fields("-T v -T b -S 4096 -C 10 -I 2")
		out := outside.Converse(t, outside.ListensOnCM, "rstream", append(args, "-b", address), append(args, "-s", address))
		if strings.Count(out, "\ncustom ") != 2 || strings.Contains(out, "failed") {
			t.Errorf("want both sides to finish with valid data:\n%s", out)
		}
	})
}
