package cm_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// udpQKey is RDMA_UDP_QKEY of rdma/rdma_cma.h.
const udpQKey uverbs.QKey = 0x01234567

var groupAddr = netip.MustParseAddr("233.252.0.1")

// station is a UDConn with its QP, and a receive posted.
type station struct {
	*cm.UDConn
	*rdmatest.Side
}

func newStation(c *cm.UDConn, err error) func(*testing.T) station {
	return func(t *testing.T) station {
		t.Helper()
		s := station{keep(c, err)(t), sideOf(t, must(c.NewQP(nil, uverbs.QPConfig{}))(t))}
		s.Recv(t, uverbs.RecvWR{Local: s.MR.All()})
		return s
	}
}

func (h *host) station(t *testing.T, options cm.Options) station {
	t.Helper()
	return newStation(cm.ListenUD(at(h.addr, 0), options))(t)
}

func (s station) say(t *testing.T, to uverbs.Destination, text string) {
	t.Helper()
	s.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: []byte(text), To: to})
	check(t, s.QP.Drain(patient(t)))
}

// hear checks the next datagram, and returns its header if it has one.
func (s station) hear(t *testing.T, want string) (header uverbs.GRH) {
	t.Helper()
	wc := s.Succeed(t)
	equal(t, "the datagram", string(s.MR.Bytes()[uverbs.GRHLen:wc.Len]), want)
	if wc.Flags&uverbs.HasGRH != 0 {
		header = must(uverbs.ParseGRH(s.MR.Bytes()))(t)
	}
	s.Recv(t, uverbs.RecvWR{Local: s.MR.All()})
	return header
}

type answer struct {
	to          uverbs.Destination
	privateData []byte
}

// ask starts a lookup.
func (s station) ask(ctx context.Context, address string, privateData []byte) func() (answer, error) {
	return start(func() (a answer, err error) {
		a.to, a.privateData, err = s.Lookup(ctx, address, privateData)
		return a, err
	})
}

// find returns the way to another station.
func (s station) find(t *testing.T, peer station) uverbs.Destination {
	t.Helper()
	asked := s.ask(patient(t), peer.LocalAddr().String(), nil)
	check(t, must(peer.Next(patient(t)))(t).Accept(nil))
	to := must(asked())(t).to
	keep(to.AH, nil)(t)
	return to
}

func TestLookup(t *testing.T) {
	h, ctx := setUp(t).with(t, uverbs.FeatureUD), patient(t)
	client, server := h.station(t, cm.Options{}), h.station(t, cm.Options{})
	address := server.LocalAddr().String()
	for _, size := range []struct{ lookup, answer int }{{0, 0}, {5, 5}, {lookupRoom, answerRoom}} {
		asked := client.ask(ctx, address, pattern(size.lookup))
		lookup := must(server.Next(ctx))(t)
		equal(t, "the lookup", lookup.PrivateData(), padded(pattern(size.lookup), lookupRoom))
		equal(t, "its sender", lookup.RemoteAddr().Addr(), h.addr)
		check(t, lookup.Accept(pattern(size.answer)))
		wantError(t, lookup.Reject(nil), "reject", net.ErrClosed)
		got := must(asked())(t)
		equal(t, "the answer", got.privateData, padded(pattern(size.answer), answerRoom))
		equal(t, "the QP", got.to.QP, server.QP.Number())
		equal(t, "the Q_Key", got.to.QKey, udpQKey)
		client.say(t, got.to, "found")
		server.hear(t, "found")
		check(t, got.to.AH.Close())

		asked = client.ask(ctx, address, nil)
		check(t, must(server.Next(ctx))(t).Reject(pattern(size.answer)))
		wantError(t, errorOf(asked()), "look up", syscall.ECONNREFUSED)
		wantRefusal(t, errorOf(asked()), cm.RejectError{Reason: cm.RejectByPeer, PrivateData: padded(pattern(size.answer), answerRoom)})
	}

	wantError(t, errorOf(client.ask(ctx, address, pattern(lookupRoom+1))()), "look up", syscall.EINVAL, "limit of 180")
	for op, answer := range map[string]func(*cm.Lookup, []byte) error{"accept": (*cm.Lookup).Accept, "reject": (*cm.Lookup).Reject} {
		asked := client.ask(ctx, address, nil)
		wantError(t, answer(must(server.Next(ctx))(t), pattern(answerRoom+1)), op, syscall.EINVAL, "limit of 136")
		wantError(t, errorOf(asked()), "look up", syscall.ECONNREFUSED)
	}
	wantRefusal(t, errorOf(client.ask(ctx, at(h.addr, 1), nil)()), cm.RejectError{Reason: cm.RejectNoListener, PrivateData: make([]byte, answerRoom)})
}

func TestDialUD(t *testing.T) {
	h := setUp(t).with(t, uverbs.FeatureUD)
	addrs := []netip.Addr{h.addr}
	if h.kernel != nil {
		routable, _ := h.ipv6(t)
		addrs = append(addrs, routable)
	}
	for _, addr := range addrs {
		server := newStation(cm.ListenUD(at(addr, 0), cm.Options{}))(t)
		options := cm.Options{TOS: new(uint8(104)), Source: netip.AddrPortFrom(netip.Addr{}, 7001)}
		client := newStation(cm.DialUD(patient(t), server.LocalAddr().String(), options))(t)
		equal(t, "the client's address", client.LocalAddr(), netip.AddrPortFrom(addr, 7001))
		client.say(t, client.find(t, server), "marked")
		header := server.hear(t, "marked")
		if h.isRoCE(t) {
			equal(t, "the source", header.Source, uverbs.GIDFromAddr(addr))
			equal(t, "the TOS", header.TrafficClass, 104)
		}
		check(t, client.Close())
	}
	fromHere := cm.Options{Source: netip.AddrPortFrom(h.addr, 0)}
	equal(t, "the address for a group", keep(cm.DialUD(patient(t), at(groupAddr, 0), fromHere))(t).LocalAddr().Addr(), h.addr)
}

func TestDialUDByTheRouteToAGroup(t *testing.T) {
	h := setUpKernel(t).with(t, uverbs.FeatureUD)
	route := "224.0.0.0/4 dev " + h.netdev(t)
	run(t, "ip route add "+route)
	defer run(t, "ip route delete "+route)
	equal(t, "the address that reaches a group", keep(cm.DialUD(patient(t), at(groupAddr, 0), cm.Options{}))(t).LocalAddr().Addr(), h.addr)
}

func TestUDConnMistakes(t *testing.T) {
	h, ctx := setUp(t).with(t, uverbs.FeatureUD), patient(t)
	for _, wildcard := range h.wildcards(netip.IPv6Unspecified()) {
		wantError(t, errorOf(cm.ListenUD(at(wildcard, 0), cm.Options{})), "listen", syscall.EINVAL, "wildcard")
	}
	c := keep(cm.ListenUD(at(h.addr, 0), cm.Options{}))(t)
	_, _, err := c.Lookup(ctx, c.LocalAddr().String(), nil)
	wantError(t, err, "look up", syscall.EINVAL, "NewQP")
	wantError(t, errorOf(c.Join(ctx, groupAddr, cm.JoinOptions{})), "join", syscall.EINVAL, "NewQP")
	must(c.NewQP(nil, uverbs.QPConfig{}))(t)
	wantError(t, errorOf(c.Join(ctx, h.addr, cm.JoinOptions{})), "join", syscall.EINVAL, "multicast")
	if err := errorOf(c.Join(ctx, netip.MustParseAddr("ff12::4791"), cm.JoinOptions{})); h.isRoCE(t) {
		wantError(t, err, "join", errors.ErrUnsupported, "IPv4")
	} else {
		check(t, err)
	}
	must(c.Join(ctx, groupAddr, cm.JoinOptions{}))(t)
	wantError(t, errorOf(c.Join(ctx, groupAddr, cm.JoinOptions{})), "join", syscall.EADDRINUSE)
}

func TestInterruptedLookup(t *testing.T) {
	h := setUp(t).with(t, uverbs.FeatureUD)
	server := h.station(t, cm.Options{})
	interruptions(t, func(ctx context.Context, t *testing.T, interrupt func(func() error), cause error) {
		client := h.station(t, cm.Options{})
		waited := start(func() (*cm.Lookup, error) { return client.Next(ctx) })
		asked := client.ask(ctx, server.LocalAddr().String(), nil)
		lookup := must(server.Next(ctx))(t)
		interrupt(client.Close)
		wantError(t, errorOf(asked()), "look up", cause)
		wantError(t, errorOf(waited()), "listen", cause)
		check(t, lookup.Accept(nil))
	})
}

func TestLookupsThatWait(t *testing.T) {
	h, ctx := setUp(t).with(t, uverbs.FeatureUD), patient(t)
	client, server := h.station(t, cm.Options{}), h.station(t, cm.Options{Backlog: 1})
	results := make(chan error)
	for range 2 {
		go func() { results <- errorOf(client.ask(ctx, server.LocalAddr().String(), nil)()) }()
	}
	wantError(t, <-results, "look up", syscall.ECONNREFUSED)
	select {
	case err := <-results:
		t.Fatalf("the lookup within the backlog ended with %v", err)
	default:
	}
	check(t, server.Close())
	wantError(t, <-results, "look up", syscall.ECONNREFUSED)
	wantError(t, awaitEnd(t, server), "listen", net.ErrClosed)
}

func TestMulticast(t *testing.T) {
	h, ctx := setUp(t).with(t, uverbs.FeatureUD), patient(t)
	sender, member, leaver := h.station(t, cm.Options{}), h.station(t, cm.Options{}), h.station(t, cm.Options{})
	toSender, toLeaver := member.find(t, sender), member.find(t, leaver)
	group := must(sender.Join(ctx, groupAddr, cm.JoinOptions{SendOnly: true}))(t).Destination()
	equal(t, "the group's QP", group.QP, uverbs.MulticastQP)
	equal(t, "the group's Q_Key", group.QKey, udpQKey)
	staying, leaving := must(member.Join(ctx, groupAddr, cm.JoinOptions{}))(t), must(leaver.Join(ctx, groupAddr, cm.JoinOptions{}))(t)

	sender.say(t, group, "to both")
	gid := groupAddr
	if !h.isRoCE(t) {
		gid = netip.MustParseAddr("ff12:4001:ffff::9fc:1") // cma_set_mgid
	}
	equal(t, "the destination", member.hear(t, "to both").Destination, uverbs.GIDFromAddr(gid))
	leaver.hear(t, "to both")

	check(t, errors.Join(leaving.Close(), leaving.Close(), staying.Err()))
	wantError(t, awaitEnd(t, leaving), "group", net.ErrClosed)
	sender.say(t, group, "to one")
	member.hear(t, "to one")
	// Had the others got any of that, it would come before this.
	member.say(t, toSender, "alone")
	sender.hear(t, "alone")
	member.say(t, toLeaver, "alone")
	leaver.hear(t, "alone")

	must(leaver.Join(ctx, groupAddr, cm.JoinOptions{}))(t)
	check(t, member.Close())
	wantError(t, awaitEnd(t, staying), "group", net.ErrClosed)
	sender.say(t, group, "again")
	leaver.hear(t, "again")
}

func TestListenUDRefusesOptionsForAConnection(t *testing.T) {
	_, err := cm.ListenUD("192.0.2.1:0", cm.Options{QP: uverbs.QPConfig{SendDepth: 1}})
	wantError(t, err, "listen", syscall.EINVAL, "Options.QP")
}
