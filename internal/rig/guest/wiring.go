//go:build linux

package guest

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// Each network has a sixteenth of the IPv4 documentation networks (RFC 5737).
const (
	maxNetworks = 16
	subnetSize  = 16
	subnetBits  = 28
	gatewayHost = 14

	defaultMTU = 1500
)

// A networkPlan is a network with its share of the cables and addresses.
type networkPlan struct {
	Network
	index  int
	cables []string // their interfaces, alike in both guests
}

func planNetworks(networks []Network) (plans []networkPlan, cables int, err error) {
	if len(networks) == 0 || len(networks) > maxNetworks {
		return nil, 0, fmt.Errorf("%d networks: two guests take from 1 to %d", len(networks), maxNetworks)
	}
	for i, n := range networks {
		if n.Router && (n.Bond != "" || n.VLAN != 0 || n.Family == LinkLocal) {
			return nil, 0, fmt.Errorf("network %q: the router takes no bond, VLAN or link-local address", n.Name)
		}
		p := networkPlan{Network: n, index: i, cables: []string{fmt.Sprint("eth", cables)}}
		if n.Bond != "" {
			p.cables = append(p.cables, fmt.Sprint("eth", cables+1))
		}
		plans, cables = append(plans, p), cables+len(p.cables)
	}
	return plans, cables, nil
}

func (p networkPlan) device() string    { return fmt.Sprint("rxe", p.index) }
func (p networkPlan) port() string      { return fmt.Sprint("port", p.index) }
func (p networkPlan) mtu(side int) int  { return cmp.Or(p.MTU[side], defaultMTU) }
func (p networkPlan) namespace() string { return fmt.Sprint("between", p.index) }

// addressed returns the interface that holds the address.
func (p networkPlan) addressed() string {
	if p.VLAN != 0 {
		return fmt.Sprint(p.port(), ".", p.VLAN)
	}
	return p.port()
}

// mac returns the address of a port, from which the kernel makes its link-local one.
func (p networkPlan) mac(side int) string {
	return fmt.Sprintf("02:00:00:01:%02x:%02x", p.index, side+1)
}

// prefix returns a host's place in the subnet of one side.
func (p networkPlan) prefix(side, host int) netip.Prefix {
	if !p.Router {
		side = 0
	}
	switch p.Family {
	case IPv6:
		return netip.MustParsePrefix(fmt.Sprintf("fd00:4791:%x:%x::%x/64", p.index, side, host))
	case LinkLocal:
		return netip.MustParsePrefix(fmt.Sprintf("fe80::ff:fe01:%02x%02x/64", p.index, host))
	default:
		subnet := [2]string{"192.0.2", "198.51.100"}[side]
		return netip.MustParsePrefix(fmt.Sprintf("%s.%d/%d", subnet, p.index*subnetSize+host, subnetBits))
	}
}

func (p networkPlan) own(side int) netip.Prefix     { return p.prefix(side, side+1) }
func (p networkPlan) gateway(side int) netip.Prefix { return p.prefix(side, gatewayHost) }

func (p networkPlan) environ(side int) []string {
	var zone string
	if p.Family == LinkLocal {
		zone = p.addressed()
	}
	return []string{
		testenv.GuestVar + "=rxe", testenv.DeviceVar + "=" + p.device(),
		testenv.AddrVar + "=" + p.own(side).Addr().WithZone(zone).String(),
		testenv.PeerVar + "=" + p.own(1-side).Addr().WithZone(zone).String(),
	}
}

// A script is lines of text.
type script struct{ strings.Builder }

func (s *script) add(format string, args ...any) { fmt.Fprintf(s, format+"\n", args...) }

// batch adds one run of a program of iproute2, since each takes a while to start.
func (s *script) batch(program string, commands *script) {
	s.add("%s -b - <<END\n%sEND", program, commands.String())
}

// networkScript returns the shell's commands that build one side of the networks.
// Devices come last: one that is added finds all its GIDs at once.
func networkScript(plans []networkPlan, side int) string {
	var sh, ip, rdma script
	for _, p := range plans {
		links := p.cables
		if side == 1 && (p.Bond == ActiveBackup || p.Router) {
			links = p.interpose(&sh)
		}
		p.addPort(&ip, side, links)
		rdma.add("link add %s type rxe netdev %s", p.device(), p.port())
	}
	sh.batch("ip", &ip)
	sh.batch("rdma", &rdma)
	sh.add("while grep -qv ACTIVE /sys/class/infiniband/*/ports/1/state; do sleep 0.1; done")
	return sh.String()
}

// interpose ends the cables at a switch or a router, and returns the links that go
// on from there. That has a network namespace of the second guest, which spares a third.
func (p networkPlan) interpose(sh *script) (links []string) {
	var outside, inside script
	outside.add("netns add %s", p.namespace())
	if p.Bond != "" {
		inside.add("link add switch up type bridge mcast_snooping 0")
	}
	for _, cable := range p.cables {
		link := "v" + cable
		links = append(links, link)
		outside.add("link set %s netns %s", cable, p.namespace())
		outside.add("link add %s type veth peer name %[1]s netns %s", link, p.namespace())
		for side, name := range [2]string{cable, link} {
			inside.add("link set %s mtu %d up", name, p.mtu(side))
			if p.Bond != "" {
				inside.add("link set %s master switch", name)
			} else {
				inside.add("address add %s dev %s%s", p.gateway(side), name, p.addressFlags())
			}
		}
	}
	sh.batch("ip", &outside)
	sh.batch("ip -netns "+p.namespace(), &inside)
	if p.Router {
		sh.add("echo 1 | ip netns exec %s tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding", p.namespace())
	}
	return links
}

func (p networkPlan) addPort(ip *script, side int, links []string) {
	if p.Bond != "" {
		ip.add("link add %s address %s type bond mode %s miimon 50", p.port(), p.mac(side), p.Bond)
		for _, link := range links {
			ip.add("link set %s master %s", link, p.port())
		}
	} else {
		ip.add("link set %s address %s name %s", links[0], p.mac(side), p.port())
	}
	ip.add("link set dev %s mtu %d", p.port(), p.mtu(side))
	if p.VLAN != 0 {
		ip.add("link add link %s name %s mtu %d type vlan id %d", p.port(), p.addressed(), cmp.Or(p.VLANMTU, p.mtu(side)), p.VLAN)
	}
	ip.add("address add %s dev %s%s", p.own(side), p.addressed(), p.addressFlags())
	ip.add("link set dev %s up", p.port())
	ip.add("link set dev %s up", p.addressed())
	if p.Router {
		ip.add("route add %s via %s", p.own(1-side).Masked(), p.gateway(side).Addr())
	}
}

func (p networkPlan) addressFlags() string {
	if p.Family == IPv4 {
		return ""
	}
	return " nodad"
}
