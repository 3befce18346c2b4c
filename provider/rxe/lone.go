package rxe

import "github.com/goverbs/goverbs/internal/driver"

// Beside a system call, a lone request gains nothing from a path of its own.

func (q *qp) PostOne(op driver.Opcode, addr uint64, length, lkey uint32, remote uint64, rkey uint32) error {
	local := driver.Slice{Addr: addr, Len: uint64(length), Region: &driver.Region{LKey: lkey}}
	return q.PostSend([]driver.SendWR{{Op: op, Local: local, Remote: driver.Remote{Addr: remote, Key: rkey}}}, false)
}

func (q *qp) PostInline(op driver.Opcode, data []byte, remote uint64, rkey uint32) error {
	return q.PostSend([]driver.SendWR{{Op: op, Inline: data, Remote: driver.Remote{Addr: remote, Key: rkey}}}, false)
}

func (q *qp) PostOneRecv(addr uint64, length, lkey uint32) {
	q.PostRecv([]driver.RecvWR{{Local: driver.Slice{Addr: addr, Len: uint64(length), Region: &driver.Region{LKey: lkey}}}}, true)
}

func (s *srq) PostOneRecv(addr uint64, length, lkey uint32) {
	s.PostRecv([]driver.RecvWR{{Local: driver.Slice{Addr: addr, Len: uint64(length), Region: &driver.Region{LKey: lkey}}}})
}

func (c *cq) PollOne(*driver.Completion) (owner driver.Index, position, length uint32, timestamp uint64, op driver.Opcode) {
	if c.ring.waiting() == 0 {
		return 0, 0, 0, 0, 0
	}
	return 0, 0, 0, 0, driver.Unusual
}
