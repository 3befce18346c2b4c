package engine

import (
	"errors"
	"fmt"
	"math"
)

// sendQueue takes the entries that a driver writes, until a doorbell announces them.
// Nothing reads them back, so only a batch is kept.
type sendQueue struct {
	depth    int
	producer uint16
	batch    [MaxBatch]staged // from producer on
	// inverted is whether the phase is set on even laps. It may be after a reset,
	// where libefa starts the ring anew but keeps its phase.
	inverted, anyPhase bool
}

type staged struct {
	entry   sendEntry
	written uint16 // a bit for each word
}

const (
	wordSize   = 4
	wholeEntry = 1<<(SendEntrySize/wordSize) - 1
)

// WriteSendQueue is a store of aligned 32-bit words at an offset in a QP's send ring.
// Like the doorbells, it is ignored if the QP is gone, as it is after a device's removal.
func (d *Device) WriteSendQueue(number uint32, offset int, data []byte) {
	d.lock()
	defer d.unlock()
	if q := d.qps.find(number); q != nil {
		if err := q.sq.write(offset, data); err != nil {
			q.faultf("write of %d bytes at %#x of the send ring: %v", len(data), offset, err)
		}
	}
}

func (s *sendQueue) write(offset int, data []byte) error {
	switch {
	case offset < 0 || offset+len(data) > s.depth*SendEntrySize:
		return errors.New("outside the ring")
	case offset%wordSize != 0 || len(data)%wordSize != 0:
		return errors.New("not whole words")
	}
	for ; len(data) > 0; data, offset = data[wordSize:], offset+wordSize {
		ahead := (offset/SendEntrySize - int(s.producer)) & (s.depth - 1)
		if ahead >= MaxBatch {
			return fmt.Errorf("beyond the %d entries that a doorbell may announce", MaxBatch)
		}
		slot, at := &s.batch[ahead], offset%SendEntrySize
		bit := uint16(1) << (at / wordSize)
		if slot.written&bit != 0 {
			return errors.New("written twice")
		}
		slot.written |= bit
		copy(slot.entry[at:], data[:wordSize])
	}
	return nil
}

// RingSend is a write to the doorbell of a QP's send queue.
func (d *Device) RingSend(number, value uint32) {
	d.lock()
	defer d.unlock()
	if q := d.qps.find(number); q != nil {
		if err := q.ringSend(value); err != nil {
			q.faultf("send doorbell %#x: %v", value, err)
		}
	}
}

func (q *qp) ringSend(value uint32) error {
	s := &q.sq
	count := int(uint16(value) - s.producer)
	switch {
	case value > math.MaxUint16:
		return errors.New("more than 16 bits")
	case count > MaxBatch:
		return fmt.Errorf("%d entries at once", count)
	case count > 0 && q.State < StateRTS:
		return errors.New("not ready to send")
	case len(q.flight.requests)+count > s.depth:
		return errors.New("more requests outstanding than the queue holds")
	}
	for i := range s.batch {
		if err := s.check(i, i < count); err != nil {
			return fmt.Errorf("entry %d %w", s.producer+uint16(i), err)
		}
	}
	for i := range count {
		q.flight.requests = append(q.flight.requests, request{sendEntry: s.batch[i].entry})
	}
	s.producer, s.batch = uint16(value), [MaxBatch]staged{}
	q.advance(count)
	return nil
}

func (s *sendQueue) check(i int, announced bool) error {
	e, written := &s.batch[i].entry, s.batch[i].written
	switch {
	case !announced && written == 0:
		return nil
	case !announced:
		return errors.New("is written but not announced")
	case written != wholeEntry:
		return errors.New("is not wholly written")
	case e.control()&^sendChosen != sendRequired:
		return fmt.Errorf("has flags %#x", e.control())
	case e.usesReserved():
		return errors.New("has reserved bits")
	}
	oddLap := (int(s.producer)+i)&s.depth != 0
	if s.anyPhase {
		s.inverted, s.anyPhase = e.has(sendPhase), false
	}
	if e.has(sendPhase) != (oddLap != s.inverted) {
		return errors.New("has the wrong phase")
	}
	return nil
}

// receiveQueue reads descriptors from the driver's memory as they are announced.
type receiveQueue struct {
	ring     []byte
	producer uint16
	// posted is circular. It holds count receives from oldest, with so many descriptors.
	posted                     []receive
	oldest, count, descriptors int
}

type receive struct {
	id      uint16
	count   int
	buffers [MaxReceiveSlices]buffer
}

// RingReceive is a write to the doorbell of a QP's receive queue.
func (d *Device) RingReceive(number, value uint32) {
	d.lock()
	defer d.unlock()
	if q := d.qps.find(number); q != nil {
		if err := q.ringReceive(value); err != nil {
			q.faultf("receive doorbell %#x: %v", value, err)
		}
	}
}

func (q *qp) ringReceive(value uint32) error {
	r := &q.rq
	count := int(uint16(value) - r.producer)
	switch {
	case value > math.MaxUint16:
		return errors.New("more than 16 bits")
	case count > 0 && q.State == StateReset:
		return errors.New("the QP is in reset")
	case r.descriptors+count > len(r.ring)/DescriptorSize:
		return errors.New("more descriptors outstanding than the ring holds")
	}
	for r.producer != uint16(value) {
		if err := r.fetch(uint16(value)); err != nil {
			return err
		}
	}
	if q.State == StateError {
		q.flushReceives()
	}
	q.dev.fabric.unblock()
	return nil
}

// fetch reads the next receive, whose descriptors must come before end.
func (r *receiveQueue) fetch(end uint16) error {
	if r.count == len(r.posted) {
		return errors.New("more receives outstanding than the queue holds")
	}
	var next receive
	for last := false; !last; r.producer++ {
		d := (*descriptor)(r.ring[int(r.producer)*DescriptorSize%len(r.ring):])
		var want uint32
		if next.count == 0 {
			next.id, want = d.id(), receiveFirst
		}
		switch {
		case r.producer == end:
			return errors.New("the last descriptor does not end a receive")
		case d.flags()&^receiveLast != want:
			return fmt.Errorf("descriptor %d has flags %#x", r.producer, d.flags())
		case next.count == MaxReceiveSlices:
			return fmt.Errorf("a receive has more than %d descriptors", MaxReceiveSlices)
		}
		next.buffers[next.count] = d.buffer()
		next.count++
		last = d.flags()&receiveLast != 0
	}
	r.posted[(r.oldest+r.count)%len(r.posted)] = next
	r.count, r.descriptors = r.count+1, r.descriptors+next.count
	return nil
}

// take removes the oldest receive. There must be one.
func (r *receiveQueue) take() *receive {
	oldest := &r.posted[r.oldest]
	r.oldest, r.count, r.descriptors = (r.oldest+1)%len(r.posted), r.count-1, r.descriptors-oldest.count
	return oldest
}

func (q *qp) flushReceives() {
	for q.rq.count > 0 {
		q.complete(completion{id: q.rq.take().id, status: flushed, receive: true, ah: unknownAH})
	}
}
