package engine

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// group is a multicast group as the subnet administrator knows it. Delivery does
// not consult it: the fabric floods, and each port takes what its QPs have joined.
type group struct {
	record  [memberSize]byte
	members map[*port]uint64 // the bits of each one's join state
}

// mcmember_rec_table in drivers/infiniband/core/sa_query.c.
var (
	memberGroup     = component{ifc.Octets(0, 16), 0}
	memberPort      = component{ifc.Octets(16, 16), 1}
	memberQKey      = component{ifc.Octets(32, 4), 2}
	memberLID       = ifc.Octets(36, 2)
	memberMTU       = component{ifc.Octets(38, 1), 5}
	memberClass     = component{ifc.Octets(39, 1), 6}
	memberPKey      = component{ifc.Octets(40, 2), 7}
	memberRate      = ifc.Octets(42, 1)
	memberLifetime  = ifc.Octets(43, 1)
	memberSL        = component{ifc.Bits(0x160, 4), 12}
	memberFlowLabel = component{ifc.Bits(0x164, 20), 13}
	memberScope     = ifc.Bits(0x180, 4)
	memberState     = component{ifc.Bits(0x184, 4), 16}

	// groupDefinition is what the creator of a group must give, and others may not contradict.
	groupDefinition = []component{memberQKey, memberClass, memberPKey, memberSL, memberFlowLabel}
)

const (
	memberSize = 52
	// fullMembers are the join states that can create a group: full, and send-only full.
	fullMembers = 0b1001
	// groupMTU is that of a group whose creator names none.
	groupMTU = 2048
)

// broadcastGID is IPoIB's group in the default partition (RFC 4391). It always exists.
var broadcastGID = [16]byte{0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 12: 0xff, 0xff, 0xff, 0xff}

func broadcastGroup() *group {
	const qkey = 0x0b1b
	r := query{record: make([]byte, memberSize)}
	copy(memberGroup.Bytes(r.record), broadcastGID[:])
	memberQKey.Set(r.record, qkey)
	memberPKey.Set(r.record, defaultPKey)
	return newGroup(r, firstMulticastLID)
}

func newGroup(r query, lid uint16) *group {
	g := &group{record: [memberSize]byte(r.record), members: map[*port]uint64{}}
	record := g.record[:]
	memberLID.Set(record, uint64(lid))
	if !r.has(memberMTU) {
		memberMTU.Set(record, exactly|mtuCode(groupMTU))
	}
	memberRate.Set(record, exactly|rate100G)
	memberLifetime.Set(record, exactly|SubnetTimeout)
	memberScope.Set(record, uint64(record[1]))
	return g
}

// freeLID returns a multicast LID that no group has, or zero.
func (s *manager) freeLID() uint16 {
	var taken [1 << LogMaxGroups]bool
	for _, g := range s.groups {
		taken[memberLID.Get(g.record[:])-firstMulticastLID] = true
	}
	if i := slices.Index(taken[:], false); i >= 0 {
		return firstMulticastLID + uint16(i)
	}
	return 0
}

// checkMember returns the status of a query that does not name a group, the port
// that asks and a join state.
func (s *manager) checkMember(from *port, r query) uint64 {
	switch {
	case !r.has(memberGroup, memberPort, memberState):
		return statusInsufficient
	case r.record[0] != broadcastGID[0], s.locate(memberPort.Bytes(r.record)) != from, !memberState.Bool(r.record):
		return statusInvalid
	}
	return 0
}

func (s *manager) join(from *port, r query) uint64 {
	if status := s.checkMember(from, r); status != 0 {
		return status
	}
	gid, state := [16]byte(memberGroup.Bytes(r.record)), memberState.Get(r.record)
	g := s.groups[gid]
	if g == nil {
		lid := s.freeLID()
		switch {
		case state&fullMembers == 0:
			return statusInvalid
		case !r.has(groupDefinition...):
			return statusInsufficient
		case lid == 0:
			return statusNoResources
		}
		g = newGroup(r, lid)
	}
	contradicts := func(c component) bool { return r.has(c) && c.Get(r.record) != c.Get(g.record[:]) }
	if slices.ContainsFunc(groupDefinition, contradicts) || !from.inPartition(uint16(memberPKey.Get(g.record[:]))) {
		return statusInvalid
	}
	s.groups[gid] = g
	g.members[from] |= state
	copy(r.record[memberPort.End():], g.record[memberPort.End():])
	memberState.Set(r.record, g.members[from])
	return 0
}

func (s *manager) leave(from *port, r query) uint64 {
	if status := s.checkMember(from, r); status != 0 {
		return status
	}
	gid, state := [16]byte(memberGroup.Bytes(r.record)), memberState.Get(r.record)
	if g := s.groups[gid]; g == nil || g.members[from]&state == 0 {
		return statusInvalid
	}
	s.remove(gid, from, state)
	return 0
}

// remove takes join states from a member. A group ends with its last member.
func (s *manager) remove(gid [16]byte, p *port, state uint64) {
	g := s.groups[gid]
	g.members[p] &^= state
	if g.members[p] == 0 {
		delete(g.members, p)
	}
	if len(g.members) == 0 && gid != broadcastGID {
		delete(s.groups, gid)
	}
}

// leaveSubnet ends the memberships of a port that has lost its link or been reset.
func (p *port) leaveSubnet() {
	if s := p.dev.fabric.manager; s != nil {
		for gid := range s.groups {
			s.remove(gid, p, ^uint64(0))
		}
	}
}
