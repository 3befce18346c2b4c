package uverbs

import (
	"encoding/binary"
	"net/netip"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

// GRHLen is the room for a global route header at the start of every UD receive
// buffer. The payload follows it, and a completion's Len includes it.
const GRHLen = driver.GRHLen

// MaxDatagramLen is a UD receive that holds any datagram. One that does not fit its
// receive can fail the QP, and anyone on the network can send it.
const MaxDatagramLen = GRHLen + 4096

// GRH is the network header of a received datagram.
type GRH struct {
	_                   struct{}
	Source, Destination GID
	// UDP says that the datagram came by RoCE v2.
	UDP          bool
	TrafficClass uint8
	FlowLabel    uint32
	HopLimit     uint8
}

// ipv6Header is also the layout of an InfiniBand GRH.
type ipv6Header struct {
	VersionClassFlow     uint32
	PayloadLen           uint16
	NextHeader, HopLimit uint8
	Source, Destination  GID
}

func (h *ipv6Header) version() uint32     { return h.VersionClassFlow >> 28 }
func (h *ipv6Header) trafficClass() uint8 { return uint8(h.VersionClassFlow >> 20) }

// ipv4Header fills the second half of the room; the first is undefined.
type ipv4Header struct {
	VersionLen, TOS        uint8
	TotalLen, ID, Fragment uint16
	TTL, Protocol          uint8
	Checksum               uint16
	Source, Destination    [4]byte
}

const (
	ipv4HeaderLen  = 20
	ipv4VersionLen = 4<<4 | ipv4HeaderLen/4
	protocolUDP    = 17
)

// ParseGRH decodes the start of a UD receive buffer whose completion has [HasGRH].
func ParseGRH(buffer []byte) (GRH, error) {
	var v6 ipv6Header
	var v4 ipv4Header
	if _, err := binary.Decode(buffer, binary.BigEndian, &v6); err != nil {
		return GRH{}, &Error{Op: "parse GRH", Err: invalid.Errorf("got %d bytes, want %d", len(buffer), GRHLen)}
	}
	secondHalf := buffer[GRHLen-ipv4HeaderLen : GRHLen]
	_, _ = binary.Decode(secondHalf, binary.BigEndian, &v4) // It has the right length.

	// Stale bytes can make an IPv4 packet look like IPv6; its checksum decides.
	switch isV6 := v6.version() == 6; {
	case v4.VersionLen == ipv4VersionLen && v4.Protocol == protocolUDP && (!isV6 || validChecksum(secondHalf)):
		return GRH{
			Source: GIDFromAddr(netip.AddrFrom4(v4.Source)), Destination: GIDFromAddr(netip.AddrFrom4(v4.Destination)),
			UDP: true, TrafficClass: v4.TOS, HopLimit: v4.TTL,
		}, nil
	case isV6:
		return GRH{
			Source: v6.Source, Destination: v6.Destination, UDP: v6.NextHeader == protocolUDP,
			TrafficClass: v6.trafficClass(), FlowLabel: v6.VersionClassFlow & maxFlowLabel, HopLimit: v6.HopLimit,
		}, nil
	}
	return GRH{}, &Error{Op: "parse GRH", Err: invalid.Errorf("the bytes are neither a GRH nor an IP header")}
}

func validChecksum(header []byte) bool {
	sum := uint32(0)
	for ; len(header) > 0; header = header[2:] {
		sum += uint32(binary.BigEndian.Uint16(header))
	}
	return sum%0xffff == 0
}

// ReplyTo returns the destination of replies to a datagram that qp received into
// buffer. The address handle is new, and the caller's to close. A datagram does
// not carry its sender's Q_Key, so that is taken to be the one in [QP.Config].
func (qp *QP) ReplyTo(wc Completion, buffer []byte) (Destination, error) {
	path, err := qp.ReplyPath(wc, buffer)
	if err != nil {
		return Destination{}, err
	}
	ah, err := qp.pd.NewAH(path)
	if err != nil {
		return Destination{}, err
	}
	return Destination{AH: ah, QP: wc.SourceQP, QKey: qp.config.QKey}, nil
}

// ReplyPath returns the path that [QP.ReplyTo] would use, for a caller that keeps
// address handles for its peers.
func (qp *QP) ReplyPath(wc Completion, buffer []byte) (Path, error) {
	d := qp.res.dev
	if !wc.SourceGID.IsZero() {
		return Path{Port: int(qp.port.Load()), GID: wc.SourceGID}, nil
	}
	if qp.transport.Header != GRHLen || wc.Op != OpRecv || wc.Status != StatusSuccess {
		return Path{}, d.fail("find reply path", invalid.Errorf("the completion is not of a received datagram"))
	}
	path := Path{Port: int(qp.port.Load())}
	layer := d.ports[path.Port-1].LinkLayer
	if layer == InfiniBand {
		path.LID, path.ServiceLevel, path.PathBits = wc.SourceLID, wc.ServiceLevel, wc.PathBits
	}
	if wc.Flags&HasGRH == 0 {
		return path, nil
	}
	header, err := ParseGRH(buffer)
	if err != nil {
		return Path{}, err
	}
	path.GID, path.Global = header.Source, true
	path.TrafficClass, path.FlowLabel = header.TrafficClass, header.FlowLabel
	if !header.Destination.Addr().IsMulticast() {
		path.Source.GID = header.Destination
	}
	if header.UDP {
		path.Source.Type = GIDTypeRoCEv2
	} else if layer == Ethernet {
		path.Source.Type = GIDTypeRoCEv1
	}
	return path, nil
}
