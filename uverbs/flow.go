package uverbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// EtherType says what an Ethernet frame carries, such as 0x0800 for IPv4.
type EtherType uint16

// IPProtocol says what an IP packet carries.
type IPProtocol uint8

// The protocols whose ports a [FlowRule] can match.
const (
	TCP IPProtocol = 6
	UDP IPProtocol = 17
)

// FlowRule selects Ethernet frames. A zero field matches anything, so the zero rule
// matches every frame that reaches the port.
type FlowRule struct {
	_ [0]func()
	// Priority is from 0 to 15. Of the rules that match a frame, the one with the lowest gets it.
	// A rule with a multicast DestinationMAC comes last, whatever its priority.
	Priority int

	SourceMAC, DestinationMAC net.HardwareAddr
	// EtherType is the one after any VLAN tag.
	EtherType EtherType
	// VLAN is from 1 to 4094.
	VLAN int

	// Source and Destination must be of one family. A Protocol other than TCP or UDP needs one
	// of them, if only 0.0.0.0/0 or ::/0.
	Source, Destination netip.Prefix
	Protocol            IPProtocol
	// SourcePort and DestinationPort need TCP or UDP.
	SourcePort, DestinationPort uint16
}

// Flow steers frames to a [RawPacket] QP until it is closed. It is safe for concurrent use.
type Flow struct {
	qp  *QP
	res resource
}

// NewFlow has a raw packet QP receive the frames that match a rule. The kernel's network
// stack no longer sees those, whoever they are addressed to.
func (qp *QP) NewFlow(rule FlowRule) (*Flow, error) {
	d, f := qp.res.dev, &Flow{qp: qp}
	f.res.init(d, f, "flow", &qp.res)
	err := f.res.create("create flow", func() error {
		if qp.transport.Addressing != driver.Frame || qp.config.RecvDepth == 0 {
			return invalid.Errorf("only a RawPacket QP with a receive queue takes flows")
		}
		matches, err := rule.matches()
		if err != nil {
			return err
		}
		f.res.handle, err = d.kernel.CreateFlow(qp.res.handle, uint8(qp.port.Load()), uint16(rule.Priority), matches)
		f.res.inKernel = err == nil
		return explainRawPrivilege(err)
	})
	if err != nil {
		return nil, err
	}
	return f, nil
}

var errRawPrivilege = newCause("operation not permitted: raw packets need CAP_NET_RAW", syscall.EPERM)

func explainRawPrivilege(err error) error {
	if errors.Is(err, syscall.EPERM) {
		return errRawPrivilege
	}
	return err
}

// Close ends the steering. Closing the QP does so too.
func (f *Flow) Close() error { return f.res.close() }

func (f *Flow) shut()          {}
func (f *Flow) destroy() error { return f.res.dev.kernel.DestroyFlow(f.res.handle) }
func (f *Flow) free()          {}

func (qp *QP) closeFlows() {
	for _, user := range qp.res.dev.ledger.snapshot(&qp.res.users) {
		_ = user.close() // If it matters, the QP's Close fails too.
	}
}

func (r *FlowRule) check() error {
	const maxPriority, maxVLAN, macLen, ipv4, ipv6 = 15, 4094, 6, 0x0800, 0x86dd
	family, hasPorts := cmp.Or(r.Source, r.Destination).Addr(), r.Protocol == TCP || r.Protocol == UDP
	for _, mac := range []net.HardwareAddr{r.SourceMAC, r.DestinationMAC} {
		if len(mac) != 0 && len(mac) != macLen {
			return invalid.Errorf("%v is not an Ethernet address", mac)
		}
	}
	for _, prefix := range []netip.Prefix{r.Source, r.Destination} {
		if prefix != (netip.Prefix{}) && (!prefix.IsValid() || prefix.Addr().Is4() != family.Is4()) {
			return invalid.Errorf("Source and Destination are %v and %v, not valid prefixes of one family", r.Source, r.Destination)
		}
	}
	switch {
	case !hasPorts && r.SourcePort|r.DestinationPort != 0:
		return invalid.Errorf("ports need the Protocol TCP or UDP")
	case !hasPorts && r.Protocol != 0 && !family.IsValid():
		return invalid.Errorf("Protocol %d needs a Source or Destination, if only 0.0.0.0/0 or ::/0", r.Protocol)
	case r.EtherType != 0 && (family.Is4() && r.EtherType != ipv4 || family.Is6() && r.EtherType != ipv6 || hasPorts && r.EtherType != ipv4 && r.EtherType != ipv6):
		return invalid.Errorf("EtherType %#04x contradicts the fields for IP", uint16(r.EtherType))
	}
	return firstError(invalid.Range("Priority", r.Priority, maxPriority), invalid.Range("VLAN", r.VLAN, maxVLAN))
}

func (r FlowRule) matches() ([]kernel.Match, error) {
	r.Source, r.Destination = unmapPrefix(r.Source), unmapPrefix(r.Destination)
	if err := r.check(); err != nil {
		return nil, err
	}
	var value, mask abi.FlowEthFilter
	matchBytes(value.SrcMAC[:], mask.SrcMAC[:], r.SourceMAC, 8*len(r.SourceMAC))
	matchBytes(value.DstMAC[:], mask.DstMAC[:], r.DestinationMAC, 8*len(r.DestinationMAC))
	value.EtherType, mask.EtherType = matchNumber(uint16(r.EtherType), 0xffff)
	value.VlanTag, mask.VlanTag = matchNumber(uint16(r.VLAN), 0x0fff)
	matches := []kernel.Match{kernel.NewMatch(kernel.LayerEthernet, value, mask)}

	var protocolMask uint8
	if r.Protocol != 0 {
		protocolMask = 0xff
	}
	source, destination := r.Source.Masked().Addr().AsSlice(), r.Destination.Masked().Addr().AsSlice()
	switch family := cmp.Or(r.Source, r.Destination).Addr(); {
	case family.Is4():
		value, mask := abi.FlowIpv4Filter{Proto: uint8(r.Protocol)}, abi.FlowIpv4Filter{Proto: protocolMask}
		matchBytes(value.SrcIP[:], mask.SrcIP[:], source, r.Source.Bits())
		matchBytes(value.DstIP[:], mask.DstIP[:], destination, r.Destination.Bits())
		matches = append(matches, kernel.NewMatch(kernel.LayerIPv4, value, mask))
	case family.Is6():
		value, mask := abi.FlowIpv6Filter{NextHdr: uint8(r.Protocol)}, abi.FlowIpv6Filter{NextHdr: protocolMask}
		matchBytes(value.SrcIP[:], mask.SrcIP[:], source, r.Source.Bits())
		matchBytes(value.DstIP[:], mask.DstIP[:], destination, r.Destination.Bits())
		matches = append(matches, kernel.NewMatch(kernel.LayerIPv6, value, mask))
	}

	if layer, ok := map[IPProtocol]kernel.Layer{TCP: kernel.LayerTCP, UDP: kernel.LayerUDP}[r.Protocol]; ok {
		var value, mask abi.FlowTCPUDPFilter
		value.SrcPort, mask.SrcPort = matchNumber(r.SourcePort, 0xffff)
		value.DstPort, mask.DstPort = matchNumber(r.DestinationPort, 0xffff)
		matches = append(matches, kernel.NewMatch(layer, value, mask))
	}
	return matches, nil
}

// unmapPrefix turns ::ffff:192.0.2.0/120, as a GID would spell it, into 192.0.2.0/24.
func unmapPrefix(p netip.Prefix) netip.Prefix {
	if p.Addr().Is4In6() {
		return netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p
}

// matchBytes matches the first bits of want, or nothing if that number is negative.
func matchBytes(value, mask, want []byte, bits int) {
	copy(value, want)
	for bit := range bits {
		mask[bit/8] |= 0x80 >> (bit % 8)
	}
}

func matchNumber(number, bits uint16) (value, mask [2]byte) {
	if number != 0 {
		binary.BigEndian.PutUint16(value[:], number)
		binary.BigEndian.PutUint16(mask[:], bits)
	}
	return value, mask
}
