//go:build linux

package connectx_test

import (
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/outside"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// runCase runs a case of one of the programs internal/rig/peers/model_*.c.
func (a adapter) runCase(t *testing.T, program, gid, name string) string {
	t.Helper()
	return outside.RunCase(t, program, a.device, gid, name)
}

func TestLibmlx5(t *testing.T) {
	a := model(t)
	gid := a.gid(t)
	for _, program := range []string{"model_transport", "model_errors", "model_memory", "model_completions", "model_paging", "model_keys", "model_frames"} {
		for _, name := range outside.Cases(t, program) {
			t.Run(name, func(t *testing.T) {
				if name == "dmabuf" && !testenv.KernelAtLeast(6, 12) {
					need.NewKernel.Skip(t, "Debian's older kernels have no udmabuf")
				}
				a.runCase(t, program, gid, name)
			})
		}
	}
}

func TestWallClock(t *testing.T) {
	a := model(t)
	stamp, err := strconv.ParseInt(a.runCase(t, "model_remote", a.gid(t), "wall_clock"), 10, 64)
	must(t, err)
	got := time.Unix(0, stamp)
	if a.RealTime {
		// libmlx5 converts only the free-running clock. This is how the kernel
		// reads the other (mlx5_real_time_cyc2time).
		got = time.Unix(stamp>>32, int64(uint32(stamp)))
	}
	if time.Since(got).Abs() > 24*time.Hour { // the wrong format is off by years
		t.Errorf("a completion at %v", got)
	}
}

func TestAddressFamilies(t *testing.T) {
	a := model(t)
	gids := map[string]string{"GRH": "0"}
	if !a.InfiniBand {
		gids = map[string]string{
			"v1 IPv4":       a.findGID(t, "IB/RoCE v1", netip.Addr.Is4In6),
			"v1 link-local": a.findGID(t, "IB/RoCE v1", netip.Addr.IsLinkLocalUnicast),
			"v2 IPv6":       a.findGID(t, "RoCE v2", func(gid netip.Addr) bool { return gid.IsPrivate() && !gid.Is4In6() }),
			"v2 link-local": a.findGID(t, "RoCE v2", netip.Addr.IsLinkLocalUnicast),
		}
	}
	for family, gid := range gids {
		for _, name := range []string{"rc", "ud"} {
			t.Run(family+"/"+name, func(t *testing.T) { a.runCase(t, "model_transport", gid, name) })
		}
	}
}
