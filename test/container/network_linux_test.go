package container

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

const podAddress, bridgedAddress = "198.51.100.1", "203.0.113.2"

func gid(address string) uverbs.GID { return uverbs.GIDFromAddr(netip.MustParseAddr(address)) }

// awaitGID returns an address's RoCE v2 entry, which the kernel adds in the background.
func awaitGID(t *testing.T, dev *uverbs.Device, address string) (entry uverbs.GIDEntry) {
	t.Helper()
	eventually(t, "a GID for "+address, func() bool {
		for _, entry = range rdmatest.Must(dev.GIDs(1))(t) {
			if entry.GID == gid(address) && entry.Type == uverbs.GIDTypeRoCEv2 {
				return true
			}
		}
		return false
	})
	return entry
}

// hostGID is the entry of the address that the guest gave its device.
func hostGID(t *testing.T, dev *uverbs.Device) uverbs.GIDEntry {
	t.Helper()
	if rdmatest.Must(dev.Port(1))(t).LinkLayer != uverbs.Ethernet {
		need.RoCE.Skip(t, "only RoCE addresses belong to a network namespace")
	}
	return awaitGID(t, dev, testenv.Addr(t).String())
}

// newNetwork adds a network namespace, and returns its path.
func newNetwork(t *testing.T, name string) string {
	t.Helper()
	shell(t, "ip netns add "+name)
	t.Cleanup(func() { shell(t, "ip netns delete "+name) })
	return "/run/netns/" + name
}

// addMacvlan gives a namespace podAddress, on a macvlan of the device's interface.
// Both have the given index, as happens when each namespace counts for itself.
func addMacvlan(t *testing.T, dev *uverbs.Device, index int, namespace string) {
	t.Helper()
	// Only from inside can that index be asked for. A macvlan on a macvlan is its sibling.
	shell(t, fmt.Sprintf(`ip link add first index 9999 link if%[1]d netns %[2]s type macvlan
		ip -n %[2]s -batch - <<-END
			link add net1 index %[1]d link first up type macvlan
			link delete first
			link set lo up
			address add %[3]s/24 dev net1
		END`, index, namespace, podAddress))
	t.Cleanup(func() { shell(t, "ip -n "+namespace+" link delete net1") })
	if entry := awaitGID(t, dev, podAddress); entry.Interface != index {
		t.Fatalf("%v is on interface %d, want %d", entry, entry.Interface, index)
	}
}

func isSoftRoCE(t *testing.T) bool { return strings.HasPrefix(testenv.Guest(t), "rxe") }

func needAdapter(t *testing.T) {
	t.Helper()
	if isSoftRoCE(t) {
		need.ConnectX.Skip(t, "Soft-RoCE sends and receives only in the first network namespace (rxe_net.c)")
	}
}

func TestNetworkWithoutTheInterface(t *testing.T) {
	if !inside() {
		c := withAllNodes(t)
		c.network = newNetwork(t, "bridged")
		shell(t, fmt.Sprintf(`modprobe dummy numdummies=0
			ip -n bridged -batch - <<-END
				link add eth0 index %d up mtu 600 type dummy
				address add %s/24 dev eth0
				route add %v dev eth0
			END`, hostGID(t, rdmatest.Open(t)).Interface, bridgedAddress, testenv.Addr(t)))
		c.rerun(t)
		return
	}
	dev := rdmatest.Open(t)
	host := hostGID(t, dev)
	words := []string{dev.Name(), host.GID.String(), "this network namespace lacks the interface"}
	side := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.RC})
	refused(t, errorOf(dev.SourceGID(1, uverbs.GID{})), uverbs.ErrNoGID, words...)
	refused(t, errorOf(side.QP.Endpoint()), uverbs.ErrNoGID, words...)
	refused(t, side.QP.Connect(uverbs.Endpoint{QP: side.QP.Number(), GID: host.GID}), uverbs.ErrNoGID, words...)
	refused(t, errorOf(side.PD.NewAH(uverbs.Path{GID: host.GID})), uverbs.ErrNoGID, words...)

	cannotConnect(t, testenv.Addr(t))

	t.Run("naming the host's address", func(t *testing.T) {
		for _, source := range []uverbs.GIDEntry{host, {GID: host.GID}} {
			a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC, Source: source})
			write(t, a, b)
			// The narrow interface here shares only its index with the host's.
			want := rdmatest.Must(dev.Port(1))(t).MTU
			if offered, used := rdmatest.Must(a.QP.Endpoint())(t).MTU, rdmatest.Must(a.QP.Query())(t).MTU; offered != want || used != want {
				t.Errorf("offered an MTU of %d and used %d, want %d", offered, used, want)
			}
		}
	})
}

func write(t *testing.T, a, b *rdmatest.Side) {
	t.Helper()
	rdmatest.Fill(a.MR.Bytes(), 1)
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, rdmatest.RegionSize), Remote: b.MR.Remote()})
	a.Succeed(t)
	if !slices.Equal(a.MR.Bytes(), b.MR.Bytes()) {
		t.Error("the data arrived damaged")
	}
}

// A pod with a macvlan interface sees its host's GIDs before its own.
func TestNetworkWithItsOwnAddress(t *testing.T) {
	needAdapter(t)
	dev := rdmatest.Open(t)
	if !inside() {
		c := withAllNodes(t)
		c.network = newNetwork(t, "pod")
		addMacvlan(t, dev, hostGID(t, dev).Interface, "pod")
		c.rerun(t)
		c.run(t, "goverbs", "doctor", "--timeout=1m").succeeds(t, "ok "+dev.Name()+"/1 gid index "+awaitGID(t, dev, podAddress).String())
		// The host, in turn, does not take the pod's address for being closer to a peer.
		if got := rdmatest.Must(dev.SourceGID(1, gid("198.51.100.2")))(t); got != hostGID(t, dev) {
			t.Errorf("the host chose %v", got)
		}
		return
	}
	own, host := awaitGID(t, dev, podAddress), hostGID(t, dev)
	for _, peer := range []uverbs.GID{{}, host.GID} {
		if got := rdmatest.Must(dev.SourceGID(1, peer))(t); got != own {
			t.Errorf("the source for %v is %v, want %v", peer, got, own)
		}
	}
	for _, source := range []uverbs.GIDEntry{{}, {Interface: own.Interface}} {
		a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC, Source: source})
		write(t, a, b)
		if got := rdmatest.Must(a.QP.Query())(t).Path.Source; got != own {
			t.Errorf("selecting %+v connected from %v, want %v", source, got, own)
		}
	}

	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.UD})
	b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, 1024)})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: a.MR.Slice(0, 8), To: a.To(t, b)})
	b.Succeed(t)
	if header := rdmatest.Must(uverbs.ParseGRH(b.MR.Bytes()))(t); header.Source != own.GID {
		t.Errorf("a datagram came from %v, want %v", header.Source, own.GID)
	}
	rdmatest.Check(t, dev.Close()) // to free its locked memory
	connect(t, own.GID.Addr())
}

// A macvlan without an address has no GID, and the host's are no stand-in for one.
func TestNetworkWithoutAnAddress(t *testing.T) {
	needAdapter(t)
	dev, network := rdmatest.Open(t), newNetwork(t, "pod")
	addMacvlan(t, dev, hostGID(t, dev).Interface, "pod")
	shell(t, "ip -n pod address flush dev net1")
	refused(t, within(network, func() error { return errorOf(dev.SourceGID(1, uverbs.GID{})) }), uverbs.ErrNoGID, "network namespace")
	host := testenv.Addr(t).String()
	refused(t, within(network, func() error { return errorOf(uverbs.Open(host)) }), uverbs.ErrNoDevice, "in this network namespace")
	refused(t, within(network, func() error { return errorOf(uverbs.Open("net1")) }), uverbs.ErrNoDevice, "give it an address")

	shell(t, "ip -n pod address add fd00:7::1/64 dev net1 nodad")
	want := awaitGID(t, dev, "fd00:7::1")
	for _, name := range []string{"", dev.Name(), "net1", "fd00:7::1"} {
		rdmatest.Check(t, within(network, func() error {
			pod, err := uverbs.Open(name)
			if err != nil {
				return err
			}
			got, err := pod.SourceGID(1, uverbs.GID{})
			if got != want {
				t.Errorf("Open(%q) has the source %v, want %v", name, got, want)
			}
			return errors.Join(err, pod.Close())
		}))
	}
}

// What a Device has learnt of an address ends when the address moves to another
// namespace, even if it comes back to the same slot from the same interface.
func TestPathsForgetAddresses(t *testing.T) {
	testenv.Guest(t)
	addSpare(t)
	dev := openAs(t, "spare")
	newNetwork(t, "pod")
	// Without a link-local address beside it, the address keeps its slot.
	shell(t, `ip link add link spare name mover index 777 type macvlan; ip link set mover addrgenmode none; ip link set mover up
		ip address add `+podAddress+`/24 dev mover; ip neighbor add 198.51.100.2 lladdr 02:00:00:00:00:02 dev mover`)
	before := awaitGID(t, dev, podAddress)
	source := func() uverbs.GID {
		side := rdmatest.NewSide(t, dev, uverbs.QPConfig{})
		defer side.MR.Close()
		defer side.QP.Close() // or it would keep the slot
		if err := side.QP.Connect(uverbs.Endpoint{QP: side.QP.Number(), GID: gid("198.51.100.2")}); err != nil {
			return uverbs.GID{}
		}
		return rdmatest.Must(side.QP.Query())(t).Path.Source.GID
	}
	if got := source(); got != before.GID {
		t.Fatalf("connected from %v, want %v", got, before.GID)
	}
	shell(t, "ip link set mover netns pod; ip -n pod address add "+podAddress+"/24 dev mover; ip route add 198.51.100.0/24 dev spare")
	if after := awaitGID(t, dev, podAddress); after != before {
		t.Fatalf("%+v became %+v", before, after)
	}
	eventually(t, "the host's own address", func() bool { return source() == gid(spareAddress) })
}

// within runs f on a thread in a network namespace.
func within(network string, f func() error) error {
	return onSpareThread(func() error {
		if err := enter(network); err != nil {
			return err
		}
		return f()
	})
}

func TestPathsRememberAddresses(t *testing.T) {
	testenv.Guest(t)
	dev := rdmatest.Open(t)
	pd, path := rdmatest.Must(dev.NewPD())(t), uverbs.Path{GID: hostGID(t, dev).GID}
	newAH := func() error { return errorOf(pd.NewAH(path)) }
	refused(t, within(newNetwork(t, "empty"), newAH), uverbs.ErrNoGID, "network namespace")
	// A refusal is not remembered.
	rdmatest.Check(t, newAH())

	// Reading the namespace's addresses takes a socket.
	var limit syscall.Rlimit
	rdmatest.Check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	rdmatest.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	defer func() { rdmatest.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	refused(t, errorOf(dev.SourceGID(1, path.GID)), syscall.EMFILE, "network namespace's interfaces")
	rdmatest.Check(t, newAH())
}

func TestExclusiveMode(t *testing.T) {
	testenv.Guest(t)
	name := testenv.Device(t)
	if inside() {
		if devices := rdmatest.Must(uverbs.Devices())(t); len(devices) > 0 {
			t.Errorf("listed %v", devices)
		}
		for _, name := range []string{"", name} {
			refused(t, errorOf(uverbs.Open(name)), uverbs.ErrNoDevice, "exclusive to one network namespace", "rdma dev set")
		}
		return
	}
	ctx, conn := rdmatest.Context(t), rdmatest.Must(netlink.Dial())(t)
	defer conn.Close()
	// The mode cannot change until the kernel has disposed of all other namespaces.
	eventually(t, "exclusive mode", func() bool {
		err := conn.SetNamespaceMode(ctx, netlink.NamespaceExclusive)
		if !errors.Is(err, syscall.EBUSY) {
			rdmatest.Check(t, err)
		}
		return err == nil
	})
	defer eventually(t, "shared mode", func() bool { return conn.SetNamespaceMode(ctx, netlink.NamespaceShared) == nil })

	t.Run("the device is elsewhere", func(t *testing.T) {
		c := withAllNodes(t)
		c.network = newNetwork(t, "empty")
		c.rerun(t)
	})

	t.Run("the device is here", func(t *testing.T) {
		needAdapter(t)
		network, dev := newNetwork(t, "owner"), rdmatest.Open(t)
		addMacvlan(t, dev, hostGID(t, dev).Interface, "owner")
		rdmatest.Check(t, dev.Close())
		rdmatest.Check(t, conn.Move(ctx, dev.Info().Index, network))
		owner := rdmatest.Must(netlink.DialNamespace(network))(t)
		defer owner.Close()
		defer func() { rdmatest.Check(t, owner.Move(ctx, dev.Info().Index, "/proc/self/ns/net")) }()
		c := withAllNodes(t)
		c.network = network
		c.transfers(t, name)
	})
}
