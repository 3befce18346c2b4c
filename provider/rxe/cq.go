package rxe

import (
	"encoding/binary"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// The kernel returns a request's ID untouched, and a failed completion has no
// opcode, so the ID says which queue the request was on.
const receiveBit = 1 << 63

// From enum ib_wc_opcode and enum ib_wc_flags, which the UAPI headers lack.
const (
	wcRecvWrite = 1<<7 + 1

	wcGRH         = 1 << 0
	wcImm         = 1 << 1
	wcInvalidated = 1 << 2
)

type cq struct {
	ring                 ring
	device               *device
	armAny, armSolicited kernel.Hint
}

func (d *device) NewCQ(config driver.CQConfig, create driver.Command) (driver.CQ, int, error) {
	var response abi.RxeCreateCQResp
	reply, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, 0, err
	}
	c := &cq{device: d}
	if c.armAny, err = d.kernel.PrepareArm(reply.Handle, false); err != nil {
		return nil, 0, err
	}
	if c.armSolicited, err = d.kernel.PrepareArm(reply.Handle, true); err != nil {
		return nil, 0, err
	}
	if c.ring, err = d.mapRing(response.MI, config.Depth, abi.Size[abi.WC]()); err != nil {
		return nil, 0, err
	}
	return c, reply.Depth, nil
}

func (c *cq) Poll(wcs []driver.Completion) int {
	n := min(int(c.ring.waiting()), len(wcs))
	if n == 0 {
		return 0
	}
	for i := range wcs[:n] {
		decode(&wcs[i], abi.View[abi.WC](c.ring.next()))
	}
	c.ring.consumed()
	return n
}

func decode(wc *driver.Completion, entry *abi.WC) {
	*wc = driver.Completion{
		ID: entry.WRID &^ receiveBit, Op: driver.OpSend, QP: entry.QPNum,
		Status: driver.Status(min(entry.Status, uint32(driver.StatusGeneral))), VendorError: uint8(entry.VendorErr),
	}
	if entry.WRID&receiveBit == 0 {
		return
	}
	wc.Op = driver.OpRecv
	if wc.Status != driver.StatusSuccess {
		return
	}
	if entry.Opcode == wcRecvWrite {
		wc.Op = driver.OpRecvWrite
	}
	wc.Len, wc.SourceQP = int(entry.ByteLen), entry.SrcQP
	// The kernel flags a header on connections too, where it has no sender.
	if entry.WCFlags&wcGRH != 0 && entry.SrcQP != 0 {
		wc.Flags = driver.HasGRH
	}
	if entry.WCFlags&wcImm != 0 {
		wc.Flags |= driver.HasImm
		wc.Imm = binary.BigEndian.Uint32(entry.Ex[:])
	} else if entry.WCFlags&wcInvalidated != 0 {
		wc.Flags |= driver.HasInvalidated
		wc.Invalidated = binary.NativeEndian.Uint32(entry.Ex[:])
	}
}

func (c *cq) Arm(_ uint32, solicitedOnly bool) error {
	if solicitedOnly {
		return c.armSolicited.Run()
	}
	return c.armAny.Run()
}

// Resize returns no entries, since the kernel moves them to the new ring.
func (c *cq) Resize(depth int, resize driver.Command) ([]driver.Completion, int, error) {
	var response abi.RxeResizeCQResp
	reply, err := resize(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, 0, err
	}
	// The kernel has emptied the old ring, which stays mapped if this fails.
	c.ring.index = c.ring.header.ProducerIndex & c.ring.mask
	resized, err := c.device.mapRing(response.MI, depth, abi.Size[abi.WC]())
	if err != nil {
		return nil, 0, fmt.Errorf("%w: %w", driver.ErrRingLost, err)
	}
	c.device.kernel.Unmap(c.ring.memory)
	c.ring = resized
	return nil, reply.Depth, nil
}

func (c *cq) Close() { c.device.kernel.Unmap(c.ring.memory) }
