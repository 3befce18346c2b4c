package rdmanet_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
)

// addPort adds a Soft-RoCE device, with the addresses on an interface of the same name.
func addPort(t *testing.T, name string, addresses ...string) {
	t.Helper()
	if testenv.Guest(t) != "rxe" {
		need.SoftRoCE.Skip(t, "it adds a device")
	}
	run(t, "ip link add "+name+" up type dummy")
	t.Cleanup(func() { run(t, "ip link delete "+name) })
	for _, address := range addresses {
		run(t, "ip address add "+address+" dev "+name)
	}
	run(t, "rdma link add "+name+" type rxe netdev "+name)
}

func wantWorking(t *testing.T, a, b net.Conn) {
	t.Helper()
	writeAhead(t, a, b)
	writeAhead(t, b, a)
}

func TestEveryAddressOfANameIsTried(t *testing.T) {
	addPort(t, "named0", "198.51.100.1/24", "fd00:7::1/64 nodad")
	hosts := must(os.ReadFile("/etc/hosts"))(t)
	t.Cleanup(func() { check(t, os.WriteFile("/etc/hosts", hosts, 0)) })
	check(t, os.WriteFile("/etc/hosts", []byte("127.0.1.1 both.test\nfd00:7::1 both.test\n198.51.100.1 both.test\n"), 0))

	for _, host := range []string{"198.51.100.1", "fd00:7::1"} {
		l := must(rdmanet.Listen(net.JoinHostPort(host, "0")))(t)
		defer l.Close()
		name := fmt.Sprint("both.test:", l.Addr().(*net.TCPAddr).Port)
		a, b := dial(t, rdmanet.Config{}, name), accept(t, l)
		if got, want := a.RemoteAddr().String(), l.Addr().String(); got != want {
			t.Errorf("connected to %s, want %s", got, want)
		}
		wantWorking(t, a, b)
		check(t, l.Close())
		wantError(t, errorOf(rdmanet.Dial(rdmatest.Context(t), name)), syscall.ECONNREFUSED)
	}
}

func TestAddressesHaveTheirZones(t *testing.T) {
	zones := []string{"twin0", "twin1"}
	for _, zone := range zones {
		addPort(t, zone, "fe80::1/64 nodad")
	}
	l := must(rdmanet.Listen(":0"))(t)
	defer l.Close()
	port := l.Addr().(*net.TCPAddr).AddrPort().Port()
	for _, zone := range zones {
		ip := netip.MustParseAddr("fe80::1").WithZone(zone)
		a, b := dial(t, smallest, netip.AddrPortFrom(ip, port).String()), accept(t, l)
		for _, addr := range []net.Addr{a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr()} {
			if got := addr.(*net.TCPAddr).AddrPort().Addr(); got != ip {
				t.Errorf("an end is at %v, want %v", got, ip)
			}
		}
	}
}

func TestNeighbourChanges(t *testing.T) {
	addPort(t, "moved0", "198.51.100.1/24")
	l := must(rdmanet.Listen("198.51.100.1:0"))(t)
	defer l.Close()
	a, b := dial(t, rdmanet.Config{}, l.Addr().String()), accept(t, l)
	run(t, "ip neigh replace 198.51.100.1 lladdr 02:00:00:00:00:99 dev moved0")
	wantWorking(t, a, b)
}
