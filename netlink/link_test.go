package netlink_test

import (
	"context"
	"errors"
	"iter"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// spareInterface makes an interface, whose removal takes any link on it along.
func spareInterface(t *testing.T) netlink.Interface {
	t.Helper()
	if testenv.Guest(t) != "rxe" {
		need.SoftRoCE.Skip(t)
	}
	const name = "nl-spare"
	run(t, "ip", "link", "add", name, "up", "type", "dummy")
	t.Cleanup(func() { run(t, "ip", "link", "del", name) })
	return netlink.Interface{Index: rdmatest.Must(net.InterfaceByName(name))(t).Index, Name: name}
}

// eventually repeats a call for as long as the kernel is still at work.
func eventually(ctx context.Context, t *testing.T, done func() bool) {
	t.Helper()
	for !done() {
		rdmatest.Check(t, ctx.Err())
		time.Sleep(20 * time.Millisecond)
	}
}

func TestLinkLife(t *testing.T) {
	ctx, conn, existing := dial(t)
	netdev := spareInterface(t)
	refused(t, conn.AddLink(ctx, "nl0", "rxe", "absent"), syscall.ENODEV, "no such network interface")
	refused(t, conn.AddLink(ctx, "nl0", "absent", netdev.Name), syscall.EINVAL, `no driver "absent"`)
	refused(t, conn.AddLink(ctx, existing.Name, "rxe", netdev.Name), syscall.ENFILE, "name is taken")
	for _, name := range []string{"", "..", "a/b", "nl%d", "a\x00b", strings.Repeat("x", 64)} {
		refused(t, conn.AddLink(ctx, name, "rxe", netdev.Name), syscall.EINVAL, "no device name")
		refused(t, conn.Rename(ctx, existing.Index, name), syscall.EINVAL, "no device name")
	}

	rdmatest.Check(t, conn.AddLink(ctx, "nl0", "rxe", netdev.Name))
	refused(t, conn.AddLink(ctx, "nl1", "rxe", netdev.Name), syscall.EEXIST, "already")
	device := rdmatest.Must(conn.DeviceByName(ctx, "nl0"))(t)
	equal(t, netdev, rdmatest.Must(conn.Ports(ctx, device.Index))(t)[0].Interface.Value)

	refused(t, conn.Rename(ctx, device.Index, existing.Name), syscall.EEXIST, "is taken")
	longest := strings.Repeat("x", 63)
	rdmatest.Check(t, conn.Rename(ctx, device.Index, longest))
	rdmatest.Must(os.Stat("/sys/class/infiniband/" + longest))(t)

	rdmatest.Check(t, conn.DeleteLink(ctx, device.Index))
	refused(t, conn.DeleteLink(ctx, device.Index), syscall.ENODEV, "delete")
}

func TestAbandonedDeleteTakesEffect(t *testing.T) {
	ctx, conn, _ := dial(t)
	rdmatest.Check(t, conn.AddLink(ctx, "nl0", "rxe", spareInterface(t).Name))
	device := rdmatest.Must(conn.DeviceByName(ctx, "nl0"))(t)
	holder := rdmatest.Must(uverbs.Open("nl0"))(t)
	defer holder.Close()

	deleting, cancel := context.WithCancel(ctx)
	defer cancel()
	result := make(chan error)
	go func() { result <- conn.DeleteLink(deleting, device.Index) }()
	eventually(ctx, t, func() bool { return errors.Is(errorOf(conn.DeviceByName(ctx, "nl0")), syscall.ENODEV) })
	cancel()
	// Linux 7.3 does not wait for the holder, and may have finished.
	if err := <-result; err != nil || !testenv.KernelAtLeast(7, 3) {
		refused(t, err, context.Canceled, "delete")
	}

	rdmatest.Check(t, holder.Close())
	eventually(ctx, t, func() bool { return errorOf(os.Stat("/sys/class/infiniband/nl0")) != nil })
}

func TestEvents(t *testing.T) {
	ctx, conn, _ := dial(t)
	netdev := spareInterface(t)
	events, err := conn.Events(ctx)
	if !testenv.KernelAtLeast(6, 12) {
		refused(t, err, errors.ErrUnsupported, "6.12")
		return
	}
	rdmatest.Check(t, err)
	rdmatest.Check(t, conn.AddLink(ctx, "nl0", "rxe", netdev.Name))
	index := rdmatest.Must(conn.DeviceByName(ctx, "nl0"))(t).Index
	rdmatest.Check(t, conn.DeleteLink(ctx, index))

	device := netlink.Optional[netlink.DeviceIndex]{Value: index, Valid: true}
	next, stop := iter.Pull2(events)
	defer stop()
	for _, want := range []netlink.Event{
		{Type: netlink.EventRegister, Device: device, DeviceName: "nl0"},
		{
			Type: netlink.EventInterfaceAttach, Device: device, DeviceName: "nl0",
			Port: netlink.Optional[int]{Value: 1, Valid: true}, Interface: netlink.Optional[netlink.Interface]{Value: netdev, Valid: true},
		},
		{Type: netlink.EventUnregister, Device: device, DeviceName: "nl0"},
	} {
		got, err, _ := next()
		// An earlier test's device may still be on its way out.
		for err == nil && got.Device != device {
			got, err, _ = next()
		}
		rdmatest.Check(t, err)
		equal(t, want, got)
	}

	go conn.Close() //nolint:errcheck // The cleanup checks Close.
	_, err, _ = next()
	refused(t, err, os.ErrClosed, "watch")
}

func TestNamespaces(t *testing.T) {
	if !strings.HasPrefix(testenv.Guest(t), "mlx5") {
		need.ConnectX.Skip(t, "Soft-RoCE cannot move")
	}
	ctx, conn, device := dial(t)
	refused(t, conn.DeleteLink(ctx, device.Index), errors.ErrUnsupported, "not a software device")
	refused(t, errorOf(netlink.DialNamespace("/proc/self/ns/uts")), syscall.EINVAL, "ns/uts")
	setMode := func(mode netlink.NamespaceMode) {
		t.Helper()
		// A deleted namespace lingers.
		eventually(ctx, t, func() bool { return !errors.Is(conn.SetNamespaceMode(ctx, mode), syscall.EBUSY) })
		equal(t, mode, rdmatest.Must(conn.System(ctx))(t).NamespaceMode)
	}
	setMode(netlink.NamespaceExclusive)
	defer setMode(netlink.NamespaceShared)

	const blue = "/run/netns/blue"
	run(t, "ip", "netns", "add", "blue")
	defer run(t, "ip", "netns", "del", "blue")
	inside := rdmatest.Must(netlink.DialNamespace(blue))(t)
	defer inside.Close()
	sees := func(c *netlink.Conn) bool {
		return slices.ContainsFunc(rdmatest.Must(c.Devices(ctx))(t), func(d netlink.Device) bool { return d.Index == device.Index && d.Name == device.Name })
	}
	equal(t, []bool{true, false}, []bool{sees(conn), sees(inside)})
	refused(t, conn.SetNamespaceMode(ctx, netlink.NamespaceShared), syscall.EBUSY, "other network namespaces")
	refused(t, conn.Move(ctx, device.Index, "/proc/self/ns/uts"), syscall.EINVAL, "not a network namespace")

	rdmatest.Check(t, conn.Move(ctx, device.Index, blue))
	equal(t, []bool{false, true}, []bool{sees(conn), sees(inside)})
	rdmatest.Check(t, inside.Move(ctx, device.Index, "/proc/1/ns/net"))
	equal(t, []bool{true, false}, []bool{sees(conn), sees(inside)})

	// A plain connection acts in the namespace of the thread that calls.
	rdmatest.Check(t, conn.Move(ctx, device.Index, blue))
	namespace := rdmatest.Must(os.Open(blue))(t)
	defer namespace.Close()
	moved := make(chan error)
	go func() {
		moved <- netlink.Within(namespace, func() error { return conn.Move(ctx, device.Index, "/proc/1/ns/net") })
	}()
	rdmatest.Check(t, <-moved)
	equal(t, []bool{true, false}, []bool{sees(conn), sees(inside)})

	// The device must be usable again for the tests that follow.
	rdmatest.NewPair(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.RC})
}
