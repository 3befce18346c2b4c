package mlx5

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// srq is a linked list of entries. The adapter follows the links, and counts
// against the record.
type srq struct {
	recvRing
	memory queueMemory
	slots  driver.Slots
	unlist func()
}

func (d *device) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, driver.Sizes, error) {
	// The kernel works the same sizes out from the depth and SGEs (hw/mlx5/srq.c).
	stride, slots := driver.CeilPow2(1+config.RecvSGEs), config.Slots.Count()
	memory, err := d.newQueueMemory(slots * stride * segmentSize)
	if err != nil {
		return nil, driver.Sizes{}, err
	}
	s := &srq{recvRing{segments: abi.ViewAll[segment](memory.ring), stride: uint32(stride), record: &memory.record[recordRecv]}, memory, config.Slots, nil}
	for slot := range slots {
		s.segments[slot*stride].setNext(uint32((slot + 1) % slots))
	}
	const noIndex = 0xffffff
	request := abi.Mlx5CreateSRQ{Uidx: noIndex}
	if config.XRC {
		request.Uidx = newUserIndex(config.Index-driver.FirstSRQ, domainEntries)
	}
	request.BufAddr, request.DBAddr = memory.addresses()
	if _, err := create(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&abi.Mlx5CreateSRQResp{})}); err != nil {
		return nil, driver.Sizes{}, memory.refused(err)
	}
	d.scatterers.srqs.Set(config.Index-driver.FirstSRQ, &s.recvRing)
	s.unlist = func() { d.scatterers.srqs.Set(config.Index-driver.FirstSRQ, nil) }
	return s, driver.Sizes{RecvDepth: slots - 1, RecvSGEs: stride - 1}, nil
}

func (s *srq) PostRecv(wrs []driver.RecvWR) {
	for i := range wrs {
		request := s.posted + uint32(i)
		entry := s.segments[s.slots.Of(request)*s.stride:][:s.stride]
		entry[0].setNext(s.slots.Of(request + 1))
		encodeRecv(entry[1:], &wrs[i])
	}
	s.publish(len(wrs))
}

// Repost leaves the old entry as it is, since the kernel reads there which pages to bring in.
func (s *srq) Repost(slot uint32) {
	entry := s.segments[s.slots.Of(s.posted)*s.stride:][:s.stride]
	entry[0].setNext(s.slots.Of(s.posted + 1))
	copy(entry[1:], s.segments[slot*s.stride+1:])
	s.publish(1)
}

func (*srq) Modify(modify driver.Command) error { return modify.Bare() }

func (s *srq) Close() {
	s.unlist()
	s.memory.free()
}
