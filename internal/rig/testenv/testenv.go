// Package testenv tells a test what it may use: a device, a disposable machine,
// other programs. What is missing skips the test with a reason, except in a
// guest, which was made to have it.
package testenv

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

// The environment variables that describe a test's surroundings.
const (
	GuestVar  = "GOVERBS_TEST_GUEST"  // in a guest, its device profiles, joined by commas
	DeviceVar = "GOVERBS_TEST_DEVICE" // the RDMA device to test
	AddrVar   = "GOVERBS_TEST_ADDR"   // that device's IP address
	PeerVar   = "GOVERBS_TEST_PEER"   // in one of two joined guests, the other's address
	BinVar    = "GOVERBS_TEST_BIN"    // a directory of programs that are already built
	BootVar   = "GOVERBS_TEST_BOOT"   // if set, tests may boot guests

	RDMACoreVar = "GOVERBS_TEST_RDMA_CORE" // the prefix of an rdma-core that is newer than Debian's
)

// NoDevice is the profile of a guest that has the RDMA core but no device.
const NoDevice = "none"

func inGuest() bool { return os.Getenv(GuestVar) != "" }

// missing fails the test in a guest, and skips it elsewhere.
func missing(t testing.TB, n need.Need, detail string) {
	t.Helper()
	if inGuest() {
		t.Fatalf("needs %s: %s", n, detail)
	}
	n.Skip(t, detail)
}

// Device returns the name of the RDMA device to test.
func Device(t testing.TB) string {
	t.Helper()
	name := os.Getenv(DeviceVar)
	if name == "" {
		if os.Getenv(GuestVar) == NoDevice {
			need.Device.Skip(t, "this guest is meant to have none")
		}
		missing(t, need.Device, "name one in "+DeviceVar+", or run make test")
	}
	return name
}

// Addr returns the IP address of [Device], and skips the test if it has none.
func Addr(t testing.TB) netip.Addr {
	t.Helper()
	device, text := Device(t), os.Getenv(AddrVar)
	if text == "" {
		missing(t, need.Device, "give an IP address of "+device+" in "+AddrVar)
	}
	addr, err := netip.ParseAddr(text)
	if err != nil {
		t.Fatalf("%s: %v", AddrVar, err)
	}
	return addr
}

// Guest skips the test unless it runs in a disposable guest, where it may alter
// the system. It returns the guest's device profile.
func Guest(t testing.TB) string {
	t.Helper()
	if !inGuest() {
		need.Guest.Skip(t, "run make test")
	}
	return os.Getenv(GuestVar)
}

// Host skips the test unless it may boot guests, which takes QEMU and downloads
// kernels.
func Host(t testing.TB) {
	t.Helper()
	if inGuest() {
		need.Host.Skip(t, "it boots guests")
	}
	if os.Getenv(BootVar) == "" {
		need.Boot.Skip(t, "set "+BootVar+"=1, or run make test")
	}
}

// Program returns the path of an installed program, such as ibv_rc_pingpong.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		missing(t, need.Program, err.Error())
	}
	return path
}

// Built returns the path of one of this module's programs, named after its
// directory in cmd or examples, or after its C file in internal/rig/peers.
func Built(t testing.TB, name string) string {
	t.Helper()
	dir := os.Getenv(BinVar)
	switch _, err := os.Stat(filepath.Join(dir, name)); {
	case dir != "" && err == nil:
		return filepath.Join(dir, name)
	case inGuest() && runtime.GOARCH != "amd64":
		need.Architecture.Skip(t, name+" was not built for "+runtime.GOARCH)
	case dir != "":
		t.Fatalf("%s was not built beforehand: %v", name, err)
	case inGuest():
		t.Fatalf("%s cannot be built in a guest, and %s is unset", name, BinVar)
	}
	all, err := programs.List(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	i := slices.IndexFunc(all, func(p programs.Program) bool { return p.Name == name })
	if i < 0 {
		t.Fatalf("no program named %s in cmd, examples or internal/rig/peers", name)
	}
	if all[i].IsC() {
		probe := exec.CommandContext(t.Context(), Program(t, "gcc"),
			"-E", "-include", "infiniband/mlx5dv.h", "-include", "rdma/rdma_cma.h", "-xc", os.DevNull)
		if probe.Run() != nil {
			need.Program.Skip(t, name+" is built with the headers of libibverbs and librdmacm")
		}
	}
	path, err := all[i].Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// KernelAtLeast reports whether this is Linux, of the given version or later.
func KernelAtLeast(major, minor int) bool {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	return err == nil && releaseAtLeast(string(release), major, minor)
}

func releaseAtLeast(release string, major, minor int) bool {
	var have [2]int
	_, err := fmt.Sscanf(release, "%d.%d", &have[0], &have[1])
	return err == nil && slices.Compare(have[:], []int{major, minor}) >= 0
}
