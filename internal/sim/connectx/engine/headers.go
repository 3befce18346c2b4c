package engine

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// Headers are the fields of a frame that a rule can match, laid out as
// mlx5_ifc_fte_match_set_lyr_2_4_bits.
type Headers [64]byte

var (
	matchSourceMAC      = ifc.Octets(0, 6)
	matchEtherType      = ifc.Octets(6, 2)
	matchDestinationMAC = ifc.Octets(8, 6)
	matchVLAN           = ifc.Octets(14, 2)
	matchProtocol       = ifc.Octets(16, 1)
	matchClass          = ifc.Octets(17, 1)
	matchTagged         = ifc.Bits(0x90, 1)
	matchFragment       = ifc.Bits(0x92, 1)
	matchVersion        = ifc.Bits(0x93, 4)
	matchTCPPorts       = ifc.Octets(20, 4)
	matchHopLimit       = ifc.Octets(27, 1)
	matchUDPPorts       = ifc.Octets(28, 4)
	matchSource         = ifc.Octets(32, 16)
	matchDestination    = ifc.Octets(48, 16)
)

const (
	macSize      = 6
	ethernetSize = 2*macSize + 2
	vlanSize     = 4
	tcpSize      = 20

	etherTypeIPv4 = 0x0800
	etherTypeVLAN = 0x8100
	etherTypeIPv6 = 0x86dd
	protocolTCP   = 6
)

var (
	ipv4MoreOrOffset = ifc.Bits(50, 14)
	tcpChecksum      = ifc.Octets(16, 2)
	udpChecksum      = ifc.Octets(6, 2)
)

// packet is a frame taken apart. Layers that are missing, cut short or unknown are empty.
type packet struct {
	frame   []byte
	headers Headers
	ip      []byte // the header
	// addresses are the source and the destination within it.
	addresses []byte
	segment   []byte    // TCP or UDP, with its payload
	checksum  ifc.Field // within the segment
}

func (p *packet) parse(frame []byte) {
	*p = packet{frame: frame}
	h := p.headers[:]
	copy(matchDestinationMAC.Bytes(h), frame)
	copy(matchSourceMAC.Bytes(h), frame[macSize:])
	rest := frame[2*macSize:]
	if binary.BigEndian.Uint16(rest) == etherTypeVLAN && len(frame) >= ethernetSize+vlanSize {
		matchTagged.SetBool(h, true)
		copy(matchVLAN.Bytes(h), rest[2:])
		rest = rest[vlanSize:]
	}
	copy(matchEtherType.Bytes(h), rest)
	switch ip := rest[2:]; matchEtherType.Get(h) {
	case etherTypeIPv4:
		p.parseIPv4(ip)
	case etherTypeIPv6:
		p.parseIPv6(ip)
	}
}

func (p *packet) parseIPv4(ip []byte) {
	if len(ip) < ipv4Size {
		return
	}
	size := 4 * ipv4Words.Int(ip)
	if size < ipv4Size || size > len(ip) {
		return
	}
	p.noteIP(ip[:size], ip[ipv4Source.Start():ipv4Destination.End()], ipv4Class, ipv4TTL, ipv4Protocol)
	if ipv4MoreOrOffset.Bool(ip) {
		matchFragment.SetBool(p.headers[:], true)
		return
	}
	p.parseSegment(ip[size:], ipv4Length.Int(ip)-size)
}

func (p *packet) parseIPv6(ip []byte) {
	if len(ip) >= grhSize {
		p.noteIP(ip[:grhSize], ip[grhSource.Start():grhSize], grhClass, grhHopLimit, grhNextHeader)
		p.parseSegment(ip[grhSize:], grhLength.Int(ip))
	}
}

func (p *packet) noteIP(ip, addresses []byte, class, hopLimit, protocol ifc.Field) {
	p.ip, p.addresses = ip, addresses
	h, size := p.headers[:], len(addresses)/2
	matchVersion.Set(h, ipv4Version.Get(ip))
	matchClass.Set(h, class.Get(ip))
	matchHopLimit.Set(h, hopLimit.Get(ip))
	matchProtocol.Set(h, protocol.Get(ip))
	copy(h[matchSource.End()-size:], addresses[:size])
	copy(h[matchDestination.End()-size:], addresses[size:])
}

// parseSegment is given the length that IP claims. Ports are matched even if that is wrong.
func (p *packet) parseSegment(rest []byte, length int) {
	ports, checksum, size := matchUDPPorts, udpChecksum, udpSize
	switch matchProtocol.Get(p.headers[:]) {
	case protocolUDP:
	case protocolTCP:
		ports, checksum, size = matchTCPPorts, tcpChecksum, tcpSize
	default:
		return
	}
	if len(rest) < size {
		return
	}
	copy(ports.Bytes(p.headers[:]), rest)
	if length >= size && length <= len(rest) {
		p.segment, p.checksum = rest[:length], checksum
	}
}

func (p *packet) isIPv4() bool {
	return p.ip != nil && matchEtherType.Get(p.headers[:]) == etherTypeIPv4
}

// segmentChecksum is zero if the segment holds the right one.
func (p *packet) segmentChecksum() uint16 {
	var rest [4]byte // of the pseudo-header
	rest[1] = byte(matchProtocol.Get(p.headers[:]))
	binary.BigEndian.PutUint16(rest[2:], uint16(len(p.segment)))
	return internetChecksum(p.addresses, rest[:], p.segment)
}

// insertChecksums overwrites whatever the fields held.
func (p *packet) insertChecksums(network, transport bool) {
	if network && p.isIPv4() {
		ipv4Checksum.Set(p.ip, 0)
		ipv4Checksum.Set(p.ip, uint64(internetChecksum(p.ip)))
	}
	if transport && p.segment != nil {
		p.checksum.Set(p.segment, 0)
		sum := p.segmentChecksum()
		if sum == 0 && p.checksum == udpChecksum {
			sum = ^sum // Zero would mean none.
		}
		p.checksum.Set(p.segment, uint64(sum))
	}
}

// What a frame's CQE says of its headers: struct mlx5_cqe64 and CQE_L*_ in include/linux/mlx5/device.h.
var (
	cqeTransportGood = ifc.Bits(0xe5, 1)
	cqeNetworkGood   = ifc.Bits(0xe6, 1)
	cqeLinkGood      = ifc.Bits(0xe7, 1)
	cqeUDP           = ifc.Bits(0xea, 1)
	cqeTCP           = ifc.Bits(0xeb, 1)
	cqeIPv4          = ifc.Bits(0xec, 1)
	cqeIPv6          = ifc.Bits(0xed, 1)
	cqeStripped      = ifc.Bits(0xef, 1)
	cqeVLAN          = ifc.Octets(30, 2)
)

func (p *packet) describe(entry []byte) {
	cqeLinkGood.SetBool(entry, true)
	if p.ip == nil {
		return
	}
	cqeIPv4.SetBool(entry, p.isIPv4())
	cqeIPv6.SetBool(entry, !p.isIPv4())
	cqeNetworkGood.SetBool(entry, !p.isIPv4() || internetChecksum(p.ip) == 0)
	if p.segment == nil {
		return
	}
	udp := p.checksum == udpChecksum
	cqeUDP.SetBool(entry, udp)
	cqeTCP.SetBool(entry, !udp)
	cqeTransportGood.SetBool(entry, p.segmentChecksum() == 0 || udp && p.isIPv4() && !udpChecksum.Bool(p.segment))
}

// internetChecksum is that of RFC 1071. Only the last part may have an odd length.
func internetChecksum(parts ...[]byte) uint16 {
	var sum uint32
	for _, part := range parts {
		for i, octet := range part {
			sum += uint32(octet) << (8 * (1 - i%2))
			sum = sum&0xffff + sum>>16
		}
	}
	return ^uint16(sum)
}
