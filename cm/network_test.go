package cm_test

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// addLink adds a dummy interface with an rxe device of the same name.
func (h *host) addLink(t *testing.T, name, prefix string) *host {
	t.Helper()
	if !h.isRxe() {
		need.SoftRoCE.Skip(t)
	}
	run(t, "ip link add "+name+" up type dummy")
	t.Cleanup(func() { run(t, "ip link delete "+name) })
	run(t, "ip address add "+prefix+" dev "+name)
	check(t, h.kernel.AddLink(patient(t), name, "rxe", name))
	added := &host{must(h.kernel.DeviceByName(patient(t), name))(t), netip.MustParsePrefix(prefix).Addr(), h.kernel}
	awaitGID(t, name, added.addr)
	return added
}

// transfer sends a message of several packets.
func transfer(t *testing.T, from, to *cm.Conn) {
	t.Helper()
	const size = 10_000
	source, sink := keep(from.QP().PD().Alloc(size, 0))(t), keep(to.QP().PD().Alloc(size, uverbs.RemoteWrite))(t)
	copy(source.Bytes(), pattern(size))
	must(from.QP().PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Local: source.All(), Remote: sink.Remote()}))(t)
	check(t, rdmatest.Await(t, from.QP().SendCQ(), 1)[0].Err())
	equal(t, "what was written", sink.Bytes(), pattern(size))
}

func TestMTUOptions(t *testing.T) {
	h := setUp(t).with(t, uverbs.FeatureConnect)
	for _, test := range []struct{ client, server, want uverbs.MTU }{{512, 0, 512}, {0, 512, 512}, {512, 256, 256}, {4096, 4096, h.port(t).MTU}} {
		l := h.listen(t, cm.Options{MTU: test.server})
		route := keep(cm.Resolve(patient(t), l.Addr().String(), cm.Options{MTU: test.client, TOS: new(uint8(106))}))(t)
		// What was posted outlasts a second request.
		must(must(route.NewQP(nil, uverbs.QPConfig{}))(t).PostRecv(uverbs.RecvWR{ID: 7}))(t)
		client, server := join(t, l, route, func(*cm.Request) {})
		for _, end := range []*cm.Conn{client, server} {
			attr := must(end.QP().Query())(t)
			equal(t, fmt.Sprintf("the MTU of %+v", test), attr.MTU, test.want)
			equal(t, "the TOS", attr.Path.TrafficClass, h.carried(t, 106))
		}
		equal(t, "the client's address", []netip.AddrPort{client.LocalAddr(), server.RemoteAddr()}, []netip.AddrPort{route.LocalAddr(), route.LocalAddr()})
		transfer(t, client, server)
		transfer(t, server, client)
		must(server.QP().PostSend(uverbs.SendWR{Op: uverbs.OpSend}))(t)
		equal(t, "the early receive", must(client.QP().RecvCQ().Next(patient(t)))(t).ID, 7)
	}
}

// Within one host both ends have the same interface, so it shrinks between two steps.
func TestMTUsThatDiffer(t *testing.T) {
	h, ctx := setUpKernel(t), patient(t)
	port := h.addLink(t, "port", "198.51.100.1/24")
	run(t, "ip link add link port name vlan up type vlan id 7")
	run(t, "ip address add 203.0.113.1/24 dev vlan")
	vlan := &host{port.Device, netip.MustParseAddr("203.0.113.1"), h.kernel}
	awaitGID(t, "port", vlan.addr)
	resolveJumbo := func(on *host) (*cm.Listener, *cm.Route) {
		run(t, "ip link set port mtu 9000")
		run(t, "ip link set vlan mtu 9000")
		l := on.listen(t, cm.Options{})
		return l, keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	}
	wantSmaller := func(client, server *cm.Conn) {
		t.Helper()
		equal(t, "the MTUs", []uverbs.MTU{must(client.QP().Query())(t).MTU, must(server.QP().Query())(t).MTU}, []uverbs.MTU{1024, 1024})
		transfer(t, client, server)
	}
	// The dialler notices its port, and the listener its interface.
	for link, on := range map[string]*host{"port": port, "vlan": vlan} {
		l, route := resolveJumbo(on)
		run(t, "ip link set "+link+" mtu 1500")
		wantSmaller(join(t, l, route, func(*cm.Request) {}))
	}

	// Only Accept opens the device, and so learns of the listener's port.
	l, route := resolveJumbo(port)
	connected := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
	request := must(l.Next(ctx))(t)
	run(t, "ip link set port mtu 1500")
	wantError(t, errorOf(request.Accept(ctx, nil)), "accept", syscall.EMSGSIZE, "MTU of 4096", `port 1 of "port" allows 1024`)
	server := keep(accept(ctx, l))(t)
	wantSmaller(keep(connected())(t), server)
}

func TestMTUWithC(t *testing.T) {
	h := setUpKernel(t).with(t, uverbs.FeatureConnect)
	p, address := h.startServer(t, "accept", "")
	c := keep(cm.Dial(patient(t), address.String(), nil, cm.Options{MTU: 512}))(t)
	p.expect(t, "CONNECT_REQUEST")
	equal(t, "the peer's MTU", p.expect(t, "QP").MTU, 512)
	echo(t, c)

	// The first refusal is never reported, since its peer asks again.
	l := h.listen(t, cm.Options{MTU: 512})
	connect(t, l, l.Addr().String(), cm.Options{})
	refusal := start(func() (*cm.Request, error) { return l.Next(patient(t)) })
	told := startPeer(t, "connect", l.Addr(), "data=C").expect(t, "REJECTED").Data
	asked := int(h.port(t).MTU)
	equal(t, "what librdmacm is told", told, padded(fmt.Appendf(nil, "goverbs: path MTU %d is above this end's 512;", asked), refusalRoom))
	request := keep(refusal())(t)
	equal(t, "the request", request.PrivateData(), padded([]byte("C"), requestRoom))
	wantError(t, errorOf(request.NewQP(nil, uverbs.QPConfig{})), "create QP for", syscall.EMSGSIZE)
	wantError(t, errorOf(request.Accept(patient(t), nil)), "accept", syscall.EMSGSIZE, fmt.Sprint("MTU of ", asked), "allows 512")
}

func TestZonesOfTwinAddresses(t *testing.T) {
	h := setUpKernel(t)
	l := keep(cm.Listen(":0", cm.Options{}))(t)
	names := []string{"left", "right"}
	for i, name := range names {
		h.addLink(t, name, fmt.Sprintf("198.51.100.%d/32", i+1))
		run(t, "ip address add fe80::1/64 nodad dev "+name)
		awaitGID(t, name, netip.MustParseAddr("fe80::1"))
	}
	for i, name := range names {
		twin := netip.MustParseAddr("fe80::1").WithZone(name)
		for _, source := range []netip.AddrPort{{}, netip.AddrPortFrom(netip.Addr{}, uint16(7001+i))} {
			client, server := connect(t, l, at(twin, l.Addr().Port()), cm.Options{Source: source})
			for _, end := range []*cm.Conn{client, server} {
				equal(t, "the addresses", []netip.Addr{end.LocalAddr().Addr(), end.RemoteAddr().Addr()}, []netip.Addr{twin, twin})
				equal(t, "the device", end.QP().PD().Device().Name(), name)
			}
		}
	}
}

func TestNeighbourChanges(t *testing.T) {
	h := setUpKernel(t)
	if !h.isRxe() {
		need.SoftRoCE.Skip(t)
	}
	l := h.listen(t, cm.Options{})
	client, server := connect(t, l, l.Addr().String(), cm.Options{})
	witness := halfConnect(t, l)
	keep(l.Next(patient(t)))(t)
	neighbour := fmt.Sprint(h.addr, " lladdr 02:00:00:00:00:99 dev ", h.netdev(t))
	run(t, "ip neigh replace "+neighbour)
	t.Cleanup(func() { run(t, "ip neigh delete "+neighbour) })
	// The kernel tells its IDs in the order of their age.
	wantEvent(t, witness, cmid.Unreachable)
	exchange(t, client, server)
	check(t, server.Disconnect(patient(t)))
	wantError(t, awaitEnd(t, client), "connection to", cm.ErrDisconnected)
}

func TestStalledHandshakesStarveNobody(t *testing.T) {
	const stalled = 20
	h := setUp(t).with(t, uverbs.FeatureConnect)
	l := h.listen(t, cm.Options{QP: tiny})
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	var accepts []func() (*cm.Conn, error)
	for qp := range uint32(stalled) {
		peer := halfConnectQP(t, l, 0x4000+qp)
		accepts = append(accepts, start(func() (*cm.Conn, error) { return accept(ctx, l) }))
		wantEvent(t, peer, cmid.ConnectResponse)
	}
	client, server := connect(t, l, l.Addr().String(), cm.Options{})
	exchange(t, client, server)
	cancel()
	for _, accepted := range accepts {
		wantError(t, errorOf(accepted()), "accept", context.Canceled)
	}
}

func TestDialAfterAReboot(t *testing.T) {
	h, ctx := setUp(t), patient(t)
	if !h.isRxe() && h.kernel != nil {
		need.SoftRoCE.Skip(t, "only its QP numbers can be foreseen, and the simulator's")
	}
	l := h.listen(t, cm.Options{})
	last := must(keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t).NewQP(nil, tiny))(t).Number()
	halfConnectQP(t, l, uint32(last+1))
	keep(l.Next(ctx))(t)
	client, server := connect(t, l, l.Addr().String(), cm.Options{})
	equal(t, "the QP that got through", client.QP().Number(), last+2)
	exchange(t, client, server)
}

func TestRenamedInterface(t *testing.T) {
	h, ctx := setUpKernel(t), patient(t)
	if !testenv.KernelAtLeast(6, 2) {
		need.NewKernel.Skip(t, "to rename an interface that is up")
	}
	h.addLink(t, "before", "198.51.100.1/24")
	run(t, "ip address add fe80::1/64 nodad dev before")
	awaitGID(t, "before", netip.MustParseAddr("fe80::1"))
	ud := keep(cm.ListenUD("[fe80::1%before]:0", cm.Options{}))(t)
	must(ud.NewQP(nil, tiny))(t)
	run(t, "ip link set before name after")
	t.Cleanup(func() { run(t, "ip link set after name before") })
	renamed := netip.MustParseAddr("fe80::1%after")
	asked := start(func() (*uverbs.AH, error) {
		to, _, err := ud.Lookup(ctx, at(renamed, ud.LocalAddr().Port()), nil)
		return to.AH, err
	})
	answered := start(func() (netip.Addr, error) {
		lookup, err := ud.Next(ctx)
		if err != nil {
			return netip.Addr{}, err
		}
		return lookup.RemoteAddr().Addr(), lookup.Accept(nil)
	})
	keep(asked())(t)
	equal(t, "who asked", must(answered())(t), renamed)
}
