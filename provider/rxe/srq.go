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
	device *device
}

func (d *device) NewSRQ(config driver.SRQConfig, create driver.Command) (driver.SRQ, error) {
	var response abi.RxeCreateSRQResp
	if err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
		return nil, err
	}
	ring, err := d.mapRing(response.MI, config.Depth, recvSize(config.SGEs))
	if err != nil {
		return nil, err
	}
	return &srq{ring, d}, nil
}

func (s *srq) PostRecv(wrs []driver.RecvWR, slots driver.FreeSlots) {
	for i := range wrs {
		encodeRecv(s.ring.next(), &wrs[i], driver.Ticket(sharedIndex, slots.At(i)))
	}
	s.ring.produced()
}

func (*srq) SetLimit(modify driver.Command) error {
	// The kernel insists on this input, and uses it only for resizing.
	return modify(kernel.DriverData{In: abi.Bytes(&abi.RxeModifySRQCmd{})})
}

func (s *srq) Close() { s.device.kernel.Unmap(s.ring.memory) }

// sharedIndex stands in a shared receive's ID for the QP, which is unknown when
// it is posted. The completion's QP number tells.
const sharedIndex = driver.MaxQPIndex + 1

func (d *device) addSharer(q *qp) {
	d.sharersMu.Lock()
	defer d.sharersMu.Unlock()
	d.sharers[q.number] = q
}

func (d *device) removeSharer(q *qp) {
	d.sharersMu.Lock()
	defer d.sharersMu.Unlock()
	if d.sharers[q.number] == q {
		delete(d.sharers, q.number)
	}
}

// claim fills in the QP of a shared receive's ticket.
func (d *device) claim(ticket uint64, number driver.QPN) uint64 {
	index, slot := driver.SplitTicket(ticket)
	if index != sharedIndex {
		return ticket
	}
	d.sharersMu.RLock()
	defer d.sharersMu.RUnlock()
	if q := d.sharers[number]; q != nil {
		index = q.index
	}
	return driver.Ticket(index, slot)
}
