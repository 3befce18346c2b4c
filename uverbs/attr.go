package uverbs

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
)

// Features are the optional abilities of a device. Using one that it lacks gives
// [errors.ErrUnsupported], in words that say whether the device, the provider or the
// kernel is the cause.
type Features uint64

// The optional features.
const (
	// FeatureAtomics is [OpCompareSwap] and [OpFetchAdd].
	FeatureAtomics Features = Features(driver.FeatureAtomics)
	// FeatureGlobalAtomics says that they are also atomic with respect to CPUs
	// and other devices.
	FeatureGlobalAtomics Features = Features(driver.FeatureGlobalAtomics)
	// FeatureAtomicWrite is [OpAtomicWrite].
	FeatureAtomicWrite Features = Features(driver.FeatureAtomicWrite)
	// FeatureFlush is [OpFlush].
	FeatureFlush Features = Features(driver.FeatureFlush)
	// FeatureFlushPersistent is OpFlush with [FlushPersistent].
	FeatureFlushPersistent Features = Features(driver.FeatureFlushPersistent)
	// FeatureSRQ is [PD.NewSRQ].
	FeatureSRQ Features = Features(driver.FeatureSRQ)
	// FeatureWindowType1 is [PD.NewMW] with [WindowType1].
	FeatureWindowType1 Features = Features(driver.FeatureWindowType1)
	// FeatureWindowType2 is PD.NewMW with [WindowType2], and invalidation.
	FeatureWindowType2 Features = Features(driver.FeatureWindowType2)
	// FeatureMulticast is [QP.AttachMulticast].
	FeatureMulticast Features = Features(driver.FeatureMulticast)
	// FeatureDMABuf is [PD.RegisterDMABuf].
	FeatureDMABuf Features = Features(driver.FeatureDMABuf)
	// FeatureWideEntries is [CQConfig.WideEntries].
	FeatureWideEntries Features = Features(driver.FeatureWideEntries)
	// FeatureFreeRunningClock is [FreeRunningClock].
	FeatureFreeRunningClock Features = Features(driver.FeatureFreeRunningClock)
	// FeatureRealTimeClock is [RealTimeClock].
	FeatureRealTimeClock Features = Features(driver.FeatureRealTimeClock)
	// FeatureStateSQD is the move to [StateSQD].
	FeatureStateSQD Features = Features(driver.FeatureStateSQD)
	// FeatureXRC is [Device.NewXRCDomain], [XRCSend] and [XRCRecv].
	FeatureXRC Features = Features(driver.FeatureXRC)
	// FeatureDC is [DCInitiator] and [DCTarget].
	FeatureDC Features = Features(driver.FeatureDC)
	// FeatureRawPacket is [RawPacket] and [QP.NewFlow].
	FeatureRawPacket Features = Features(driver.FeatureRawPacket)
	// FeatureChecksum is [Checksum] and [ChecksumOK].
	FeatureChecksum Features = Features(driver.FeatureChecksum)
	// FeatureOnDemand is regions with [OnDemand].
	FeatureOnDemand Features = Features(driver.FeatureOnDemand)
	// FeatureImplicit is [PD.RegisterImplicit].
	FeatureImplicit Features = Features(driver.FeatureImplicit)
	// FeatureWindowList is [PD.NewMW] with [WindowList].
	FeatureWindowList Features = Features(driver.FeatureWindowList)
	// FeatureReregister is [MR.Reregister].
	FeatureReregister Features = Features(driver.FeatureReregister)
	// FeatureModeration is [CQ.Moderate].
	FeatureModeration Features = Features(driver.FeatureModeration)
	// FeatureSRD is [SRD].
	FeatureSRD Features = Features(driver.FeatureSRD)
	// FeatureSRDRead is [OpRead] on SRD. A device with SRD and without this refuses [RemoteRead].
	FeatureSRDRead Features = Features(driver.FeatureSRDRead)
	// FeatureSRDWrite is likewise [OpWrite], [OpWriteImm] and [RemoteWrite].
	FeatureSRDWrite Features = Features(driver.FeatureSRDWrite)

	// Every InfiniBand or RoCE device has the following.

	// FeatureRC is [RC].
	FeatureRC Features = Features(driver.FeatureRC)
	// FeatureUC is [UC].
	FeatureUC Features = Features(driver.FeatureUC)
	// FeatureUD is [UD].
	FeatureUD Features = Features(driver.FeatureUD)
	// FeatureConnect is [QP.Connect] with its options, and resetting what it has connected.
	// A device that has RC without it is [IWARP], where package cm makes every connection.
	FeatureConnect Features = Features(driver.FeatureConnect)
	// FeatureImmediate is [OpSendImm] and [OpWriteImm].
	FeatureImmediate Features = Features(driver.FeatureImmediate)
	// FeatureIOVA is [PD.RegisterAt] and [AllocOptions.ZeroBased].
	FeatureIOVA Features = Features(driver.FeatureIOVA)
	// FeatureResize is [CQ.Resize].
	FeatureResize Features = Features(driver.FeatureResize)
	// FeatureSolicited says that [CQ.WaitSolicited] sleeps through other completions. Without it, it is [CQ.Wait].
	FeatureSolicited Features = Features(driver.FeatureSolicited)
	// FeatureOverrun says that a CQ that is too small gives [ErrOverrun]. Without it, completions are lost silently.
	FeatureOverrun Features = Features(driver.FeatureOverrun)
)

var featureNames = []flagName[Features]{
	{FeatureAtomics, "atomics"}, {FeatureGlobalAtomics, "global-atomics"}, {FeatureAtomicWrite, "atomic-write"},
	{FeatureFlush, "flush"}, {FeatureFlushPersistent, "flush-persistent"}, {FeatureSRQ, "srq"},
	{FeatureWindowType1, "window-type-1"}, {FeatureWindowType2, "window-type-2"}, {FeatureMulticast, "multicast"},
	{FeatureDMABuf, "dma-buf"}, {FeatureWideEntries, "wide-entries"}, {FeatureFreeRunningClock, "free-running-clock"},
	{FeatureRealTimeClock, "real-time-clock"}, {FeatureStateSQD, "state-sqd"}, {FeatureXRC, "xrc"}, {FeatureDC, "dc"},
	{FeatureRawPacket, "raw-packet"}, {FeatureChecksum, "checksum"}, {FeatureOnDemand, "on-demand"}, {FeatureImplicit, "implicit-region"},
	{FeatureWindowList, "window-list"}, {FeatureReregister, "reregister"}, {FeatureModeration, "moderation"},
	{FeatureSRD, "srd"}, {FeatureSRDRead, "srd-read"}, {FeatureSRDWrite, "srd-write"},
	{FeatureRC, "rc"}, {FeatureUC, "uc"}, {FeatureUD, "ud"}, {FeatureConnect, "connect"}, {FeatureImmediate, "immediate"},
	{FeatureIOVA, "iova"}, {FeatureResize, "resize"}, {FeatureSolicited, "solicited"}, {FeatureOverrun, "overrun"},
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
	MaxInline, MaxBindSGEs              int

	// MaxReadDepth is how many reads and atomics one QP can have in flight, and
	// MaxResponderDepth how many it can serve.
	MaxReadDepth, MaxResponderDepth int

	MaxMulticastGroups, MaxQPsPerGroup int
	// Vectors is the number of completion vectors, which are interrupts.
	Vectors int
	// ClockKHz is the rate of the free-running clock, or zero.
	ClockKHz uint64
	// MaxModerationCount and MaxModerationPeriod are the limits of [CQ.Moderate].
	MaxModerationCount  int
	MaxModerationPeriod time.Duration
}

// Attr returns the device's identity and limits.
func (d *Device) Attr() DeviceAttr { return d.attr }

// Supports reports whether the device has all the given features.
func (d *Device) Supports(features Features) bool { return d.attr.Features&features == features }

func (d *Device) require(features Features) error {
	missing := features &^ d.attr.Features
	if missing == 0 {
		return nil
	}
	first := missing & -missing
	lacker := driver.TheDevice
	if d.reported&first != 0 {
		lacker = driver.TheProvider
	}
	return cmp.Or(d.caps.Lackers[driver.Features(first)], lacker).Lacks(first.String())
}

// count converts a limit that the kernel keeps in a C int.
func count(limit uint32) int { return int(min(limit, math.MaxInt32)) }

func newDeviceAttr(reported *abi.ExQueryDeviceResp, caps driver.Capabilities, vectors uint32) DeviceAttr {
	base := &reported.Base
	return DeviceAttr{
		Firmware: fmt.Sprintf("%d.%d.%d", uint16(base.FwVer>>32), uint16(base.FwVer>>16), uint16(base.FwVer)),
		NodeGUID: base.NodeGUID, SystemImageGUID: base.SysImageGUID,
		VendorID: base.VendorID, PartID: base.VendorPartID, HardwareVersion: base.HwVer,
		Features:  Features(caps.Features),
		MaxMRSize: base.MaxMRSize, PageSizes: base.PageSizeCap,
		MaxPDs: count(base.MaxPD), MaxMRs: count(base.MaxMR), MaxMWs: count(base.MaxMW), MaxAHs: count(base.MaxAH),
		MaxCQs: count(base.MaxCQ), MaxQPs: count(base.MaxQP), MaxSRQs: count(base.MaxSRQ),
		MaxCQDepth: count(base.MaxCQE), MaxQPDepth: count(base.MaxQPWR), MaxSRQDepth: count(base.MaxSRQWR),
		MaxSGEs: min(count(base.MaxSGE), maxReceiptSGEs), MaxReadSGEs: count(base.MaxSGERd), MaxSRQSGEs: min(count(base.MaxSRQSGE), maxReceiptSGEs),
		MaxInline: caps.MaxInline, MaxBindSGEs: caps.MaxBindSGEs,
		MaxReadDepth: count(base.MaxQPInitRdAtom), MaxResponderDepth: count(base.MaxQPRdAtom),
		MaxMulticastGroups: count(base.MaxMcastGrp), MaxQPsPerGroup: count(base.MaxMcastQPAttach),
		Vectors:             count(vectors),
		ClockKHz:            reported.HCACoreClock,
		MaxModerationCount:  int(reported.CQModerationCaps.MaxCQModerationCount),
		MaxModerationPeriod: time.Duration(reported.CQModerationCaps.MaxCQModerationPeriod) * time.Microsecond,
	}
}

// features returns those that the kernel's general query tells of.
func features(reported *abi.ExQueryDeviceResp) Features {
	const atomicHCA, atomicGlobal = 1, 2 // enum ib_atomic_cap
	base := &reported.Base
	has := func(flags uint64) bool { return reported.DeviceCapFlagsEx&flags != 0 }
	var set Features
	for feature, present := range map[Features]bool{
		FeatureAtomics:         base.AtomicCap >= atomicHCA,
		FeatureGlobalAtomics:   base.AtomicCap == atomicGlobal,
		FeatureAtomicWrite:     has(abi.IB_UVERBS_DEVICE_ATOMIC_WRITE),
		FeatureFlush:           has(abi.IB_UVERBS_DEVICE_FLUSH_GLOBAL),
		FeatureFlushPersistent: has(abi.IB_UVERBS_DEVICE_FLUSH_PERSISTENT),
		FeatureSRQ:             base.MaxSRQ > 0,
		FeatureWindowType1:     has(abi.IB_UVERBS_DEVICE_MEM_WINDOW),
		FeatureWindowType2:     has(abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2A | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B),
		FeatureMulticast:       base.MaxMcastGrp > 0 && base.MaxMcastQPAttach > 0,
		// The kernel maps dma-bufs with the machinery of on-demand paging.
		FeatureDMABuf:           reported.ODPCaps.GeneralCaps != 0,
		FeatureFreeRunningClock: reported.TimestampMask != 0,
		FeatureXRC:              has(abi.IB_UVERBS_DEVICE_XRC),
		FeatureChecksum:         has(abi.IB_UVERBS_DEVICE_RAW_IP_CSUM),
		FeatureOnDemand:         reported.ODPCaps.GeneralCaps&pagesExplicitly != 0,
		FeatureImplicit:         reported.ODPCaps.GeneralCaps&pagesImplicitly != 0,
		FeatureModeration:       reported.CQModerationCaps.MaxCQModerationCount != 0,
	} {
		if present {
			set |= feature
		}
	}
	return set
}
