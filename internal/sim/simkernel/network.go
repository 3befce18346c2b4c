package simkernel

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

const (
	// Port is the number of an adapter's only port.
	Port = 1
	// maxAdapters is the number of unicast LIDs.
	maxAdapters = 0xbfff
	portMTU     = 4096
)

// partitions has the default one, full and limited membership of a second, and a third.
var partitions = []uint16{0xffff, 0x8001, 0x0001, 0x8002}

// newPort gives the n-th adapter its addresses. But for its own, which comes last, they are
// from the ranges set aside for local use, benchmarks (RFC 2544) and documentation (RFC 3849).
func newPort(n uint16, own netip.Addr, link Link) (guid [8]byte, port engine.Port) {
	high, low := byte(n>>8), byte(n)
	guid = [8]byte{0: 0x02, 6: high, 7: low}
	linkLocal := [16]byte{0xfe, 0x80}
	copy(linkLocal[len(guid):], guid[:])
	port = engine.Port{Ethernet: link == RoCE, MTU: portMTU, FrameSize: jumboFrame, PKeys: partitions[:1]}
	if link == InfiniBand {
		port.LID, port.PKeys = n, partitions
	}
	if link != RoCE {
		port.GIDs = []engine.GID{{Address: linkLocal}}
		return guid, port
	}
	mac := [6]byte{0: 0x02, 4: high, 5: low}
	ipv4, ipv6 := netip.AddrFrom4([4]byte{198, 18, high, low}).As16(), [16]byte{0x20, 0x01, 0x0d, 0xb8, 14: high, 15: low}
	for _, address := range [][16]byte{linkLocal, ipv4, ipv6, own.As16()} {
		port.GIDs = append(port.GIDs, engine.GID{Address: address, MAC: mac}, engine.GID{Address: address, MAC: mac, UDP: true})
	}
	return guid, port
}

// resolve stands for neighbour discovery, and fails as that would, but at once.
// Both ends remember an exchange, as Linux goes on using a stale entry. The engine
// finds a multicast group by its GID alone.
func (a *Adapter) resolve(gid [16]byte) (mac [6]byte, err error) {
	mac, known := a.neighbours[gid]
	if known || a.fabric.link == InfiniBand || netip.AddrFrom16(gid).Unmap().IsMulticast() {
		return mac, nil
	}
	for _, peer := range a.fabric.adapters {
		if slices.ContainsFunc(peer.port.GIDs, func(g engine.GID) bool { return g.Address == gid }) && a.discover(peer) {
			return a.neighbours[gid], nil
		}
	}
	return mac, syscall.ETIMEDOUT
}

// discover reports whether the adapter knows a peer, or can ask it now.
func (a *Adapter) discover(peer *Adapter) bool {
	if a.reaches(peer) {
		a.learn(peer)
		peer.learn(a)
	}
	_, known := a.neighbours[peer.port.GIDs[0].Address]
	return known
}

func (a *Adapter) reaches(peer *Adapter) bool {
	return a.hasLink() && peer.hasLink() && (a == peer || !a.isolated && !peer.isolated)
}

func (a *Adapter) hasLink() bool { return !a.removed && a.engine.LinkUp(Port) }

func (a *Adapter) learn(peer *Adapter) {
	for _, gid := range peer.port.GIDs {
		a.neighbours[gid.Address] = gid.MAC
	}
}

// jumboFrame carries 9000 bytes, with a VLAN tag and its check sequence.
const jumboFrame = 9022
