package mlx5

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/mmio"
)

// cqRing is a ring of entries. A wide entry is two, of which the second counts.
type cqRing struct {
	entries []cqe
	// wide is 0 or 1, and logSize the logarithm of the number of entries.
	wide, logSize uint32
}

func newCQRing(memory []byte, wide uint32) cqRing {
	entries := abi.ViewAll[cqe](memory)
	for i := range entries {
		entries[i].invalidate()
	}
	return cqRing{entries, wide, uint32(bits.TrailingZeros(uint(len(entries)))) - wide}
}

func (r *cqRing) at(index uint32) uint32 {
	return (index<<(r.wide&1) | r.wide) & uint32(len(r.entries)-1)
}

// ready returns the entry at index if the adapter has written it in this lap.
func (r *cqRing) ready(index uint32) (*cqe, trailer, bool) {
	e := &r.entries[r.at(index)]
	t := e.trailer()
	return e, t, !t.isAbsent(index >> (r.logSize & 31) & 1)
}

type cq struct {
	ring     cqRing
	consumed uint32
	// fast says that the CQ has neither wide entries nor fences.
	fast, fenced, ethernet bool
	// stampMask is all ones if the CQ has a clock.
	stampMask  uint64
	scatterers *scatterers
	memory     queueMemory
	number     uint32
	arm        mmio.Register
}

func (c *cq) entrySize() int { return cqeSize << c.ring.wide }

// ringSize leaves room for the entry that ends a resized ring.
func (c *cq) ringSize(depth int) int { return driver.CeilPow2(depth+1) * c.entrySize() }

func (c *cq) depth() int { return 1<<c.ring.logSize - 1 }

func (d *device) NewCQ(config driver.CQConfig, create driver.Command) (driver.CQ, int, error) {
	arm, uar, err := d.uars.forCQ()
	if err != nil {
		return nil, 0, err
	}
	c := &cq{arm: arm, ethernet: config.Ethernet, fenced: d.conservative, scatterers: &d.scatterers}
	c.fast = !config.Wide && !c.fenced
	if config.Clock != driver.NoClock {
		c.stampMask = math.MaxUint64
	}
	if config.Wide {
		c.ring.wide = 1
	}
	if c.memory, err = d.newQueueMemory(c.ringSize(config.Depth)); err != nil {
		return nil, 0, err
	}
	c.ring = newCQRing(c.memory.ring, c.ring.wide)

	request := abi.Mlx5CreateCQ{CQESize: uint32(c.entrySize())}
	request.BufAddr, request.DBAddr = c.memory.addresses()
	if config.Clock == driver.RealTimeClock {
		request.Flags |= abi.MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS
	}
	var response abi.Mlx5CreateCQResp
	data := kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&response)}
	if uar <= math.MaxUint16 {
		request.Flags |= abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX
		request.UARPageIndex = uint16(uar)
	} else {
		data.Attrs = []ioctl.Attr{ioctl.Uint32(abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX, uar)}
	}
	if _, err := create(data); err != nil {
		return nil, 0, c.memory.refused(err)
	}
	c.number = response.CQN
	return c, c.depth(), nil
}

// Poll decodes successful sends and a connection's plain receives in a loop that
// makes no calls, up to the end of the ring, and leaves all else to pollAny.
func (c *cq) Poll(wcs []driver.Completion) int {
	if !c.fast {
		return c.pollAny(wcs, 0)
	}
	entries := c.ring.entries[uint(c.consumed)&uint(len(c.ring.entries)-1):]
	owner, n := c.consumed>>(c.ring.logSize&31)&1, 0
	for ; n < len(entries) && n < len(wcs); n++ {
		e, wc := &entries[n], &wcs[n]
		t := e.trailer()
		mmio.Acquire()
		if t.is(kindSend, owner) {
			*wc = driver.Completion{}
			wc.ID, wc.Op = e.ticket(t), driver.OpSend
			continue
		}
		if !t.is(kindRecv, owner) || e.class() != plainEntries {
			if n == 0 && t.isAbsent(owner) {
				return 0
			}
			break
		}
		ticket := e.ticket(t)
		*wc = driver.Completion{}
		wc.ID, wc.Op, wc.Len = ticket, driver.OpRecv, int(binary.BigEndian.Uint32(e.length[:]))
	}
	if c.stampMask != 0 {
		for i := range n {
			wcs[i].Timestamp = entries[i].stamp()
		}
	}
	if n < len(wcs) {
		return c.pollAny(wcs, n)
	}
	c.consume(uint32(n))
	return n
}

// pollAny goes on after n entries that are decoded but not yet consumed.
func (c *cq) pollAny(wcs []driver.Completion, n int) int {
	for ; n < len(wcs); n++ {
		e, t, ready := c.ring.ready(c.consumed + uint32(n))
		if !ready {
			break
		}
		if c.fenced {
			mmio.LoadFence()
		} else {
			mmio.Acquire()
		}
		wc := &wcs[n]
		*wc = driver.Completion{}
		wc.ID, wc.Op, wc.Timestamp = e.ticket(t), driver.OpSend, e.stamp()&c.stampMask
		if t.kind() != kindSend {
			e.decode(wc, t, c.ethernet)
		}
		if t&(scatteredWithin|scatteredBefore) != 0 && wc.Status == driver.StatusSuccess {
			wc.Status = c.deliver(c.consumed+uint32(n), t)
		}
	}
	if n != 0 {
		c.consume(uint32(n))
	}
	return n
}

func (c *cq) consume(n uint32) {
	c.consumed += n
	mmio.Publish(&c.memory.record[recordConsumed], be32(c.consumed&low24Bits))
}

func (c *cq) Arm(events uint32, solicitedOnly bool) error {
	// The adapter ignores a request that has the sequence number of its last event.
	const sequenceShift, sequenceMask, solicitedBit = 28, 3, 1 << 24
	request := events&sequenceMask<<sequenceShift | c.consumed&low24Bits
	if solicitedOnly {
		request |= solicitedBit
	}
	c.arm.Ring(&c.memory.record[recordArm], be32(request), be64(join(request, c.number)))
	return nil
}

// Resize empties the old ring up to the entry with which the adapter ends it. The
// count of entries runs on in the new one.
func (c *cq) Resize(depth int, resize driver.Command) ([]driver.Completion, int, error) {
	size := c.ringSize(depth)
	if size == len(c.memory.ring) {
		return nil, c.depth(), nil
	}
	context := c.memory.pool.kernel
	memory, err := context.MapAnonymous(size, sys.Private)
	if err != nil {
		return nil, 0, err
	}
	resized := newCQRing(memory, c.ring.wide)
	request := abi.Mlx5ResizeCQ{BufAddr: abi.Address(memory), CQESize: uint16(c.entrySize())}
	if _, err := resize(kernel.DriverData{In: abi.Bytes(&request)}); err != nil {
		context.Unmap(memory)
		return nil, 0, &driver.PinError{Bytes: size, Err: err}
	}
	left, err := c.takeUntilResize()
	context.Unmap(c.memory.ring)
	c.memory.ring, c.ring = memory, resized
	return left, c.depth(), err
}

func (c *cq) takeUntilResize() (left []driver.Completion, err error) {
	for {
		switch _, t, ready := c.ring.ready(c.consumed); {
		case !ready:
			return left, fmt.Errorf("%w: the adapter did not end the old ring", driver.ErrRingLost)
		case t.kind() == kindResize:
			c.consume(1)
			return left, nil
		}
		left = append(left, driver.Completion{})
		c.Poll(left[len(left)-1:])
	}
}

func (c *cq) Close() { c.memory.free() }
