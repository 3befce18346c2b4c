package netlink_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/cpu"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// dial returns a connection, and the device under test.
func dial(t testing.TB) (context.Context, *netlink.Conn, netlink.Device) {
	t.Helper()
	name, ctx := testenv.Device(t), rdmatest.Context(t)
	conn := rdmatest.Must(netlink.Dial())(t)
	t.Cleanup(func() { rdmatest.Check(t, conn.Close()) })
	return ctx, conn, rdmatest.Must(conn.DeviceByName(ctx, name))(t)
}

func collect[T any](seq iter.Seq2[T, error]) (values []T, err error) {
	for value, err := range seq {
		if err != nil {
			return values, err
		}
		values = append(values, value)
	}
	return values, nil
}

func errorOf[T any](_ T, err error) error { return err }

func equal[T any](t testing.TB, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func refused(t testing.TB, err, want error, text string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, want, text)
	}
}

// run outlives the test's context, so that it serves for cleaning up.
func run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(context.WithoutCancel(t.Context()), testenv.Program(t, program), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func TestCommandNewerThanKernel(t *testing.T) {
	ctx, conn, device := dial(t)
	refused(t, netlink.AskOfLinux99(ctx, conn, device.Index), errors.ErrUnsupported, "needs Linux 99")
	refused(t, netlink.AskOfLinux99(ctx, conn, device.Index+1000), syscall.ENODEV, "ask")
}

func TestDeviceAndSystemAgreeWithRdma(t *testing.T) {
	ctx, conn, device := dial(t)
	type description struct {
		Index      netlink.DeviceIndex `json:"ifindex"`
		Type       string              `json:"node_type"`
		Firmware   string              `json:"fw"`
		Node       string              `json:"node_guid"`
		System     string              `json:"sys_image_guid"`
		Moderation bool                `json:"adaptive-moderation"`
	}
	var want []description
	rdmatest.Check(t, json.Unmarshal([]byte(run(t, "rdma", "-j", "-d", "dev", "show", device.Name)), &want))
	if cpu.IsBigEndian {
		// There, rdma prints the four groups of a GUID in reverse.
		sysfs := func(name string) string {
			return strings.TrimSpace(string(rdmatest.Must(os.ReadFile("/sys/class/infiniband/" + device.Name + "/" + name))(t)))
		}
		want[0].Node, want[0].System = sysfs("node_guid"), sysfs("sys_image_guid")
	}
	equal(t, want, []description{{
		device.Index, device.NodeType.String(), device.Firmware, device.NodeGUID.String(), device.SystemImageGUID.String(), device.AdaptiveModeration.Value,
	}})

	system := rdmatest.Must(conn.System(ctx))(t)
	settings := run(t, "rdma", "system")
	equal(t, strings.Fields(settings)[1], system.NamespaceMode.String())
	equal(t, strings.Contains(settings, "copy-on-fork on"), system.CopyOnFork.Value)
}

func TestCharDevicesAgreeWithSysfs(t *testing.T) {
	testenv.Guest(t) // Asking can load a module.
	ctx, conn, device := dial(t)
	for class, node := range map[string]netlink.CharDevice{
		"infiniband_verbs/uverbs": rdmatest.Must(conn.Uverbs(ctx, device.Index))(t),
		"infiniband_mad/umad":     rdmatest.Must(conn.UMAD(ctx, device.Index, 1))(t),
		"misc/rdma_cm":            rdmatest.Must(conn.RDMACM(ctx))(t),
	} {
		dir, prefix, _ := strings.Cut(class, "/")
		var major, minor uint64
		rdmatest.Must(fmt.Sscanf(string(rdmatest.Must(os.ReadFile("/sys/class/"+dir+"/"+node.Name+"/dev"))(t)), "%d:%d", &major, &minor))(t)
		if !strings.HasPrefix(node.Name, prefix) || node.Number != minor&0xff|major<<8|minor&^0xff<<12 {
			t.Errorf("%s is %d:%d, but got %+v", class, major, minor, node)
		}
	}
}

func TestWhatIsMissingIsNamed(t *testing.T) {
	ctx, conn, device := dial(t)
	const absent = 1 << 30
	refused(t, errorOf(conn.DeviceByName(ctx, "absent")), syscall.ENODEV, `"absent"`)
	refused(t, errorOf(conn.Ports(ctx, absent)), syscall.ENODEV, "list the ports")
	refused(t, errorOf(conn.Counters(ctx, absent, 1)), syscall.ENODEV, "read the counters")
	refused(t, errorOf(collect(conn.QPs(ctx, absent))), syscall.ENODEV, "list the QPs")
	refused(t, errorOf(conn.Counters(ctx, device.Index, 200)), syscall.EINVAL, "no such port")
	refused(t, errorOf(conn.Counters(ctx, device.Index, 0)), syscall.EINVAL, "no such port")
	refused(t, errorOf(netlink.TrafficCounters("absent", 1)), syscall.ENODEV, `"absent"`)
	refused(t, errorOf(netlink.TrafficCounters(device.Name, 200)), syscall.EINVAL, "no such port")
	refused(t, errorOf(netlink.DialNamespace("/absent")), os.ErrNotExist, "/absent")
}

func TestShortDumpOfPortsIsCompleted(t *testing.T) {
	ctx, conn, device := dial(t)
	ports := rdmatest.Must(conn.Ports(ctx, device.Index))(t)
	equal(t, device.Ports, len(ports))
	equal(t, ports, rdmatest.Must(netlink.CompletePorts(conn, ctx, device.Index, nil))(t))
}

func TestOwner(t *testing.T) {
	ctx, conn, device := dial(t)
	side := rdmatest.NewSide(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.RC})
	qps := rdmatest.Must(collect(conn.AllQPs(ctx, device.Index)))(t)
	i := slices.IndexFunc(qps, func(qp netlink.QP) bool { return qp.Number == side.QP.Number() })
	if i < 0 {
		t.Fatalf("QP %d is not among %+v", side.QP.Number(), qps)
	}
	pid, name, err := qps[i].Owner.Process()
	rdmatest.Check(t, err)
	equal(t, os.Getpid(), pid)
	equal(t, string(rdmatest.Must(os.ReadFile("/proc/self/comm"))(t)), name+"\n")

	if strings.HasPrefix(device.Name, "mlx5") && testenv.KernelAtLeast(6, 12) {
		own := func(qp netlink.QP) bool { return qp.Type == netlink.QPDriver && qp.Subtype == "REG_UMR" }
		equal(t, true, slices.ContainsFunc(qps, own))
		equal(t, false, slices.ContainsFunc(rdmatest.Must(collect(conn.QPs(ctx, device.Index)))(t), own))
	}
}

func TestCancelAndClose(t *testing.T) {
	ctx, conn, device := dial(t)
	dev := rdmatest.Open(t)
	rdmatest.Must(dev.NewPD())(t)
	rdmatest.Must(dev.NewPD())(t)
	// Each interruption comes at the first of several entries.
	interrupt := func(ctx context.Context, stop func(), want error) {
		t.Helper()
		var errs []error
		for _, err := range conn.PDs(ctx, device.Index) {
			errs = append(errs, err)
			stop()
		}
		if len(errs) != 2 || errs[0] != nil || !errors.Is(errs[1], want) {
			t.Errorf("got %v, want an entry and then %v", errs, want)
		}
		refused(t, errorOf(conn.Devices(ctx)), want, "list RDMA devices")
	}
	cancelled, cancel := context.WithCancel(ctx)
	interrupt(cancelled, cancel, context.Canceled)
	interrupt(ctx, func() { rdmatest.Check(t, conn.Close()) }, os.ErrClosed)
}

func TestCallsNestAndOverlapWithoutLeaks(t *testing.T) {
	ctx, conn, device := dial(t)
	rdmatest.Must(rdmatest.Open(t).NewPD())(t)
	// Calls that other tests abandoned close in their own time, so a count would not do.
	sockets := func() (names []string) {
		for _, fd := range rdmatest.Must(os.ReadDir("/proc/self/fd"))(t) {
			if name, _ := os.Readlink("/proc/self/fd/" + fd.Name()); strings.HasPrefix(name, "socket:") {
				names = append(names, name)
			}
		}
		return names
	}
	before := sockets()
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for _, err := range conn.PDs(ctx, device.Index) {
				ports, nested := conn.Ports(ctx, device.Index)
				if err != nil || nested != nil || len(ports) != device.Ports {
					t.Errorf("errors %v and %v, ports %v", err, nested, ports)
				}
				break
			}
		})
	}
	callers.Wait()
	for _, name := range sockets() {
		if !slices.Contains(before, name) {
			t.Errorf("%s is still open", name)
		}
	}
}

// crowd creates QPs on Soft-RoCE, and returns their numbers in order.
func crowd(t testing.TB, n int) (numbers []netlink.QPN) {
	t.Helper()
	if testenv.Guest(t) != "rxe" {
		need.SoftRoCE.Skip(t, "the size of a dump is no matter of the driver, and Soft-RoCE is quickest")
	}
	dev := rdmatest.Open(t)
	pd, cq := rdmatest.Must(dev.NewPD())(t), rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 1}))(t)
	srq := rdmatest.Must(pd.NewSRQ(uverbs.SRQConfig{Depth: 1}))(t)
	for range n {
		qp := rdmatest.Must(pd.NewQP(uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, SRQ: srq, SendDepth: 1}))(t)
		numbers = append(numbers, qp.Number())
	}
	slices.Sort(numbers)
	return numbers
}

func TestTenThousandQPs(t *testing.T) {
	want := crowd(t, 10_000)
	ctx, conn, device := dial(t)
	var got []netlink.QPN
	for qp, err := range conn.QPs(ctx, device.Index) {
		rdmatest.Check(t, err)
		if qp.Owner.Kernel == "" {
			got = append(got, qp.Number)
		}
	}
	slices.Sort(got)
	if !slices.Equal(want, got) {
		t.Errorf("the %d QPs listed are not the %d made", len(got), len(want))
	}

	// Reading every batch would take several allocations for each QP.
	if allocations := testing.AllocsPerRun(1, func() {
		for _, err := range conn.QPs(ctx, device.Index) {
			rdmatest.Check(t, err)
			break
		}
	}); allocations > float64(len(want))/2 {
		t.Errorf("taking the first QP made %v allocations", allocations)
	}
}

func BenchmarkQPs(b *testing.B) {
	for _, n := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			ctx, conn, device := dial(b)
			crowd(b, n)
			for b.Loop() {
				for _, err := range conn.QPs(ctx, device.Index) {
					rdmatest.Check(b, err)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*n), "ns/QP")
		})
	}
}

func TestOptionalCounters(t *testing.T) {
	testenv.Guest(t)
	ctx, conn, device := dial(t)
	optional, err := conn.OptionalCounters(ctx, device.Index, 1)
	if _, missing := os.Stat("/sys/class/infiniband/" + device.Name + "/ports/1/hw_counters"); missing != nil {
		refused(t, err, errors.ErrUnsupported, "no counters")
		refused(t, errorOf(conn.Counters(ctx, device.Index, 1)), errors.ErrUnsupported, "no counters")
		return
	}
	rdmatest.Check(t, err)
	var want []netlink.OptionalCounter
	_, supported, _ := strings.Cut(run(t, "rdma", "stat", "mode", "supported", "link", device.Name+"/1"), "optional-counters")
	for name := range strings.FieldsSeq(strings.ReplaceAll(supported, ",", " ")) {
		want = append(want, netlink.OptionalCounter{Name: name})
	}
	equal(t, want, optional)
	// None is enabled here: on mlx5 that takes flow counters, which the model lacks.
	rdmatest.Check(t, conn.SetOptionalCounters(ctx, device.Index, 1))
	ordinary := rdmatest.Must(conn.Counters(ctx, device.Index, 1))(t)[0].Name
	if err := conn.SetOptionalCounters(ctx, device.Index, 1, ordinary); err == nil || !strings.Contains(err.Error(), "no optional counter") {
		t.Errorf("enabling %s: %v", ordinary, err)
	}
}

func TestCounterSets(t *testing.T) {
	profile := testenv.Guest(t)
	ctx, conn, device := dial(t)
	dev := rdmatest.Open(t)
	sets := func() []netlink.CounterSet { return rdmatest.Must(collect(conn.CounterSets(ctx, device.Index)))(t) }
	equal(t, nil, sets())
	equal(t, 0, rdmatest.Must(conn.Grouping(ctx, device.Index, 1))(t))

	qp := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.RC}).QP.Number()
	id, err := conn.CountQP(ctx, device.Index, 1, qp)
	// mlx5 counts by QP whenever it has counters at all.
	if _, missing := os.Stat("/sys/class/infiniband/" + device.Name + "/ports/1/hw_counters"); profile == "rxe" || missing != nil {
		refused(t, err, errors.ErrUnsupported, "count QP")
		need.Feature.Skip(t, "the device does not count by QP")
	}
	rdmatest.Check(t, err)
	refused(t, errorOf(conn.CountQP(ctx, device.Index, 1, qp)), syscall.EEXIST, "already")
	if got := sets(); len(got) != 1 || got[0].ID != id || got[0].Automatic || !slices.Equal(got[0].QPs, []netlink.QPN{qp}) || len(got[0].Counters) == 0 {
		t.Errorf("after counting QP %d in set %d: %+v", qp, id, got)
	}
	rdmatest.Check(t, conn.UncountQP(ctx, device.Index, 1, qp, id))
	equal(t, nil, sets())

	const both = netlink.ByQPType | netlink.ByPID
	rdmatest.Check(t, conn.SetGrouping(ctx, device.Index, 1, both))
	defer func() { rdmatest.Check(t, conn.SetGrouping(ctx, device.Index, 1, 0)) }()
	equal(t, both, rdmatest.Must(conn.Grouping(ctx, device.Index, 1))(t))
	refused(t, errorOf(conn.CountQP(ctx, device.Index, 1, qp)), syscall.EINVAL, "automatically")
	rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC})
	got := sets()
	if len(got) == 0 || !got[0].Automatic || got[0].QPType.Value != netlink.QPRC || !got[0].Owner.TID.Valid {
		t.Errorf("after grouping: %+v", got)
	}
}
