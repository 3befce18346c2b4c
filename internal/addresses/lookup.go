// Package addresses treats "host:port" as package net does.
package addresses

import (
	"context"
	"net"
	"net/netip"
	"slices"
)

// Lookup returns what address stands for, best first. An empty host is every address.
func Lookup(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	if host == "" {
		return []netip.AddrPort{netip.AddrPortFrom(netip.IPv6Unspecified(), uint16(port))}, nil
	}
	// Unlike LookupNetIP, this keeps a zone.
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	var addrs []netip.AddrPort
	for _, ip := range found {
		bare, _ := netip.AddrFromSlice(ip.IP)
		if addr := netip.AddrPortFrom(bare.Unmap().WithZone(ip.Zone), uint16(port)); !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}
