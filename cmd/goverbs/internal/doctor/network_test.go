package doctor

import (
	"context"
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// build runs ip's commands and then adds a device, spare, on the interface wire.
// Interfaces that they put in group 7 go when the test ends.
func build(t *testing.T, commands string) {
	t.Helper()
	needProfile(t, "rxe")
	t.Cleanup(func() { shell(t, "rdma link delete spare; ip link delete group 7") })
	shell(t, "modprobe bonding max_bonds=0; modprobe 8021q; ip -batch - <<-END\n"+commands+"\nEND\nrdma link add spare type rxe netdev wire")
}

func wantFix(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Fatalf("the advice is %q, want %q", got, want)
	}
}

func TestBond(t *testing.T) {
	build(t, `link add bond group 7 type bond mode active-backup
		link set bond addrgenmode none
		link add other group 7 master bond type dummy
		link add wire group 7 master bond type dummy
		link set bond up`)
	// Soft-RoCE drops what arrives on a bond above its interface.
	fix := await(t, "wire", checkGID, statusProblem, "hears peers only there")
	wantFix(t, fix, "rdma link delete spare\nrdma link add spare type rxe netdev bond")
	shell(t, "rdma link add upper type rxe netdev bond")
	wantFix(t, await(t, "spare", checkGID, statusProblem, "use upper, which is Soft-RoCE on interface bond"), "")
	shell(t, "rdma link delete upper\n"+fix)
	fix = await(t, "spare", checkGID, statusProblem, "interface bond has no IP address")
	cure(t, "bond", strings.Replace(fix, "ADDRESS/PREFIX", "198.51.100.1/24", 1))
}

// An adapter, unlike Soft-RoCE, serves a bond of which its interface is a member.
func TestAdapterInABond(t *testing.T) {
	needProfile(t, "mlx5")
	device, addr := testenv.Device(t), testenv.Addr(t).String()
	shell(t, `ip address save dev eth0 scope global >/tmp/addresses; modprobe dummy numdummies=0; modprobe bonding max_bonds=0; ip -batch - <<-END
			link add bond type bond mode active-backup
			link set bond addrgenmode none
			address flush dev eth0
			link set eth0 down
			link set eth0 master bond
			link add other master bond type dummy
			link set bond up
		END`)
	defer func() {
		shell(t, "ip link delete bond; ip link delete other; ip link set eth0 up; ip address restore </tmp/addresses")
		until(t, addr, report.healthy)
	}()
	fix := await(t, "eth0", checkGID, statusProblem, "interface bond has no IP address")
	cure(t, "eth0", strings.Replace(fix, "ADDRESS/PREFIX", "198.51.100.1/24", 1))
	shell(t, "ip link set bond type bond active_slave other")
	wantFix(t, await(t, device, checkGID, statusProblem, "eth0 is a standby member of bond"), "goverbs doctor -d bond")
}

func TestInterfacesAboveThePort(t *testing.T) {
	build(t, `link add wire group 7 up mtu 9000 type dummy
		link add link wire name narrow mtu 1500 type vlan id 7
		address add 198.51.100.1/24 dev narrow`)
	shell(t, await(t, "spare", checkGID, statusProblem, "interface narrow is down"))
	await(t, "spare", checkMTU, statusWarning, "interface narrow, whose MTU is 1500")

	// Another address becomes the default, and -d still chooses this one.
	shell(t, "ip address flush dev narrow; ip address add fd00:7::1/64 dev narrow; ip address add 203.0.113.1/24 dev wire")
	fix := await(t, "spare", checkMTU, statusWarning, "from fd00:7::1")
	examine(t, "fd00:7::1").want(t, checkConnect, statusOK, "connected to fd00:7::1")
	cure(t, "spare", fix)

	shell(t, "ip link add link wire name mac up type macvlan; ip address add 198.51.100.9/24 dev mac; ip link set narrow down")
	eventuallyOpens(t, "198.51.100.9")
	wantFix(t, await(t, "mac", checkGID, statusProblem, "hears peers only there"), "rdma link delete spare\nrdma link add spare type rxe netdev mac")
}

func TestDeprecatedAddress(t *testing.T) {
	build(t, `link add wire group 7 up type dummy
		address add fe80::1/64 dev wire
		address add fd00:7::1/64 dev wire preferred_lft 0`)
	await(t, "spare", checkGID, statusOK, "fd00:7::1")
	await(t, "fe80::1%wire", checkGID, statusOK, "fe80::1")
}

func eventuallyOpens(t *testing.T, name string) {
	t.Helper()
	for ctx := rdmatest.Context(t); ; time.Sleep(10 * time.Millisecond) {
		dev, err := uverbs.Open(name)
		if err == nil {
			rdmatest.Check(t, dev.Close())
			return
		}
		if ctx.Err() != nil {
			t.Fatal(err)
		}
	}
}

// Whether the management QP survives depends on the kernel's patch level, so
// doctor is held to what a dial does.
func TestLinkDownAndUp(t *testing.T) {
	device, netdev := spareDevice(t)
	shell(t, "ip link set "+netdev+" down; ip link set "+netdev+" up")
	r := until(t, device, func(r report) bool { return r.find(checkLoopback, statusOK, "") >= 0 })
	patience := time.Second
	if r.healthy() {
		patience = time.Minute
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	// Even a refusal takes the management QP.
	_, err := cm.Dial(ctx, "198.51.100.1:7471", nil, cm.Options{})
	if _, answered := errors.AsType[*cm.RejectError](err); answered != r.healthy() {
		t.Fatalf("a dial gave %v, and doctor\n%s", err, r)
	}
	if r.healthy() {
		return
	}
	cure(t, device, r.want(t, checkConnect, statusProblem, "(GSI) is in the error state"))
}

func TestRenamed(t *testing.T) {
	device, netdev := spareDevice(t)
	shell(t, "ip link set "+netdev+" down; ip link set "+netdev+" name renamed; rdma dev set "+device+" name other")
	defer shell(t, "ip link set renamed down; ip link set renamed name "+netdev+"; rdma dev set other name "+device)
	cure(t, "renamed", await(t, "other", checkPort, statusProblem, "interface renamed is down"))
}

// The adapter plays one of another make.
func TestNoProvider(t *testing.T) {
	needProfile(t, "mlx5")
	defer driver.Register(abi.RDMA_DRIVER_MLX5, driver.Lookup(abi.RDMA_DRIVER_MLX5))
	driver.Register(abi.RDMA_DRIVER_MLX5, nil)
	shell(t, `modprobe dummy numdummies=0; ip link add decoy up type dummy; ip address add 203.0.113.1/24 dev decoy
		ip route add default via 203.0.113.254`)
	defer shell(t, "ip link delete decoy")
	fix := examine(t, testenv.Addr(t).String()).want(t, checkProvider, statusProblem, "no provider for mlx5")
	wantFix(t, fix, "modprobe rdma_rxe\nrdma link add rxe0 type rxe netdev eth0")
	shell(t, "modprobe -q crc32_generic || true\n"+fix)
	defer shell(t, "rdma link delete rxe0")
	wantFix(t, examine(t, testenv.Device(t)).want(t, checkProvider, statusProblem, "use rxe0"), "")
}

// TestOldSoftRoCE is for Linux 5.10. On a newer one, the other tests open the device.
func TestOldSoftRoCE(t *testing.T) {
	needProfile(t, "rxe")
	if testenv.KernelAtLeast(5, 16) {
		need.Linux510.Skip(t)
	}
	const words = "needs that of Linux 5.14 or later"
	for _, name := range []string{"", testenv.Device(t), testenv.Addr(t).String()} {
		if _, err := uverbs.Open(name); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), words) {
			t.Errorf("Open(%q): %v", name, err)
		}
		examine(t, name).want(t, checkProvider, statusProblem, words)
	}
}

func TestIWARP(t *testing.T) {
	needProfile(t, "siw")
	device, addr := testenv.Device(t), testenv.Addr(t)
	r := examine(t, addr.String())
	r.want(t, checkLoopback, statusOK, "wrote and read")
	wantFix(t, r.want(t, checkMapper, statusWarning, "not running"), "systemctl start iwpmd")

	// With -s it stays in the foreground.
	mapper := exec.CommandContext(rdmatest.Context(t), testenv.Program(t, "iwpmd"), "-s")
	rdmatest.Check(t, mapper.Start())
	t.Cleanup(func() { _ = mapper.Wait() }) // The test's end has killed it.
	until(t, device, report.healthy)

	shell(t, "ip link add spare up type dummy; rdma link add siw9 type siw netdev spare")
	defer shell(t, "ip link delete spare")
	wantFix(t, await(t, "siw9", checkAddress, statusProblem, "no IP address"), "ip address add ADDRESS/PREFIX dev spare")
}
