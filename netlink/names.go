package netlink

import "fmt"

// nameOf spells a value, or gives its number if it is newer than this package.
func nameOf[T ~uint8 | ~uint32](value T, names map[T]string) string {
	if name, ok := names[value]; ok {
		return name
	}
	return fmt.Sprintf("UNKNOWN(%d)", uint32(value))
}

// NodeType is the role of a device.
type NodeType uint8

// The node types.
const (
	NodeAdapter     NodeType = 1
	NodeSwitch      NodeType = 2
	NodeRouter      NodeType = 3
	NodeRNIC        NodeType = 4
	NodeUSNIC       NodeType = 5
	NodeUSNICUDP    NodeType = 6
	NodeUnspecified NodeType = 7
)

var nodeTypeNames = map[NodeType]string{
	NodeAdapter: "ca", NodeSwitch: "switch", NodeRouter: "router", NodeRNIC: "rnic",
	NodeUSNIC: "usnic", NodeUSNICUDP: "usnic_udp", NodeUnspecified: "unspecified",
}

func (n NodeType) String() string { return nameOf(n, nodeTypeNames) }

// PortState is the logical state of a port.
type PortState uint8

// The port states.
const (
	PortDown           PortState = 1
	PortInit           PortState = 2
	PortArmed          PortState = 3
	PortActive         PortState = 4
	PortActiveDeferred PortState = 5
)

var portStateNames = map[PortState]string{
	PortDown: "DOWN", PortInit: "INIT", PortArmed: "ARMED", PortActive: "ACTIVE",
	PortActiveDeferred: "ACTIVE_DEFER",
}

func (p PortState) String() string { return nameOf(p, portStateNames) }

// PhysicalState is the state of a port's link.
type PhysicalState uint8

// The physical states.
const (
	LinkSleeping   PhysicalState = 1
	LinkPolling    PhysicalState = 2
	LinkDisabled   PhysicalState = 3
	LinkTraining   PhysicalState = 4
	LinkUp         PhysicalState = 5
	LinkRecovering PhysicalState = 6
	LinkTesting    PhysicalState = 7
)

var physicalStateNames = map[PhysicalState]string{
	LinkSleeping: "SLEEP", LinkPolling: "POLLING", LinkDisabled: "DISABLED", LinkTraining: "PORT_CONFIGURATION_TRAINING",
	LinkUp: "LINK_UP", LinkRecovering: "LINK_ERROR_RECOVER", LinkTesting: "PHY_TEST",
}

func (p PhysicalState) String() string { return nameOf(p, physicalStateNames) }

// NamespaceMode says whether a device shows in all network namespaces, or only its own.
type NamespaceMode uint8

// The namespace modes.
const (
	NamespaceExclusive NamespaceMode = 0
	NamespaceShared    NamespaceMode = 1
)

var namespaceModeNames = map[NamespaceMode]string{
	NamespaceExclusive: "exclusive", NamespaceShared: "shared",
}

func (n NamespaceMode) String() string { return nameOf(n, namespaceModeNames) }

// EventType says what an [Event] reports.
type EventType uint8

// The event types. Renames are reported from Linux 6.13.
const (
	EventRegister        EventType = 0
	EventUnregister      EventType = 1
	EventInterfaceAttach EventType = 2
	EventInterfaceDetach EventType = 3
	EventRename          EventType = 4
	EventInterfaceRename EventType = 5
)

var eventTypeNames = map[EventType]string{
	EventRegister: "REGISTER", EventUnregister: "UNREGISTER", EventInterfaceAttach: "NETDEV_ATTACH", EventInterfaceDetach: "NETDEV_DETACH",
	EventRename: "RENAME", EventInterfaceRename: "NETDEV_RENAME",
}

func (e EventType) String() string { return nameOf(e, eventTypeNames) }

// QPType is the transport of a QP.
type QPType uint8

// The QP types.
const (
	QPSMI          QPType = 0
	QPGSI          QPType = 1
	QPRC           QPType = 2
	QPUC           QPType = 3
	QPUD           QPType = 4
	QPRawIPv6      QPType = 5
	QPRawEthertype QPType = 6
	QPRawPacket    QPType = 8
	QPXRCInitiator QPType = 9
	QPXRCTarget    QPType = 10
	QPDriver       QPType = 0xff
)

var qpTypeNames = map[QPType]string{
	QPSMI: "SMI", QPGSI: "GSI", QPRC: "RC", QPUC: "UC",
	QPUD: "UD", QPRawIPv6: "RAW_IPV6", QPRawEthertype: "RAW_ETHERTYPE", QPRawPacket: "RAW_PACKET",
	QPXRCInitiator: "XRC_INI", QPXRCTarget: "XRC_TGT", QPDriver: "DRIVER",
}

func (q QPType) String() string { return nameOf(q, qpTypeNames) }

// QPState is the state of a QP.
type QPState uint8

// The QP states.
const (
	QPReset QPState = 0
	QPInit  QPState = 1
	QPRTR   QPState = 2
	QPRTS   QPState = 3
	QPSQD   QPState = 4
	QPSQE   QPState = 5
	QPError QPState = 6
)

var qpStateNames = map[QPState]string{
	QPReset: "RESET", QPInit: "INIT", QPRTR: "RTR", QPRTS: "RTS",
	QPSQD: "SQD", QPSQE: "SQE", QPError: "ERR",
}

func (q QPState) String() string { return nameOf(q, qpStateNames) }

// MigrationState is how far a QP is from using its alternate path.
type MigrationState uint8

// The migration states.
const (
	MigrationMigrated MigrationState = 0
	MigrationRearm    MigrationState = 1
	MigrationArmed    MigrationState = 2
)

var migrationStateNames = map[MigrationState]string{
	MigrationMigrated: "MIGRATED", MigrationRearm: "REARM", MigrationArmed: "ARMED",
}

func (m MigrationState) String() string { return nameOf(m, migrationStateNames) }

// PollContext is where the kernel polls one of its own CQs.
type PollContext uint8

// The poll contexts.
const (
	PollSoftIRQ          PollContext = 0
	PollWorkqueue        PollContext = 1
	PollUnboundWorkqueue PollContext = 2
	PollDirect           PollContext = 3
)

var pollContextNames = map[PollContext]string{
	PollSoftIRQ: "SOFTIRQ", PollWorkqueue: "WORKQUEUE", PollUnboundWorkqueue: "UNBOUND_WORKQUEUE", PollDirect: "DIRECT",
}

func (p PollContext) String() string { return nameOf(p, pollContextNames) }

// SRQType is the kind of an SRQ.
type SRQType uint8

// The SRQ types.
const (
	SRQBasic       SRQType = 0
	SRQXRC         SRQType = 1
	SRQTagMatching SRQType = 2
)

var srqTypeNames = map[SRQType]string{
	SRQBasic: "BASIC", SRQXRC: "XRC", SRQTagMatching: "TM",
}

func (s SRQType) String() string { return nameOf(s, srqTypeNames) }

// CMState is the state of a [CMID].
type CMState uint8

// The connection manager's states.
const (
	CMIdle          CMState = 0
	CMAddrQuery     CMState = 1
	CMAddrResolved  CMState = 2
	CMRouteQuery    CMState = 3
	CMRouteResolved CMState = 4
	CMConnect       CMState = 5
	CMDisconnect    CMState = 6
	CMAddrBound     CMState = 7
	CMListen        CMState = 8
	CMDeviceRemoval CMState = 9
	CMDestroying    CMState = 10
)

var cmStateNames = map[CMState]string{
	CMIdle: "IDLE", CMAddrQuery: "ADDR_QUERY", CMAddrResolved: "ADDR_RESOLVED", CMRouteQuery: "ROUTE_QUERY",
	CMRouteResolved: "ROUTE_RESOLVED", CMConnect: "CONNECT", CMDisconnect: "DISCONNECT", CMAddrBound: "ADDR_BOUND",
	CMListen: "LISTEN", CMDeviceRemoval: "DEVICE_REMOVAL", CMDestroying: "DESTROYING",
}

func (c CMState) String() string { return nameOf(c, cmStateNames) }

// PortSpace is the set of port numbers in which a [CMID] binds.
type PortSpace uint32

// The port spaces.
const (
	SpaceIPoIB PortSpace = 0x2
	SpaceTCP   PortSpace = 0x106
	SpaceUDP   PortSpace = 0x111
	SpaceIB    PortSpace = 0x13f
)

var portSpaceNames = map[PortSpace]string{
	SpaceIPoIB: "IPoIB", SpaceTCP: "TCP", SpaceUDP: "UDP", SpaceIB: "IB",
}

func (p PortSpace) String() string { return nameOf(p, portSpaceNames) }
