package engine

import (
	"net/netip"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// ownQKey in a request's Q_Key means the sending QP's.
const ownQKey = 1 << 31

// sendDatagram delivers m to whoever listens. The sender never learns whether
// anyone did.
func (q *qp) sendDatagram(m *message, av []byte) {
	q.attr.SendPSN = (q.attr.SendPSN + 1) & indexMask
	m.path, m.qkey = decodeAV(av), avQKey.Uint32(av)
	if m.qkey&ownQKey != 0 {
		m.qkey = q.attr.QKey
	}
	from, number := q.port(), avQP.Uint32(av)
	if !from.sends(&m.path) || q.dev.interfere(m) {
		return
	}
	if from.ManagerLID != 0 && m.path.LID == from.ManagerLID && number == gsiNumber {
		q.consultManager(m)
		return
	}
	if !from.multicast(&m.path) {
		if to := from.route(&m.path); to != nil {
			to.deliver(to.find(number), m)
		}
		return
	}
	if number != multicastQP {
		return
	}
	for _, d := range q.dev.fabric.devices {
		for _, to := range d.ports {
			for _, member := range to.groups[m.path.GID] {
				if to.hears(from) && (member != q || !q.BlockLoopback) {
					to.deliver(member, m)
				}
			}
		}
	}
}

// gsiQKey is the Q_Key of QP 1, whatever its context says.
const gsiQKey = 0x80010000

func (p *port) deliver(q *qp, m *message) {
	from := m.from.port()
	if !q.accepts(p, m.from) || !from.carries(p, m.length) {
		return
	}
	if q.Transport == GSI && m.qkey != gsiQKey || q.Transport != GSI && m.qkey != q.attr.QKey {
		return
	}
	r, ok := q.takeReceive(q.srq)
	if !ok {
		return
	}
	target, s := q.scatter(r, grhSize+m.length)
	if s != success {
		q.failReceive(r, s)
		return
	}

	e := m.completion(grhSize + m.length)
	slOrHeader := m.path.SL
	if from.global(&m.path) {
		header := q.dev.fabric.scratch.header[:]
		if kind := m.networkHeader(header); p.Ethernet {
			slOrHeader = kind
		}
		target.copyFrom(0, header)
		cqeGRH.Set(e.entry[:], 1)
	}
	cqeSL.Set(e.entry[:], uint64(slOrHeader))
	m.place(target, grhSize, m.local)
	q.bus.scatter(r.list, grhSize+m.length)
	q.completeReceive(r, &e, success)
}

// grhSize is the room that every datagram receive leaves for a network header.
const grhSize = 40

// MLX5_CQE_ROCE_L3_HEADER_TYPE_* in include/linux/mlx5/device.h.
const (
	headerGRH  = 0
	headerIPv6 = 1
	headerIPv4 = 2
)

// A GRH, which has the layout of an IPv6 header.
var (
	grhVersion     = ifc.Bits(0, 4)
	grhClass       = ifc.Bits(4, 8)
	grhFlowLabel   = ifc.Bits(12, 20)
	grhLength      = ifc.Octets(4, 2)
	grhNextHeader  = ifc.Octets(6, 1)
	grhHopLimit    = ifc.Octets(7, 1)
	grhSource      = ifc.Octets(8, 16)
	grhDestination = ifc.Octets(24, 16)
)

// An IPv4 header, which takes the last half of a GRH's room.
var (
	ipv4Version      = ifc.Bits(0, 4)
	ipv4Words        = ifc.Bits(4, 4)
	ipv4Class        = ifc.Octets(1, 1)
	ipv4Length       = ifc.Octets(2, 2)
	ipv4DontFragment = ifc.Bits(49, 1)
	ipv4TTL          = ifc.Octets(8, 1)
	ipv4Protocol     = ifc.Octets(9, 1)
	ipv4Checksum     = ifc.Octets(10, 2)
	ipv4Source       = ifc.Octets(12, 4)
	ipv4Destination  = ifc.Octets(16, 4)
)

const (
	ipv4Size      = 20
	udpSize       = 8
	transportSize = 12 + 8 + 4 // BTH, DETH and the invariant CRC
	immediateSize = 4
	protocolUDP   = 17
	protocolIBA   = 0x1b
)

// networkHeader writes the header that m travelled under, and returns its kind.
func (m *message) networkHeader(h []byte) uint8 {
	path := &m.path
	source := m.from.port().source(path)
	length := transportSize + (m.length+3)&^3
	if m.opcode == opSendImmediate {
		length += immediateSize
	}
	kind, protocol := uint8(headerGRH), uint64(protocolIBA)
	if source.UDP {
		kind, protocol, length = headerIPv6, protocolUDP, length+udpSize
	}
	clear(h)

	if source.UDP && netip.AddrFrom16(source.Address).Is4In6() {
		const mappedPrefix = 12
		h = h[grhSize-ipv4Size:]
		ipv4Version.Set(h, 4)
		ipv4Words.Set(h, ipv4Size/4)
		ipv4Class.Set(h, uint64(path.TrafficClass))
		ipv4Length.Set(h, ipv4Size+length)
		ipv4DontFragment.SetBool(h, true)
		ipv4TTL.Set(h, uint64(path.HopLimit))
		ipv4Protocol.Set(h, protocol)
		copy(ipv4Source.Bytes(h), source.Address[mappedPrefix:])
		copy(ipv4Destination.Bytes(h), path.GID[mappedPrefix:])
		ipv4Checksum.Set(h, uint64(internetChecksum(h)))
		return headerIPv4
	}

	grhVersion.Set(h, 6)
	grhClass.Set(h, uint64(path.TrafficClass))
	grhFlowLabel.Set(h, uint64(path.FlowLabel))
	grhLength.Set(h, length)
	grhNextHeader.Set(h, protocol)
	grhHopLimit.Set(h, uint64(path.HopLimit))
	copy(grhSource.Bytes(h), source.Address[:])
	copy(grhDestination.Bytes(h), path.GID[:])
	return kind
}
