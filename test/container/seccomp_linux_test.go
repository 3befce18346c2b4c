package container

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/netif"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// forbidNetlink returns a filter that makes socket(AF_NETLINK, ...) fail.
func forbidNetlink(errno syscall.Errno) []unix.SockFilter {
	const (
		load, jumpIfEqual, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		// Offsets in struct seccomp_data.
		callNumber, firstArgument = 0, 16
	)
	lowHalf := uint32(binary.NativeEndian.Uint16([]byte{0, 4}) & 0xff) // 4 if big-endian
	return []unix.SockFilter{
		{Code: load, K: callNumber},
		{Code: jumpIfEqual, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArgument + lowHalf},
		{Code: jumpIfEqual, K: unix.AF_NETLINK, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
}

// installFilter confines the calling thread.
func installFilter(filter []unix.SockFilter) error {
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	// Sound: converted in the call, so the program stays alive and in place.
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return os.NewSyscallError("prctl", errno)
	}
	return nil
}

// filtered returns what f gives on a thread whose netlink sockets fail with errno.
func filtered[T any](errno syscall.Errno, f func() (T, error)) (result T, err error) {
	err = onSpareThread(func() (err error) {
		if err := installFilter(forbidNetlink(errno)); err != nil {
			return err
		}
		result, err = f()
		return err
	})
	return result, err
}

// asService is a container that sees what a systemd service with
// RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 does.
func asService(t *testing.T) container {
	c := withAllNodes(t)
	c.mounts, c.filter = []string{"/sys", "/proc"}, forbidNetlink(syscall.EAFNOSUPPORT)
	return c
}

func TestSysfsAgreesWithNetlink(t *testing.T) {
	testenv.Guest(t)
	addSpare(t) // Its name does not give its driver away.
	want := rdmatest.Must(uverbs.Devices())(t)
	for i := range want {
		want[i].Index = uverbs.UnknownIndex
	}
	for _, errno := range []syscall.Errno{syscall.EAFNOSUPPORT, syscall.EACCES, syscall.EPERM, syscall.EPROTONOSUPPORT} {
		if diff := cmp.Diff(want, rdmatest.Must(filtered(errno, uverbs.Devices))(t), cmpopts.EquateComparable(uverbs.DeviceInfo{})); diff != "" {
			t.Errorf("%v: %s", errno, diff)
		}
	}
	// A shortage is no reason to make do with less.
	refused(t, errorOf(filtered(syscall.ENOMEM, uverbs.Devices)), syscall.ENOMEM)
}

func TestInterfacesWithoutNetlink(t *testing.T) {
	testenv.Guest(t)
	addSpare(t)
	shell(t, `ip link add link spare name rest mtu 1400 type macvlan
		{ echo address add 198.51.100.1/24 dev rest label rest:1
		echo address add 198.51.100.2 peer 198.51.100.3 dev spare
		echo address add fd00:7::1/64 dev spare nodad preferred_lft 0
		echo address add fe80::1/64 dev spare; echo address add fe80::1/64 dev rest
		for n in $(seq 100 120); do echo address add 198.51.100.$n/32 dev spare; done; } | ip -batch -`)
	want, got := rdmatest.Must(net.Interfaces())(t), rdmatest.Must(filtered(syscall.EAFNOSUPPORT, netif.All))(t)
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(func(a, b net.Interface) bool { return a.Index < b.Index })); diff != "" {
		t.Error(diff)
	}
	spare, rest := indexOf(t, "spare"), indexOf(t, "rest")
	if mtu := rdmatest.Must(filtered(syscall.EAFNOSUPPORT, func() (int, error) { return netif.MTU(rest) }))(t); mtu != 1400 {
		t.Errorf("the MTU is %d, want 1400", mtu)
	}
	for address, holders := range map[string][]int{
		"198.51.100.1": {rest}, "198.51.100.2": {spare}, "198.51.100.3": nil, "198.51.100.120": {spare},
		"fd00:7::1": {spare}, "fe80::1": {spare, rest},
	} {
		ip := netip.MustParseAddr(address)
		var want []netif.Address
		for _, index := range holders {
			want = append(want, netif.Address{IP: ip, Interface: index, Deprecated: address == "fd00:7::1"})
		}
		find := func() ([]netif.Address, error) { return netif.Find(ip) }
		for _, got := range [][]netif.Address{rdmatest.Must(find())(t), rdmatest.Must(filtered(syscall.EACCES, find))(t)} {
			if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Addr{}),
				cmpopts.SortSlices(func(a, b netif.Address) bool { return a.Interface < b.Interface })); diff != "" {
				t.Errorf("%s: %s", address, diff)
			}
		}
	}
}

func TestWithoutNetlink(t *testing.T) {
	if !inside() {
		asService(t).rerun(t)
		return
	}
	refused(t, errorOf(net.Interfaces()), syscall.EAFNOSUPPORT)
	for _, name := range []string{"", testenv.Device(t), testenv.Addr(t).String()} {
		dev := rdmatest.Must(uverbs.Open(name))(t)
		a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{})
		write(t, a, b)
		if got := rdmatest.Must(a.QP.Endpoint())(t).GID.Addr(); got != testenv.Addr(t) {
			t.Errorf("Open(%q) connected from %v", name, got)
		}
		rdmatest.Check(t, dev.Close())
	}
	connect(t, testenv.Addr(t))
}

func TestWithoutNetlinkOrItsStandIns(t *testing.T) {
	c := asService(t)
	c.mounts = nil
	c.simulates(t, "address family not supported", "allow AF_NETLINK", "or else mount /sys")
	c.mounts = []string{"/sys"}
	c.simulates(t, "allow AF_NETLINK, or mount /proc")
}

func TestToolWithoutNetlink(t *testing.T) {
	c, info, addr := asService(t), rdmatest.Open(t).Info(), testenv.Addr(t).String()
	c.run(t, "goverbs", "devices", "-d", addr).succeeds(t, info.Name+" "+info.Driver.String(), info.NodeGUID.String(), info.Name+"/1 ACTIVE LINK_UP", addr)
	c.run(t, "goverbs", "doctor", "--timeout=1m").succeeds(t,
		"warning - netlink", "address family not supported", "connected to "+addr, "RDMA works on "+info.Name+"/1")
	c.run(t, "goverbs", "res", "qp").fails(t, "allow AF_NETLINK")
}

// Whether the management QP survives its interface going down depends on the
// kernel's patch level. Doctor must find out what only netlink could tell it.
func TestManagementQPWithoutNetlink(t *testing.T) {
	needSoftRoCE(t)
	spare := addSpare(t)
	shell(t, "ip link set spare down; ip link set spare up")
	conn := rdmatest.Must(netlink.Dial())(t)
	defer conn.Close()
	want := "RDMA works on spare/1"
	for qp, err := range conn.QPs(rdmatest.Context(t), spare.Index) {
		rdmatest.Check(t, err)
		if qp.Type == netlink.QPGSI && qp.State == netlink.QPError {
			want = "rdma link add spare type rxe netdev spare"
		}
	}
	c := asService(t)
	// A slow machine may miss the time-out of an earlier check.
	eventually(t, want, func() bool {
		return strings.Contains(c.run(t, "goverbs", "doctor", "-d", "spare", "--timeout=2s").output, want)
	})
}
