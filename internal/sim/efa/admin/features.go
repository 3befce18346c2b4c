package admin

import "github.com/goverbs/goverbs/internal/sim/efa/engine"

// enum efa_admin_aq_feature_id. The host's description, the sixth, is not wanted.
const (
	featureDevice  = 1
	featureNotices = 2
	featureNetwork = 3
	featureQueues  = 4
	featureHints   = 5
	featureEQs     = 7

	features = 1<<featureDevice | 1<<featureNotices | 1<<featureNetwork | 1<<featureQueues | 1<<featureHints | 1<<featureEQs

	// The driver does not load unless it may ask for all four groups.
	noticeGroups = 0b11110

	canRead, canRetry, canWrite = 1 << 0, 1 << 1, 1 << 3
)

type featureCommand struct {
	_             link
	_, ID         uint8
	_             uint16
	_, NoticesSet uint32
}

type deviceFeature struct {
	Features, PageSizes         uint64
	Firmware, API, Device       uint32
	DoorbellBAR                 uint16
	PhysicalWidth, VirtualWidth uint8
	Capabilities, MaxRDMA       uint32
	GUID                        [8]byte
}

type queueFeature struct {
	QPs, SendDepth, Inline, ReceiveDepth, CQs, CQDepth uint32
	SubCQs, MinSendDepth, SendSlices, ReceiveSlices    uint16
	Regions, RegionPages, PDs, AHs, SendRing           uint32
	RDMASlices, Batch                                  uint16
}

type networkFeature struct {
	GID engine.GID
	MTU uint32
}

func (a *Adapter) getFeature(c featureCommand) (any, error) {
	switch gid := a.gid(); c.ID {
	case featureDevice:
		return deviceFeature{
			Features: features, PageSizes: pageSizes, API: 1, DoorbellBAR: DoorbellBAR, PhysicalWidth: addressWidth, VirtualWidth: 64,
			Capabilities: canRead | canRetry | canWrite, MaxRDMA: engine.MaxRDMA, GUID: [8]byte(gid[8:]),
		}, nil
	case featureQueues:
		return queueFeature{
			SendDepth: engine.MaxSendDepth, SendRing: engine.MaxSendRing, MinSendDepth: engine.MinSendDepth,
			Batch: engine.MaxBatch, Inline: engine.MaxInline, SendSlices: engine.MaxSendSlices, RDMASlices: engine.MaxRDMASlices,
			ReceiveDepth: engine.MaxReceiveRing, ReceiveSlices: engine.MaxReceiveSlices,
			QPs: engine.MaxQPs, CQs: engine.MaxCQs, CQDepth: engine.MaxCQDepth, SubCQs: engine.SubCQs,
			Regions: engine.MaxRegions, RegionPages: engine.MaxRegionPages, PDs: engine.MaxPDs, AHs: engine.MaxAHs,
		}, nil
	case featureNetwork:
		return networkFeature{gid, engine.MTU}, nil
	case featureNotices:
		return uint32(noticeGroups), nil
	case featureHints: // none
		return nil, nil
	case featureEQs:
		return [...]uint32{maxEQs, maxEQDepth, completionEvents}, nil
	}
	return nil, errUnsupported
}

func (a *Adapter) setFeature(c featureCommand) (any, error) {
	if c.ID != featureNotices || c.NoticesSet&^noticeGroups != 0 {
		return nil, errUnsupported
	}
	return nil, nil
}

type statisticsCommand struct {
	_           link
	Kind, Scope uint8
}

func (a *Adapter) getStatistics(command statisticsCommand) (any, error) {
	c := a.engine.Counters()
	// These are indexed by enum efa_admin_get_stats_type, and are for the whole device.
	kinds := [][]uint64{
		{c.Transmitted.Bytes, c.Transmitted.Messages, c.Arrived.Bytes, c.Arrived.Messages, c.Dropped},
		{c.Sends.Bytes, c.Sends.Messages, c.Receives.Bytes, c.Receives.Messages},
		{c.Reads.Messages, c.Reads.Bytes, c.FailedReads, c.ReadsServed.Bytes},
		{c.Writes.Messages, c.Writes.Bytes, c.FailedWrites, c.WritesServed.Bytes},
	}
	if command.Scope != 0 || int(command.Kind) >= len(kinds) {
		return nil, errUnsupported
	}
	return kinds[command.Kind], nil
}
