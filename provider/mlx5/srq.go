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
}

func (d *device) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, error) {
	// The kernel works the same sizes out from the depth and SGEs (hw/mlx5/srq.c).
	stride, slots := driver.CeilPow2(1+config.SGEs), driver.CeilPow2(config.Depth+1)
	memory, err := d.newQueueMemory(slots * stride * segmentSize)
	if err != nil {
		return nil, err
	}
	s := &srq{recvRing{segments: abi.ViewAll[segment](memory.ring), stride: uint32(stride), record: &memory.record[recordRecv]}, memory}
	for slot := range slots {
		s.segments[slot*stride].setNext(uint32((slot + 1) % slots))
	}
	const noIndex = 0xffffff
	request := abi.Mlx5CreateSRQ{Uidx: noIndex}
	request.BufAddr, request.DBAddr = memory.addresses()
	if err := create(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&abi.Mlx5CreateSRQResp{})}); err != nil {
		return nil, memory.refused(err)
	}
	return s, nil
}

func (s *srq) PostRecv(wrs []driver.RecvWR, slots driver.FreeSlots) {
	for i := range wrs {
		entry := s.segments[slots.At(i)*s.stride:][:s.stride]
		entry[0].setNext(slots.At(i + 1))
		encodeRecv(entry[1:], &wrs[i])
	}
	s.publish(len(wrs))
}

func (*srq) SetLimit(modify driver.Command) error { return modify(kernel.DriverData{}) }

func (s *srq) Close() { s.memory.free() }
