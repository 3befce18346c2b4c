package cm

import (
	"cmp"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/netif"
	"github.com/goverbs/goverbs/uverbs"
)

// place is an ID whose device is known.
type place struct {
	id            cmid.ID
	space         cmid.PortSpace
	local, remote netip.AddrPort
	device        cmid.Device
	// required has the fields of the QP's configuration that the ID decides.
	required uverbs.QPConfig
	iWARP    bool
}

func (p place) Close() error { return p.id.Close() }

func locate(id cmid.ID) (place, error) {
	transport := uverbs.RC
	if id.Space() == cmid.Datagram {
		transport = uverbs.UD
	}
	bound, err := id.Binding()
	if err != nil {
		return place{}, err
	}
	if bound.Port == 0 {
		return place{}, invalid.Errorf("the address must be one of an RDMA device, not a wildcard")
	}
	attr, err := id.QPAttr(cmid.Init)
	if err != nil {
		return place{}, err
	}
	p := place{
		id: id, space: id.Space(), local: fromKernel(bound.Local), remote: fromKernel(bound.Remote), device: bound.Device,
		required: uverbs.QPConfig{Type: transport, Port: bound.Port, PKeyIndex: int(attr.PkeyIndex), QKey: uverbs.QKey(attr.Qkey)},
	}
	// iWARP alone has no partitions (rdma_init_qp_attr).
	p.iWARP = kernel.AttrMask(attr.QPAttrMask) == kernel.AttrState|kernel.AttrAccess|kernel.AttrPort
	if p.iWARP && p.space == cmid.Datagram {
		return place{}, driver.Lacker("iWARP").Lacks("datagrams")
	}
	// The kernel gives a request's addresses no zone.
	if lacksZone(p.local.Addr()) || lacksZone(p.remote.Addr()) {
		zone := p.netInterface().Name
		p.local, p.remote = withZone(p.local, zone), withZone(p.remote, zone)
	}
	return p, nil
}

// netInterface returns the interface that has p's local address, or zero if that
// cannot be told. A device that is not the machine's has none.
func (p place) netInterface() net.Interface {
	if p.device.Name != "" {
		return net.Interface{}
	}
	ifi, _ := inProcessNamespace(func() (net.Interface, error) {
		if zone := cmp.Or(p.local.Addr().Zone(), p.remote.Addr().Zone()); zone != "" {
			return netif.ByZone(zone)
		}
		holders, err := netif.Find(p.local.Addr())
		if err != nil || len(holders) == 0 {
			return net.Interface{}, err
		}
		if len(holders) == 1 {
			return netif.ByIndex(holders[0].Interface)
		}
		source, err := p.source()
		if err != nil {
			return net.Interface{}, err
		}
		return netif.ByIndex(source.Interface)
	})
	return ifi
}

// source returns the entry of the GID table that a request has arrived at.
func (p place) source() (uverbs.GIDEntry, error) {
	attr, err := p.id.QPAttr(cmid.RTR)
	if err != nil {
		return uverbs.GIDEntry{}, err
	}
	pd, err := p.newSharedPD()
	if err != nil {
		return uverbs.GIDEntry{}, err
	}
	defer pd.Close()
	path, err := decodePath(pd.Device(), attr.AHAttr)
	return path.Source, err
}
