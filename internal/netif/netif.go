// Package netif describes the network interfaces of the calling thread's
// namespace. Package net does that through netlink, which a service manager or a
// security module may forbid; this package then asks the kernel in older ways.
package netif

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
)

// ErrNotFound means that this network namespace has no such interface.
var ErrNotFound = errors.New("no such network interface")

// NetlinkForbidden reports whether a failure to use netlink is a matter of policy:
// systemd's filter answers EAFNOSUPPORT, other filters EPERM, and SELinux EACCES.
func NetlinkForbidden(err error) bool {
	return errors.Is(err, syscall.EAFNOSUPPORT) || errors.Is(err, syscall.EPERM) || errors.Is(err, syscall.EACCES)
}

// All lists the interfaces.
func All() ([]net.Interface, error) {
	interfaces, err := net.Interfaces()
	if NetlinkForbidden(err) {
		interfaces, err = listWithoutNetlink()
	}
	if err != nil {
		return nil, fmt.Errorf("list this network namespace's interfaces: %w", err)
	}
	return interfaces, nil
}

// ByIndex returns the interface with the given index.
func ByIndex(index int) (net.Interface, error) {
	return find(func(ifi net.Interface) bool { return ifi.Index == index })
}

// ByName returns the interface with the given name.
func ByName(name string) (net.Interface, error) {
	return find(func(ifi net.Interface) bool { return ifi.Name == name })
}

// ByZone returns the interface that an IPv6 zone stands for. As in package net, a
// zone is a name or else an index.
func ByZone(zone string) (net.Interface, error) {
	ifi, err := ByName(zone)
	if index, notNumber := strconv.Atoi(zone); errors.Is(err, ErrNotFound) && notNumber == nil {
		return ByIndex(index)
	}
	return ifi, err
}

func find(matches func(net.Interface) bool) (net.Interface, error) {
	interfaces, err := All()
	if err != nil {
		return net.Interface{}, err
	}
	i := slices.IndexFunc(interfaces, matches)
	if i < 0 {
		return net.Interface{}, ErrNotFound
	}
	return interfaces[i], nil
}

// An Address is an IP address, without a zone, that an interface has.
type Address struct {
	IP        netip.Addr
	Interface int
	// Deprecated says that its preferred lifetime is over.
	Deprecated bool
}

// Find returns an IP address once for each interface that has it. It reads the
// addresses only once, which package net would do for every interface.
func Find(ip netip.Addr) ([]Address, error) {
	all, err := addrsByNetlink()
	if NetlinkForbidden(err) {
		all, err = addrsWithoutNetlink()
	}
	if err != nil {
		return nil, fmt.Errorf("list this network namespace's addresses: %w", err)
	}
	ip = ip.Unmap().WithZone("")
	// An interface may have an IPv4 address with several prefixes.
	return slices.Compact(slices.DeleteFunc(all, func(a Address) bool { return a.IP != ip })), nil
}
