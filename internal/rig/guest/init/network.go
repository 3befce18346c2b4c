//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

const rdmaClass = "/sys/class/infiniband/"

// setUpNetwork returns once every adapter's port is active and has its GIDs.
func setUpNetwork(adapters []control.Adapter) error {
	// Duplicate address detection would delay link-local GIDs by a second.
	for _, conf := range []string{"all", "default"} {
		if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+conf+"/accept_dad", []byte("0"), 0); err != nil {
			return err
		}
	}
	if _, err := bringUp("lo", nil); err != nil {
		return err
	}
	interfaces := make([]*net.Interface, len(adapters))
	for i, a := range adapters {
		var err error
		if interfaces[i], err = setUpAdapter(a); err != nil {
			return fmt.Errorf("set up %s: %w", a.Name, err)
		}
	}
	// A modelled adapter's Ethernet interface carries no frames, so nothing answers ARP.
	for i, from := range adapters {
		for j, to := range adapters {
			if i == j || from.Link != control.RoCE || to.Link != control.RoCE {
				continue
			}
			for _, p := range to.Addrs {
				if err := addNeighbor(interfaces[i], p.Addr(), interfaces[j].HardwareAddr); err != nil {
					return fmt.Errorf("add neighbor %s to %s: %w", p.Addr(), from.Name, err)
				}
			}
		}
	}
	for _, a := range adapters {
		if err := awaitPort(a); err != nil {
			return err
		}
	}
	return nil
}

// setUpAdapter returns the adapter's network interface, or nil if it has none.
func setUpAdapter(a control.Adapter) (*net.Interface, error) {
	var name string
	var err error
	switch a.Link {
	case control.NoInterface:
		return nil, nil
	case control.RoCE, control.InfiniBand:
		name, err = awaitInterface(rdmaClass + a.Name + "/device/net/*")
	case control.SoftCable:
		name, err = awaitInterface("/sys/bus/virtio/devices/*/net/*")
	case control.SoftDummy, control.SoftIWARP:
		name = "dummy-" + a.Name
		err = addDummy(name)
	}
	if err != nil {
		return nil, err
	}
	ifi, err := bringUp(name, a.Addrs)
	if err != nil || a.Link == control.RoCE {
		return ifi, err
	}
	if a.Link == control.InfiniBand {
		return ifi, await(name+" to join its broadcast group", func() bool { return attribute("/sys/class/net/"+name+"/operstate") == "up" })
	}
	return ifi, addSoftDevice(a, name)
}

func awaitInterface(pattern string) (string, error) {
	var paths []string
	err := await(pattern, func() bool {
		paths, _ = filepath.Glob(pattern)
		return len(paths) > 0
	})
	if err != nil {
		return "", err
	}
	return filepath.Base(paths[0]), nil
}

func awaitPort(a control.Adapter) error {
	port := rdmaClass + a.Name + "/ports/1/"
	err := await(a.Name+" to become active", func() bool {
		return strings.HasSuffix(attribute(port+"state"), " ACTIVE")
	})
	if err != nil {
		return err
	}
	if a.Link == control.SoftIWARP || a.Link == control.InfiniBand || a.Link == control.NoInterface { // their GIDs are not IP addresses
		return nil
	}
	// The kernel fills a table from its start, with at most two types of GID
	// for each address and for the default.
	const firstGIDs = 16
	for _, p := range a.Addrs {
		want := netip.AddrFrom16(p.Addr().As16())
		err := await(fmt.Sprintf("GID %s on %s", want, a.Name), func() bool {
			for i := range firstGIDs {
				gid, _ := netip.ParseAddr(attribute(fmt.Sprint(port, "gids/", i)))
				if gid == want && attribute(fmt.Sprint(port, "gid_attrs/types/", i)) == "RoCE v2" {
					return true
				}
			}
			return false
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func bringUp(name string, addrs []netip.Prefix) (*net.Interface, error) {
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		return nil, err
	}
	up := unix.IfInfomsg{Index: int32(ifi.Index), Flags: unix.IFF_UP, Change: unix.IFF_UP}
	if err := route(unix.RTM_SETLINK, up, netlink.NewAttributeEncoder()); err != nil {
		return nil, fmt.Errorf("bring %s up: %w", name, err)
	}
	for _, p := range addrs {
		attrs := netlink.NewAttributeEncoder()
		attrs.Bytes(unix.IFA_LOCAL, p.Addr().AsSlice())
		header := unix.IfAddrmsg{
			Family: family(p.Addr()), Prefixlen: uint8(p.Bits()), Flags: unix.IFA_F_NODAD, Index: uint32(ifi.Index),
		}
		if err := route(unix.RTM_NEWADDR, header, attrs); err != nil {
			return nil, fmt.Errorf("add %s to %s: %w", p, name, err)
		}
	}
	return ifi, nil
}

func addDummy(name string) error {
	attrs := netlink.NewAttributeEncoder()
	attrs.String(unix.IFLA_IFNAME, name)
	attrs.Nested(unix.IFLA_LINKINFO, func(info *netlink.AttributeEncoder) error {
		info.String(unix.IFLA_INFO_KIND, "dummy")
		return nil
	})
	return route(unix.RTM_NEWLINK, unix.IfInfomsg{}, attrs)
}

func addNeighbor(ifi *net.Interface, addr netip.Addr, mac net.HardwareAddr) error {
	attrs := netlink.NewAttributeEncoder()
	attrs.Bytes(unix.NDA_DST, addr.AsSlice())
	attrs.Bytes(unix.NDA_LLADDR, mac)
	return route(unix.RTM_NEWNEIGH, unix.NdMsg{Family: family(addr), Ifindex: int32(ifi.Index), State: unix.NUD_PERMANENT}, attrs)
}

// addSoftDevice does without the project's own netlink package, so that a fault
// there fails its tests and not every boot.
func addSoftDevice(a control.Adapter, netdev string) error {
	// include/uapi/rdma/rdma_netlink.h
	const (
		clientNldev, clientShift = 5, 10
		cmdNewLink               = 3
		attrDevName              = 2
		attrNetdevName           = 51
		attrLinkType             = 65
	)
	driver := "rxe"
	if a.Link == control.SoftIWARP {
		driver = "siw"
	}
	attrs := netlink.NewAttributeEncoder()
	attrs.String(attrDevName, a.Name)
	attrs.String(attrLinkType, driver)
	attrs.String(attrNetdevName, netdev)
	return execute(unix.NETLINK_RDMA, clientNldev<<clientShift|cmdNewLink, nil, attrs)
}

func family(addr netip.Addr) uint8 {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func route[H unix.IfInfomsg | unix.IfAddrmsg | unix.NdMsg](typ netlink.HeaderType, header H, attrs *netlink.AttributeEncoder) error {
	b, err := binary.Append(nil, binary.NativeEndian, header)
	if err != nil {
		return err
	}
	return execute(unix.NETLINK_ROUTE, typ, b, attrs)
}

func execute(protocol int, typ netlink.HeaderType, header []byte, attrs *netlink.AttributeEncoder) error {
	body, err := attrs.Encode()
	if err != nil {
		return err
	}
	c, err := netlink.Dial(protocol, nil)
	if err != nil {
		return err
	}
	defer c.Close()
	_, err = c.Execute(netlink.Message{
		Header: netlink.Header{Type: typ, Flags: netlink.Request | netlink.Acknowledge | netlink.Create},
		Data:   slices.Concat(header, body),
	})
	return err
}
