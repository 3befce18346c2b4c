package uverbs

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/netif"
)

// PortState is the logical state of a port.
type PortState uint8

// The states of a port. Only an active one carries traffic.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDeferred
)

func (s PortState) String() string {
	return nameOf([]string{"", "down", "init", "armed", "active", "active-deferred"}, "PortState", s)
}

// PhysicalState is the state of a port's link.
type PhysicalState uint8

// The states of a link.
const (
	LinkSleeping PhysicalState = iota + 1
	LinkPolling
	LinkDisabled
	LinkTraining
	LinkUp
	LinkRecovering
	LinkTesting
)

func (s PhysicalState) String() string {
	return nameOf([]string{"", "sleeping", "polling", "disabled", "training", "up", "recovering", "testing"}, "PhysicalState", s)
}

// LinkLayer is the kind of network behind a port.
type LinkLayer uint8

// The link layers. Ethernet means RoCE. Zero is a network of the device's own, on
// which a GID is the whole address.
const (
	InfiniBand LinkLayer = iota + 1
	Ethernet
	// IWARP is RDMA over TCP. It has no GIDs, paths or endpoints: package cm makes its connections.
	IWARP
)

func (l LinkLayer) String() string {
	return nameOf([]string{"unspecified", "InfiniBand", "Ethernet", "iWARP"}, "LinkLayer", l)
}

// MTU is the largest payload of a packet, in bytes: 256, 512, 1024, 2048 or 4096.
type MTU int

const (
	minMTU MTU = 256
	maxMTU MTU = 4096
)

// decodeMTU converts from enum ib_mtu, in which 1 is the smallest.
func decodeMTU(code uint8) MTU {
	if code == 0 || code > maxMTU.code() {
		return 0
	}
	return minMTU << (code - 1)
}

func (m MTU) code() uint8 { return uint8(bits.Len(uint(m / minMTU))) }

func (m MTU) check() error {
	if m < minMTU || m > maxMTU || m&(m-1) != 0 {
		return invalid.Errorf("MTU is %d, not 256, 512, 1024, 2048 or 4096", m)
	}
	return nil
}

// LID is an InfiniBand port's address within its subnet.
type LID uint16

// unassignedLID is what an adapter may report until a subnet manager configures it.
const unassignedLID LID = 0xffff

// PKey is an InfiniBand partition key.
type PKey uint16

// Port is the state of a port at one moment.
type Port struct {
	_             struct{}
	Number        int
	State         PortState
	PhysicalState PhysicalState
	LinkLayer     LinkLayer
	// MTU is what the link carries now, and MaxMTU the most that it could.
	MTU, MaxMTU MTU
	// MaxMessage is the longest message in bytes.
	MaxMessage uint32
	// Lanes is the link's width, and LaneMbps the nominal rate of each lane.
	Lanes, LaneMbps int
	// GRHRequired says that every packet must carry a global route header.
	GRHRequired               bool
	GIDTableLen, PKeyTableLen int

	// The rest concerns InfiniBand. The port answers to 1<<LMC addresses from LID.
	LID, ManagerLID          LID
	LMC                      uint8
	BadPKeys, QKeyViolations uint32
}

func (p Port) active() bool { return p.State == PortActive }

// mtuFrom returns the MTU for packets from an address. That may belong to a VLAN or
// a macvlan which carries less than the port, and the kernel does not check.
func (d *Device) mtuFrom(p Port, source GIDEntry) MTU {
	// The longest: IPv6, UDP, a write with immediate, and the checksum.
	const headers = 40 + 8 + 32 + 4
	if source.Interface == 0 {
		return p.MTU
	}
	// Here, the index of another namespace's interface may be an unrelated one's.
	s, err := d.localGIDs.recall(source)
	if err == nil && s == foreign {
		return p.MTU
	}
	limit, err := netif.MTU(source.Interface)
	mtu := p.MTU
	for err == nil && mtu > minMTU && int(mtu)+headers > limit {
		mtu /= 2
	}
	return mtu
}

// roceOff recognizes a port that carries only raw Ethernet, for which the driver
// reports no GID table (hw/mlx5/main.c).
func (p Port) roceOff() bool { return p.LinkLayer == Ethernet && p.GIDTableLen == 0 }

func (p Port) usable() bool { return p.active() && !p.roceOff() }

var errRoCEOff = fmt.Errorf("%w: RoCE is off on the port; set enable_roce with devlink, "+
	"or in switchdev mode use a virtual function or subfunction", errors.ErrUnsupported)

var errOnlyCM = fmt.Errorf("%w: iWARP has no endpoints or paths; connect with package cm", errors.ErrUnsupported)

// noSourceCause says why a port's GID table is empty.
func (p Port) noSourceCause() error {
	switch {
	case p.roceOff():
		return errRoCEOff
	case p.LinkLayer == IWARP:
		return errOnlyCM
	case p.LinkLayer == InfiniBand:
		return errors.New("the port has no GUID; for a virtual function, run `ip link set PF vf N port_guid GUID`")
	}
	return errors.New("give the port's interface an address")
}

// Port queries the port with the given number, counting from 1.
func (d *Device) Port(number int) (port Port, err error) {
	err = d.control("query port", func() (err error) {
		port, err = d.queryPort(number)
		return err
	})
	return port, err
}

func (d *Device) checkPort(number int) error {
	if number < 1 || number > d.info.Ports {
		return invalid.Errorf("there is no port %d; the device has %d, counted from 1", number, d.info.Ports)
	}
	return nil
}

// The meanings of the bits of enum ib_port_width and enum ib_port_speed.
var (
	laneCounts = map[uint8]int{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	laneMbps   = map[uint32]int{1: 2500, 2: 5000, 4: 10000, 8: 10000, 16: 14000, 32: 25000, 64: 50000, 128: 100000, 256: 200000}
)

func (d *Device) queryPort(number int) (Port, error) {
	if err := d.checkPort(number); err != nil {
		return Port{}, err
	}
	reported, err := d.kernel.QueryPort(uint8(number))
	if err != nil {
		return Port{}, err
	}
	base := &reported.LegacyResp
	if d.caps.IWARP {
		base.LinkLayer = uint8(IWARP)
	}
	return Port{
		Number: number, State: PortState(base.State), PhysicalState: PhysicalState(base.PhysState),
		LinkLayer: LinkLayer(base.LinkLayer),
		MTU:       decodeMTU(base.ActiveMTU), MaxMTU: decodeMTU(base.MaxMTU), MaxMessage: base.MaxMsgSz,
		Lanes: laneCounts[base.ActiveWidth], LaneMbps: laneMbps[max(reported.ActiveSpeedEx, uint32(base.ActiveSpeed))],
		GRHRequired: base.Flags&abi.IB_UVERBS_QPF_GRH_REQUIRED != 0,
		GIDTableLen: count(base.GIDTblLen), PKeyTableLen: int(base.PkeyTblLen),
		LID: LID(base.LID), ManagerLID: LID(base.SMLID), LMC: base.LMC,
		BadPKeys: base.BadPkeyCntr, QKeyViolations: base.QkeyViolCntr,
	}, nil
}

// choosePort checks number, or for zero picks the default port.
func (d *Device) choosePort(number int) (_ int, err error) {
	if number == 0 {
		number, err = d.defaultPort()
	}
	if err != nil {
		return 0, err
	}
	if err := d.checkPort(number); err != nil {
		return 0, err
	}
	if d.ports[number-1].roceOff() {
		return 0, errRoCEOff
	}
	return number, nil
}

// PKeys returns a port's partition table, in the order of its indexes. The kernel
// offers it only through sysfs.
func (d *Device) PKeys(port int) (keys []PKey, err error) {
	err = d.control("query P_Keys", func() error {
		if err := d.checkPort(port); err != nil {
			return err
		}
		name := d.currentName()
		for index := range d.ports[port-1].PKeyTableLen {
			key, err := d.kernel.PKey(name, port, index)
			if err != nil {
				return err
			}
			keys = append(keys, PKey(key))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return keys, nil
}
