package firmware

import (
	"encoding/binary"
	"math/bits"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

const (
	minMTU = 256
	maxMTU = 4096

	defaultFrameSize = 1522
	// frameOverhead is what a frame holds besides an RDMA payload: Ethernet's
	// 22 bytes, and the 96 that iboe_get_mtu allows for.
	frameOverhead = 22 + 96

	managerLID = 1
)

// infiniBandPKeys is the default key, then a full and a limited member of one
// partition, then a full member of another.
var infiniBandPKeys = []uint16{0xffff, 0x8001, 0x0001, 0x8002}

func (f *Firmware) portCount() int {
	if f.config.SecondPort {
		return 2
	}
	return 1
}

// station numbers a port within the fabric. Port zero stands for the adapter.
func (f *Firmware) station(port int) uint64 { return (uint64(f.config.Unit)+1)<<4 | uint64(port) }

// The GUIDs and the MAC address are locally administered ones.
func (f *Firmware) guid(port int) uint64 { return 0x0200_0000_00c5_0000 | f.station(port) }
func (f *Firmware) mac() uint64          { return 0x0200_00c5_0000 | f.station(1) }

func (f *Firmware) gid(port int) (gid [16]byte) {
	const linkLocal = 0xfe80 << 48
	binary.BigEndian.PutUint64(gid[:], linkLocal)
	binary.BigEndian.PutUint64(gid[8:], f.guid(port))
	return gid
}

func payloadOf(frameSize uint64) int {
	room := min(max(int(frameSize)-frameOverhead, minMTU), maxMTU)
	return 1 << (bits.Len(uint(room)) - 1)
}

func (f *Firmware) ports() []engine.Port {
	if !f.config.InfiniBand {
		return []engine.Port{{Ethernet: true, MTU: payloadOf(defaultFrameSize), FrameSize: defaultFrameSize, PKeys: infiniBandPKeys[:1]}}
	}
	var ports []engine.Port
	for port := 1; port <= f.portCount(); port++ {
		ports = append(ports, engine.Port{
			MTU:        maxMTU,
			GIDs:       []engine.GID{{Address: f.gid(port)}},
			PKeys:      infiniBandPKeys,
			LID:        uint16(f.station(port)),
			NeedsGRH:   f.config.NeedsGRH,
			ManagerLID: managerLID,
		})
	}
	return ports
}

// The inputs and outputs of the queries of an InfiniBand port.
var (
	inPort       = ifc.Bits(0x4c, 4)
	inTableIndex = ifc.Bits(0x70, 16)
	tableEntries = ifc.Bits(0x60, 16)
	tableGID     = ifc.Bits(0x80, 128)
	tablePKey    = ifc.Bits(0x90, 16)

	portNeedsGRH      = ifc.Bits(0x183, 1)
	portPhysicalState = ifc.Bits(0x190, 4)
	portState         = ifc.Bits(0x198, 4)
	portVirtualState  = ifc.Bits(0x19c, 4)
	portCapabilities  = ifc.Bits(0x280, 32)
	portSettable      = ifc.Bits(0x2a0, 32)
	portLID           = ifc.Bits(0x380, 16)
	portSubnetTimeout = ifc.Bits(0x39b, 5)
	portManagerLID    = ifc.Bits(0x3a0, 16)
)

// The outputs of the queries of an Ethernet port. Both kinds of port have the GUIDs.
var (
	portFrameSize  = ifc.Bits(0x1b0, 16)
	portSystemGUID = ifc.Bits(0x1c0, 64)
	portGUID       = ifc.Bits(0x200, 64)
	portNodeGUID   = ifc.Bits(0x240, 64)
	portMAC        = ifc.Bits(0x830, 48)
	linkEnabled    = ifc.Bits(0x78, 4)
	linkUp         = ifc.Bits(0x7c, 4)
)

// port returns the port that a query names. With one port, the driver names none.
func (f *Firmware) port(r request) (int, error) {
	port := max(1, inPort.Int(r.in))
	if port > f.portCount() {
		return 0, engine.ErrParameter
	}
	return port, nil
}

func (f *Firmware) describeNode(out []byte, port int) {
	portSystemGUID.Set(out, f.guid(0))
	portNodeGUID.Set(out, f.guid(0))
	portGUID.Set(out, f.guid(port))
}

func (f *Firmware) queryInfiniBandPort(r request) error {
	// include/rdma/ib_verbs.h and ib_mad.h
	const (
		stateDown, stateActive  = 1, 4
		physicalPolling, physUp = 2, 5
		supportsCM              = 1 << 16
	)
	port, err := f.port(r)
	if err != nil {
		return err
	}
	state, physical := uint64(stateDown), uint64(physicalPolling)
	if f.device.LinkUp(port) {
		state, physical = stateActive, physUp
	}
	f.describeNode(r.out, port)
	portNeedsGRH.SetBool(r.out, f.config.NeedsGRH)
	portPhysicalState.Set(r.out, physical)
	portState.Set(r.out, state)
	portVirtualState.Set(r.out, state)
	portCapabilities.Set(r.out, supportsCM)
	portSettable.Set(r.out, supportsCM)
	portLID.Set(r.out, f.station(port))
	portSubnetTimeout.Set(r.out, engine.SubnetTimeout)
	portManagerLID.Set(r.out, managerLID)
	return nil
}

func (f *Firmware) queryGID(r request) error {
	port, err := f.port(r)
	tableEntries.Set(r.out, 1)
	gid := f.gid(port)
	if inTableIndex.Bool(r.in) {
		// An unused entry keeps the subnet prefix, which the kernel takes from the last one.
		clear(gid[len(gid)/2:])
	}
	copy(tableGID.Bytes(r.out), gid[:])
	return err
}

func (f *Firmware) queryPKey(r request) error {
	_, err := f.port(r)
	if index := inTableIndex.Int(r.in); index < len(infiniBandPKeys) {
		tablePKey.Set(r.out, uint64(infiniBandPKeys[index]))
	}
	return err
}

func (f *Firmware) queryEthernetPort(r request) error {
	f.describeNode(r.out, 1)
	portFrameSize.Set(r.out, f.frameSize)
	portMAC.Set(r.out, f.mac())
	return nil
}

func (f *Firmware) queryLink(r request) error {
	linkEnabled.SetBool(r.out, true)
	linkUp.SetBool(r.out, f.device.LinkUp(1))
	return nil
}

// The input of SET_ROCE_ADDRESS.
var (
	roceIndex   = ifc.Bits(0x40, 16)
	roceAddress = ifc.Bits(0x80, 128)
	roceMAC     = ifc.Bits(0x110, 48)
	roceVersion = ifc.Bits(0x158, 8)
)

func (f *Firmware) setRoCEAddress(r request) error {
	const version2 = 2
	return f.device.SetGID(1, roceIndex.Int(r.in), engine.GID{
		Address: [16]byte(roceAddress.Bytes(r.in)),
		MAC:     [6]byte(roceMAC.Bytes(r.in)),
		UDP:     roceVersion.Get(r.in) == version2,
	})
}
