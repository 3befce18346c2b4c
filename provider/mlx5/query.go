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
	driver.FeatureWindowType2 | driver.FeatureMulticast | driver.FeatureDMABuf | driver.FeatureFreeRunningClock

func (d *device) Query(query driver.Command) (driver.Capabilities, error) {
	reply, err := query(kernel.DriverData{})
	if err != nil {
		return driver.Capabilities{}, err
	}
	caps := driver.Capabilities{
		Transports:       map[driver.QPType]driver.Operations{driver.RC: encoded, driver.UC: encoded, driver.UD: encoded},
		Features:         reply.Features&supported | driver.FeatureWideEntries,
		Lackers:          map[driver.Features]driver.Lacker{driver.FeatureStateSQD: "the kernel's mlx5 driver"},
		MaxInline:        d.maxInline(driver.Connected),
		LastReceiveEvent: true,
	}
	if d.clock.info == nil {
		caps.Features &^= driver.FeatureFreeRunningClock
		caps.Lackers[driver.FeatureFreeRunningClock] = "the kernel, which would not map the clock's page,"
	}
	if d.oldKernel {
		caps.Features &^= driver.FeatureDMABuf
		caps.Lackers[driver.FeatureDMABuf] = oldKernel
	}
	if d.has(abi.MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS) {
		caps.Features |= driver.FeatureRealTimeClock
	}
	if caps.Features&driver.FeatureAtomics != 0 && d.hasBusAtomics() {
		caps.Features |= driver.FeatureGlobalAtomics
	}
	return caps, nil
}

// capabilitiesRequest and atomicCapabilities are the two ends of the firmware's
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

// hasBusAtomics asks the firmware, because the kernel never reports more than
// atomics among one adapter's QPs. A kernel or firmware that will not say has none.
func (d *device) hasBusAtomics() bool {
	const queryCapabilities, atomicGroup, current, eightBytes = 0x100, 3, 1, 1 << 1
	var request capabilitiesRequest
	var response atomicCapabilities
	binary.BigEndian.PutUint16(request.opcode[:], queryCapabilities)
	binary.BigEndian.PutUint16(request.group[:], atomicGroup<<1|current)
	err := d.kernel.Call(ioctl.Method{Object: abi.MLX5_IB_OBJECT_DEVX, ID: abi.MLX5_IB_METHOD_DEVX_OTHER},
		ioctl.In(abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, abi.Bytes(&request)),
		ioctl.Out(abi.MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT, abi.Bytes(&response)))
	return err == nil && binary.BigEndian.Uint16(response.fetchAdd[:])&binary.BigEndian.Uint16(response.compareSwap[:])&eightBytes != 0
}
