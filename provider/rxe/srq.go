package rxe

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// srq is a plain ring: the kernel copies a receive out as it takes it, so the
// slots that uverbs assigns serve only as IDs.
type srq struct {
	ring   ring
	index  driver.Index
	slots  driver.Slots
	posted uint32
	device *device
}

func (d *device) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, driver.Sizes, error) {
	var response abi.RxeCreateSRQResp
	reply, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, driver.Sizes{}, err
	}
	ring, err := d.mapRing(response.MI, config.RecvDepth, recvSize(config.RecvSGEs))
	if err != nil {
		return nil, driver.Sizes{}, err
	}
	return &srq{ring: ring, index: config.Index, slots: config.Slots, device: d}, reply.Sizes, nil
}

func (s *srq) PostRecv(wrs []driver.RecvWR) {
	for i := range wrs {
		encodeRecv(s.ring.next(), &wrs[i], driver.Ticket(s.index, s.slots.Of(s.posted)))
		s.posted++
	}
	s.ring.produced()
}

// Repost is never called: no region has absent pages.
func (*srq) Repost(uint32) {}

func (*srq) Modify(modify driver.Command) error {
	// The kernel insists on this input, and uses it only for resizing.
	_, err := modify(kernel.DriverData{In: abi.Bytes(&abi.RxeModifySRQCmd{})})
	return err
}

func (s *srq) Close() { s.device.kernel.Unmap(s.ring.memory) }
