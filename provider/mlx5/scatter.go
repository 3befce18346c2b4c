package mlx5

import (
	"encoding/binary"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// With scatter to CQE, the adapter puts a short payload into the completion entry,
// which spares it a write, and leaves Poll to copy that where the request says.

// scatterers is what a device's CQs need for that.
type scatterers struct {
	qps  driver.Table[scatterer]
	srqs driver.Table[recvRing]

	// shifts has, by the index in its key, how far a region's memory is from its
	// IOVA, if at all. An entry lasts until the index is another region's.
	anyShifted atomic.Bool
	mu         sync.RWMutex
	shifts     map[uint32]uint64
}

// scatterer has the rings in which a QP's requests can be found.
type scatterer struct {
	send, recv []segment
	// stride is that of a receive's entry, and skip how many segments precede its list.
	stride, skip uint32
	// refused says that a receive has failed here, and the adapter is yet to be told.
	refused *atomic.Bool
}

// scatterLimit is half a CQE (configure_requester_scat_cqe in hw/mlx5/qp.c).
func scatterLimit(config driver.QPConfig) uint64 {
	switch {
	case !config.ScatterToCQE:
		return 0
	case config.WideSendCQ:
		return cqeSize
	}
	return cqeSize / 2
}

func keyIndex(key uint32) uint32 { return key >> 8 }

func (s *scatterers) addQP(q *qp, config driver.QPConfig) {
	recv, skip := &q.recv, uint32(0)
	if config.SRQ != 0 {
		recv, skip = s.srqs.At(config.SRQ-driver.FirstSRQ), 1
	}
	s.qps.Set(config.Index, &scatterer{send: q.send.segments, recv: recv.segments, stride: recv.stride, skip: skip, refused: &q.refused})
}

func (s *scatterers) addRegion(key uint32, shift uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shift == 0 {
		delete(s.shifts, keyIndex(key))
	} else {
		s.shifts[keyIndex(key)] = shift
	}
	s.anyShifted.Store(len(s.shifts) != 0)
}

// memory returns the bytes that a data segment names.
//
//go:nocheckptr
func (s *scatterers) memory(length, key uint32, address uint64) []byte {
	if length == 0 {
		return nil
	}
	if s.anyShifted.Load() {
		s.mu.RLock()
		address += s.shifts[keyIndex(key)]
		s.mu.RUnlock()
	}
	// Sound: the request has not retired, so its region is pinned, and uverbs has
	// refused any that the CPU cannot use.
	return unsafe.Slice((*byte)(unsafe.Add(nil, uintptr(address))), length)
}

// deliver copies the payload of the entry at index. The adapter need not have looked
// at a receive, so it may be left to us to find one too short, as libmlx5 does.
func (c *cq) deliver(index uint32, t trailer) driver.Status {
	race.FromDevice()
	at := c.ring.at(index)
	e := &c.ring.entries[at]
	payload := abi.Bytes(e)[:cqeSize/2]
	if t&scatteredBefore != 0 {
		payload = abi.Bytes(&c.ring.entries[at&^1])
	}
	owner, position := driver.SplitTicket(e.ticket(t))
	q := c.scatterers.qps.At(owner)
	if q == nil {
		return driver.StatusGeneral
	}
	ring, first, end := q.recv, position*q.stride+q.skip, (position+1)*q.stride
	if t.kind() == kindSend {
		// The request's own list is as long as its result.
		ring, first = q.send, position*segmentsPerBlock
		op, segments := ring[first&uint32(len(ring)-1)].control()
		first, end = first+2, first+segments
		if op != opRead {
			first++
		}
	} else {
		payload = payload[:min(uint32(len(payload)), binary.BigEndian.Uint32(e.length[:]))]
	}
	for n := first; n < end && len(payload) != 0; n++ {
		// An empty segment ends a list, and what follows is left from older requests.
		room := c.scatterers.memory(ring[n&uint32(len(ring)-1)].data())
		if len(room) == 0 {
			break
		}
		payload = payload[copy(room, payload):]
	}
	if len(payload) != 0 && t.kind() != kindSend {
		q.refused.Store(true)
		return driver.StatusLocalLength
	}
	return driver.StatusSuccess
}
