package simkernel

import (
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
)

// The commands that come before any message. The authority is core/cma.c.

// path is the way to a peer.
type path struct {
	// to is nil for a multicast group.
	to  *Adapter
	tos uint8
	// mtu is an enum ib_mtu.
	mtu uint32
}

const (
	maxBacklog = 1024 // net.rdma_ucm.max_backlog
	hopLimit   = 64   // net.ipv4.ip_default_ttl
	// packetLife is CMA_IBOE_PACKET_LIFETIME, a power of two of 4.096 µs.
	packetLife = 16
)

func (i *id) SetTOS(tos uint8) error {
	return i.do(func() error {
		i.path.tos = tos
		return nil
	})
}

// AllowIPv4 has nothing to do, since no wildcard is the fabric's.
func (i *id) AllowIPv4(bool) error { return i.do(func() error { return nil }, unbound, bound) }

// present returns the adapter that has an address, or nil.
func (f *Fabric) present(addr netip.Addr) *Adapter {
	if a := f.byAddr[addr]; a != nil && !a.removed {
		return a
	}
	return nil
}

func (i *id) Bind(local cmid.Addr) error {
	return i.do(func() error { return i.bind(local.AddrPort) }, unbound)
}

func (i *id) bind(local netip.AddrPort) error {
	a := i.fabric.present(local.Addr())
	if a == nil {
		return syscall.EADDRNOTAVAIL
	}
	return a.bind(i, local.Port())
}

func (i *id) Listen(backlog uint32) error {
	return i.do(func() error {
		if backlog == 0 || backlog > maxBacklog {
			backlog = maxBacklog
		}
		i.backlog = int(backlog)
		i.enter(listening)
		return nil
	}, bound, listening)
}

// defaultSource stands for the routing table. It prefers another adapter than the
// destination's, so that the connection crosses the network and meets its faults.
func (f *Fabric) defaultSource(destination netip.Addr) *Adapter {
	i := slices.IndexFunc(f.adapters, func(a *Adapter) bool { return !a.removed && a.addr != destination })
	if i < 0 {
		return f.present(destination)
	}
	return f.adapters[i]
}

func (i *id) bindFor(source netip.AddrPort, destination netip.Addr) error {
	if source.IsValid() && !source.Addr().IsUnspecified() {
		return i.bind(source)
	}
	a := i.fabric.defaultSource(destination)
	if a == nil {
		return syscall.ENETUNREACH
	}
	return a.bind(i, source.Port())
}

func (i *id) ResolveAddr(source, destination cmid.Addr, timeout time.Duration) error {
	return i.do(func() error {
		if i.state == unbound {
			if err := i.bindFor(source.AddrPort, destination.Addr()); err != nil {
				return err
			}
		}
		i.remote = destination.AddrPort
		i.enter(resolving)
		const interval = time.Second // net.ipv4.neigh.default.retrans_time_ms
		i.insist(i.askNeighbour, max(int(timeout/interval), 1), interval, bound, cmid.AddrError)
		return nil
	}, unbound, bound)
}

func (i *id) askNeighbour() {
	peer := i.fabric.present(i.remote.Addr())
	if i.remote.Addr().IsMulticast() || peer != nil && i.adapter.discover(peer) {
		i.path.to = peer
		i.enter(addrResolved)
		i.report(cmid.Event{Type: cmid.AddrResolved})
	}
}

func (i *id) ResolveRoute(time.Duration) error {
	return i.SetRoute(cmid.Route{MTU: uint32(mtuCode(portMTU))})
}

func (i *id) SetRoute(route cmid.Route) error {
	return i.do(func() error {
		i.path.mtu = route.MTU
		i.enter(routeResolved)
		i.report(cmid.Event{Type: cmid.RouteResolved})
		return nil
	}, addrResolved)
}

func (i *id) Route() (route cmid.Route, err error) {
	err = i.do(func() error {
		route.MTU = i.path.mtu
		return nil
	})
	return route, err
}

func (i *id) Binding() (b cmid.Binding, err error) {
	err = i.do(func() error {
		b.Local.AddrPort, b.Remote.AddrPort = i.local, i.remote
		if a := i.adapter; a != nil {
			b.Device, b.Port = cmid.Device{Index: a.index, GUID: a.guid, Name: a.name}, Port
		}
		return nil
	})
	return b, err
}

// pathAttr describes the way to the peer. Within an InfiniBand subnet, that is its LID.
func (i *id) pathAttr() abi.AHAttr {
	if i.fabric.link == InfiniBand {
		return abi.AHAttr{PortNum: Port, DLID: i.path.to.port.LID}
	}
	return i.globalAttr(i.remote.Addr().As16())
}

// globalAttr sends from the port's last GID, which on RoCE is the version 2 one of its address.
func (i *id) globalAttr(to [16]byte) abi.AHAttr {
	return abi.AHAttr{PortNum: Port, IsGlobal: 1, GRH: abi.GlobalRoute{
		DGID: to, SGIDIndex: uint8(len(i.adapter.port.GIDs) - 1), HopLimit: hopLimit, TrafficClass: i.path.tos,
	}}
}

// QPAttr follows ib_cm_init_qp_attr, but gives all of a connection's attributes for any state.
func (i *id) QPAttr(state cmid.State) (*abi.QPAttr, error) {
	attr := &abi.QPAttr{PortNum: Port}
	return attr, i.do(func() error {
		switch {
		case i.state == unbound:
			return syscall.EINVAL
		case i.space == cmid.Datagram:
			attr.Qkey = datagramQKey
		case i.in(requestReceived, replySent, replyReceived, established):
			theirs := i.heard.Params
			attr.AHAttr, attr.PathMTU, attr.DestQPNum = i.pathAttr(), i.path.mtu, theirs.QP
			attr.RQPSN, attr.SQPSN = i.psn, i.peer.psn
			attr.MaxRdAtomic, attr.MaxDestRdAtomic = theirs.ResponderDepth, theirs.ReadDepth
			attr.Timeout, attr.RetryCnt, attr.RNRRetry = packetLife+1, i.retries, theirs.RNRRetries
		case state != cmid.Init || i.state > requestSent:
			return syscall.EINVAL
		}
		return nil
	})
}
