package network

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

// rxe fails a QP whose packet the interface refuses (rxe_requester), as a bond does
// until it notices a loss. So links are lost while nothing is sent, not even a probe.
var quiet = rdmanet.Config{KeepAlive: -1, Linger: -1}

// A service is what outlives connections: an open device, and listeners that are
// bound to the bond's address.
type service struct {
	*end
	dev      *uverbs.Device
	requests *cm.Listener
	streams  net.Listener
}

func newService(t *testing.T, e *end) *service {
	s := &service{end: e, dev: rdmatest.Open(t), requests: e.listenCM(t, e.at(e.here))}
	s.streams = e.listenStream(t, quiet, s.streamAt(e.here))
	return s
}

// streamAt keeps rdmanet's port apart from cm's, which is in the same space.
func (s *service) streamAt(addr netip.Addr) string {
	return netip.AddrPortFrom(addr, s.port+1000).String()
}

// connections are one of each kind.
type connections struct {
	plain, managed *link
	conn           *cm.Conn
	stream         *rdmanet.Conn
}

func (s *service) connect(t *testing.T) (c connections) {
	t.Helper()
	c.stream = s.connectStream(t, quiet, s.streams, s.streamAt(s.peer))
	c.conn, c.managed = s.connectCM(t, s.requests)
	c.plain = s.connectPlainly(t, s.dev)
	c.plain.transfer(t)
	c.managed.transfer(t)
	return c
}

// playLostLink pulls each cable of a balanced bond in turn, so one of them is the
// one in use. Connections go on as if nothing had happened.
func playLostLink(t *testing.T, e *end) {
	s := newService(t, e)
	for _, member := range strings.Fields(bonding(t, "slaves")) {
		c := s.connect(t)
		setLink(t, member, "down")
		e.meet(t)
		c.plain.transfer(t)
		c.managed.transfer(t)
		exchange(t, c.stream)
		equal(t, "the connection's error", c.conn.Err(), nil)
		e.meet(t)
		setLink(t, member, "up")
	}
}

// playFailover has the leader's active-backup bond fail over, and then the other's.
// Linux then replaces the bond's GIDs (NETDEV_BONDING_FAILOVER in roce_gid_mgmt.c),
// and rxe fails each QP that sends from an old one: rdma-core's rping dies too. So
// connections must end with that cause, and the service must go on.
func playFailover(t *testing.T, e *end) {
	s := newService(t, e)
	for _, ours := range []bool{e.leads, !e.leads} {
		c := s.connect(t)
		if ours {
			lost, old := bonding(t, "active_slave"), gidIndex(t, e.here)
			setLink(t, lost, "down")
			await(t, "a new GID", func() bool {
				index := gidIndex(t, e.here)
				return index != old && index >= 0
			})
			c.wantEnded(t)
			setLink(t, lost, "up")
		}
		e.meet(t)
	}
	exchange(t, s.connect(t).stream)
}

func (c connections) wantEnded(t *testing.T) {
	t.Helper()
	failed := func(what string, err error) {
		if err == nil || !strings.Contains(err.Error(), "bond's failover") {
			t.Errorf("%s: got %v, want the failover named", what, err)
		}
	}
	for what, l := range map[string]*link{"the plain QP": c.plain, "cm's QP": c.managed} {
		_, err := l.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Local: l.message(outgoing)})
		if err == nil {
			_, err = l.qp.SendCQ().Next(l.ctx)
		}
		failed("a send on "+what, err)
		failed(what, l.qp.Err())
	}
	_, err := c.stream.Write([]byte("lost"))
	if err == nil {
		_, err = c.stream.Read(make([]byte, 1))
	}
	failed("the stream", err)
}

// bonding returns an attribute of the bond under the device.
func bonding(t *testing.T, name string) string {
	return attribute(t, "/sys/class/net/"+portName(t)+"/bonding/"+name)
}

// setLink returns when the bond has seen a member's new state.
func setLink(t *testing.T, member, state string) {
	t.Helper()
	run(t, "ip", "link", "set", "dev", member, state)
	await(t, member+" to be "+state, func() bool { return attribute(t, "/sys/class/net/"+member+"/bonding_slave/mii_status") == state })
}

// gidIndex returns where the kernel has an address in the GID table, or -1.
func gidIndex(t *testing.T, addr netip.Addr) int {
	const inUse = 32
	for i := range inUse {
		text, _ := os.ReadFile(fmt.Sprint("/sys/class/infiniband/", testenv.Device(t), "/ports/1/gids/", i))
		if gid, _ := netip.ParseAddr(strings.TrimSpace(string(text))); gid.Unmap() == addr {
			return i
		}
	}
	return -1
}
