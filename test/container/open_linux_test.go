package container

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func indexOf(t *testing.T, name string) int {
	t.Helper()
	return rdmatest.Must(net.InterfaceByName(name))(t).Index
}

// openAs opens a device until the test ends.
func openAs(t *testing.T, name string) *uverbs.Device {
	t.Helper()
	dev := rdmatest.Must(uverbs.Open(name))(t)
	t.Cleanup(func() { rdmatest.Check(t, dev.Close()) })
	return dev
}

// defaultSource returns what the kernel says a QP was connected from, when nothing
// but the name given to Open chose that.
func defaultSource(t *testing.T, dev *uverbs.Device) uverbs.GIDEntry {
	t.Helper()
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{})
	write(t, a, b)
	return rdmatest.Must(a.QP.Query())(t).Path.Source
}

func awaitNoGID(t *testing.T, dev *uverbs.Device, address string) {
	t.Helper()
	eventually(t, "the end of the GID for "+address, func() bool {
		return !slices.ContainsFunc(rdmatest.Must(dev.GIDs(1))(t), func(e uverbs.GIDEntry) bool { return e.GID == gid(address) })
	})
}

func TestOpenByAddressOrInterface(t *testing.T) {
	testenv.Guest(t)
	first, host := testenv.Device(t), testenv.Addr(t).String()
	addSpare(t)
	shell(t, `modprobe 8021q; rdma dev set spare name soft; ip -batch - <<-END
			link add link spare name spare.7 up type vlan id 7
			link add link spare name mac up type macvlan
			link add link spare name idle type vlan id 8
			address add 203.0.113.9/24 dev spare
			address add 198.51.100.1/24 dev spare.7
			address add fd00:7::1/64 dev spare.7
			address add 198.51.100.129/32 dev mac
			address add fe80::1/64 dev spare.7
			address add fe80::1/64 dev mac
		END`)
	t.Cleanup(func() { shell(t, "rdma dev set soft name spare") })
	soft := openAs(t, "soft")
	eventually(t, "the last GID", func() bool {
		return slices.ContainsFunc(rdmatest.Must(soft.GIDs(1))(t), func(e uverbs.GIDEntry) bool {
			return e.GID == gid("fe80::1") && e.Interface == indexOf(t, "mac")
		})
	})
	for _, address := range []string{"198.51.100.1", "fd00:7::1", "198.51.100.129", "203.0.113.9"} {
		awaitGID(t, soft, address)
	}
	hostInterface := rdmatest.Must(net.InterfaceByIndex(hostGID(t, rdmatest.Open(t)).Interface))(t).Name

	for _, c := range []struct {
		names               []string
		device, source, ifi string
	}{
		{[]string{host, hostInterface}, first, host, hostInterface},
		{[]string{"soft", "spare", spareAddress}, "soft", spareAddress, "spare"},
		{[]string{"203.0.113.9"}, "soft", "203.0.113.9", "spare"},
		{[]string{"spare.7", "198.51.100.1", "::ffff:198.51.100.1", "[::FFFF:c633:6401]"}, "soft", "198.51.100.1", "spare.7"},
		{[]string{"fd00:7::1", "[fd00:7::1]", "FD00:7:0:0:0:0:0:1", "fd00:7::1%spare.7"}, "soft", "fd00:7::1", "spare.7"},
		{[]string{"mac"}, "soft", "198.51.100.129", "mac"},
		{[]string{"fe80::1%spare.7"}, "soft", "fe80::1", "spare.7"},
		{[]string{"[fe80::1%mac]", fmt.Sprint("fe80::1%", indexOf(t, "mac"))}, "soft", "fe80::1", "mac"},
	} {
		for _, name := range c.names {
			dev := openAs(t, name)
			got := rdmatest.Must(dev.SourceGID(1, uverbs.GID{}))(t)
			if dev.Name() != c.device || got.GID != gid(c.source) || got.Interface != indexOf(t, c.ifi) {
				t.Errorf("%s: %s from %v on interface %d, want %s from %s on %s", name, dev.Name(), got, got.Interface, c.device, c.source, c.ifi)
			}
		}
	}

	t.Run("a device on the interface itself", func(t *testing.T) {
		shell(t, "rdma link add upper type rxe netdev mac")
		t.Cleanup(func() { shell(t, "rdma link delete upper") })
		awaitGID(t, openAs(t, "upper"), "198.51.100.129")
		if got := openAs(t, "198.51.100.129").Name(); got != "upper" {
			t.Errorf("opened %s", got)
		}
	})

	t.Run("refusals", func(t *testing.T) {
		for name, words := range map[string]string{
			"absent":          "or network interface of that name; there is " + first + ", soft",
			"198.51.100.77":   "neither has any interface",
			"127.0.0.1":       "loopback",
			"lo":              "loopback",
			"idle":            "bring it up and give it an address",
			"fe80::1%absent":  "the zone names no network interface",
			"fe80::1%spare":   "has this address as a GID on interface spare",
			"198.51.100.1/24": "of that name",
		} {
			refused(t, errorOf(uverbs.Open(name)), uverbs.ErrNoDevice, name, words)
		}
		refused(t, errorOf(uverbs.Open("fe80::1")), syscall.EINVAL, "add a zone", "fe80::1%mac", "fe80::1%spare.7")
		for _, name := range []string{"0.0.0.0", "[::]"} {
			refused(t, errorOf(uverbs.Open(name)), syscall.EINVAL, "wildcard")
		}
	})

	t.Run("the address is only a default", func(t *testing.T) {
		dev := openAs(t, "203.0.113.9")
		if got := defaultSource(t, dev); got.GID != gid("203.0.113.9") {
			t.Errorf("connected from %v", got)
		}
		refused(t, errorOf(dev.SourceGID(1, gid("fd00:7::2"))), uverbs.ErrNoGID, "203.0.113.9", "fd00:7::2")
		other := rdmatest.NewSide(t, dev, uverbs.QPConfig{Source: uverbs.GIDEntry{GID: gid("fd00:7::1")}})
		if got := rdmatest.Must(other.QP.Endpoint())(t).GID; got != gid("fd00:7::1") {
			t.Errorf("Source was overruled by %v", got)
		}
	})

	t.Run("changes", func(t *testing.T) {
		byAddress, byInterface := openAs(t, "198.51.100.129"), openAs(t, "spare.7")
		shell(t, "ip address delete 198.51.100.129/32 dev mac; ip address delete 198.51.100.1/24 dev spare.7")
		awaitNoGID(t, soft, "198.51.100.129")
		awaitNoGID(t, soft, "198.51.100.1")
		refused(t, errorOf(byAddress.SourceGID(1, uverbs.GID{})), uverbs.ErrNoGID, "198.51.100.129")
		shell(t, "ip link set spare.7 down; ip link set spare.7 name renamed up; ip address add 198.51.100.129/32 dev renamed")
		want := awaitGID(t, soft, "198.51.100.129")
		for _, dev := range []*uverbs.Device{byAddress, byInterface} {
			if got := rdmatest.Must(dev.SourceGID(1, uverbs.GID{}))(t); got != want {
				t.Errorf("the source is %v, want %v", got, want)
			}
		}
	})
}

func TestOpenAboveADeviceThatDoesNotOpen(t *testing.T) {
	testenv.Guest(t)
	if inside() {
		nodes := rdmatest.Must(os.ReadDir(nodeDir))(t)
		for _, name := range []string{"spare.7", podAddress} {
			err := errorOf(uverbs.Open(name))
			refused(t, err, fs.ErrPermission, "read and write access")
			if errors.Is(err, uverbs.ErrNoDevice) != (len(nodes) > 1) {
				t.Errorf("with the nodes %v, %s gave %v", nodes, name, err)
			}
		}
		refused(t, errorOf(uverbs.Open("lo")), uverbs.ErrNoDevice, "loopback")
		return
	}
	other, forbidden := node{host: rdmatest.Open(t).Info().Node}, node{host: addSpare(t).Node, mode: 0o600}
	shell(t, "modprobe 8021q; ip link add link spare name spare.7 up type vlan id 7; ip address add "+podAddress+"/24 dev spare.7")
	withNodes(other, forbidden).rerun(t)
	withNodes(forbidden).rerun(t)
	withNodes(forbidden).run(t, "goverbs", "doctor", "-d", "spare.7").fails(t, "chmod a+rw "+forbidden.host)
}

// addBare adds a Soft-RoCE device on an interface that is up and has no address.
func addBare(t *testing.T, ifi, device string) {
	t.Helper()
	shell(t, fmt.Sprintf(`ip link add %[1]s type dummy; ip link set %[1]s addrgenmode none; ip link set %[1]s up
		rdma link add %[2]s type rxe netdev %[1]s`, ifi, device))
	t.Cleanup(func() { shell(t, "rdma link delete "+device+"; ip link delete "+ifi) })
}

func needSoftRoCE(t *testing.T) {
	t.Helper()
	if !isSoftRoCE(t) {
		need.SoftRoCE.Skip(t)
	}
}

func TestOpenPrefersAnAddress(t *testing.T) {
	needSoftRoCE(t)
	own := rdmatest.Open(t).Info()
	// Open skips a device whose node is missing.
	shell(t, "mv "+own.Node+" /dev/hidden")
	defer shell(t, "mv /dev/hidden "+own.Node)
	addBare(t, "one", "first")
	addBare(t, "two", "second")
	for _, step := range []struct{ address, where, device string }{
		{"", "", "first"},
		{"fe80::2", "two", "second"},
		{"169.254.0.1", "one", "first"},
		{"fd00:7::3", "two preferred_lft 0", "second"},
		{"fd00:7::1", "one preferred_lft 0", "first"},
		{"fd00:7::2", "two", "second"},
		{"198.51.100.1", "one", "first"},
	} {
		if step.address != "" {
			shell(t, "ip address add "+step.address+" dev "+step.where)
			awaitGID(t, openAs(t, step.device), step.address)
		}
		if got := openAs(t, "").Name(); got != step.device {
			t.Errorf("after adding %q, opened %s, want %s", step.address, got, step.device)
		}
	}
}

// The source is never a GID that nothing answers for, or an address whose interface
// is down, while there is another. A deprecated one yields only to its own scope.
func TestSourceIsOneThatPeersCanReach(t *testing.T) {
	needSoftRoCE(t)
	addBare(t, "one", "first")
	dev := openAs(t, "first")
	for _, step := range []struct{ script, added, want string }{
		// The GID that comes from the MAC address is before it, and nothing answers for that.
		{"ip address add fe80::1/64 dev one", "fe80::1", "fe80::1"},
		{"ip address add fd00:7::1/64 dev one preferred_lft 0", "fd00:7::1", "fd00:7::1"},
		{"ip address add fd00:7::2/64 dev one", "fd00:7::2", "fd00:7::2"},
		{"ip link add link one name mac type macvlan; ip address add 198.51.100.1/24 dev mac", "198.51.100.1", "fd00:7::2"},
	} {
		shell(t, step.script)
		awaitGID(t, dev, step.added)
		if got := defaultSource(t, dev); got.GID != gid(step.want) {
			t.Errorf("after %s, the source is %v, want %s", step.script, got, step.want)
		}
	}
}

func TestOpenOnABond(t *testing.T) {
	needSoftRoCE(t)
	addBare(t, "one", "first")
	addBare(t, "two", "second")
	shell(t, `modprobe bonding max_bonds=0; ip -batch - <<-END
			link add bond up type bond mode active-backup
			link set one down
			link set two down
			link set one master bond
			link set two master bond
			address add 198.51.100.1/24 dev bond
		END`)
	t.Cleanup(func() { shell(t, "ip link delete bond") })
	first, second := openAs(t, "one"), openAs(t, "two")
	if first.Name() != "first" || second.Name() != "second" {
		t.Fatalf("the members gave %s and %s", first.Name(), second.Name())
	}
	confined := rdmatest.Must(filtered(syscall.EAFNOSUPPORT, func() (*uverbs.Device, error) { return uverbs.Open("two") }))(t)
	rdmatest.Check(t, confined.Close())
	if confined.Name() != "second" {
		t.Errorf("without netlink, the member gave %s", confined.Name())
	}
	for _, c := range []struct {
		member          string
		active, standby *uverbs.Device
	}{{"one", first, second}, {"two", second, first}} {
		shell(t, "ip link set bond type bond active_slave "+c.member)
		awaitGID(t, c.active, "198.51.100.1")
		awaitNoGID(t, c.standby, "198.51.100.1")
		for _, name := range []string{"bond", "198.51.100.1"} {
			if got := openAs(t, name).Name(); got != c.active.Name() {
				t.Errorf("with %s active, %s gave %s", c.member, name, got)
			}
		}
	}
}

// The device on a bond's member has the same GIDs, but would never receive.
func TestOpenPrefersSoftRoCEOnTheBond(t *testing.T) {
	needSoftRoCE(t)
	own := rdmatest.Open(t).Info()
	shell(t, "mv "+own.Node+" /dev/hidden")
	defer shell(t, "mv /dev/hidden "+own.Node)
	addBare(t, "one", "lower")
	shell(t, `modprobe bonding max_bonds=0; modprobe 8021q; ip -batch - <<-END
			link add bond up type bond mode active-backup
			link set one down
			link set one master bond
			link add link bond name bond.7 up type vlan id 7
		END
		rdma link add upper type rxe netdev bond`)
	t.Cleanup(func() { shell(t, "rdma link delete upper; ip link delete bond") })
	for _, c := range []struct{ ifi, address string }{{"bond.7", "fd00:7::1"}, {"bond", "198.51.100.1"}} {
		shell(t, "ip address add "+c.address+" dev "+c.ifi)
		awaitGID(t, openAs(t, "lower"), c.address)
		awaitGID(t, openAs(t, "upper"), c.address)
		for _, name := range []string{"", c.ifi, c.address} {
			if got := openAs(t, name).Name(); got != "upper" {
				t.Errorf("with an address on %s, %q gave %s", c.ifi, name, got)
			}
		}
	}
}

func TestOpenChoosesThePort(t *testing.T) {
	testenv.Guest(t)
	named := rdmatest.Open(t)
	if named.Info().Ports < 2 {
		need.TwoPorts.Skip(t)
	}
	shell(t, "ip address add 198.51.100.1/24 dev ib0; ip address add 198.51.100.2/24 dev ib1")
	defer shell(t, "ip address delete 198.51.100.1/24 dev ib0; ip address delete 198.51.100.2/24 dev ib1")
	for number := 1; number <= 2; number++ {
		own := rdmatest.Must(named.GIDs(number))(t)[0]
		for _, name := range []string{own.GID.String(), fmt.Sprint("ib", number-1), fmt.Sprint("198.51.100.", number)} {
			confined := rdmatest.Must(filtered(syscall.EAFNOSUPPORT, func() (*uverbs.Device, error) { return uverbs.Open(name) }))(t)
			for _, dev := range []*uverbs.Device{openAs(t, name), confined} {
				a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{})
				write(t, a, b)
				qp, port := rdmatest.Must(a.QP.Query())(t).Path.Port, rdmatest.Must(dev.DefaultPort())(t).Number
				if qp != number || port != number {
					t.Errorf("%s gave a QP on port %d, and the default port %d; want %d", name, qp, port, number)
				}
			}
			// The other port stays usable, from its own address.
			a, b := rdmatest.NewPair(t, confined, uverbs.QPConfig{Port: 3 - number})
			write(t, a, b)
			rdmatest.Check(t, confined.Close())
		}
	}
}

func TestRenamedWhileOpen(t *testing.T) {
	testenv.Guest(t)
	dev := rdmatest.Open(t)
	want := rdmatest.Must(dev.PKeys(1))(t)
	shell(t, "rdma dev set "+dev.Name()+" name renamed")
	defer shell(t, "rdma dev set renamed name "+dev.Name())
	if got := rdmatest.Must(dev.PKeys(1))(t); !slices.Equal(got, want) {
		t.Errorf("the P_Keys are %v, want %v", got, want)
	}
	defaultSource(t, dev)
}
