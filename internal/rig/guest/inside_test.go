//go:build linux

package guest_test

import (
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// The tests in this file run inside each guest of the matrix.

func TestDeviceIsReady(t *testing.T) {
	testenv.Guest(t)
	info := programOutput(t, "ibv_devinfo", "-v", "-d", testenv.Device(t))
	want := []string{"PORT_ACTIVE"}
	if addr := os.Getenv(testenv.AddrVar); addr != "" && !strings.Contains(info, "InfiniBand\n") {
		want = append(want, "::ffff:"+addr+", RoCE v2", "fd00:4791::1, RoCE v2")
	}
	wantContains(t, info, want...)
}

// Each foreign guest is there for a trait, which a change of Debian's kernels
// could take away.
func TestMachine(t *testing.T) {
	testenv.Guest(t)
	type traits struct {
		machine  string
		pageSize int
	}
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		t.Fatal(err)
	}
	got, want := traits{unix.ByteSliceToString(name.Machine[:]), os.Getpagesize()}, map[string]traits{
		"amd64": {"x86_64", 4 << 10}, "386": {"x86_64", 4 << 10},
		"arm64": {"aarch64", 4 << 10}, "arm": {"aarch64", 4 << 10},
		"ppc64le": {"ppc64le", 64 << 10}, "s390x": {"s390x", 4 << 10},
	}[runtime.GOARCH]
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestMemlockIsUnlimited(t *testing.T) {
	testenv.Guest(t)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Cur != unix.RLIM_INFINITY {
		t.Errorf("got %+v, %v", limit, err)
	}
}

func TestModulesLoad(t *testing.T) {
	testenv.Guest(t)
	programOutput(t, "modprobe", "sch_netem")
	if _, err := os.Stat("/sys/module/sch_netem"); err != nil {
		t.Error(err)
	}
}

func TestOnlyLocalNetwork(t *testing.T) {
	testenv.Guest(t)
	if lo, err := net.InterfaceByName("lo"); err != nil || lo.Flags&net.FlagUp == 0 {
		t.Errorf("loopback: got %+v, %v", lo, err)
	}
	if routes := programOutput(t, "ip", "route", "show", "table", "all"); strings.Contains(routes, "default") {
		t.Errorf("there is a route out:\n%s", routes)
	}
}

func programOutput(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), testenv.Program(t, name), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
	return string(out)
}

func wantContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
