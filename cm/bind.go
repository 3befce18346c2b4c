package cm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/addresses"
	"github.com/goverbs/goverbs/internal/cmid"
)

// bind binds a new ID to the first of a name's addresses that this machine can use.
func bind(space cmid.PortSpace, address string, options Options) (cmid.ID, error) {
	candidates, err := addresses.Lookup(context.Background(), address)
	if err := cmp.Or(options.check(), err); err != nil {
		return nil, fail("bind", address, err)
	}
	// Like package net, this prefers IPv4.
	slices.SortStableFunc(candidates, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	var failures []error
	for _, candidate := range candidates {
		id, err := bindOne(space, candidate, options)
		if err == nil {
			return id, nil
		}
		failures = append(failures, fail("bind", candidate.String(), err))
		if !addresses.IsUnusable(err) {
			break
		}
	}
	return nil, addresses.Blame(failures)
}

func bindOne(space cmid.PortSpace, addr netip.AddrPort, options Options) (cmid.ID, error) {
	local, err := toKernel(addr)
	if err != nil {
		return nil, err
	}
	id, err := newID(space, local.Addr(), netip.Addr{})
	if err != nil {
		return nil, err
	}
	var apart bool
	switch {
	case local.Addr().IsLoopback():
		// The kernel would take it, and no request could ever arrive.
		err = syscall.ENODEV
	case local.Addr() == netip.IPv6Unspecified():
		apart = space == cmid.Connected && hasIWARP()
		err = id.AllowIPv4(!apart)
	}
	if err == nil && options.TOS != nil {
		err = id.SetTOS(*options.TOS)
	}
	if err == nil {
		err = blamePort(id, local, id.Bind(local))
	}
	if err != nil {
		return nil, withCleanup(explainAddress(err), id.Close())
	}
	if apart {
		return addIPv4(id, options)
	}
	return id, nil
}

// blamePort corrects the failure to bind an ID. The kernel says EADDRNOTAVAIL also if
// the port is taken and either address is a wildcard. To tell which, blamePort binds
// the ID to another port, so the caller must close it after any error.
func blamePort(id cmid.ID, local cmid.Addr, err error) error {
	if !errors.Is(err, syscall.EADDRNOTAVAIL) || local.Port() == 0 {
		return err
	}
	local.AddrPort = netip.AddrPortFrom(local.Addr(), 0)
	portWasAtFault := id.Bind(local) == nil
	if portWasAtFault {
		return syscall.EADDRINUSE
	}
	return err
}
