package rdmanet

import (
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// Locked memory is scarce, so a connection locks its read buffer and its write buffer
// only while they are busy. At other times, and whenever locking fails, the stream
// passes through two small regions that are always locked: Write copies into the
// stage, and the peer writes the landing, from which data moves to the read buffer.
//
// The methods in this file need c.mu, unless they say otherwise.

const (
	// maxLanding leaves room for the slots in the landing's last page.
	maxLanding = 16<<10 - slotCount*spanSize
	maxStage   = 8 << 10

	// A buffer is busy from when it has carried busyBytes within a period, until a
	// period in which it carries less.
	busyBytes  = 16 << 10
	busyPeriod = time.Second
)

// A buffer is the read buffer or the write buffer.
type buffer struct {
	size   int
	access uverbs.Access
	// memory is allocated on first use. Being Go's, it can still be read when unlocked.
	memory []byte
	// region is nil unless the memory is locked.
	region *uverbs.MR
	// carried counts the bytes of this period, up to busyBytes or a little more.
	carried       int
	busy, locking bool
}

func (b *buffer) bytes() []byte {
	if b.memory == nil {
		// Only memory that starts at a page can be addressed from zero.
		b.memory = abi.Aligned(b.size, os.Getpagesize())
	}
	return b.memory
}

// idleButLocked reports whether b is to be unlocked as soon as the device is done with it.
func (b *buffer) idleButLocked() bool { return !b.busy && b.region != nil }

// carry counts n bytes of the stream, and starts to lock b if that makes it busy.
func (c *Conn) carry(b *buffer, n int) {
	if b.carried >= busyBytes {
		return
	}
	if !c.reviewing {
		c.reviewing = true
		c.review.Reset(busyPeriod)
	}
	b.carried += n
	b.busy = b.busy || b.carried >= busyBytes
	// As this is reached only once in a period, a failure is retried no more often.
	if b.carried >= busyBytes && b.region == nil && !b.locking && !c.fitsSmallRegion(b) {
		b.locking = true
		memory := b.bytes()
		c.background.Go(func() { c.lock(b, memory) })
	}
}

func (c *Conn) fitsSmallRegion(b *buffer) bool {
	if b == &c.readBuffer {
		return b.size <= c.landing.Len()
	}
	return b.size <= c.stage.Len()
}

// lock runs without c.mu.
func (c *Conn) lock(b *buffer, memory []byte) {
	region := c.lockShare(memory, b.access)
	c.mu.Lock()
	defer c.mu.Unlock()
	b.region, b.locking = region, false
	if region == nil {
		return
	}
	if b == &c.writeBuffer {
		c.out.moveTo(region.Len())
	}
	if !c.reviewing {
		c.reviewBuffers()
	}
}

// reviewBuffers ends a period, and starts another unless both buffers are idle and unlocked.
func (c *Conn) reviewBuffers() {
	if c.err != nil {
		return
	}
	c.reviewing = false
	for _, b := range []*buffer{&c.readBuffer, &c.writeBuffer} {
		b.busy, b.carried = b.carried >= busyBytes, 0
		c.reviewing = c.reviewing || b.busy || b.region != nil
	}
	if c.reviewing {
		c.review.Reset(busyPeriod)
	}
	// Most requests are not signalled, so it takes one that is to show that they have ended.
	c.owesProbe = c.owesProbe || c.writeBuffer.idleButLocked() && c.out.holdsBytes()
	c.unlockIdle()
	c.sendControl()
}

func (c *Conn) unlockIdle() {
	if c.writeBuffer.idleButLocked() && !c.out.holdsBytes() {
		c.unlock(&c.writeBuffer)
		c.out.moveTo(c.stage.Len())
	}
	if c.readBuffer.idleButLocked() && !c.in.offeredDirectly() {
		c.unlock(&c.readBuffer)
	}
}

func (c *Conn) unlock(b *buffer) {
	region := b.region
	b.region = nil
	// This can fail only if the device is gone, which the CQ reports.
	c.background.Go(func() { _ = c.unlockShare(region) })
}

// lockedBuffers counts the bytes of all connections' buffers that are locked.
var lockedBuffers atomic.Int64

// isSimulated reports whether an address is a simulated adapter's, which locks nothing.
func isSimulated(addr netip.Addr) bool {
	_, claimed := cmid.Claimant(addr)
	return claimed
}

// charge is what a region of n bytes takes of the process's limit. Like lockShare and
// unlockShare, it does not need c.mu.
func (c *Conn) charge(n int) int64 {
	if isSimulated(c.link.LocalAddr().Addr()) {
		return 0
	}
	return int64(n)
}

// lockShare registers a buffer, or returns nil. Buffers take no more once they have
// half of what the process may lock, so that busy connections cannot keep new ones out.
func (c *Conn) lockShare(memory []byte, access uverbs.Access) (region *uverbs.MR) {
	size := c.charge(len(memory))
	others := lockedBuffers.Add(size) - size
	// The connection works without the region, so the reason for a failure does not matter.
	_ = throttle.Do(c.lifetime, func() (err error) {
		switch pd := c.qp.PD(); {
		case size != 0 && uint64(others) >= sys.Pinnable()/2:
		case pd.Device().Supports(uverbs.FeatureIOVA):
			region, err = pd.RegisterAt(memory, 0, access)
		default:
			region, err = pd.Register(memory, access)
		}
		return err
	})
	if region == nil {
		lockedBuffers.Add(-size)
	}
	return region
}

// unlockShare takes what lockShare returned.
func (c *Conn) unlockShare(region *uverbs.MR) error {
	if region == nil {
		return nil
	}
	defer lockedBuffers.Add(-c.charge(region.Len()))
	return throttle.Undo(region.Close)
}
