//go:build linux

package connectx_test

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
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

// limit only ends a hang.
func limit(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(limit(t, 2*time.Minute), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, out)
	}
	return string(out)
}

// converse runs a program as a server and, once that listens, as its client.
// It returns what both printed.
func converse(t *testing.T, listening func() bool, name string, server, client []string) string {
	t.Helper()
	program := testenv.Program(t, name)
	var output bytes.Buffer
	cmd := exec.CommandContext(limit(t, 2*time.Minute), program, server...)
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	for !listening() {
		select {
		case err := <-done:
			t.Fatalf("the server ended early: %v\n%s", err, &output)
		case <-time.After(20 * time.Millisecond):
		}
	}
	said := run(t, program, client...)
	if err := <-done; err != nil {
		t.Fatalf("the server: %v\n%s", err, &output)
	}
	return output.String() + said
}

// tcpListener is a socket in /proc/net/tcp that listens on port 18515, where
// the pingpong programs and perftest meet.
var tcpListener = regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, 18515))

func listensOnTCP() bool {
	v4, _ := os.ReadFile("/proc/net/tcp")
	v6, _ := os.ReadFile("/proc/net/tcp6")
	return tcpListener.Match(v4) || tcpListener.Match(v6)
}

func overTCP(t *testing.T, name string, args ...string) string {
	t.Helper()
	return converse(t, listensOnTCP, name, args, append(args, "127.0.0.1"))
}

func checkPingPong(t *testing.T, out string) {
	t.Helper()
	if strings.Count(out, "40 iters in") != 2 || strings.Contains(out, "invalid data") {
		t.Errorf("want both sides to finish with valid data:\n%s", out)
	}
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
			args := append(strings.Fields(command), "-d", a.device, "-g", a.gid(t), "-c", "-n", "40")
			checkPingPong(t, overTCP(t, args[0], args[1:]...))
		})
	}
}

func TestPerftest(t *testing.T) {
	a := model(t)
	result := regexp.MustCompile(`(?m)^ (4096|8) +50 `) // bytes and iterations
	for _, command := range []string{"ib_write_bw -s 4096", "ib_read_bw -s 4096", "ib_send_bw -s 4096", "ib_atomic_bw"} {
		t.Run(command, func(t *testing.T) {
			if a.NoAtomics && command == "ib_atomic_bw" {
				need.Atomics.Skip(t)
			}
			args := append(strings.Fields(command), "-d", a.device, "-n", "50", "-F")
			if gid := a.gid(t); gid != "-1" {
				args = append(args, "-x", gid)
			}
			if out := overTCP(t, args[0], args[1:]...); !result.MatchString(out) {
				t.Errorf("no result:\n%s", out)
			}
		})
	}
}

func TestRPing(t *testing.T) {
	if model(t).InfiniBand {
		need.RoCE.Skip(t, "rdma_cm on InfiniBand needs a subnet administrator")
	}
	rdma, address := testenv.Program(t, "rdma"), testenv.Addr(t).String()
	out := converse(t, func() bool { return strings.Contains(run(t, rdma, "resource", "show", "cm_id"), "LISTEN") },
		"rping", []string{"-s", "-V", "-C", "10", "-a", address}, []string{"-c", "-V", "-v", "-C", "10", "-a", address})
	if strings.Count(out, "ping data: rdma-ping-") != 10 || strings.Contains(out, "mismatch") {
		t.Errorf("want ten verified pings:\n%s", out)
	}
}

func TestTwoAdapters(t *testing.T) {
	a := model(t)
	second := os.Getenv(testenv.DeviceVar + "2")
	if second == "" {
		need.TwoDevices.Skip(t)
	}
	common := []string{"-g", a.gid(t), "-e", "-c", "-n", "40", "-d"}
	checkPingPong(t, converse(t, listensOnTCP, "ibv_rc_pingpong", append(common, a.device), append(common, second, "127.0.0.1")))
}

// TestRebind has the driver shut the adapter down and start it again.
func TestRebind(t *testing.T) {
	a := model(t)
	if !a.InfiniBand {
		need.InfiniBand.Skip(t, "a RoCE adapter would lose its addresses")
	}
	function, err := os.Readlink("/sys/class/infiniband/" + a.device + "/device")
	must(t, err)
	dmesg := testenv.Program(t, "dmesg")
	run(t, dmesg, "--clear")
	for _, action := range []string{"unbind", "bind"} {
		must(t, os.WriteFile("/sys/bus/pci/drivers/mlx5_core/"+action, []byte(filepath.Base(function)), 0))
	}
	if log := run(t, dmesg); strings.Contains(log, "failed, status") {
		t.Errorf("firmware refused a command:\n%s", log)
	}
	a.runCase(t, "model_transport", a.gid(t), "rc")
}
