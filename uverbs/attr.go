package uverbs

import (
	"fmt"
	"math"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
)

// Features are the optional abilities of a device. Using one that it lacks gives
// [errors.ErrUnsupported].
type Features uint64

// The optional features.
const (
	// FeatureAtomics is [OpCompareSwap] and [OpFetchAdd].
	FeatureAtomics Features = 1 << iota
	// FeatureGlobalAtomics says that they are also atomic with respect to CPUs
	// and other devices.
	FeatureGlobalAtomics
	// FeatureAtomicWrite is [OpAtomicWrite].
	FeatureAtomicWrite
	// FeatureFlush is [OpFlush].
	FeatureFlush
	// FeatureFlushPersistent is OpFlush with [FlushPersistent].
	FeatureFlushPersistent
	// FeatureSRQ is [PD.NewSRQ].
	FeatureSRQ
	// FeatureWindowType1 is [PD.NewMW] with [WindowType1].
	FeatureWindowType1
	// FeatureWindowType2 is PD.NewMW with [WindowType2], and invalidation.
	FeatureWindowType2
	// FeatureMulticast is [QP.AttachMulticast].
	FeatureMulticast
	// FeatureDMABuf is [PD.RegisterDMABuf].
	FeatureDMABuf
	// FeatureWideEntries is [CQConfig.WideEntries].
	FeatureWideEntries
	// FeatureFreeRunningClock is [FreeRunningClock].
	FeatureFreeRunningClock
	// FeatureRealTimeClock is [RealTimeClock].
	FeatureRealTimeClock
	// FeatureStateSQD is the move to [StateSQD].
	FeatureStateSQD
)

var featureNames = []flagName[Features]{
	{FeatureAtomics, "atomics"}, {FeatureGlobalAtomics, "global-atomics"}, {FeatureAtomicWrite, "atomic-write"},
	{FeatureFlush, "flush"}, {FeatureFlushPersistent, "flush-persistent"}, {FeatureSRQ, "srq"},
	{FeatureWindowType1, "window-type-1"}, {FeatureWindowType2, "window-type-2"}, {FeatureMulticast, "multicast"},
	{FeatureDMABuf, "dma-buf"}, {FeatureWideEntries, "wide-entries"}, {FeatureFreeRunningClock, "free-running-clock"},
	{FeatureRealTimeClock, "real-time-clock"}, {FeatureStateSQD, "state-sqd"},
}

func (f Features) String() string { return flagNames(featureNames, f) }

// DeviceAttr holds a device's identity and limits.
type DeviceAttr struct {
	_                         [0]func()
	Firmware                  string
	NodeGUID, SystemImageGUID GUID
	VendorID, PartID          uint32
	HardwareVersion           uint32
	Features                  Features

	// MaxMRSize is the largest region in bytes. PageSizes has a bit for each
	// page size that the device can map.
	MaxMRSize, PageSizes uint64

	MaxPDs, MaxMRs, MaxMWs, MaxAHs, MaxCQs, MaxQPs, MaxSRQs int

	// The sizes of queues are upper bounds: on mlx5, a queue that asks for several
	// of them at once may be refused, with the limit that applies.
	MaxCQDepth, MaxQPDepth, MaxSRQDepth int
	MaxSGEs, MaxReadSGEs, MaxSRQSGEs    int
	MaxInline                           int

	// MaxReadDepth is how many reads and atomics one QP can have in flight, and
	// MaxResponderDepth how many it can serve.
	MaxReadDepth, MaxResponderDepth int

	MaxMulticastGroups, MaxQPsPerGroup int
	// Vectors is the number of completion vectors, which are interrupts.
	Vectors int
	// ClockKHz is the rate of the free-running clock, or zero.
	ClockKHz uint64
}

// Attr returns the device's identity and limits.
func (d *Device) Attr() DeviceAttr { return d.attr }

// Supports reports whether the device has all the given features.
func (d *Device) Supports(features Features) bool { return d.attr.Features&features == features }

func (d *Device) require(features Features) error {
	if missing := features &^ d.attr.Features; missing != 0 {
		return unsupported("the device lacks " + missing.String())
	}
	return nil
}

// count converts a limit that the kernel keeps in a C int.
func count(limit uint32) int { return int(min(limit, math.MaxInt32)) }

func newDeviceAttr(reported *abi.ExQueryDeviceResp, caps driver.Capabilities, vectors uint32) DeviceAttr {
	base := &reported.Base
	return DeviceAttr{
		Firmware: fmt.Sprintf("%d.%d.%d", uint16(base.FwVer>>32), uint16(base.FwVer>>16), uint16(base.FwVer)),
		NodeGUID: base.NodeGUID, SystemImageGUID: base.SysImageGUID,
		VendorID: base.VendorID, PartID: base.VendorPartID, HardwareVersion: base.HwVer,
		Features:  features(reported, caps),
		MaxMRSize: base.MaxMRSize, PageSizes: base.PageSizeCap,
		MaxPDs: count(base.MaxPD), MaxMRs: count(base.MaxMR), MaxMWs: count(base.MaxMW), MaxAHs: count(base.MaxAH),
		MaxCQs: count(base.MaxCQ), MaxQPs: count(base.MaxQP), MaxSRQs: count(base.MaxSRQ),
		MaxCQDepth: count(base.MaxCQE), MaxQPDepth: count(base.MaxQPWR), MaxSRQDepth: count(base.MaxSRQWR),
		MaxSGEs: min(count(base.MaxSGE), maxRecordedSGEs), MaxReadSGEs: count(base.MaxSGERd), MaxSRQSGEs: min(count(base.MaxSRQSGE), maxRecordedSGEs),
		MaxInline:    caps.MaxInline,
		MaxReadDepth: count(base.MaxQPInitRdAtom), MaxResponderDepth: count(base.MaxQPRdAtom),
		MaxMulticastGroups: count(base.MaxMcastGrp), MaxQPsPerGroup: count(base.MaxMcastQPAttach),
		Vectors:  count(vectors),
		ClockKHz: reported.HCACoreClock,
	}
}

func features(reported *abi.ExQueryDeviceResp, caps driver.Capabilities) Features {
	const atomicHCA, atomicGlobal = 1, 2 // enum ib_atomic_cap
	base := &reported.Base
	has := func(flags uint64) bool { return reported.DeviceCapFlagsEx&flags != 0 }
	var set Features
	for feature, present := range map[Features]bool{
		FeatureAtomics:          base.AtomicCap >= atomicHCA,
		FeatureGlobalAtomics:    base.AtomicCap == atomicGlobal,
		FeatureAtomicWrite:      has(abi.IB_UVERBS_DEVICE_ATOMIC_WRITE),
		FeatureFlush:            has(abi.IB_UVERBS_DEVICE_FLUSH_GLOBAL),
		FeatureFlushPersistent:  has(abi.IB_UVERBS_DEVICE_FLUSH_PERSISTENT),
		FeatureSRQ:              base.MaxSRQ > 0,
		FeatureWindowType1:      has(abi.IB_UVERBS_DEVICE_MEM_WINDOW),
		FeatureWindowType2:      has(abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2A | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B),
		FeatureMulticast:        base.MaxMcastGrp > 0 && base.MaxMcastQPAttach > 0,
		FeatureDMABuf:           caps.DMABuf && reported.ODPCaps.GeneralCaps != 0,
		FeatureWideEntries:      caps.WideCQEs,
		FeatureFreeRunningClock: caps.FreeRunningClock && reported.TimestampMask != 0,
		FeatureRealTimeClock:    caps.RealTimeClock,
		FeatureStateSQD:         caps.DrainState,
	} {
		if present {
			set |= feature
		}
	}
	return set
}
