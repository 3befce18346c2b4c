package driver

// Features are the optional abilities of a device, which package uverbs documents.
type Features uint64

// The optional features.
const (
	FeatureAtomics Features = 1 << iota
	FeatureGlobalAtomics
	FeatureAtomicWrite
	FeatureFlush
	FeatureFlushPersistent
	FeatureSRQ
	FeatureWindowType1
	FeatureWindowType2
	FeatureMulticast
	FeatureDMABuf
	FeatureWideEntries
	FeatureFreeRunningClock
	FeatureRealTimeClock
	FeatureStateSQD
	FeatureXRC
	FeatureDC
	FeatureRawPacket
	FeatureChecksum
	FeatureOnDemand
	FeatureImplicit
	FeatureWindowList
	FeatureReregister
	FeatureModeration
	FeatureSRD
	FeatureSRDRead
	FeatureSRDWrite
	FeatureRC
	FeatureUC
	FeatureUD
	FeatureConnect
	FeatureImmediate
	FeatureIOVA
	FeatureResize
	FeatureSolicited
	FeatureOverrun
)

// Classic has the features that every InfiniBand or RoCE device has, and so none reports.
const Classic = FeatureRC | FeatureUC | FeatureUD | FeatureConnect | FeatureImmediate | FeatureIOVA |
	FeatureResize | FeatureSolicited | FeatureOverrun

// Capabilities are what a device can do through its provider.
type Capabilities struct {
	// Transports has each type of QP, with the operations that the provider encodes on it.
	Transports map[QPType]Operations
	// Features are the reported ones that the provider supports, and any that only it knows of.
	Features Features
	// Lackers says who is to blame if a feature is missing. By default that is the
	// provider if the kernel reported it, and otherwise the device.
	Lackers map[Features]Lacker
	// MaxInline is the most that any QP can take, which may be none.
	MaxInline int
	// MaxBindSGEs is the most slices that a list window takes.
	MaxBindSGEs int
	// LastReceiveEvent says that a failed QP flushes what it took from its SRQ,
	// and then raises the event.
	LastReceiveEvent bool
	// MaxTransfer is the longest read or write on a transport with [Transport.BareTransfers].
	MaxTransfer uint32
	// Slotted makes every transport [Slotted]. Each receive then needs a byte, and a QP number has 16 bits.
	Slotted bool
	// OneAHPerPeer says that a PD's handles for one GID are one to the device, so that
	// destroying any would fail the requests of all. The provider is then asked for only one, which lasts as long as the PD.
	OneAHPerPeer bool
	// IWARP says that the ports, which the kernel calls Ethernet, are iWARP's. Their RC is [OverTCP].
	IWARP bool
	// LastResort keeps the device from being the default beside one that programs know better.
	LastResort bool
}
