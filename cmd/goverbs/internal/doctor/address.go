package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

// sourceGID finds and judges the GID that programs get by default.
func (p *portExam) sourceGID(ctx context.Context) verdict {
	var err error
	p.source, err = p.dev.SourceGID(p.port.Number, uverbs.GID{})
	switch ethernet := p.port.LinkLayer == uverbs.Ethernet; {
	case err != nil && (!ethernet || !errors.Is(err, uverbs.ErrNoGID)):
		return problemf("%v", cause(err))
	case !ethernet:
		return okf("index %v", p.source)
	}
	holder := p.netdevs.byIndex(p.source.Interface)
	switch {
	case holder == nil && p.own == nil:
		return otherNamespace()
	case holder == nil:
		return noAddress(p.netdevs.top(p.own))
	case p.cannotReceiveOn(holder):
		return p.deafOn(ctx, holder)
	case holder.Flags&net.FlagRunning == 0:
		return notRunning(holder)
	case p.source.GID.Addr().IsLinkLocalUnicast():
		return p.linkLocalSource(holder)
	}
	return okf("index %v", p.source)
}

func (p *portExam) cannotReceiveOn(holder *netdev) bool {
	// Without sysfs, a VLAN cannot be told from the rest.
	return isSoftRoCE(p.dev.Info()) && p.own != nil && holder.dir() != "" && p.netdevs.underVLANs(holder) != p.own
}

func (p *portExam) deafOn(ctx context.Context, holder *netdev) verdict {
	why := fmt.Sprintf("the address is on interface %s, but Soft-RoCE on %s hears peers only there and on its VLANs", holder.Name, p.own.Name)
	base := p.softRoCEBase(holder)
	if other := p.softRoCEOn(ctx, base); other != "" && other != p.dev.Name() {
		return problemf("%s; use %s, which is Soft-RoCE on interface %s", why, other, base.Name)
	}
	return problemf("%s", why).fixedBy(remake(p.dev.Name(), base)...)
}

func otherNamespace() verdict {
	return problemf("the port's interface and addresses are in another network namespace; run programs there").
		fixedBy("nsenter --target 1 --net COMMAND")
}

func noAddress(n *netdev) verdict {
	return problemf("interface %s has no IP address", n.Name).fixedBy(addAddress(n))
}

func addAddress(n *netdev) string { return "ip address add ADDRESS/PREFIX dev " + quote(n.Name) }

// linkLocalSource says why the port has nothing better. A port has a link-local
// GID, made from its MAC address, even without an IP address.
func (p *portExam) linkLocalSource(holder *netdev) verdict {
	if p.own != nil && p.own.isStandby() {
		return problemf("interface %s is a standby member of %s, whose addresses are on the active member's port", p.own.Name, holder.Name).
			fixedBy("goverbs doctor -d " + quote(holder.Name))
	}
	for _, a := range p.addresses() {
		if !a.ip.IsLinkLocalUnicast() && a.holder.Flags&net.FlagRunning == 0 {
			return notRunning(a.holder)
		}
	}
	ips, err := holder.addresses()
	named, _ := uverbs.ParseGID(p.only) // Anything but an address gives zero.
	switch hasRoutable := slices.ContainsFunc(ips, netip.Addr.IsGlobalUnicast); {
	case err == nil && !slices.Contains(ips, p.source.GID.Addr()):
		return noAddress(holder)
	case hasRoutable && named == p.source.GID:
		return okf("index %v", p.source)
	case hasRoutable:
		return warningf("the source is link-local, because the port has no usable GID for the routable address of interface %s; its table may be full", holder.Name)
	}
	return warningf("the only addresses are link-local, so peers that use IPv4 or a router are out of reach").fixedBy(addAddress(holder))
}

// An address is one of a port's, with the interface that has it.
type address struct {
	ip     netip.Addr
	holder *netdev
}

// addresses returns the port's addresses in this network namespace, as far as they
// can be told from those of the others.
func (p *portExam) addresses() (local []address) {
	table, _ := p.dev.GIDs(p.port.Number) // SourceGID has just read it.
	for _, entry := range table {
		holder := p.netdevs.byIndex(entry.Interface)
		if holder == nil {
			continue
		}
		ips, _ := holder.addresses()
		if slices.Contains(ips, entry.GID.Addr()) {
			local = append(local, address{entry.GID.Addr(), holder})
		}
	}
	return local
}

const (
	// roceHeaders is what UDP, a write with immediate and its checksum add to a payload.
	roceHeaders            = 8 + 32 + 4
	ipv4Header, ipv6Header = 20, 40
	// headroom is enough for any headers, by the reckoning of every driver.
	headroom = 104
	// ethernetMTU is the standard, and ethernetPayload what RoCE makes of it.
	ethernetMTU     = 1500
	ethernetPayload = 1024
	leastPayload    = 256
)

// carries reports whether packets with a payload of mtu fit the address's interface.
func (a address) carries(mtu uverbs.MTU) bool {
	header := ipv6Header
	if a.ip.Is4() {
		header = ipv4Header
	}
	return int(mtu)+roceHeaders+header <= a.holder.MTU
}

// packetSize checks that the port's packets fit the interfaces that have its
// addresses. A loopback transfer would not tell, since it reaches none of them.
func (p *portExam) packetSize(context.Context) verdict {
	mtu, source := p.port.MTU, address{p.source.GID.Addr(), p.netdevs.byIndex(p.source.Interface)}
	if source.holder == nil {
		return okf("%d", mtu)
	}
	raise := func(n *netdev) string {
		return fmt.Sprintf("ip link set dev %s mtu %d", quote(n.Name), max(ethernetMTU, int(mtu)+headroom))
	}
	if mtu == 0 || !source.carries(leastPayload) {
		return problemf("the port's packets do not fit interface %s, whose MTU is %d", source.holder.Name, source.holder.MTU).fixedBy(raise(source.holder))
	}
	routable := slices.DeleteFunc(p.addresses(), func(a address) bool { return a.ip.IsLinkLocalUnicast() })
	for _, a := range append([]address{source}, routable...) {
		if !a.carries(mtu) {
			return warningf("from %v, packets of the port's %d bytes do not fit interface %s, whose MTU is %d; "+
				"connections use smaller ones, but a program that goes by the port's MTU will fail", a.ip, mtu, a.holder.Name, a.holder.MTU).
				fixedBy(raise(a.holder))
		}
	}
	switch {
	case mtu < ethernetPayload:
		// A bond passes its MTU on to its members.
		small := p.netdevs.top(cmp.Or(p.own, source.holder))
		return warningf("only %d, because interface %s has an MTU of %d", mtu, small.Name, small.MTU).fixedBy(raise(small))
	case mtu < p.port.MaxMTU:
		return okf("%d; jumbo frames on the whole path would allow %d", mtu, p.port.MaxMTU)
	}
	return okf("%d", mtu)
}
