package engine

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// manager is the subnet administrator of the fabric's InfiniBand ports: a station
// with only a QP 1, which answers queries for paths and multicast groups.
type manager struct {
	qp     *qp
	groups map[[16]byte]*group
}

// managerGID ends in IB_SA_WELL_KNOWN_GUID.
var managerGID = [16]byte{0: 0xfe, 1: 0x80, 8: 0x02, 15: 0x02}

const defaultPKey = 0xffff

func newManager(f *Fabric, lid uint16) *manager {
	d := &Device{fabric: f}
	d.ports = []*port{newPort(d, 1, Port{MTU: maxMTU, LID: lid, GIDs: []GID{{Address: managerGID}}, PKeys: []uint16{defaultPKey}})}
	q := &qp{QPConfig: QPConfig{Transport: GSI, Kernel: true}, dev: d}
	q.state, q.attr.Path.Port = StateRTS, 1
	return &manager{qp: q, groups: map[[16]byte]*group{broadcastGID: broadcastGroup()}}
}

// struct ib_sa_mad in drivers/infiniband/core/sa_query.c.
var (
	madClass      = ifc.Octets(1, 1)
	madResponse   = ifc.Bits(0x18, 1)
	madMethod     = ifc.Bits(0x19, 7)
	madStatus     = ifc.Octets(4, 2)
	madAttribute  = ifc.Octets(16, 2)
	madComponents = ifc.Octets(48, 8)
	madData       = ifc.Octets(56, 200)
)

// The codes of include/rdma/ib_mad.h and ib_sa.h, and of rdma-core's umad_sa.h.
const (
	classAdministration = 0x03

	methodGet    = 0x01
	methodSet    = 0x02
	methodDelete = 0x15

	attributeClassInfo = 0x01
	attributePath      = 0x35
	attributeMember    = 0x38

	statusUnsupported  = 0x000c
	statusNoResources  = 0x0100
	statusInvalid      = 0x0200
	statusNoRecords    = 0x0300
	statusInsufficient = 0x0600
)

// consultManager answers m, which q has sent to the administrator's QP 1.
func (q *qp) consultManager(m *message) {
	from, f := q.port(), q.dev.fabric
	if f.manager == nil {
		f.manager = newManager(f, from.ManagerLID)
	}
	there := f.manager.qp.port()
	mad := slices.Concat(m.local...)
	if !there.hears(from) || !there.owns(from, &m.path) || !f.manager.qp.accepts(there, q) || m.qkey != gsiQKey ||
		len(mad) != madData.End() || madClass.Get(mad) != classAdministration || madResponse.Bool(mad) {
		return
	}
	madStatus.Set(mad, f.manager.answer(from, mad))
	madResponse.SetBool(mad, true)
	if madMethod.Get(mad) == methodSet {
		madMethod.Set(mad, methodGet)
	}
	from.deliver(q, &message{
		operation: operations[opSend], opcode: opSend, from: f.manager.qp, local: spans{mad}, length: m.length,
		path: Path{LID: from.LID, GRH: m.path.GRH, GID: from.source(&m.path).Address, HopLimit: m.path.HopLimit}, qkey: gsiQKey,
	})
}

// answer replaces a query's record with the answer's, and returns the status.
func (s *manager) answer(from *port, mad []byte) uint64 {
	r := query{madData.Bytes(mad), madComponents.Get(mad)}
	switch [2]uint64{madMethod.Get(mad), madAttribute.Get(mad)} {
	case [2]uint64{methodGet, attributeClassInfo}:
		clear(r.record)
		infoVersions.Set(r.record, 0x0102)
		infoSendOnlyFull.SetBool(r.record, true)
		return 0
	case [2]uint64{methodGet, attributePath}:
		return s.findPath(r)
	case [2]uint64{methodSet, attributeMember}:
		return s.join(from, r)
	case [2]uint64{methodDelete, attributeMember}:
		return s.leave(from, r)
	}
	return statusUnsupported
}

// struct ib_class_port_info.
var (
	infoVersions     = ifc.Octets(0, 2)
	infoSendOnlyFull = ifc.Bits(0x2e, 1) // bit 12 of the second mask of capabilities
)

// A query is a record, and a mask of the components that are meant.
type query struct {
	record     []byte
	components uint64
}

// A component is a field of a record, and its bit in a query's mask.
type component struct {
	ifc.Field
	bit int
}

func (r query) has(all ...component) bool {
	return !slices.ContainsFunc(all, func(c component) bool { return r.components>>c.bit&1 == 0 })
}

// path_rec_table in sa_query.c.
var (
	pathDestination    = component{ifc.Octets(8, 16), 2}
	pathSource         = component{ifc.Octets(24, 16), 3}
	pathDestinationLID = ifc.Octets(40, 2)
	pathSourceLID      = ifc.Octets(42, 2)
	pathHopLimit       = ifc.Octets(47, 1)
	pathReversible     = ifc.Bits(0x188, 1)
	pathPKey           = component{ifc.Octets(50, 2), 13}
	pathMTU            = ifc.Octets(54, 1)
	pathRate           = ifc.Octets(55, 1)
	pathLifetime       = ifc.Octets(56, 1)
)

const (
	// exactly is the selector in the top of a record's MTU, rate or lifetime.
	exactly  = 2 << 6
	rate100G = 16
	// SubnetTimeout is the longest life of a packet: 4.096 µs times two to this power.
	SubnetTimeout = 18
	// globalHops is a hop limit at which the kernel gives a path a GRH.
	globalHops = 2
)

// mtuCode is enum ib_mtu.
func mtuCode(bytes int) (code uint64) {
	for ; bytes >= minMTU; bytes /= 2 {
		code++
	}
	return code
}

// findPath describes the one path between two GIDs. The subnet has no policy for
// quality of service, so every path has service level zero.
func (s *manager) findPath(r query) uint64 {
	if !r.has(pathSource, pathDestination) {
		return statusInsufficient
	}
	from, to := s.locate(pathSource.Bytes(r.record)), s.locate(pathDestination.Bytes(r.record))
	pkey := uint16(defaultPKey)
	if r.has(pathPKey) {
		pkey = uint16(pathPKey.Get(r.record))
	}
	if from == nil || to == nil || !from.inPartition(pkey) || !to.inPartition(pkey) {
		return statusNoRecords
	}
	clear(r.record[pathSource.End():])
	pathSourceLID.Set(r.record, uint64(from.LID))
	pathDestinationLID.Set(r.record, uint64(to.LID))
	pathReversible.SetBool(r.record, true)
	pathPKey.Set(r.record, uint64(pkey))
	pathMTU.Set(r.record, exactly|mtuCode(min(from.MTU, to.MTU)))
	pathRate.Set(r.record, exactly|rate100G)
	pathLifetime.Set(r.record, exactly)
	if from != to {
		pathLifetime.Set(r.record, exactly|SubnetTimeout)
	}
	if from.NeedsGRH || to.NeedsGRH {
		pathHopLimit.Set(r.record, globalHops)
	}
	return 0
}

// locate returns the working port that has a GID, or nil.
func (s *manager) locate(gid []byte) *port {
	want := GID{Address: [16]byte(gid)}
	for _, d := range s.qp.dev.fabric.devices {
		for _, p := range d.ports {
			if p.hears(s.qp.port()) && !want.empty() && slices.Contains(p.gids[:], want) {
				return p
			}
		}
	}
	return nil
}

func (p *port) inPartition(pkey uint16) bool {
	return slices.ContainsFunc(p.pkeys[:], func(own uint16) bool { return samePartition(own, pkey) })
}
