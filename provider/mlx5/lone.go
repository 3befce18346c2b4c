package mlx5

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
	"github.com/goverbs/goverbs/mmio"
)

func (q *qp) PostOne(op driver.Opcode, addr uint64, length, lkey uint32, remote uint64, rkey uint32) error {
	r := &q.send
	f := &r.forms[op]
	block := r.begin(f, flagWords[0]|be64(join(uint32(r.fence), 0)))
	r.fence = 0
	data := (*segment)(block[2:])
	if f.remote {
		data.set(remote, join(rkey, 0))
		data = (*segment)(block[4:])
	}
	data.setData(length, lkey, addr)
	if bell := r.bell; bell.own {
		race.ToDevice()
		bell.nextHalf().BurstOne(r.record, counter(r.position), block)
		return nil
	}
	r.ringLast(true)
	return nil
}

func (q *qp) PostInline(op driver.Opcode, inline []byte, remote uint64, rkey uint32) error {
	r, n := &q.send, len(inline)
	if n > shortInline || r.fence != 0 {
		return r.postInline(op, inline, remote, rkey)
	}
	f := &r.forms[op]
	block := r.begin(f, flagWords[0])
	data := (*[4]uint64)(block[2:])
	if f.remote {
		(*segment)(data[:]).set(remote, join(rkey, 0))
		data = (*[4]uint64)(block[4:])
	}
	to := beginInline(block, data, n)
	if n >= 8 {
		copyEnds(to, inline)
		copyMiddle(to, inline)
	} else {
		copyBytes(to, inline)
	}
	if bell := r.bell; bell.own {
		race.ToDevice()
		bell.nextHalf().BurstOne(r.record, counter(r.position), block)
		return nil
	}
	r.ringLast(true)
	return nil
}

func (r *sendRing) postInline(op driver.Opcode, inline []byte, remote uint64, rkey uint32) error {
	return r.post([]driver.SendWR{{Op: op, Inline: inline, Remote: driver.Remote{Addr: remote, Key: rkey}}}, false, true)
}

func (q *qp) PostOneRecv(addr uint64, length, lkey uint32) {
	r := &q.recv
	at := uint(r.posted*r.stride) & uint(len(r.segments)-1)
	r.segments[at].setData(length, lkey, addr)
	if r.stride > 1 {
		r.segments[at+1].setEnd()
	}
	r.publish(1)
}

func (s *srq) PostOneRecv(addr uint64, length, lkey uint32) {
	entry := s.segments[s.slots.Of(s.posted)*s.stride:]
	entry[1].setData(length, lkey, addr)
	entry[0].setNext(s.slots.Of(s.posted + 1))
	if s.stride > 2 {
		entry[2].setEnd()
	}
	s.publish(1)
}

func (c *cq) PollOne(*driver.Completion) (owner driver.Index, position, length uint32, timestamp uint64, op driver.Opcode) {
	if !c.fast {
		return 0, 0, 0, 0, driver.Unusual
	}
	e, lap := &c.ring.entries[uint(c.consumed)&uint(len(c.ring.entries)-1)], c.consumed>>(c.ring.logSize&31)&1
	t := e.trailer()
	mmio.Acquire()
	switch {
	case t.is(kindSend, lap):
		op = driver.OpSend
	case t.is(kindRecv, lap) && e.class() == plainEntries:
		op, length = driver.OpRecv, binary.BigEndian.Uint32(e.length[:])
	case t.isAbsent(lap):
		return 0, 0, 0, 0, 0
	default:
		return 0, 0, 0, 0, driver.Unusual
	}
	owner, position, timestamp = e.owner(), t.position(), e.stamp()&c.stampMask
	c.consume(1)
	return owner, position, length, timestamp, op
}
