package cm_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/uverbs"
)

// testRemoval removes a device that has one of everything. If holds, the kernel
// waits until all of that is closed.
func testRemoval(t *testing.T, h, doomed *host, wildcard *cm.Listener, holds bool, remove func() error) {
	ctx, port := patient(t), wildcard.Addr().Port()
	client, server := connect(t, wildcard, at(doomed.addr, port), cm.Options{})
	exchange(t, client, server)
	otherClient, otherServer := connect(t, wildcard, at(h.addr, port), cm.Options{})

	l := doomed.listen(t, cm.Options{})
	firstDial := dial(ctx, l.Addr().String(), nil, cm.Options{})
	bare := keep(l.Next(ctx))(t)
	secondDial := dial(ctx, l.Addr().String(), nil, cm.Options{})
	prepared := keep(l.Next(ctx))(t)
	must(prepared.NewQP(nil, uverbs.QPConfig{}))(t)
	route := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	unread := dial(ctx, at(doomed.addr, port), nil, cm.Options{})
	doomed.awaitRequests(t, wildcard, 2)
	ud := keep(cm.ListenUD(at(doomed.addr, 0), cm.Options{}))(t)
	must(ud.NewQP(nil, uverbs.QPConfig{}))(t)
	group := must(ud.Join(ctx, groupAddr, cm.JoinOptions{}))(t)
	requested := start(func() (*cm.Request, error) { return l.Next(ctx) })
	lookedUp := start(func() (*cm.Lookup, error) { return ud.Next(ctx) })
	awaitSleepers(t, 1, "(*Listener).Next")

	removed := start(func() (any, error) { return nil, remove() })
	wantError(t, errorOf(requested()), "listen", uverbs.ErrDeviceRemoved)
	wantError(t, errorOf(l.Next(ctx)), "listen", uverbs.ErrDeviceRemoved)
	wantError(t, errorOf(lookedUp()), "listen", uverbs.ErrDeviceRemoved)
	wantError(t, awaitEnd(t, group), "group", uverbs.ErrDeviceRemoved)
	// Both ends are on the device, and the kernel takes one first, which tells the other.
	if first, second := awaitEnd(t, client), awaitEnd(t, server); !errors.Is(errors.Join(first, second), uverbs.ErrDeviceRemoved) {
		t.Errorf("the connection ended with %v and %v", first, second)
	}
	for _, dialled := range []func() (*cm.Conn, error){firstDial, secondDial, unread} {
		if err := errorOf(dialled()); !errors.Is(err, uverbs.ErrDeviceRemoved) && !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a dial ended with %v", err)
		}
	}
	if !holds {
		must(removed())(t)
	}
	for _, err := range []error{errorOf(bare.Accept(ctx, nil)), errorOf(prepared.Accept(ctx, nil)), errorOf(route.Connect(ctx, nil))} {
		if !errors.Is(err, uverbs.ErrDeviceRemoved) {
			t.Errorf("got %v, want %v", err, uverbs.ErrDeviceRemoved)
		}
	}
	check(t, errors.Join(client.Close(), server.Close(), ud.Close()))
	must(removed())(t)

	exchange(t, otherClient, otherServer)
	client, server = connect(t, wildcard, at(h.addr, port), cm.Options{})
	exchange(t, client, server)
}

func TestRxeAddedAndRemoved(t *testing.T) {
	h, ctx := setUpKernel(t), patient(t)
	wildcard := keep(cm.Listen(":0", cm.Options{}))(t)
	spare := h.addLink(t, "spare", "198.51.100.1/24")
	testRemoval(t, h, spare, wildcard, true, func() error { return h.kernel.DeleteLink(ctx, spare.Index) })
}

func TestMlx5Removed(t *testing.T) {
	const driver = "/sys/bus/pci/drivers/mlx5_core/"
	h := setUpKernel(t)
	doomed := h.second(t)
	if !strings.HasPrefix(doomed.Name, "mlx5") {
		need.TwoDevices.Skip(t, "the second is to be mlx5")
	}
	function := []byte(filepath.Base(must(os.Readlink("/sys/class/infiniband/" + doomed.Name + "/device"))(t)))
	link := doomed.netdev(t)
	prefixes := must(must(net.InterfaceByName(link))(t).Addrs())(t)
	t.Cleanup(func() {
		check(t, os.WriteFile(driver+"bind", function, 0))
		for _, prefix := range prefixes {
			run(t, fmt.Sprint("ip address replace ", prefix, " dev ", link))
		}
		run(t, "ip link set "+link+" up")
		awaitGID(t, doomed.Name, doomed.addr)
	})
	testRemoval(t, h, doomed, keep(cm.Listen(":0", cm.Options{}))(t), false, func() error { return os.WriteFile(driver+"unbind", function, 0) })
}
