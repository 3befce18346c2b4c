package siw

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
)

// Inline bytes take the place of every slice but the first, which has their length.
var maxInline = (abi.SIW_MAX_SGE - 1) * abi.Size[abi.SIWSGE]()

var (
	opcodes = [driver.Opcodes]uint8{driver.OpSend: abi.SIW_OP_SEND, driver.OpWrite: abi.SIW_OP_WRITE, driver.OpRead: abi.SIW_OP_READ}
	encoded = driver.OperationsOf(driver.OpSend, driver.OpWrite, driver.OpRead)
)

func (q *qp) PostSend(wrs []driver.SendWR, _ bool) error {
	q.sends.add(len(wrs))
	earlier := q.send.at(q.send.index - 1)
	for i := range wrs {
		ticket := driver.Ticket(q.sends.owner, q.send.index)
		encodeSend(q.send.next(), &wrs[i], ticket)
	}
	// If the kernel has yet to take the entry before ours, it will go on to them.
	if len(wrs) < len(q.send.entries) && markOf(earlier).Load()&validRequest != 0 {
		return nil
	}
	return q.ring()
}

// encodeSend signals every request. The kernel would lend the pages of a silent one to TCP, which
// may still read them after a later request has completed (siw_qp_prepare_tx).
func encodeSend(entry *abi.SIWSQE, wr *driver.SendWR, ticket uint64) {
	entry.ID, entry.Raddr, entry.Rkey = ticket, wr.Remote.Addr, wr.Remote.Key
	flags, slices := uint16(abi.SIW_WQE_SIGNALLED), abi.ViewAll[abi.SIWSGE](entry.SGE[:])
	count := encodeSlices(slices, &wr.Local, wr.SGL)
	if len(wr.Inline) != 0 {
		flags |= abi.SIW_WQE_INLINE
		slices[0].Length = uint32(copy(entry.SGE[abi.Size[abi.SIWSGE]():], wr.Inline))
	}
	if wr.Flags&driver.Solicited != 0 {
		flags |= abi.SIW_WQE_SOLICITED
	}
	// A fenced read would stall the queue for good, and reads keep their order anyway.
	if wr.Flags&driver.Fence != 0 && wr.Op != driver.OpRead {
		flags |= abi.SIW_WQE_READ_FENCE
	}
	markOf(entry).Store(requestMark(flags, count, opcodes[wr.Op]))
}

// encodeSlices writes those that are not empty, or else an empty one, since the
// kernel looks at the first whatever their number.
func encodeSlices(entries []abi.SIWSGE, local *driver.Slice, sgl []driver.Slice) (count uint8) {
	entries[0] = abi.SIWSGE{}
	for i, s := 0, local; ; i, s = i+1, &sgl[i] {
		if s.Len != 0 {
			entries[count] = abi.SIWSGE{Laddr: s.Addr, Length: uint32(s.Len), Lkey: s.Region.LKey}
			count++
		}
		if i == len(sgl) {
			return max(count, 1)
		}
	}
}

// Beside a system call, neither a simple nor a lone request gains from a path of its own.

func (q *qp) PostFast(wrs []driver.SendWR, _ bool) error { return q.PostSend(wrs, true) }

func (q *qp) PostOne(op driver.Opcode, addr uint64, length, lkey uint32, remote uint64, rkey uint32) error {
	local := driver.Slice{Addr: addr, Len: uint64(length), Region: &driver.Region{LKey: lkey}}
	return q.PostSend([]driver.SendWR{{Op: op, Local: local, Remote: driver.Remote{Addr: remote, Key: rkey}}}, true)
}

func (q *qp) PostInline(op driver.Opcode, data []byte, remote uint64, rkey uint32) error {
	return q.PostSend([]driver.SendWR{{Op: op, Inline: data, Remote: driver.Remote{Addr: remote, Key: rkey}}}, true)
}

func (*qp) PostBind(driver.Bind, []driver.Slice) error { return driver.TheDevice.Lacks("windows") }
