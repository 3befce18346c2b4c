package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

func (e *exam) checkPort(ctx context.Context, dev *uverbs.Device, number int) {
	s := subject{dev.Name(), number}
	port, err := dev.Port(number)
	if err != nil {
		e.note(s, checkPort, problemf("%v", err))
		return
	}
	ifi, err := e.netdev(ctx, dev, number)
	if err != nil {
		e.note(s, checkPort, problemf("%v", err))
		return
	}
	if !e.note(s, checkPort, portState(s, port, ifi)) {
		return
	}
	source, v := sourceGID(dev, port, ifi)
	if e.note(s, checkGID, v) && e.note(s, checkMTU, packetSize(port, holder(source))) {
		e.note(s, checkLoopback, e.loopback(ctx, s, source))
	}
}

// netdev returns a port's interface, or nil if it has none in this network namespace.
func (e *exam) netdev(ctx context.Context, dev *uverbs.Device, number int) (*net.Interface, error) {
	ports, err := e.conn.Ports(ctx, dev.Info().Index)
	for _, port := range ports {
		if port.Number == number && port.Interface.Valid {
			return net.InterfaceByIndex(port.Interface.Value.Index)
		}
	}
	return nil, err
}

func portState(s subject, port uverbs.Port, ifi *net.Interface) verdict {
	switch {
	case port.LinkLayer == uverbs.Ethernet && port.GIDTableLen == 0:
		return problemf("RoCE is off on the port; in switchdev mode it stays off, and a virtual function or subfunction has it").
			fixedBy("devlink dev param set pci/ADDRESS name enable_roce value true cmode driverinit", "devlink dev reload pci/ADDRESS")
	case port.State == uverbs.PortActive:
		return okf("active, %v", port.LinkLayer)
	case port.LinkLayer == uverbs.InfiniBand && port.PhysicalState == uverbs.LinkUp:
		return problemf("the link is up, but no subnet manager has activated the port; one host or switch must run one").
			fixedBy("opensm --daemon")
	case port.LinkLayer == uverbs.InfiniBand || ifi == nil:
		return problemf("the port is %v and its link %v: check the cable and the switch, and watch the state", port.State, port.PhysicalState).
			fixedBy("rdma link show " + quote(s.String()))
	case ifi.Flags&net.FlagUp == 0:
		return problemf("interface %s is down", ifi.Name).fixedBy("ip link set dev " + quote(ifi.Name) + " up")
	}
	return problemf("interface %s has no carrier: check the cable and the switch, and ask the driver why", ifi.Name).
		fixedBy("ethtool " + quote(ifi.Name))
}

// holder returns the interface in this network namespace that has a GID's
// address, or nil. The kernel lists the GIDs of all namespaces.
func holder(entry uverbs.GIDEntry) *net.Interface {
	ifi, err := net.InterfaceByIndex(entry.Interface)
	if err != nil || !slices.ContainsFunc(addresses(ifi), net.IP(entry.GID[:]).Equal) {
		return nil
	}
	return ifi
}

// sourceGID judges the GID that programs get by default, and returns it.
func sourceGID(dev *uverbs.Device, port uverbs.Port, ifi *net.Interface) (uverbs.GIDEntry, verdict) {
	chosen, err := dev.SourceGID(port.Number, uverbs.GID{})
	ethernet := port.LinkLayer == uverbs.Ethernet
	if err != nil && (!ethernet || !errors.Is(err, uverbs.ErrNoGID)) {
		return chosen, problemf("%v", cause(err))
	}
	// A port has a GID made from its MAC address even without an IP address.
	held := holder(chosen)
	ifi = cmp.Or(held, ifi)
	addAddress := func() string { return "ip address add ADDRESS/PREFIX dev " + quote(ifi.Name) }
	switch {
	case !ethernet:
	case ifi == nil:
		return chosen, problemf("the port's interface and addresses are in another network namespace; run programs there").
			fixedBy("nsenter --target 1 --net COMMAND")
	case err != nil, held == nil && !slices.ContainsFunc(addresses(ifi), net.IP.IsLinkLocalUnicast):
		return chosen, problemf("interface %s has no IP address", ifi.Name).fixedBy(addAddress())
	case chosen.GID.Addr().IsLinkLocalUnicast():
		return chosen, warningf("the only addresses are link-local, so peers that use IPv4 or a router are out of reach").
			fixedBy(addAddress())
	}
	return chosen, okf("index %v", chosen)
}

const (
	// roceHeaders is what IPv4, UDP, a write with immediate and its checksum add to a payload.
	roceHeaders = 20 + 8 + 32 + 4
	// headroom is enough for any headers, by the reckoning of every driver.
	headroom = 104
	// ethernetMTU is the standard, and ethernetPayload what RoCE makes of it.
	ethernetMTU     = 1500
	ethernetPayload = 1024
)

// packetSize checks that packets fit ifi, which is nil on InfiniBand. A loopback
// transfer would not tell, since it never reaches the interface.
func packetSize(port uverbs.Port, ifi *net.Interface) verdict {
	if port.LinkLayer == uverbs.InfiniBand || ifi == nil {
		return okf("%d", port.MTU)
	}
	raise := fmt.Sprintf("ip link set dev %s mtu %d", quote(ifi.Name), max(ethernetMTU, int(port.MTU)+headroom))
	switch {
	case port.MTU == 0 || int(port.MTU)+roceHeaders > ifi.MTU:
		return problemf("the port's packets do not fit interface %s, whose MTU is %d", ifi.Name, ifi.MTU).fixedBy(raise)
	case port.MTU < ethernetPayload:
		return warningf("only %d, because interface %s has an MTU of %d", port.MTU, ifi.Name, ifi.MTU).fixedBy(raise)
	case port.MTU < port.MaxMTU:
		return okf("%d; jumbo frames on the whole path would allow %d", port.MTU, port.MaxMTU)
	}
	return okf("%d", port.MTU)
}
