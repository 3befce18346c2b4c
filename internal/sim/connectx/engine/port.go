package engine

import (
	"fmt"
	"net/netip"
	"slices"
)

// Sizes of a port's tables, and of multicast groups.
const (
	GIDTableSize    = 32
	PKeyTableSize   = 128
	LogMaxGroups    = 13
	MaxGroupMembers = 48
)

// Port describes a port as it is after a reset.
type Port struct {
	Ethernet  bool
	MTU       int // the largest payload of a packet
	FrameSize int // Ethernet: see [Device.SetFrameSize]
	GIDs      []GID
	PKeys     []uint16
	LID       uint16 // InfiniBand
	NeedsGRH  bool   // InfiniBand
	// ManagerLID is where the subnet administrator answers, or zero for nowhere. The
	// ports of a fabric agree on it.
	ManagerLID uint16
}

// GID is an entry of a port's address table. The zero value is an empty entry.
type GID struct {
	Address [16]byte
	MAC     [6]byte // RoCE
	UDP     bool    // RoCE v2
}

func (g GID) empty() bool { return g.Address == [16]byte{} }

type port struct {
	Port
	dev    *Device
	number int
	down   bool
	gids   [GIDTableSize]GID
	pkeys  [PKeyTableSize]uint16
	gsi    *qp
	groups map[[16]byte][]*qp
}

func newPort(d *Device, number int, config Port) *port {
	p := &port{Port: config, dev: d, number: number, groups: make(map[[16]byte][]*qp)}
	copy(p.gids[:], config.GIDs)
	copy(p.pkeys[:], config.PKeys)
	return p
}

func (d *Device) port(number int) (*port, error) {
	if number < 1 || number > len(d.ports) {
		return nil, fmt.Errorf("%w: port %d", ErrParameter, number)
	}
	return d.ports[number-1], nil
}

func (d *Device) withPort(number int, use func(*port) error) error {
	d.lock()
	defer d.unlock()
	p, err := d.port(number)
	if err != nil {
		return err
	}
	return use(p)
}

// SetGID writes an entry of a port's address table.
func (d *Device) SetGID(number, index int, gid GID) error {
	return d.withPort(number, func(p *port) error {
		if index < 0 || index >= GIDTableSize {
			return fmt.Errorf("%w: GID index %d", ErrParameter, index)
		}
		p.gids[index] = gid
		return nil
	})
}

// SetMTU sets the largest payload that a port's link carries.
func (d *Device) SetMTU(number, mtu int) error {
	return d.withPort(number, func(p *port) error {
		p.MTU = mtu
		return nil
	})
}

// SetLink brings a port's link up or down. A port that is down passes nothing,
// not even to itself.
func (d *Device) SetLink(number int, up bool) error {
	return d.withPort(number, func(p *port) error {
		if p.down == up {
			p.down, d.fabric.changed = !up, true
			p.leaveSubnet()
			d.config.Event(Event{Type: EventPortChange, Object: uint32(number), Up: up})
		}
		return nil
	})
}

// LinkUp reports whether a port exists and has its link.
func (d *Device) LinkUp(number int) bool {
	d.lock()
	defer d.unlock()
	p, err := d.port(number)
	return err == nil && !p.down
}

// Join makes a UD QP receive what is sent to a multicast group.
func (d *Device) Join(number uint32, group [16]byte) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return err
	}
	if q.Transport != UD {
		return fmt.Errorf("%w: only UD QPs join groups", ErrParameter)
	}
	if q.groups == nil {
		q.groups = map[[16]byte]struct{}{}
	}
	q.groups[group] = struct{}{}
	// A QP in the reset state has no port yet, so every port lists it.
	for _, p := range d.ports {
		switch members := p.groups[group]; {
		case slices.Contains(members, q):
		case len(members) == MaxGroupMembers, members == nil && len(p.groups) == 1<<LogMaxGroups:
			return ErrLimit
		default:
			p.groups[group] = append(members, q)
		}
	}
	return nil
}

// Leave undoes Join.
func (d *Device) Leave(number uint32, group [16]byte) error {
	d.lock()
	defer d.unlock()
	q := d.qps.objects[number]
	for _, p := range d.ports {
		if !slices.Contains(p.groups[group], q) {
			return fmt.Errorf("%w: QP %#x is not in the group", ErrNoObject, number)
		}
		p.leave(q, group)
	}
	delete(q.groups, group)
	return nil
}

func (p *port) leave(q *qp, group [16]byte) {
	p.groups[group] = slices.DeleteFunc(p.groups[group], func(member *qp) bool { return member == q })
	if len(p.groups[group]) == 0 {
		delete(p.groups, group)
	}
}

func (p *port) forget(q *qp) {
	if p.gsi == q {
		p.gsi = nil
	}
	for group := range q.groups {
		p.leave(q, group)
	}
}

// source returns the address that packets on a path leave from.
func (p *port) source(path *Path) GID {
	if path.GIDIndex >= GIDTableSize {
		return GID{}
	}
	return p.gids[path.GIDIndex]
}

func (p *port) global(path *Path) bool { return p.Ethernet || path.GRH }

// sends reports whether packets on a path get out of p.
func (p *port) sends(path *Path) bool {
	if p.global(path) {
		return !p.down && !p.source(path).empty()
	}
	return !p.down && !p.NeedsGRH
}

// hears reports whether p is working, and can be reached from another port.
func (p *port) hears(from *port) bool {
	return !p.down && p.Ethernet == from.Ethernet && (p.dev == from.dev || !p.dev.isolated && !from.dev.isolated)
}

// owns reports whether a path from another port ends at p.
func (p *port) owns(from *port, path *Path) bool {
	switch {
	case !p.Ethernet && path.LID != p.LID:
		return false
	case !p.global(path):
		return !p.NeedsGRH
	}
	want := GID{Address: path.GID}
	if p.Ethernet {
		want.MAC, want.UDP = path.MAC, from.source(path).UDP
	}
	return !want.empty() && slices.Contains(p.gids[:], want)
}

// route returns the port at the end of a path, or nil.
func (p *port) route(path *Path) *port {
	if !p.sends(path) {
		return nil
	}
	for _, d := range p.dev.fabric.devices {
		for _, to := range d.ports {
			if to.hears(p) && to.owns(p, path) {
				return to
			}
		}
	}
	return nil
}

const (
	gsiNumber         = 1
	multicastQP       = 0xffffff
	firstMulticastLID = 0xc000
)

func (p *port) multicast(path *Path) bool {
	return p.global(path) && (p.Ethernet || path.LID >= firstMulticastLID) &&
		netip.AddrFrom16(path.GID).Unmap().IsMulticast()
}

// find returns the QP that a packet for a QP number reaches, or nil.
func (p *port) find(number uint32) *qp {
	if number == gsiNumber {
		return p.gsi
	}
	return p.dev.qps.objects[number]
}

// accepts reports whether q takes packets from another QP that arrive at p.
func (q *qp) accepts(p *port, from *qp) bool {
	if q == nil || q.state < StateRTR || q.state == StateError || !q.Transport.hears(from.Transport) || q.port() != p {
		return false
	}
	ours, theirs := q.pkey(), from.pkey()
	return samePartition(ours, theirs) && (ours|theirs)&fullMember != 0
}

const fullMember = 0x8000 // in a P_Key

func samePartition(a, b uint16) bool { return a&^fullMember == b&^fullMember && a&^fullMember != 0 }

func (q *qp) pkey() uint16 { return q.port().pkeys[q.attr.Path.PKeyIndex] }
