//go:build linux

package connectx_test

import (
	"errors"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// runCase runs a case of one of the programs internal/rig/peers/model_*.c.
func (a adapter) runCase(t *testing.T, program, gid, name string) string {
	t.Helper()
	const skipped = 77
	out, err := exec.CommandContext(t.Context(), testenv.Built(t, program), a.device, gid, name).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == skipped {
		_, wanted, _ := strings.Cut(strings.TrimSpace(string(out)), "needs ")
		need.Need(wanted).Skip(t)
	}
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, name, err, out)
	}
	return string(out)
}

func TestLibmlx5(t *testing.T) {
	a := model(t)
	gid := a.gid(t)
	for _, program := range []string{"model_transport", "model_errors", "model_memory", "model_completions"} {
		names := strings.Fields(run(t, testenv.Built(t, program)))
		if len(names) == 0 {
			t.Errorf("%s has no cases", program)
		}
		for _, name := range names {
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
