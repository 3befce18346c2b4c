package doctor

import (
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A netdev is a network interface of this namespace. Package net describes it
// where netlink is allowed. Sysfs does otherwise, and tells how interfaces are stacked.
type netdev struct{ net.Interface }

const netdevClass = "/sys/class/net"

// attribute is empty if the file is missing, as all of sysfs may be.
func attribute(elements ...string) string {
	text, _ := os.ReadFile(path.Join(elements...))
	return strings.TrimSpace(string(text))
}

func integer(text string) int {
	n, _ := strconv.ParseInt(text, 0, 32)
	return int(n)
}

// netdevs are the interfaces of this namespace. A look-up that fails gives nil.
type netdevs []*netdev

func listNetdevs() (all netdevs) {
	interfaces, err := net.Interfaces()
	for _, ifi := range interfaces {
		all = append(all, &netdev{ifi})
	}
	if err == nil {
		return all
	}
	entries, _ := os.ReadDir(netdevClass) // Without them, the advice names no interface.
	for _, entry := range entries {
		dir := path.Join(netdevClass, entry.Name())
		ifi := net.Interface{Name: entry.Name(), Index: integer(attribute(dir, "ifindex")), MTU: integer(attribute(dir, "mtu"))}
		ifi.HardwareAddr, _ = net.ParseMAC(attribute(dir, "address"))
		const up = 1 // IFF_UP
		if integer(attribute(dir, "flags"))&up != 0 {
			ifi.Flags |= net.FlagUp
		}
		if attribute(dir, "carrier") == "1" {
			ifi.Flags |= net.FlagRunning
		}
		all = append(all, &netdev{ifi})
	}
	return all
}

func (all netdevs) find(matches func(*netdev) bool) *netdev {
	if i := slices.IndexFunc(all, matches); i >= 0 {
		return all[i]
	}
	return nil
}

func (all netdevs) byIndex(index int) *netdev {
	return all.find(func(n *netdev) bool { return index != 0 && n.Index == index })
}

// named finds the interface that a link in sysfs, or the name of one, ends with.
func (all netdevs) named(link string) *netdev {
	return all.find(func(n *netdev) bool { return n.Name == path.Base(link) })
}

// dir is empty if sysfs is missing, or was mounted for another namespace.
func (n *netdev) dir() string {
	dir := path.Join(netdevClass, n.Name)
	if integer(attribute(dir, "ifindex")) != n.Index {
		return ""
	}
	return dir
}

func (n *netdev) attribute(name string) string {
	if n.dir() == "" {
		return ""
	}
	return attribute(n.dir(), name)
}

// top returns the bond or bridge that n is a member of, or else n. Addresses
// belong there, and that is where packets arrive.
func (all netdevs) top(n *netdev) *netdev {
	if n.dir() == "" {
		return n
	}
	link, _ := os.Readlink(path.Join(n.dir(), "master"))
	master := all.named(link)
	// Other masters, such as a VRF, leave addresses with their members.
	if master == nil || !master.isKind("bond") && !master.isKind("bridge") {
		return n
	}
	return all.top(master)
}

func (n *netdev) isKind(kind string) bool {
	return slices.Contains(strings.Fields(n.attribute("uevent")), "DEVTYPE="+kind)
}

// underVLANs returns the interface that carries a VLAN, or else n.
func (all netdevs) underVLANs(n *netdev) *netdev {
	if !n.isKind("vlan") {
		return n
	}
	entries, _ := os.ReadDir(n.dir())
	for _, entry := range entries {
		name, isLower := strings.CutPrefix(entry.Name(), "lower_")
		if lower := all.named(name); isLower && lower != nil {
			return all.underVLANs(lower)
		}
	}
	return n
}

func (n *netdev) isStandby() bool { return n.attribute("bonding_slave/state") == "backup" }

func (n *netdev) isEthernet() bool {
	const macLength = 6
	return len(n.HardwareAddr) == macLength && n.Flags&net.FlagLoopback == 0
}

// addresses fails where netlink is forbidden.
func (n *netdev) addresses() (ips []netip.Addr, err error) {
	addrs, err := n.Addrs()
	for _, addr := range addrs {
		if prefix, ok := addr.(*net.IPNet); ok {
			ip, _ := netip.AddrFromSlice(prefix.IP)
			ips = append(ips, ip.Unmap())
		}
	}
	return ips, err
}

// likely guesses the Ethernet interface by which peers are reached: that of the
// default route, or else the first that runs and has a routable address.
func (all netdevs) likely() *netdev {
	for line := range strings.Lines(attribute("/proc/thread-self/net/route")) {
		const name, mask = 0, 7
		fields := strings.Fields(line)
		if len(fields) <= mask || fields[mask] != "00000000" {
			continue
		}
		if n := all.named(fields[name]); n != nil && n.isEthernet() {
			return n
		}
	}
	return all.find(func(n *netdev) bool {
		ips, _ := n.addresses()
		return n.Flags&net.FlagRunning != 0 && n.isEthernet() && slices.ContainsFunc(ips, netip.Addr.IsGlobalUnicast)
	})
}

// ofPort reads from sysfs which interface is a port's own.
func (all netdevs) ofPort(device string, port int) *netdev {
	dir := path.Join(deviceClass, device)
	if parent := attribute(dir, "parent"); parent != "" { // Soft-RoCE's
		return all.named(parent)
	}
	return all.find(func(n *netdev) bool { return attribute(dir, "device/net", n.Name, "dev_port") == strconv.Itoa(port-1) })
}
