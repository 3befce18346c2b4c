package mlx5

import (
	"encoding/binary"
	"structs"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
)

// supported has the features that work here if the kernel reports them.
const supported = driver.FeatureAtomics | driver.FeatureGlobalAtomics | driver.FeatureSRQ | driver.FeatureWindowType1 |
	driver.FeatureWindowType2 | driver.FeatureMulticast | driver.FeatureDMABuf | driver.FeatureFreeRunningClock |
	driver.FeatureXRC | driver.FeatureChecksum | driver.FeatureOnDemand | driver.FeatureImplicit | driver.FeatureModeration

func (d *device) Query(query driver.Command) (driver.Capabilities, error) {
	reply, err := query(kernel.DriverData{})
	if err != nil {
		return driver.Capabilities{}, err
	}
	caps := driver.Capabilities{
		Transports: map[driver.QPType]driver.Operations{
			driver.RC: encoded, driver.UC: encoded, driver.UD: encoded, driver.RawPacket: encoded,
			driver.XRCSend: encoded, driver.XRCRecv: 0, driver.DCInitiator: encoded, driver.DCTarget: 0,
		},
		Features:         reply.Features&supported | driver.Classic | driver.FeatureWideEntries | driver.FeatureRawPacket | driver.FeatureReregister,
		Lackers:          map[driver.Features]driver.Lacker{driver.FeatureStateSQD: "the kernel's mlx5 driver"},
		MaxInline:        d.maxInline(driver.RC),
		LastReceiveEvent: true,
	}
	if d.clock.info == nil {
		caps.Features &^= driver.FeatureFreeRunningClock
		caps.Lackers[driver.FeatureFreeRunningClock] = "the kernel, which would not map the clock's page,"
	}
	if d.oldKernel || d.noDMABuf {
		caps.Features &^= driver.FeatureDMABuf
		caps.Lackers[driver.FeatureDMABuf] = driver.TheDevice
	}
	if d.oldKernel {
		caps.Lackers[driver.FeatureDMABuf] = oldKernel
	}
	if d.has(abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS) {
		caps.Features |= driver.FeatureRealTimeClock
	}
	if caps.Features&driver.FeatureAtomics != 0 && d.hasBusAtomics() {
		caps.Features |= driver.FeatureGlobalAtomics
	}
	var general generalCapabilities
	if !d.ask(generalGroup, abi.Bytes(&general)) {
		caps.Lackers[driver.FeatureDC] = "the firmware, which would not say what it has,"
	} else if general.transports&hasDC != 0 {
		caps.Features |= driver.FeatureDC
	}
	if caps.Features&driver.FeatureWindowType2 != 0 {
		caps.Features, caps.MaxBindSGEs = caps.Features|driver.FeatureWindowList, d.maxListSegments()
	}
	return caps, nil
}

// capabilitiesRequest and each group's capabilities are the two ends of the firmware's
// QUERY_HCA_CAP, from include/linux/mlx5/mlx5_ifc.h and rdma-core's file of that name.
type capabilitiesRequest struct {
	_      structs.HostLayout
	opcode [2]byte
	_      [4]byte
	group  [2]byte
	_      [8]byte
}

type atomicCapabilities struct {
	_ structs.HostLayout
	_ [0x10 + 0x50]byte
	// Each has a bit for every size at which the adapter uses PCIe's own operation.
	fetchAdd, swap, compareSwap [2]byte
	_                           [0x1000 - 0x56]byte
}

type generalCapabilities struct {
	_          structs.HostLayout
	_          [0x10 + 0x43]byte
	transports byte
	_          [0x1000 - 0x44]byte
}

const (
	generalGroup, atomicGroup = 0, 3
	hasDC                     = 1 << 5
)

// ask gets from the firmware what the kernel does not pass on, and reports whether both would tell.
func (d *device) ask(group uint16, response []byte) bool {
	const queryCapabilities, current = 0x100, 1
	var request capabilitiesRequest
	binary.BigEndian.PutUint16(request.opcode[:], queryCapabilities)
	binary.BigEndian.PutUint16(request.group[:], group<<1|current)
	return d.kernel.Call(ioctl.Method{Object: abi.MLX5_IB_OBJECT_DEVX, ID: abi.MLX5_IB_METHOD_DEVX_OTHER},
		ioctl.In(abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, abi.Bytes(&request)),
		ioctl.Out(abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT, response)) == nil
}

// hasBusAtomics asks the firmware, because the kernel never reports more than
// atomics among one adapter's QPs. A kernel or firmware that will not say has none.
func (d *device) hasBusAtomics() bool {
	const eightBytes = 1 << 1
	var response atomicCapabilities
	return d.ask(atomicGroup, abi.Bytes(&response)) &&
		binary.BigEndian.Uint16(response.fetchAdd[:])&binary.BigEndian.Uint16(response.compareSwap[:])&eightBytes != 0
}
