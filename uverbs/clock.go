package uverbs

import (
	"time"

	"github.com/goverbs/goverbs/internal/driver"
)

// Clock is a source of completion timestamps.
type Clock uint8

// The clocks. If one of a QP's CQs has the real-time clock, both must.
const (
	NoClock Clock = Clock(driver.NoClock)
	// FreeRunningClock counts the adapter's cycles; the kernel relates them to its
	// PTP clock.
	FreeRunningClock Clock = Clock(driver.FreeRunningClock)
	// RealTimeClock is the time of day as the adapter keeps it.
	RealTimeClock Clock = Clock(driver.RealTimeClock)
)

func (c Clock) String() string {
	return nameOf([]string{NoClock: "none", FreeRunningClock: "free-running", RealTimeClock: "real-time"}, "Clock", c)
}

// Clock returns the device's best clock for measuring intervals, or [NoClock].
// It prefers the free-running one, which every mlx5 adapter has.
func (d *Device) Clock() Clock {
	switch {
	case d.Supports(FeatureFreeRunningClock):
		return FreeRunningClock
	case d.Supports(FeatureRealTimeClock):
		return RealTimeClock
	}
	return NoClock
}

// Time converts a completion's timestamp. Do so promptly: a free-running clock
// wraps after some minutes. Time returns the zero time if the CQ has no Clock, or
// is closed.
func (cq *CQ) Time(timestamp Timestamp) time.Time {
	cq.lock()
	defer cq.unlock()
	if cq.config.Clock == NoClock || cq.attention.Load()&cqClosed != 0 {
		return time.Time{}
	}
	return cq.res.dev.provider.Time(driver.Clock(cq.config.Clock), uint64(timestamp))
}
