package cm_test

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// What include/rdma/ib_cm.h leaves for a program in each message.
const requestRoom, replyRoom, refusalRoom, lookupRoom, answerRoom = 56, 196, 148, 180, 136

func TestKernelSeesTheConnection(t *testing.T) {
	h := setUpKernel(t)
	client, server := h.pair(t)
	exchange(t, client, server)
	ids, qps := collect(t, h.kernel.CMIDs(t.Context(), h.Index)), collect(t, h.kernel.QPs(t.Context(), h.Index))
	for end, peer := range map[*cm.Conn]*cm.Conn{client: server, server: client} {
		number := end.QP().Number()
		if !slices.ContainsFunc(ids, func(id netlink.CMID) bool {
			return id.State == netlink.CMConnect && id.PortSpace == netlink.SpaceTCP && id.QP.Value == number &&
				id.Source == end.LocalAddr() && id.Destination == end.RemoteAddr()
		}) {
			t.Errorf("no ID joins QP %d at %v to %v: %+v", number, end.LocalAddr(), end.RemoteAddr(), ids)
		}
		if !slices.ContainsFunc(qps, func(qp netlink.QP) bool {
			return qp.Number == number && qp.Type == netlink.QPRC && qp.State == netlink.QPRTS && (qp.PeerQP.Value == peer.QP().Number() || h.isIWARP(t))
		}) {
			t.Errorf("QP %d is not ready to send to its peer: %+v", number, qps)
		}
		equal(t, "the peer's address", end.RemoteAddr(), peer.LocalAddr())
		check(t, end.Err())
	}
}

func TestPrivateData(t *testing.T) {
	l, ctx := setUp(t).listen(t, cm.Options{}), patient(t)
	address := l.Addr().String()
	for _, size := range []struct{ request, reply, refusal int }{{0, 0, 0}, {5, 5, 5}, {requestRoom, replyRoom, refusalRoom}} {
		dialled := dial(ctx, address, pattern(size.request), cm.Options{})
		request := must(l.Next(ctx))(t)
		clear(request.PrivateData())
		equal(t, "the request", request.PrivateData(), padded(pattern(size.request), requestRoom))
		server := keep(request.Accept(ctx, pattern(size.reply)))(t)
		equal(t, "the server's copy", server.PrivateData(), request.PrivateData())
		equal(t, "the reply", keep(dialled())(t).PrivateData(), padded(pattern(size.reply), replyRoom))

		dialled = dial(ctx, address, nil, cm.Options{})
		check(t, must(l.Next(ctx))(t).Reject(pattern(size.refusal)))
		wantError(t, errorOf(dialled()), "connect", syscall.ECONNREFUSED, address, "rejected by the peer")
		wantRefusal(t, errorOf(dialled()), cm.RejectError{Reason: 28, PrivateData: padded(pattern(size.refusal), refusalRoom)})
	}
}

func TestTooMuchPrivateData(t *testing.T) {
	l, ctx := setUp(t).listen(t, cm.Options{}), patient(t)
	address := l.Addr().String()
	// 256 more would pass if the length were first narrowed to the kernel's byte.
	for _, excess := range []int{1, 256} {
		route := must(cm.Resolve(ctx, address, cm.Options{}))(t)
		wantError(t, errorOf(route.Connect(ctx, pattern(requestRoom+excess))), "connect", syscall.EINVAL, "limit of 56")

		dialled := dial(ctx, address, nil, cm.Options{})
		wantError(t, errorOf(must(l.Next(ctx))(t).Accept(ctx, pattern(replyRoom+excess))), "accept", syscall.EINVAL, "limit of 196")
		wantError(t, errorOf(dialled()), "connect", syscall.ECONNREFUSED)

		dialled = dial(ctx, address, nil, cm.Options{})
		wantError(t, must(l.Next(ctx))(t).Reject(pattern(refusalRoom+excess)), "reject", syscall.EINVAL, "limit of 148")
		wantRefusal(t, errorOf(dialled()), cm.RejectError{Reason: cm.RejectByPeer, PrivateData: make([]byte, refusalRoom)})
	}
}

type depths struct{ Reads, Serves int }

func depthsOf(t *testing.T, c *cm.Conn) depths {
	attr := must(c.QP().Query())(t)
	return depths{attr.ReadDepth, attr.ResponderDepth}
}

// read has reader fetch some of its peer's memory, more times at once than any depth.
func read(t *testing.T, reader, peer *cm.Conn) error {
	const reads = 20
	from, into := sideOf(t, peer.QP()), sideOf(t, reader.QP())
	copy(from.MR.Bytes(), pattern(from.MR.Len()))
	wr := uverbs.SendWR{Op: uverbs.OpRead, Local: into.MR.Slice(0, into.MR.Len()), Remote: from.MR.Remote()}
	if _, err := into.QP.PostSend(slices.Repeat([]uverbs.SendWR{wr}, reads)...); err != nil {
		return err
	}
	for range reads {
		into.Succeed(t)
	}
	equal(t, "what was read", into.MR.Bytes(), from.MR.Bytes())
	return nil
}

// The depths are powers of two, to which both devices round.
func TestReadDepths(t *testing.T) {
	h := setUp(t)
	for name, test := range map[string]struct {
		client, server depths
		want           depths // the client's, and the reverse of the server's
	}{
		"defaults":          {want: depths{16, 16}},
		"client asks less":  {client: depths{2, 4}, want: depths{2, 4}},
		"server asks less":  {server: depths{2, 4}, want: depths{4, 2}},
		"each limits one":   {client: depths{8, 1}, server: depths{16, 2}, want: depths{2, 1}},
		"client reads none": {client: depths{-1, 4}, want: depths{0, 4}},
		"client serves none, nor does the server": {client: depths{4, -1}, server: depths{4, -1}},
	} {
		t.Run(name, func(t *testing.T) {
			l := h.listen(t, cm.Options{ReadDepth: test.server.Reads, ResponderDepth: test.server.Serves})
			client, server := connect(t, l, l.Addr().String(), cm.Options{ReadDepth: test.client.Reads, ResponderDepth: test.client.Serves})
			if h.isIWARP(t) { // The kernel has a listener serve all that the dialler asks.
				test.want.Reads = max(cmp.Or(test.client.Reads, 16), 0)
			}
			reported := test.want
			if !h.isSoftware() { // mlx5 keeps a logarithm.
				reported = depths{max(reported.Reads, 1), max(reported.Serves, 1)}
			}
			equal(t, "the client's depths", depthsOf(t, client), reported)
			equal(t, "the server's depths", depthsOf(t, server), depths{reported.Serves, reported.Reads})
			equal(t, "whether the client can read", read(t, client, server) == nil, test.want.Reads > 0)
			equal(t, "whether the server can read", read(t, server, client) == nil, test.want.Serves > 0)
			exchange(t, client, server)
		})
	}
}

func TestOptionsAboveTheDevicesLimits(t *testing.T) {
	h, ctx := setUp(t), patient(t)
	l, limits := h.listen(t, cm.Options{}), rdmatest.Open(t).Attr()
	_, err := cm.Dial(ctx, l.Addr().String(), nil, cm.Options{ReadDepth: limits.MaxReadDepth + 1})
	wantError(t, err, "connect", syscall.EINVAL, "ReadDepth", fmt.Sprint("limit of ", limits.MaxReadDepth))
	own := must(rdmatest.Open(t).NewCQ(uverbs.CQConfig{}))(t)
	for _, addr := range append(h.wildcards(netip.IPv6Unspecified()), h.addr) {
		for field, options := range map[string]cm.Options{
			"RecvSGEs":  {QP: uverbs.QPConfig{RecvSGEs: 1000, SendCQ: own}},
			"ReadDepth": {ReadDepth: 255}, "ResponderDepth": {ResponderDepth: 255},
			"SendSGEs": {QP: uverbs.QPConfig{SendSGEs: 1000}}, "Type": {QP: uverbs.QPConfig{Type: uverbs.UC}},
			"Depth": {QP: uverbs.QPConfig{RecvDepth: 1 << 24}},
		} {
			wantError(t, errorOf(cm.Listen(at(addr, 0), options)), "listen", syscall.EINVAL, field)
		}
	}
}

func TestRetries(t *testing.T) {
	type retries struct{ Retries, RNRRetries int }
	h := setUp(t).with(t, uverbs.FeatureConnect)
	const none = uverbs.NoRetries
	for _, test := range []struct{ client, server, wantClient, wantServer retries }{
		{wantClient: retries{6, 7}, wantServer: retries{6, 7}},
		{client: retries{3, 2}, wantClient: retries{3, 2}, wantServer: retries{3, 2}},
		// A reply has no room for Retries.
		{server: retries{4, 5}, wantClient: retries{6, 5}, wantServer: retries{4, 5}},
		{client: retries{none, none}, server: retries{7, 1}, wantServer: retries{7, 1}},
		{client: retries{none, none}},
	} {
		l := h.listen(t, cm.Options{Retries: test.server.Retries, RNRRetries: test.server.RNRRetries})
		client, server := connect(t, l, l.Addr().String(), cm.Options{Retries: test.client.Retries, RNRRetries: test.client.RNRRetries})
		for end, want := range map[*cm.Conn]retries{client: test.wantClient, server: test.wantServer} {
			attr := must(end.QP().Query())(t)
			equal(t, fmt.Sprintf("the retries of %+v", test), retries{attr.Retries, attr.RNRRetries}, want)
		}
		if test.wantClient.RNRRetries != 7 {
			must(client.QP().PostSend(uverbs.SendWR{Op: uverbs.OpSend}))(t)
			equal(t, "a send that finds no receive", rdmatest.Await(t, client.QP().SendCQ(), 1)[0].Status, uverbs.StatusRNRRetryExceeded)
		}
	}
}

func TestTimers(t *testing.T) {
	const ackTimeout, rnrTimer = 4096 << 17 * time.Nanosecond, 10240 * time.Microsecond
	l := setUp(t).with(t, uverbs.FeatureConnect).listen(t, cm.Options{AckTimeout: uverbs.Forever})
	client, server := connect(t, l, l.Addr().String(), cm.Options{AckTimeout: ackTimeout, RNRTimer: rnrTimer})
	for end, want := range map[*cm.Conn][]time.Duration{client: {ackTimeout, rnrTimer}, server: {uverbs.Forever, 640 * time.Microsecond}} {
		attr := must(end.QP().Query())(t)
		equal(t, "the timers", []time.Duration{attr.AckTimeout, attr.RNRTimer}, want)
	}
}

// wantTOS has a client ask for a type of service, and checks what both ends get.
func (h *host) wantTOS(t *testing.T, asked *uint8, want uint8) {
	l := h.listen(t, cm.Options{TOS: new(uint8(32))})
	client, server := connect(t, l, l.Addr().String(), cm.Options{TOS: asked})
	equal(t, "the client's TOS", must(client.QP().Query())(t).Path.TrafficClass, h.carried(t, want))
	equal(t, "the server's TOS", must(server.QP().Query())(t).Path.TrafficClass, h.carried(t, want))
	exchange(t, client, server)
}

func TestTOS(t *testing.T) {
	h := setUp(t)
	h.wantTOS(t, nil, 0)
	h.wantTOS(t, new(uint8(106)), 106)
}

// ipv6 returns the interface's routable address, and its link-local one with the zone.
func (h *host) ipv6(t *testing.T) (routable, linkLocal netip.Addr) {
	link := must(net.InterfaceByName(h.netdev(t)))(t)
	for _, prefix := range must(link.Addrs())(t) {
		switch addr := netip.MustParsePrefix(prefix.String()).Addr(); {
		case addr.Is4():
		case addr.IsLinkLocalUnicast():
			linkLocal = addr.WithZone(link.Name)
		default:
			routable = addr
		}
	}
	return routable, linkLocal
}

func TestAddresses(t *testing.T) {
	h := setUpKernel(t)
	roce := h.isRoCE(t)
	routable, linkLocal := h.ipv6(t)
	// The interface's own link-local address may still be on trial, or never leave it.
	linkLocal = netip.MustParseAddr("fe80::4791").WithZone(linkLocal.Zone())
	run(t, "ip address add fe80::4791/64 nodad dev "+linkLocal.Zone())
	t.Cleanup(func() { run(t, "ip address delete fe80::4791/64 dev "+linkLocal.Zone()) })
	awaitGID(t, h.Name, linkLocal)
	index := must(net.InterfaceByName(linkLocal.Zone()))(t).Index

	hosts := must(os.ReadFile("/etc/hosts"))(t)
	t.Cleanup(func() { check(t, os.WriteFile("/etc/hosts", hosts, 0)) })
	check(t, os.WriteFile("/etc/hosts", fmt.Appendf(nil, "%v both.test\n%v both.test second.test\n::1 second.test\n"+
		"127.0.1.1 debian.test\n%[1]v debian.test\n", routable, h.addr), 0))

	for _, test := range []struct {
		listen, dial string
		want         netip.Addr
	}{
		{h.addr.String(), h.addr.String(), h.addr},
		{"::ffff:" + h.addr.String(), "::ffff:" + h.addr.String(), h.addr},
		{routable.String(), routable.String(), routable},
		{linkLocal.String(), linkLocal.String(), linkLocal},
		{"::", fmt.Sprint("fe80::4791%", index), linkLocal},
		{"", h.addr.String(), h.addr},
		{"", routable.String(), routable},
		{"0.0.0.0", h.addr.String(), h.addr},
		{"both.test", h.addr.String(), h.addr},
		{"", "second.test", h.addr},
		{h.addr.String(), "both.test", h.addr},
		{routable.String(), "both.test", routable},
		{"debian.test", "debian.test", routable},
	} {
		t.Run(test.listen+" from "+test.dial, func(t *testing.T) {
			l := keep(cm.Listen(net.JoinHostPort(test.listen, "0"), cm.Options{}))(t)
			want := netip.AddrPortFrom(test.want, l.Addr().Port())
			client, server := connect(t, l, net.JoinHostPort(test.dial, fmt.Sprint(want.Port())), cm.Options{})
			equal(t, "the client's peer", client.RemoteAddr(), want)
			equal(t, "the server's own address", server.LocalAddr(), want)
			equal(t, "the server's peer", server.RemoteAddr(), client.LocalAddr())
			if roce {
				equal(t, "the QP's peer", must(client.QP().Query())(t).Path.GID, uverbs.GIDFromAddr(test.want))
			}
			exchange(t, client, server)
		})
	}

	l := keep(cm.Listen("0.0.0.0:0", cm.Options{}))(t)
	wantError(t, errorOf(cm.Dial(patient(t), at(routable, l.Addr().Port()), nil, cm.Options{})), "connect", syscall.ECONNREFUSED)
	// The loopback address fails too, but says less.
	wantError(t, errorOf(cm.Dial(patient(t), "second.test:1", nil, cm.Options{})), "connect", syscall.ECONNREFUSED, "[::1]:1")

	// Were the other address tried, nobody would answer.
	l = keep(cm.Listen(":0", cm.Options{}))(t)
	dialled := dial(patient(t), fmt.Sprint("both.test:", l.Addr().Port()), nil, cm.Options{})
	check(t, must(l.Next(patient(t)))(t).Reject([]byte("busy")))
	wantError(t, errorOf(dialled()), "connect", syscall.ECONNREFUSED, "rejected by the peer")
}

func awaitGID(t *testing.T, device string, addr netip.Addr) {
	dev := must(uverbs.Open(device))(t)
	defer dev.Close()
	if must(dev.Port(1))(t).LinkLayer != uverbs.Ethernet {
		return // Only RoCE's addresses are GIDs.
	}
	eventually(t, func() string {
		if slices.ContainsFunc(must(dev.GIDs(1))(t), func(e uverbs.GIDEntry) bool {
			return e.GID == uverbs.GIDFromAddr(addr) && e.Type == uverbs.GIDTypeRoCEv2
		}) {
			return ""
		}
		return fmt.Sprint(device, " has no GID for ", addr)
	})
}

func TestWildcardIgnoresBindV6Only(t *testing.T) {
	const setting = "/proc/sys/net/ipv6/bindv6only"
	h := setUpKernel(t)
	check(t, os.WriteFile(setting, []byte("1"), 0))
	t.Cleanup(func() { check(t, os.WriteFile(setting, []byte("0"), 0)) })
	l := keep(cm.Listen(":0", cm.Options{}))(t)
	client, server := connect(t, l, at(h.addr, l.Addr().Port()), cm.Options{})
	exchange(t, client, server)
}

// wantSource dials from a source, and checks the address that results.
func (h *host) wantSource(t *testing.T, l *cm.Listener, source, want netip.AddrPort) {
	client, server := connect(t, l, l.Addr().String(), cm.Options{Source: source})
	equal(t, "the server's peer", server.RemoteAddr(), want)
	if h.isRoCE(t) {
		equal(t, "the QP's source", must(client.QP().Query())(t).Path.Source.GID, uverbs.GIDFromAddr(want.Addr()))
	}
	exchange(t, client, server)
}

func TestSource(t *testing.T) {
	h := setUp(t)
	l := h.listen(t, cm.Options{})
	for i, source := range []netip.Addr{h.addr, netip.IPv4Unspecified(), netip.IPv6Unspecified(), {}} {
		port := uint16(7001 + i)
		h.wantSource(t, l, netip.AddrPortFrom(source, port), netip.AddrPortFrom(h.addr, port))
	}
	resolveFrom := func(source string) error {
		return errorOf(cm.Resolve(patient(t), l.Addr().String(), cm.Options{Source: netip.MustParseAddrPort(source)}))
	}
	wantError(t, resolveFrom(l.Addr().String()), "resolve address", syscall.EADDRINUSE)
	wantError(t, resolveFrom("192.0.2.78:0"), "resolve address", syscall.EADDRNOTAVAIL, "source address")
	wantError(t, resolveFrom("[fd00:4791::1]:0"), "resolve address", syscall.EINVAL, "another IP family")
}

func TestSecondSource(t *testing.T) {
	h, other := setUpKernel(t), netip.MustParseAddrPort("192.0.2.77:7001")
	run(t, "ip address add 192.0.2.77/24 dev "+h.netdev(t))
	defer run(t, "ip address delete 192.0.2.77/24 dev "+h.netdev(t))
	awaitGID(t, h.Name, other.Addr())
	h.wantSource(t, h.listen(t, cm.Options{}), other, other)
}

func TestTwoDevices(t *testing.T) {
	h := setUpKernel(t)
	second := h.second(t)
	l, ctx := keep(cm.Listen(":0", cm.Options{}))(t), patient(t)
	for _, on := range []*host{h, second, h} {
		route := keep(cm.Resolve(ctx, at(on.addr, l.Addr().Port()), cm.Options{}))(t)
		client, server := join(t, l, route, func(request *cm.Request) {
			device, _ := request.DevicePort()
			equal(t, "the request's device", device, on.Index)
		})
		equal(t, "the client's device", client.QP().PD().Device().Name(), on.Name)
		equal(t, "the server's device", server.QP().PD().Device().Name(), on.Name)
		exchange(t, client, server)
	}

	route := keep(cm.Resolve(ctx, at(second.addr, l.Addr().Port()), cm.Options{}))(t)
	pd := must(rdmatest.Open(t).NewPD())(t)
	wantError(t, errorOf(route.NewQP(pd, uverbs.QPConfig{})), "create QP for", syscall.EINVAL, h.Name)
}

func (h *host) second(t *testing.T) *host {
	addr, err := netip.ParseAddr(os.Getenv(testenv.AddrVar + "2"))
	if err != nil {
		need.TwoDevices.Skip(t)
	}
	return &host{must(h.kernel.DeviceByName(t.Context(), os.Getenv(testenv.DeviceVar+"2")))(t), addr, h.kernel}
}
