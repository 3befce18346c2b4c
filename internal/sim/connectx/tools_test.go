//go:build linux

package connectx_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/outside"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx"
)

// adapter is the model, as a test in a guest sees it.
type adapter struct {
	connectx.Profile
	device string
}

func model(t *testing.T) adapter {
	t.Helper()
	name, _, _ := strings.Cut(testenv.Guest(t), ",")
	for _, p := range connectx.Profiles {
		if p.Name == name {
			return adapter{p, testenv.Device(t)}
		}
	}
	need.ConnectX.Skip(t)
	return adapter{}
}

func (a adapter) attribute(path string) string {
	b, _ := os.ReadFile("/sys/class/infiniband/" + a.device + "/" + path) // an empty GID entry cannot be read
	return strings.TrimSpace(string(b))
}

// gid returns the index of the GID to use: on RoCE, the v2 one of the IPv4
// address; on InfiniBand none, which is -1, unless the port needs one.
func (a adapter) gid(t *testing.T) string {
	t.Helper()
	switch {
	case a.NeedsGRH:
		return "0"
	case a.InfiniBand:
		return "-1"
	}
	return a.findGID(t, "RoCE v2", netip.Addr.Is4In6)
}

func (a adapter) findGID(t *testing.T, kind string, match func(netip.Addr) bool) string {
	t.Helper()
	for i := range 16 {
		index := strconv.Itoa(i)
		gid, err := netip.ParseAddr(a.attribute("ports/1/gids/" + index))
		if err == nil && match(gid) && a.attribute("ports/1/gid_attrs/types/"+index) == kind {
			return index
		}
	}
	t.Fatalf("%s has no such %s GID", a.device, kind)
	return ""
}

func TestPingPong(t *testing.T) {
	a := model(t)
	for _, command := range []string{
		"ibv_rc_pingpong",
		"ibv_rc_pingpong -e",
		"ibv_rc_pingpong -e -s 16",
		"ibv_rc_pingpong -e -s 1000000",
		"ibv_rc_pingpong -e -N",
		"ibv_rc_pingpong -t",
		"ibv_uc_pingpong -e",
		"ibv_ud_pingpong -e -s 512",
		"ibv_srq_pingpong -e -q 2",
	} {
		t.Run(command, func(t *testing.T) {
			outside.PingPong(t, command+" -g "+a.gid(t), a.device, a.device)
		})
	}
}

func TestXRC(t *testing.T) {
	a := model(t)
	args := []string{"-d", a.device, "-g", a.gid(t), "-e", "-n", "40"}
	out := outside.Converse(t, outside.ListensOnTCP, "ibv_xsrq_pingpong", args, append(args, "127.0.0.1"))
	if strings.Count(out, "success") != 2 {
		t.Errorf("want both sides to succeed:\n%s", out)
	}
}

func TestPerftest(t *testing.T) {
	a := model(t)
	for _, command := range []string{
		"ib_write_bw -s 4096", "ib_read_bw -s 4096", "ib_send_bw -s 4096", "ib_atomic_bw",
		"ib_send_bw -s 4096 -c XRC", "ib_read_bw -s 4096 -c XRC",
		"ib_send_bw -s 4096 -c DC", "ib_write_bw -s 4096 -c DC", "ib_atomic_bw -c DC",
	} {
		t.Run(command, func(t *testing.T) {
			if a.NoAtomics && strings.HasPrefix(command, "ib_atomic_bw") {
				need.Atomics.Skip(t)
			}
			if gid := a.gid(t); gid != "-1" {
				command += " -x " + gid
			}
			outside.Perftest(t, command, a.device)
		})
	}
}

func TestRPing(t *testing.T) {
	model(t)
	outside.RPing(t, testenv.Addr(t).String())
}

// TestIPoIB gives the second port's interface a network namespace, so that reaching it
// takes ARP over the broadcast group, and a path between two ports.
func TestIPoIB(t *testing.T) {
	if !model(t).SecondPort {
		need.TwoPorts.Skip(t)
	}
	const there = "192.0.2.200"
	shell := func(script string) { outside.Run(t, "sh", "-ec", script) }
	shell("ip netns add far; ip link set ib1 netns far; ip -n far link set ib1 up; ip -n far address add " + there + "/24 dev ib1")
	defer shell("ip -n far link set ib1 netns 1; ip netns delete far")
	shell("until ip -n far link show ib1 | grep -q 'state UP'; do sleep 0.02; done")

	rping := "rping -V -C 10 -a " + there
	out := outside.Converse(t, outside.ListensOnCM, "env", strings.Fields("ip netns exec far "+rping+" -s"), strings.Fields(rping+" -c -v"))
	if strings.Count(out, "ping data: rdma-ping-") != 10 || strings.Contains(out, "mismatch") {
		t.Errorf("want ten verified pings:\n%s", out)
	}
}

func TestPaging(t *testing.T) {
	a := model(t)
	for _, flags := range []string{"-o", "-o -O"} { // explicit, and implicit
		outside.PingPong(t, "ibv_rc_pingpong -e "+flags+" -g "+a.gid(t), a.device, a.device)
	}
}

func TestTwoAdapters(t *testing.T) {
	a := model(t)
	second := os.Getenv(testenv.DeviceVar + "2")
	if second == "" {
		need.TwoDevices.Skip(t)
	}
	outside.PingPong(t, "ibv_rc_pingpong -e -g "+a.gid(t), a.device, second)
}

// TestRebind has the driver shut the adapter down and start it again.
func TestRebind(t *testing.T) {
	a := model(t)
	if !a.InfiniBand {
		need.InfiniBand.Skip(t, "a RoCE adapter would lose its GIDs")
	}
	function, err := os.Readlink("/sys/class/infiniband/" + a.device + "/device")
	must(t, err)
	dmesg := testenv.Program(t, "dmesg")
	outside.Run(t, dmesg, "--clear")
	for _, action := range []string{"unbind", "bind"} {
		must(t, os.WriteFile("/sys/bus/pci/drivers/mlx5_core/"+action, []byte(filepath.Base(function)), 0))
	}
	if log := outside.Run(t, dmesg); strings.Contains(log, "failed, status") {
		t.Errorf("firmware refused a command:\n%s", log)
	}
	a.runCase(t, "model_transport", a.gid(t), "rc")
}
