package conformance

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// firstPort returns the port that a QP gets by default.
func firstPort(t *testing.T, dev *uverbs.Device) uverbs.Port {
	t.Helper()
	for number := range dev.Info().Ports {
		if port := rdmatest.Must(dev.Port(number + 1))(t); port.State == uverbs.PortActive {
			return port
		}
	}
	t.Fatalf("%s has no active port", dev.Name())
	return uverbs.Port{}
}

// eachSource runs a subtest with one address of each kind that the port has.
func eachSource(t *testing.T, dev *uverbs.Device, test func(*testing.T, uverbs.GIDEntry)) {
	t.Helper()
	needs(t, dev, uverbs.FeatureConnect) // Only InfiniBand and RoCE have global headers.
	var kinds []string
	for _, entry := range rdmatest.Must(dev.GIDs(firstPort(t, dev).Number))(t) {
		kind := entry.Type.String()
		switch addr := entry.GID.Addr(); {
		case entry.Type == uverbs.GIDTypeIB:
		case addr.Is4():
			kind += " IPv4"
		case addr.IsLinkLocalUnicast():
			continue // The default entry is there even if the interface lacks the address.
		default:
			kind += " IPv6"
		}
		if !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
			t.Run(kind, func(t *testing.T) { test(t, entry) })
		}
	}
	if rdmatest.Simulated() != nil || os.Getenv(testenv.GuestVar) != "" {
		want := 4
		if firstPort(t, dev).LinkLayer == uverbs.InfiniBand {
			want = 1
		} else if isRXE(dev) {
			want = 2
		}
		equal(t, fmt.Sprint("the number of kinds in ", kinds), len(kinds), want)
	}
}

// The low bits of a traffic class are ECN, which a device may set as it likes.
const trafficClass, ecnBits, flowLabel = 26 << 2, 3, 0xabcde

func TestConnectedPath(t *testing.T) {
	dev := rdmatest.Open(t)
	eachSource(t, dev, func(t *testing.T, source uverbs.GIDEntry) {
		config := uverbs.QPConfig{Source: source}
		l := join(t, rdmatest.NewSide(t, dev, config), rdmatest.NewSide(t, dev, config),
			uverbs.ConnectOptions{TrafficClass: trafficClass, FlowLabel: flowLabel, HopLimit: 9, ServiceLevel: 3})
		l.ping(t)
		port, endpoint := portOf(t, l.a), rdmatest.Must(l.a.QP.Endpoint())(t)
		equal(t, "the endpoint's address", uverbs.GIDEntry{GID: endpoint.GID, Type: endpoint.GIDType}, uverbs.GIDEntry{GID: source.GID, Type: source.Type})
		got, want := rdmatest.Must(l.a.QP.Query())(t).Path, uverbs.Path{
			GID: source.GID, LID: port.LID, Port: port.Number, Source: source, Global: true,
			TrafficClass: trafficClass, FlowLabel: flowLabel, HopLimit: 9, ServiceLevel: 3,
		}
		if port.LinkLayer == uverbs.Ethernet {
			// The kernel takes the one from the route, and neither driver reports the other.
			want.HopLimit, want.ServiceLevel = got.HopLimit, 0
		}
		equal(t, "the path", got, want)
	})
}

// deliver sends a datagram from a to b, into a buffer whose old bytes look like the
// start of an IPv6 header.
func deliver(t *testing.T, a, b *rdmatest.Side, to uverbs.Destination) (uverbs.Completion, []byte) {
	t.Helper()
	payload, room := []byte("a datagram"), b.MR.Slice(0, 100)
	copy(room.Bytes(), bytes.Repeat([]byte{0x60}, room.Len()))
	b.Recv(t, uverbs.RecvWR{Local: room})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: payload, To: to})
	a.Succeed(t)
	wc := expect(t, b, done(0, uverbs.OpRecv, uverbs.GRHLen+len(payload)))[0]
	sameBytes(t, "the payload", room.Bytes()[uverbs.GRHLen:wc.Len], payload)
	equal(t, "the sender", wc.SourceQP, a.QP.Number())
	return wc, room.Bytes()
}

func destination(t *testing.T, from *rdmatest.Side, path uverbs.Path, qp uverbs.QPN) uverbs.Destination {
	t.Helper()
	return uverbs.Destination{AH: rdmatest.Must(from.PD.NewAH(path))(t), QP: qp, QKey: from.QP.Config().QKey}
}

// reply answers a datagram that b received from a.
func reply(t *testing.T, a, b *rdmatest.Side, wc uverbs.Completion, buffer []byte) (uverbs.Completion, []byte) {
	t.Helper()
	return deliver(t, b, a, destination(t, b, rdmatest.Must(b.QP.ReplyPath(wc, buffer))(t), wc.SourceQP))
}

func headerOf(t *testing.T, wc uverbs.Completion, buffer []byte) uverbs.GRH {
	t.Helper()
	equal(t, "the flags", wc.Flags, uverbs.HasGRH)
	header := rdmatest.Must(uverbs.ParseGRH(buffer))(t)
	header.TrafficClass &^= ecnBits
	return header
}

var datagrams = uverbs.QPConfig{Type: uverbs.UD, QKey: 0x11223344}

func TestDatagramHeader(t *testing.T) {
	dev := rdmatest.Open(t)
	a, b := rdmatest.NewPair(t, dev, datagrams)
	eachSource(t, dev, func(t *testing.T, source uverbs.GIDEntry) {
		path := uverbs.Path{GID: source.GID, LID: portOf(t, a).LID, Source: source, TrafficClass: trafficClass, FlowLabel: flowLabel, HopLimit: 9}
		want := uverbs.GRH{
			Source: source.GID, Destination: source.GID, UDP: source.Type == uverbs.GIDTypeRoCEv2,
			TrafficClass: trafficClass, FlowLabel: flowLabel, HopLimit: 9,
		}
		if want.UDP && source.GID.Addr().Is4() || isRXE(dev) {
			want.FlowLabel = 0 // IPv4 has none, and rxe sends none.
		}
		wc, buffer := deliver(t, a, b, destination(t, a, path, b.QP.Number()))
		got := headerOf(t, wc, buffer)
		if isRXE(dev) {
			want.HopLimit = got.HopLimit // The kernel takes it from the route.
		}
		equal(t, "the header", got, want)

		wc, buffer = reply(t, a, b, wc, buffer)
		if !isRXE(dev) {
			want.HopLimit = 64
		}
		equal(t, "the reply's header", headerOf(t, wc, buffer), want)
	})
}

func TestLIDs(t *testing.T) {
	dev := rdmatest.Open(t)
	port := firstPort(t, dev)
	if port.LinkLayer != uverbs.InfiniBand {
		need.InfiniBand.Skip(t)
	}
	a, b := rdmatest.NewPair(t, dev, datagrams)
	expectError(t, errorOf(a.PD.NewAH(uverbs.Path{})), syscall.EINVAL, "LID")
	path := uverbs.Path{LID: port.LID, ServiceLevel: 5}
	want := uverbs.Completion{SourceLID: port.LID, ServiceLevel: 5}
	if port.GRHRequired {
		expectError(t, errorOf(a.PD.NewAH(path)), syscall.EINVAL, "GID")
		path.GID, want.Flags = rdmatest.Must(b.QP.Endpoint())(t).GID, uverbs.HasGRH
	}
	there, buffer := deliver(t, a, b, destination(t, a, path, b.QP.Number()))
	back, _ := reply(t, a, b, there, buffer)
	for _, wc := range []uverbs.Completion{there, back} {
		equal(t, "the sender", uverbs.Completion{SourceLID: wc.SourceLID, ServiceLevel: wc.ServiceLevel, Flags: wc.Flags}, want)
	}

	got := rdmatest.Must(newLink(t, dev, uverbs.QPConfig{}).a.QP.Query())(t).Path
	equal(t, "a connection's LID", got.LID, port.LID)
	equal(t, "whether it has a global header", got.Global, port.GRHRequired)
}

func TestDatagramDestinations(t *testing.T) {
	dev := rdmatest.Open(t)
	a, b := rdmatest.NewPair(t, dev, datagrams)
	c := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.UD, QKey: 5})
	rdmatest.Check(t, c.QP.Activate())
	toB, toC := a.To(t, b), a.To(t, c)
	wrongKey := toB
	wrongKey.QKey++
	b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, 64)})
	c.Recv(t, uverbs.RecvWR{Local: c.MR.Slice(0, 64)})
	for imm, to := range []uverbs.Destination{wrongKey, toC, toB} {
		a.Send(t, uverbs.SendWR{Op: uverbs.OpSendImm, Imm: uint32(imm), To: to})
	}
	rdmatest.Check(t, toC.AH.Close())
	expect(t, a, slices.Repeat([]outcome{done(0, uverbs.OpSendImm, 0)}, 3)...)
	expect(t, c, done(0, uverbs.OpRecv, uverbs.GRHLen).withImm(1))
	expect(t, b, done(0, uverbs.OpRecv, uverbs.GRHLen).withImm(2))
	expectError(t, errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, To: toC})), os.ErrClosed)
}

func TestMulticast(t *testing.T) {
	needsKnownDevice(t) // Elsewhere it would reach a network, which would have to be told of the group.
	dev := rdmatest.Open(t, uverbs.FeatureMulticast)
	sender, member := rdmatest.NewPair(t, dev, datagrams)
	leaver, outsider := rdmatest.NewPair(t, dev, datagrams)
	eachSource(t, dev, func(t *testing.T, source uverbs.GIDEntry) {
		addr, lid := netip.MustParseAddr("ff12::4791"), uverbs.LID(0)
		if source.Type == uverbs.GIDTypeIB {
			lid = 0xc123
		} else if source.GID.Addr().Is4() {
			addr = netip.MustParseAddr("233.252.0.1")
		}
		if isRXE(dev) { // Its packets come back through the IP stack, which must have joined.
			socket := rdmatest.Must(net.ListenMulticastUDP("udp", rdmatest.Must(net.InterfaceByIndex(source.Interface))(t), &net.UDPAddr{IP: addr.AsSlice()}))(t)
			defer socket.Close()
		}
		group := uverbs.GIDFromAddr(addr)
		for _, s := range []*rdmatest.Side{member, leaver, leaver} {
			rdmatest.Check(t, s.QP.AttachMulticast(group, lid))
		}
		to := destination(t, sender, uverbs.Path{GID: group, LID: lid, Source: source}, uverbs.MulticastQP)
		leaver.Recv(t, uverbs.RecvWR{Local: leaver.MR.Slice(0, 100)})
		wc, buffer := deliver(t, sender, member, to)
		expect(t, leaver, done(0, uverbs.OpRecv, wc.Len))
		equal(t, "the destination", headerOf(t, wc, buffer).Destination, group)
		reply(t, sender, member, wc, buffer)

		rdmatest.Check(t, leaver.QP.DetachMulticast(group, lid))
		expectError(t, leaver.QP.DetachMulticast(group, lid), syscall.EINVAL, "not attached")
		for _, s := range []*rdmatest.Side{leaver, outsider} {
			s.Recv(t, uverbs.RecvWR{Local: s.MR.Slice(0, 100)})
			deliver(t, sender, member, to)
			sender.Send(t, uverbs.SendWR{Op: uverbs.OpSendImm, Flags: uverbs.Unsignaled, Imm: 1, To: sender.To(t, s)})
			expect(t, s, done(0, uverbs.OpRecv, uverbs.GRHLen).withImm(1))
		}
	})
	expectError(t, member.QP.AttachMulticast(rdmatest.Must(member.QP.Endpoint())(t).GID, 0xc123), syscall.EINVAL, "not a multicast address")
	rdmatest.Check(t, member.QP.Close())
}

func TestRoCEVersionsDoNotMix(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureConnect)
	s := rdmatest.NewSide(t, dev, uverbs.QPConfig{})
	peer := rdmatest.Must(s.QP.Endpoint())(t)
	if peer.GIDType != uverbs.GIDTypeRoCEv2 {
		need.RoCE.Skip(t, "version 2")
	}
	peer.GIDType = uverbs.GIDTypeRoCEv1
	expectError(t, s.QP.Connect(peer), uverbs.ErrNoGID, uverbs.GIDTypeRoCEv1.String(), uverbs.GIDTypeRoCEv2.String())
}

func TestPartitions(t *testing.T) {
	needsKnownDevice(t) // Elsewhere the subnet manager chooses the table.
	dev := rdmatest.Open(t)
	port := firstPort(t, dev)
	keys, want := rdmatest.Must(dev.PKeys(port.Number))(t), []uverbs.PKey{0xffff, 0x8001, 0x0001, 0x8002}
	equal(t, "the table's length", len(keys), port.PKeyTableLen)
	if port.LinkLayer == uverbs.IWARP {
		equal(t, "the number of keys", len(keys), 0)
		return
	}
	if port.LinkLayer != uverbs.InfiniBand {
		equal(t, "the first key", keys[0], want[0])
		return
	}
	equal(t, "the keys", [4]uverbs.PKey(keys), [4]uverbs.PKey(want))
	for _, c := range []struct {
		name         string
		ours, theirs int
		reaches      bool
	}{{"full members", 1, 1, true}, {"limited to full", 2, 1, true}, {"limited members", 2, 2, false}, {"two partitions", 1, 3, false}} {
		t.Run(c.name, func(t *testing.T) {
			a, b := rdmatest.NewSide(t, dev, uverbs.QPConfig{PKeyIndex: c.ours}), rdmatest.NewSide(t, dev, uverbs.QPConfig{PKeyIndex: c.theirs})
			equal(t, "the index", rdmatest.Must(a.QP.Query())(t).PKeyIndex, c.ours)
			if c.reaches {
				join(t, a, b, uverbs.ConnectOptions{}).ping(t)
			} else {
				join(t, a, b, impatient).expectFailure(t, uverbs.SendWR{Op: uverbs.OpWrite}, uverbs.StatusRetryExceeded)
			}
		})
	}
}

func TestTwoPorts(t *testing.T) {
	needsKnownDevice(t) // Elsewhere they need not reach each other.
	dev := rdmatest.Open(t)
	if dev.Info().Ports < 2 {
		need.TwoPorts.Skip(t)
	}
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		a, b := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: transport, Port: 2}), rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: transport})
		rdmatest.Connect(t, a.QP, b.QP, uverbs.ConnectOptions{})
		ours, theirs := rdmatest.Must(a.QP.Endpoint())(t), rdmatest.Must(b.QP.Endpoint())(t)
		if ours.LID != portOf(t, a).LID || ours.LID == theirs.LID || ours.GID == theirs.GID {
			t.Fatalf("port 2 presents %v, and port 1 %v", ours, theirs)
		}
		equal(t, "the port", rdmatest.Must(a.QP.Query())(t).Port, 2)
		if transport != uverbs.UD {
			(&link{a: a, b: b}).ping(t)
			(&link{a: b, b: a}).ping(t)
			return
		}
		path := theirs.Path()
		path.Port = 2
		wc, buffer := deliver(t, a, b, destination(t, a, path, theirs.QP))
		equal(t, "the sender's LID", wc.SourceLID, ours.LID)
		wc, buffer = reply(t, a, b, wc, buffer)
		equal(t, "the replier's LID", wc.SourceLID, theirs.LID)
		reply(t, b, a, wc, buffer)
	})
}
