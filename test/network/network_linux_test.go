package network

import (
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

var (
	side    = flag.Int("side", -1, "in a guest, play side 0 or 1")
	kernels = flag.String("kernels", "6.12,6.1", "the kernel `series` of the two sides")
)

// pathMTUs has what a network's connections must use: the largest of InfiniBand's
// MTUs that fits, with RoCE's headers, into every interface on the way.
var pathMTUs = map[string]uverbs.MTU{
	"cable": 1024, "jumbo": 4096, "mixed-mtu": 1024, "vlan": 1024, "narrow-vlan": 1024, "bond": 1024, "bond-vlan": 1024,
	"bond-xor": 1024, "ipv6": 1024, "link-local": 1024, "router": 1024, "router-ipv6": 1024,
}

// A scenario is played by both sides at once, twice: each side leads in turn.
type scenario struct {
	name string
	play func(*testing.T, *end)
	on   func(guest.Network) bool // nil for every network
}

var scenarios = []scenario{
	{name: "Connect", play: func(t *testing.T, e *end) { e.connectPlainly(t, rdmatest.Open(t)).transfer(t) }},
	{name: "cm", play: playCM},
	{name: "rdmanet", play: playStream},
	{name: "rping", play: playRPing, on: func(n guest.Network) bool { return n.MTU[0] != n.MTU[1] }},
	{name: "failover", play: playFailover, on: func(n guest.Network) bool { return n.Bond == guest.ActiveBackup }},
	{name: "lost_link", play: playLostLink, on: func(n guest.Network) bool { return n.Bond == guest.Balanced }},
}

// TestNetworks boots two guests, which have all the networks, and runs itself in both for each.
func TestNetworks(t *testing.T) {
	if *side >= 0 {
		for _, n := range guest.Networks {
			if n.Name == flag.Arg(0) {
				t.Run(n.Name, func(t *testing.T) { playAll(t, n) })
			}
		}
		return
	}
	testenv.Host(t)
	first, second, _ := strings.Cut(*kernels, ",")
	hosts := rdmatest.Must(guest.BootNetworks(t.Context(), guest.Config{Kernel: first}, guest.Config{Kernel: second}, guest.Networks...))(t)
	t.Cleanup(func() { rdmatest.Check(t, hosts.Close()) })
	self := rdmatest.Must(os.Executable())(t)
	for _, n := range guest.Networks {
		t.Run(n.Name, func(t *testing.T) {
			var sides sync.WaitGroup
			for side := range 2 {
				sides.Go(func() {
					var out strings.Builder
					status, err := hosts.Run(t.Context(), n.Name, side, guest.Command{
						Args:   []string{self, "-test.v", "-test.timeout=5m", "-test.run=" + chosen(), fmt.Sprint("-side=", side), n.Name},
						Stdout: &out, Stderr: &out,
					})
					t.Logf("side %d:\n| %s", side, strings.ReplaceAll(out.String(), "\n", "\n| "))
					if status != 0 || err != nil || !strings.Contains(out.String(), "--- PASS: "+t.Name()+"/") {
						t.Errorf("side %d: status %d, %v", side, status, err)
					}
				})
			}
			sides.Wait()
		})
	}
}

// chosen passes -run on, so that it can choose among the scenarios.
func chosen() string { return flag.Lookup("test.run").Value.String() }

func playAll(t *testing.T, n guest.Network) {
	testenv.Guest(t)
	checkWiring(t, n)
	for i, s := range scenarios {
		if s.on != nil && !s.on(n) {
			continue
		}
		for leader := range 2 {
			t.Run(fmt.Sprintf("%s/%d_leads", s.name, leader), func(t *testing.T) {
				e := newEnd(t, n, uint16(firstPort+2*i+leader), leader == *side)
				s.play(t, e)
				e.meet(t)
			})
		}
	}
}

// checkWiring asks the kernel whether the network is what its name says.
func checkWiring(t *testing.T, n guest.Network) {
	here, peer := testenv.Addr(t).WithZone(""), peerAddr().WithZone("")
	is := func(name, kind string) bool {
		return strings.Contains(attribute(t, "/sys/class/net/"+name+"/uevent"), "DEVTYPE="+kind)
	}
	equal(t, "on a bond", is(portName(t), "bond"), n.Bond != "")
	equal(t, "IPv4", here.Is4(), n.Family == guest.IPv4)
	equal(t, "link-local", here.IsLinkLocalUnicast(), n.Family == guest.LinkLocal)
	for _, ifi := range rdmatest.Must(net.Interfaces())(t) {
		for _, addr := range rdmatest.Must(ifi.Addrs())(t) {
			if subnet := netip.MustParsePrefix(addr.String()); subnet.Addr() == here {
				equal(t, "on a VLAN", is(ifi.Name, "vlan"), n.VLAN != 0)
				equal(t, "routed", !subnet.Contains(peer), n.Router)
				return
			}
		}
	}
	t.Errorf("no interface has %v", here)
}
