package uverbs

import (
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/netif"
)

// home is the port and the source address that a Device uses unless told
// otherwise. Open sets it from what it was asked for. Zero has no preference.
type home struct {
	port int
	// source has at most a GID and an Interface.
	source GIDEntry
}

// narrow adds the home's source to a selection among a port's entries, unless the
// selection names an address or an interface, or the port is another.
func (h home) narrow(want GIDEntry, port int, table []GIDEntry) GIDEntry {
	if want.GID.IsZero() && want.Interface == 0 && (port == h.port || h.isIn(table)) {
		want.GID, want.Interface = h.source.GID, h.source.Interface
	}
	return want
}

func (h home) isIn(table []GIDEntry) bool {
	return slices.ContainsFunc(table, func(e GIDEntry) bool { return e.matches(h.source) })
}

// DefaultPort queries the port that QPs and paths use unless they name one. It is
// the port of the address or interface given to [Open], or else the first active one.
func (d *Device) DefaultPort() (port Port, err error) {
	err = d.control("query the default port", func() error {
		number, err := d.defaultPort()
		if err == nil {
			port, err = d.queryPort(number)
		}
		return err
	})
	return port, err
}

func (d *Device) defaultPort() (int, error) {
	switch {
	case len(d.ports) == 1:
		return 1, nil
	case !d.home.source.selectsAny():
		return d.portWithSource()
	case d.home.port != 0:
		return d.home.port, nil
	}
	for number := 1; number <= len(d.ports); number++ {
		port, err := d.queryPort(number)
		if err != nil || port.usable() {
			return number, err
		}
	}
	return 1, nil
}

// portWithSource looks for the home's source anew, because a bond moves its
// addresses from port to port. Its standby ports keep a link-local one.
func (d *Device) portWithSource() (int, error) {
	best, bestReach := d.home.port, portDown
	for number := 1; number <= len(d.ports); number++ {
		port, err := d.queryPort(number)
		if err != nil {
			return 0, err
		}
		table, err := d.queryGIDs(number)
		if err != nil {
			return 0, err
		}
		if !d.home.isIn(table) {
			continue
		}
		if r := d.reach(port); r > bestReach {
			best, bestReach = number, r
		}
	}
	return best, nil
}

// reach is how far packets can go from a port's default source address.
type reach int

const (
	portDown reach = iota
	// lastResort is the most that Open grants a kind of device that few programs can use.
	lastResort
	noSource
	onlyMAC
	// These are onLink and routable for a source on which the device hears only itself.
	deafOnLink
	deafRoutable
	onLink
	// expiring is routable, but from a deprecated address.
	expiring
	routable
)

func (d *Device) reach(port Port) reach {
	if !port.usable() {
		return portDown
	}
	source, err := d.findGIDCheaply(port.Number, GIDEntry{}, GID{})
	if err != nil {
		return noSource
	}
	s, err := d.localGIDs.recall(source)
	if err != nil || s == fromMAC {
		return onlyMAC
	}
	near := s == dormant || source.Type != GIDTypeIB && source.GID.Addr().IsLinkLocalUnicast()
	switch deaf := d.isDeafOn(source); {
	case deaf && near:
		return deafOnLink
	case deaf:
		return deafRoutable
	case near:
		return onLink
	case s == deprecated:
		return expiring
	}
	return routable
}

// isDeafOn reports whether the device drops what peers send to a source. Soft-RoCE has
// the GIDs of every interface above its own, but receives only on its own and on
// VLANs of that (sw/rxe/rxe_net.c). Without this namespace's sysfs, the answer is no.
func (d *Device) isDeafOn(source GIDEntry) bool {
	if d.info.Driver != abi.RDMA_DRIVER_RXE {
		return false
	}
	own := systemSysfs.attribute(deviceClass, d.currentName(), "parent")
	ifi, err := netif.ByIndex(source.Interface)
	return own != "" && err == nil && systemSysfs.attribute(interfaceClass, ifi.Name, "ifindex") == strconv.Itoa(ifi.Index) &&
		systemSysfs.underVLANs(ifi.Name) != own
}

const interfaceClass = "class/net"

// underVLANs returns the name of the interface that carries a VLAN, or else netdev.
func (s sysfs) underVLANs(netdev string) string {
	if !slices.Contains(strings.Fields(s.attribute(interfaceClass, netdev, "uevent")), "DEVTYPE=vlan") {
		return netdev
	}
	for _, entry := range s.list(interfaceClass, netdev) {
		if lower, isLower := strings.CutPrefix(entry, "lower_"); isLower {
			return s.underVLANs(lower)
		}
	}
	return netdev
}

// settleOnBestPort makes a port the home if it reaches further than the first
// active one, and returns the default port's reach.
func (d *Device) settleOnBestPort() (best reach) {
	for _, port := range d.ports {
		r := d.reach(port)
		if r > best && best != portDown {
			d.home.port = port.Number
		}
		best = max(best, r)
	}
	return best
}
