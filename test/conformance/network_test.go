package conformance

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

// A netdev is the network interface behind a guest's RoCE port, which a test may alter.
type netdev struct {
	dev  *uverbs.Device
	name string
}

func netdevOf(t *testing.T, dev *uverbs.Device) netdev {
	t.Helper()
	testenv.Guest(t)
	if firstPort(t, dev).LinkLayer != uverbs.Ethernet {
		need.RoCE.Skip(t)
	}
	entry := rdmatest.Must(dev.SourceGID(1, uverbs.GID{}))(t)
	return netdev{dev, rdmatest.Must(net.InterfaceByIndex(entry.Interface))(t).Name}
}

func ip(t *testing.T, commands ...string) {
	t.Helper()
	cmd := exec.Command(testenv.Program(t, "ip"), "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("ip %q: %v\n%s", commands, err, out)
	}
}

// entry returns the RoCE v2 entry of an address, or zero.
func (n netdev) entry(t *testing.T, addr netip.Addr) uverbs.GIDEntry {
	t.Helper()
	for _, entry := range rdmatest.Must(n.dev.GIDs(1))(t) {
		if entry.GID.Addr() == addr && entry.Type == uverbs.GIDTypeRoCEv2 {
			return entry
		}
	}
	return uverbs.GIDEntry{}
}

// change adds or deletes addresses, and waits for the GID table to follow.
func (n netdev) change(t *testing.T, verb string, addrs ...netip.Addr) {
	t.Helper()
	var commands []string
	for _, addr := range addrs {
		commands = append(commands, fmt.Sprintf("address %s %v/32 dev %s", verb, addr, n.name))
	}
	ip(t, commands...)
	for _, addr := range addrs {
		eventually(t, "the GID table", func() bool { return n.entry(t, addr).GID.IsZero() == (verb == "delete") })
	}
}

func TestChangingAddresses(t *testing.T) {
	dev := rdmatest.Open(t)
	n := netdevOf(t, dev)
	first := netip.MustParseAddr("198.51.100.1")
	second, third := first.Next(), first.Next().Next()
	t.Cleanup(func() {
		n.change(t, "delete", slices.DeleteFunc([]netip.Addr{first, second, third}, func(a netip.Addr) bool { return n.entry(t, a).GID.IsZero() })...)
	})
	n.change(t, "add", first, second, third)
	expectEvent(t, dev, uverbs.Event{Type: uverbs.EventGIDChange, Port: 1})
	remembered, last := n.entry(t, first), n.entry(t, third)
	// This connection goes on holding its entry, so that the address cannot return there.
	old := newLink(t, dev, uverbs.QPConfig{Source: remembered})
	old.ping(t)
	n.change(t, "delete", first, second)

	t.Run("holes", func(t *testing.T) {
		table := rdmatest.Must(dev.GIDs(1))(t)
		if position := slices.Index(table, last); position < 0 || position >= last.Index {
			t.Fatalf("%v should follow a hole in %v", last, table)
		}
		equal(t, "the source for a neighbour", rdmatest.Must(dev.SourceGID(1, uverbs.GIDFromAddr(third.Next())))(t), last)

		// With two addresses at hand, a header shows which is which.
		a, b := rdmatest.NewPair(t, dev, datagrams)
		usual := uverbs.GIDFromAddr(testenv.Addr(t))
		wc, buffer := deliver(t, a, b, destination(t, a, uverbs.Path{GID: usual, Source: last}, b.QP.Number()))
		header := headerOf(t, wc, buffer)
		equal(t, "the addresses", [2]uverbs.GID{header.Source, header.Destination}, [2]uverbs.GID{last.GID, usual})
		wc, buffer = reply(t, a, b, wc, buffer)
		header = headerOf(t, wc, buffer)
		equal(t, "the reply's addresses", [2]uverbs.GID{header.Source, header.Destination}, [2]uverbs.GID{usual, last.GID})
	})

	t.Run("gone", func(t *testing.T) {
		expectError(t, errorOf(old.a.PD.NewAH(uverbs.Path{GID: last.GID, Source: remembered})), uverbs.ErrNoGID, first.String(), third.String())
		qp := rdmatest.NewSide(t, dev, uverbs.QPConfig{}).QP
		expectError(t, qp.ConnectWithOptions(uverbs.Endpoint{QP: qp.Number(), GID: last.GID}, uverbs.ConnectOptions{Source: remembered}), uverbs.ErrNoGID)
		if isRXE(dev) { // An adapter keeps the entry for as long as a QP holds it.
			old.a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite})
			wc, err := old.a.CQ.Next(rdmatest.Context(t))
			for _, err := range []error{err, old.a.QP.Err()} {
				expectError(t, err, wc.Status, first.String()+" was removed or replaced")
			}
		}
	})

	t.Run("moved", func(t *testing.T) {
		n.change(t, "add", first)
		moved := n.entry(t, first)
		if moved.Index == remembered.Index {
			t.Fatalf("%v has returned to its old place", moved)
		}
		l := newLink(t, dev, uverbs.QPConfig{Source: remembered})
		l.ping(t)
		equal(t, "the source", rdmatest.Must(l.a.QP.Query())(t).Path.Source, moved)
	})
}

func TestLinkDown(t *testing.T) {
	needsKnownDevice(t)
	dev := rdmatest.Open(t, uverbs.FeatureConnect) // Elsewhere a port's state says nothing of the link.
	var setLink func(up bool)
	switch {
	case rdmatest.Simulated() != nil:
		setLink = rdmatest.Simulated().SetLink
	case isRXE(dev):
		name := netdevOf(t, dev).name
		setLink = func(up bool) { ip(t, "link set "+name+" carrier "+map[bool]string{true: "on", false: "off"}[up]) }
	default:
		model := rdmatest.Must(remote.Open(dev.Name()))(t)
		setLink = func(up bool) { rdmatest.Check(t, model.SetLink(1, up)) }
	}
	l := newLink(t, dev, uverbs.QPConfig{})
	l.reconnect(t, impatient)
	active := func() bool { return portOf(t, l.a).State == uverbs.PortActive }

	setLink(false)
	t.Run("down", func(t *testing.T) {
		expectEvent(t, dev, uverbs.Event{Type: uverbs.EventPortError, Port: 1})
		eventually(t, "the port to go down", func() bool { return !active() })
		if !isRXE(dev) { // Its messages to itself never reach the link.
			l.expectFailure(t, uverbs.SendWR{Op: uverbs.OpWrite}, uverbs.StatusRetryExceeded)
			expectError(t, l.a.QP.Err(), uverbs.StatusRetryExceeded, "port 1 is down")
		}
	})
	setLink(true)
	expectEvent(t, dev, uverbs.Event{Type: uverbs.EventPortActive, Port: 1})
	eventually(t, "the port to come up", active)
	l.reconnect(t, uverbs.ConnectOptions{})
	l.ping(t)
}
