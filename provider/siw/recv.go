package siw

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

func encodeRecv(entry *abi.SIWRQE, wr *driver.RecvWR, ticket uint64) {
	entry.ID = ticket
	markOf(entry).Store(requestMark(0, encodeSlices(entry.SGE[:], &wr.Local, wr.SGL), 0))
}

func (q *qp) PostRecv(wrs []driver.RecvWR, _ bool) {
	q.receives.add(len(wrs))
	for i := range wrs {
		encodeRecv(q.recv.next(), &wrs[i], driver.Ticket(q.receives.owner, 0))
	}
}

func (q *qp) PostOneRecv(addr uint64, length, lkey uint32) {
	q.PostRecv([]driver.RecvWR{{Local: driver.Slice{Addr: addr, Len: uint64(length), Region: &driver.Region{LKey: lkey}}}}, true)
}

// srq is a plain ring: the kernel copies a receive out as it takes it, so the
// slots that uverbs assigns serve only as IDs.
type srq struct {
	ring   ring[abi.SIWRQE]
	index  driver.Index
	slots  driver.Slots
	device *device
}

func (d *device) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, driver.Sizes, error) {
	var response abi.SIWUrespCreateSRQ
	reply, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, driver.Sizes{}, err
	}
	r, err := mapRing[abi.SIWRQE](d, response.SRQKey, response.NumRQE, config.RecvDepth, 0)
	if err != nil {
		return nil, driver.Sizes{}, err
	}
	return &srq{ring: r, index: config.Index, slots: config.Slots, device: d}, reply.Sizes, nil
}

func (s *srq) PostRecv(wrs []driver.RecvWR) {
	for i := range wrs {
		ticket := driver.Ticket(s.index, s.slots.Of(s.ring.index))
		encodeRecv(s.ring.next(), &wrs[i], ticket)
	}
}

func (s *srq) PostOneRecv(addr uint64, length, lkey uint32) {
	s.PostRecv([]driver.RecvWR{{Local: driver.Slice{Addr: addr, Len: uint64(length), Region: &driver.Region{LKey: lkey}}}})
}

// Repost is never called: no region has absent pages.
func (*srq) Repost(uint32) {}

func (*srq) Modify(modify driver.Command) error { return modify.Bare() }

func (s *srq) Close() { s.device.kernel.Unmap(s.ring.memory) }
