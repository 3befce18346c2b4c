package doctor

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

// A name that is no device's keeps this off whatever adapters the host has.
func TestRefusals(t *testing.T) {
	if exit, stdout, stderr := run(t, "-d", "absent", "rxe0"); exit != cli.ExitUsage || stdout != "" || !strings.Contains(stderr, "with -d") {
		t.Errorf("an argument: status %d\n%s%s", exit, stdout, stderr)
	}
	if exit, stdout, stderr := run(t, "-d", "absent"); exit != cli.ExitFailure || stderr == "" {
		t.Errorf("an unknown device: status %d\n%s%s", exit, stdout, stderr)
	}
}

func TestMachineWithoutDevices(t *testing.T) {
	if devices, _ := uverbs.Devices(); len(devices) > 0 {
		need.NoDevice.Skip(t)
	}
	r := examine(t, "")
	if last := r.findings[len(r.findings)-1]; r.exit != cli.ExitFailure || last.Status != statusProblem || last.subject != machine {
		t.Errorf("status %d and\n%s", r.exit, r)
	}
}

// TestFromNothing follows the advice from a kernel without RDMA to a working device.
func TestFromNothing(t *testing.T) {
	needProfile(t, testenv.NoDevice)
	// Otherwise the kernel loads the modules as soon as it is asked about RDMA.
	const loader = "/proc/sys/kernel/modprobe"
	program := rdmatest.Must(os.ReadFile(loader))(t)
	rdmatest.Check(t, os.WriteFile(loader, []byte("\n"), 0))
	t.Cleanup(func() { rdmatest.Check(t, os.WriteFile(loader, program, 0)) })
	shell(t, "modprobe -r rdma_ucm rdma_rxe ib_uverbs ib_core; test ! -e /sys/module/ib_core")
	t.Cleanup(func() { shell(t, "modprobe -r rdma_ucm rdma_rxe; modprobe ib_uverbs") })
	fix := examine(t, "").want(t, checkModules, statusProblem, "no RDMA subsystem")
	shell(t, fix)

	// Soft-RoCE can be made only under the VLAN, and hears it only on the bond.
	shell(t, `modprobe -q crc32_generic || true; modprobe dummy numdummies=0; modprobe bonding max_bonds=0; modprobe 8021q; ip -batch - <<-END
			link add decoy up type dummy
			address add 203.0.113.1/24 dev decoy
			link add wire up type bond
			link add member master wire type dummy
			link add link wire name wire.7 up type vlan id 7
			address add 198.51.100.1/24 dev wire.7
			route add default via 198.51.100.254
		END`)
	t.Cleanup(func() {
		shell(t, "rdma link delete rxe0; ip link delete wire; ip link delete member; ip link delete decoy")
	})
	fix = examine(t, "").want(t, checkDevices, statusProblem, "no RDMA device")
	if !strings.HasSuffix(fix, "netdev wire") {
		t.Errorf("the advice is %q", fix)
	}
	shell(t, fix)
	until(t, "", func(r report) bool { return r.exit == cli.ExitOK })
	cure(t, "", examine(t, "").want(t, checkCM, statusWarning, "rdma_cm"))
}

func TestHealthy(t *testing.T) {
	testenv.Guest(t)
	info := rdmatest.Open(t).Info()
	r := examine(t, info.Name)
	want := []string{" modules", " rdma_cm", info.Name + " node", info.Name + " provider", info.Name + " memlock"}
	for _, c := range []string{"port", "gid", "mtu", "loopback"} {
		want = append(want, info.Name+"/1 "+c)
	}
	if testenv.Guest(t) != "mlx5-ib" {
		want = append(want, info.Name+"/1 connect")
	}
	var got []string
	for _, f := range r.findings {
		if f.Port <= 1 && f.Status == statusOK {
			got = append(got, fmt.Sprint(f.subject, " ", f.Check))
		}
	}
	if diff := cmp.Diff(want, got); diff != "" || r.exit != cli.ExitOK {
		t.Errorf("status %d\n%s%s", r.exit, diff, r)
	}
	if _, stdout, _ := run(t, "--timeout=1m", "-d", info.Name); !strings.Contains(stdout, "\n\nRDMA works on "+info.Name+"/1") {
		t.Errorf("no conclusion in\n%s", stdout)
	}
}

func TestNodes(t *testing.T) {
	needProfile(t, "rxe")
	info := rdmatest.Open(t).Info()
	const cm = "/dev/infiniband/rdma_cm"
	for name, c := range map[string]struct {
		damage string
		check  check
		status status
		words  string
	}{
		"missing":           {"rm " + info.Node, checkNode, statusProblem, "no such file"},
		"no directory":      {"rm -r /dev/infiniband", checkNode, statusProblem, "no such file"},
		"another device":    {"rm " + info.Node + "; cp -a /dev/null " + info.Node, checkNode, statusProblem, "not the character device"},
		"private":           {"chmod 600 " + info.Node, checkNode, statusProblem, "permission denied"},
		"private directory": {"chmod 700 /dev/infiniband", checkNode, statusProblem, "permission denied"},
		"rdma_cm missing":   {"rm " + cm, checkCM, statusWarning, "no such file"},
		"rdma_cm private":   {"chmod 600 " + cm, checkCM, statusWarning, "permission denied"},
	} {
		t.Run(name, func(t *testing.T) {
			// The damage is done to a copy.
			shell(t, "mv /dev/infiniband /dev/infiniband.kept; cp -a /dev/infiniband.kept /dev/infiniband; "+c.damage)
			t.Cleanup(func() { shell(t, "rm -rf /dev/infiniband; mv /dev/infiniband.kept /dev/infiniband") })
			fix := examineAfter(t, asNobody, info.Name).want(t, c.check, c.status, c.words)
			examineAfter(t, fix+"\n"+asNobody, info.Name).want(t, c.check, statusOK, "opens")
		})
	}
}

func TestLockedMemory(t *testing.T) {
	needProfile(t, "rxe", "mlx5")
	device := testenv.Device(t)
	limit := func(kib int) string { return fmt.Sprintf("ulimit -l %d\n", kib) }
	examineAfter(t, limit(0)+asNobody, device).want(t, checkMemlock, statusProblem, "only 0 KiB")
	examineAfter(t, limit(1024)+asNobody, device).want(t, checkMemlock, statusWarning, "only 1024 KiB")
	examineAfter(t, limit(64), device).want(t, checkMemlock, statusOK, "exempt")
	fix := examineAfter(t, limit(64)+asNobody, device).want(t, checkMemlock, statusProblem, "only 64 KiB")
	examineAfter(t, limit(64)+fix+"\n"+asNobody, device).wantHealthy(t)
}

// spareDevice adds a Soft-RoCE device for a test to break. Its interface has a name that
// a fix must quote, and one address, which is IPv4.
func spareDevice(t *testing.T) (device, netdev string) {
	t.Helper()
	needProfile(t, "rxe")
	device, netdev = "spare", `"a;b'\$c"`
	shell(t, strings.ReplaceAll(`ip link add @ type dummy; ip link set @ addrgenmode none; ip link set @ up
		ip address add 198.51.100.1/24 dev @; rdma link add spare type rxe netdev @`, "@", netdev))
	t.Cleanup(func() { shell(t, "rdma link delete spare; ip link delete "+netdev) })
	until(t, device, report.healthy)
	return device, netdev
}

func TestInterface(t *testing.T) {
	device, netdev := spareDevice(t)
	address := strings.NewReplacer("ADDRESS/PREFIX", "198.51.100.1/24")
	for _, c := range []struct {
		damage string
		check  check
		status status
		words  string
	}{
		{"ip link set @ down", checkPort, statusProblem, "is down"},
		{"ip link set @ mtu 1000", checkMTU, statusWarning, "only 512"},
		{"ip link set @ mtu 300", checkMTU, statusProblem, "do not fit"},
		{"ip address flush dev @", checkGID, statusProblem, "no IP address"},
		{"ip address flush dev @; ip address add fe80::1/64 dev @ nodad", checkGID, statusWarning, "link-local"},
	} {
		shell(t, strings.ReplaceAll(c.damage, "@", netdev))
		cure(t, device, address.Replace(await(t, device, c.check, c.status, c.words)))
	}
}

func TestOneWorkingPortIsEnough(t *testing.T) {
	device, netdev := spareDevice(t)
	shell(t, "ip link set "+netdev+" down")
	await(t, device, checkPort, statusProblem, "is down")
	exit, stdout, _ := run(t, "--timeout=1m")
	want := regexp.MustCompile(`(?s)problem +spare/1 +port .*\n +fix: ip link set dev 'a;b'\\''\$c' up\n( +fix: .*\n)*\nRDMA works on rxe0/1\.\n$`)
	if exit != cli.ExitOK || !want.MatchString(stdout) {
		t.Errorf("status %d and\n%s", exit, stdout)
	}
}

func TestOtherNamespace(t *testing.T) {
	needProfile(t, "rxe", "mlx5")
	device := testenv.Device(t)
	fix := examineAfter(t, "unshare --net", device).want(t, checkGID, statusProblem, "another network namespace")
	examineAfter(t, "unshare --net "+strings.TrimSuffix(fix, "COMMAND"), device).wantHealthy(t)
}

func TestExclusiveNamespace(t *testing.T) {
	needProfile(t, "mlx5-ib")
	// The mode cannot change until the kernel has disposed of all other namespaces.
	const setMode = `timeout 60 sh -c 'until rdma system set netns %s; do sleep 0.1; done'`
	shell(t, fmt.Sprintf(setMode, "exclusive")+"; ip netns add pod")
	defer func() {
		shell(t, "ip netns delete pod; "+fmt.Sprintf(setMode, "shared"))
		until(t, "", report.healthy)
	}()
	fix := examineAfter(t, "ip netns exec pod", "").want(t, checkDevices, statusProblem, "exclusive")
	shell(t, strings.NewReplacer("DEVICE", testenv.Device(t), "NAMESPACE", "pod").Replace(fix))
	examineAfter(t, "ip netns exec pod", "").wantHealthy(t)
}

func TestCablePulled(t *testing.T) {
	m, device := model(t)
	rdmatest.Check(t, m.SetLink(1, false))
	defer func() {
		rdmatest.Check(t, m.SetLink(1, true))
		until(t, device, report.healthy)
	}()
	if fix := await(t, device, checkPort, statusProblem, "check the cable"); strings.HasPrefix(fix, "rdma ") {
		shell(t, fix+" | grep DOWN")
	} else if fix != "ethtool eth0" {
		t.Errorf("the advice is %q", fix)
	}
}

// The model's InfiniBand ports are down or active, never in between.
func TestNoSubnetManager(t *testing.T) {
	port := uverbs.Port{LinkLayer: uverbs.InfiniBand, State: uverbs.PortInit, PhysicalState: uverbs.LinkUp}
	if v := portState(subject{"mlx5_0", 1}, port, nil); v.Status != statusProblem || !strings.HasPrefix(v.Fix[0], "opensm") {
		t.Errorf("got %+v", v)
	}
}

// The model always has RoCE.
func TestRoCEOff(t *testing.T) {
	port := uverbs.Port{LinkLayer: uverbs.Ethernet, State: uverbs.PortActive}
	if v := portState(subject{"mlx5_0", 1}, port, nil); v.Status != statusProblem || !strings.Contains(v.Fix[0], "enable_roce") {
		t.Errorf("got %+v", v)
	}
}

func TestFaultyAdapter(t *testing.T) {
	m, device := model(t)
	t.Cleanup(func() { rdmatest.Check(t, m.SetMischief(remote.Mischief{})) })
	for words, mischief := range map[string]remote.Mischief{
		"send: the data arrived damaged":  {Corrupt: 1},
		"write: the data arrived damaged": {Spare: 1, Corrupt: 1},
		"retries exceeded":                {Drop: 1000},
	} {
		rdmatest.Check(t, m.SetMischief(mischief))
		examine(t, device).want(t, checkLoopback, statusProblem, words)
	}
	rdmatest.Check(t, m.SetMischief(remote.Mischief{Drop: 1000}))
	exit, stdout, stderr := run(t, "--json", "--timeout=1ms")
	parse(t, exit, stdout, stderr).want(t, checkLoopback, statusProblem, "no completion within 1ms")
}

func TestAdapterWithoutDriver(t *testing.T) {
	needProfile(t, "mlx5")
	shell(t, "rmmod mlx5_ib")
	defer func() {
		shell(t, "modprobe mlx5_ib")
		teachLinkState(t)
	}()
	cure(t, "", examine(t, "").want(t, checkModules, statusProblem, "has no RDMA driver"))
}

// teachLinkState takes the link down and up. Loaded over an interface that is up,
// mlx5_ib believes the port down (last_port_state), and would give a later test no
// event when it does go down.
func teachLinkState(t *testing.T) {
	m, device := model(t)
	dev := rdmatest.Open(t)
	rdmatest.Check(t, m.SetLink(1, false))
	await(t, device, checkPort, statusProblem, "check the cable")
	rdmatest.Check(t, m.SetLink(1, true))
	for event := (uverbs.Event{}); event.Type != uverbs.EventPortActive; {
		event = rdmatest.Must(dev.NextEvent(rdmatest.Context(t)))(t)
	}
	until(t, device, report.healthy)
}
