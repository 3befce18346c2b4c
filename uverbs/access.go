package uverbs

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/invalid"
)

// Access says what may be done to memory, beyond reading it locally.
type Access uint32

// The kinds of access.
const (
	// LocalWrite lets receives, reads and atomics place data in a region.
	LocalWrite Access = abi.IB_UVERBS_ACCESS_LOCAL_WRITE
	// RemoteWrite lets a peer write. On a region it implies LocalWrite.
	RemoteWrite Access = abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	// RemoteRead lets a peer read.
	RemoteRead Access = abi.IB_UVERBS_ACCESS_REMOTE_READ
	// RemoteAtomic lets a peer use atomics. On a region it implies LocalWrite.
	RemoteAtomic Access = abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC
	// WindowBind lets memory windows be bound to a region.
	WindowBind Access = abi.IB_UVERBS_ACCESS_MW_BIND
	// RemoteFlush lets a peer use [OpFlush].
	RemoteFlush Access = abi.IB_UVERBS_ACCESS_FLUSH_GLOBAL
	// RemoteFlushPersistent lets a peer use OpFlush with [FlushPersistent].
	RemoteFlushPersistent Access = abi.IB_UVERBS_ACCESS_FLUSH_PERSISTENT
	// RelaxedOrdering lets the adapter's writes to a region pass each other on
	// the bus, which is faster on some machines. Completions still follow their
	// data. Devices that cannot do so ignore it.
	RelaxedOrdering Access = abi.IB_UVERBS_ACCESS_RELAXED_ORDERING
	// OnDemand pins nothing: the device asks the kernel for each page as it needs it, which
	// delays that request. Not every queue can wait so; one that cannot refuses such a region.
	OnDemand Access = abi.IB_UVERBS_ACCESS_ON_DEMAND
	// NoAccess grants a peer nothing, where zero would mean unknown or a default.
	NoAccess Access = 1 << 31
)

const (
	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic | RemoteFlush | RemoteFlushPersistent
	regionAccess = remoteAccess | LocalWrite | WindowBind | RelaxedOrdering | OnDemand
	windowAccess = RemoteWrite | RemoteRead | RemoteAtomic
	// modifying needs memory that can be written.
	modifying = RemoteWrite | RemoteAtomic
)

var accessNames = []flagName[Access]{
	{LocalWrite, "LocalWrite"}, {RemoteWrite, "RemoteWrite"}, {RemoteRead, "RemoteRead"}, {RemoteAtomic, "RemoteAtomic"},
	{WindowBind, "WindowBind"}, {RemoteFlush, "RemoteFlush"}, {RemoteFlushPersistent, "RemoteFlushPersistent"},
	{RelaxedOrdering, "RelaxedOrdering"}, {OnDemand, "OnDemand"}, {NoAccess, "NoAccess"},
}

func (a Access) String() string { return flagNames(accessNames, a) }

// granted is the part of a that concerns a peer, in the terms of a [Remote].
func (a Access) granted() Access {
	if a&remoteAccess == 0 {
		return NoAccess
	}
	return a & remoteAccess
}

// checkAccess refuses flags outside allowed, and those that need a missing feature.
func (d *Device) checkAccess(a, allowed Access) error {
	if extra := a &^ (allowed | NoAccess); extra != 0 {
		return invalid.Errorf("access %v does not apply here", extra)
	}
	if a&NoAccess != 0 && a&remoteAccess != 0 {
		return invalid.Errorf("access %v contradicts itself", a)
	}
	var needs Features
	for access, feature := range optionalAccess {
		if a&access != 0 {
			needs |= feature
		}
	}
	return d.require(needs)
}

// optionalAccess has the flags that need a feature.
var optionalAccess = map[Access]Features{
	RemoteAtomic: FeatureAtomics, RemoteFlush: FeatureFlush, RemoteFlushPersistent: FeatureFlushPersistent, OnDemand: FeatureOnDemand,
}

// remoteAccess is all that the device can let a peer do.
func (d *Device) remoteAccess() Access {
	a := RemoteWrite | RemoteRead
	for access, feature := range optionalAccess {
		if d.Supports(feature) {
			a |= access & remoteAccess
		}
	}
	return a
}
