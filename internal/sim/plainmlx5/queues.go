package plainmlx5

import (
	"encoding/binary"
	"errors"
	"os"
	"structs"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
)

// The authority for these formats is the kernel's include/linux/mlx5.
const (
	segmentSize, blockSize = 16, 64
	low24Bits              = 1<<24 - 1
)

// memory returns size bytes at an address that was given to the device.
func memory(addr uint64, size int) []byte {
	// Sound: providers keep rings and records outside the Go heap until their queue is closed.
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), size)
}

// The words of a QP's doorbell record, and the first of a CQ's.
const recordRecv, recordSend, recordConsumed = 0, 1, 0

func counter(record uint64, word int) uint32 {
	value := abi.View[[2]atomic.Uint32](memory(record, 8))[word].Load()
	return binary.BigEndian.Uint32(abi.Bytes(&value))
}

// Ring is the place and shape of a queue. Entries is a power of two.
type Ring struct {
	Addr               uint64
	Entries, EntrySize int
}

// Size returns the ring's size in bytes.
func (r Ring) Size() int { return r.Entries * r.EntrySize }

// Bytes returns the ring's memory.
func (r Ring) Bytes() []byte { return memory(r.Addr, r.Size()) }

func (r Ring) from(position uint32) []byte {
	return r.Bytes()[int(position&uint32(r.Entries-1))*r.EntrySize:]
}

// QP is the adapter's side of a queue pair. Filling in its fields gives the
// same view of another library's. One goroutine at a time may use it and its CQs.
type QP struct {
	// Index is what completions call the QP.
	Number, Index      uint32
	SendRing, RecvRing Ring
	// Record is the address of the doorbell record.
	Record         uint64
	SendCQ, RecvCQ *CQ
	// SRQ, if not nil, takes the place of RecvRing.
	SRQ *SRQ

	sent, received uint16
	state          uint8
}

// Send is a request from a send ring.
type Send struct {
	Position uint16
	Opcode   uint8
	Signaled bool
	// Entry is the request's segments, the control segment first.
	Entry []byte
}

// Recv is a request from a receive ring.
type Recv struct {
	Position uint16
	// Entry is the request's data segments.
	Entry []byte
}

// control is the start of struct mlx5_wqe_ctrl_seg.
type control struct {
	_        structs.HostLayout
	_        [3]byte
	opcode   uint8
	_        [3]byte
	segments uint8
	_        [3]byte
	flags    uint8
}

// TakeSend returns the next send that the doorbell record announces, if any.
func (q *QP) TakeSend() (Send, bool) {
	const segmentsMask, signaled = 0x3f, 0x08
	if q.sent == uint16(counter(q.Record, recordSend)) {
		return Send{}, false
	}
	rest := q.SendRing.from(uint32(q.sent))
	c := abi.View[control](rest)
	size := int(c.segments&segmentsMask) * segmentSize
	if size > len(rest) {
		rest = append(rest, q.SendRing.Bytes()[:size-len(rest)]...)
	}
	send := Send{q.sent, c.opcode, c.flags&signaled != 0, rest[:size]}
	q.sent += uint16((size + blockSize - 1) / blockSize)
	return send, true
}

// TakeRecv returns the next receive that the doorbell record announces, if any.
func (q *QP) TakeRecv() (Recv, bool) {
	if q.SRQ != nil {
		return q.SRQ.take()
	}
	if q.received == uint16(counter(q.Record, recordRecv)) {
		return Recv{}, false
	}
	recv := Recv{q.received, q.RecvRing.from(uint32(q.received))[:q.RecvRing.EntrySize]}
	q.received++
	return recv, true
}

// SRQ is the adapter's side of a shared receive queue, whose entries form a list.
type SRQ struct {
	Ring Ring
	// Record is the address of the doorbell record.
	Record uint64

	head, received uint16
}

// link is struct mlx5_wqe_srq_next_seg, with which an SRQ's entry starts.
type link struct {
	_    structs.HostLayout
	_    [2]byte
	next [2]byte
	_    [12]byte
}

func (s *SRQ) take() (Recv, bool) {
	if s.received == uint16(counter(s.Record, recordRecv)) {
		return Recv{}, false
	}
	entry := s.Ring.from(uint32(s.head))[:s.Ring.EntrySize]
	recv := Recv{s.head, entry[abi.Size[link]():]}
	s.head = binary.BigEndian.Uint16(abi.View[link](entry).next[:])
	s.received++
	return recv, true
}

// Syndrome is the adapter's code for the outcome of a request.
type Syndrome uint8

// Some outcomes.
const (
	Success      Syndrome = 0
	Flushed      Syndrome = 0x05
	RemoteAccess Syndrome = 0x13
)

// CompleteSend writes a completion for send, signalled or not.
func (q *QP) CompleteSend(send Send, outcome Syndrome) error {
	c := completion{kindSend, outcome, q.Index, uint32(send.Opcode)<<24 | q.Number, 0, send.Position}
	if outcome != Success {
		c.kind = kindSendError
	}
	return q.SendCQ.push(c)
}

// CompleteRecv writes a completion for recv, as if a send of length bytes had come.
func (q *QP) CompleteRecv(recv Recv, length uint32, outcome Syndrome) error {
	c := completion{kindRecv, outcome, q.Index, q.Number, length, recv.Position}
	if outcome != Success {
		c.kind = kindRecvError
	}
	return q.RecvCQ.push(c)
}

// CQ is the adapter's side of a completion queue.
type CQ struct {
	Ring Ring
	// Record is the address of the doorbell record.
	Record uint64
	// Clock is the timestamp of the completions that are written next.
	Clock uint64

	produced uint32
	channel  *os.File
	token    uint64
}

// ErrOverrun reports a completion that was not written, for want of room.
var ErrOverrun = errors.New("plainmlx5: the CQ is full")

const kindSend, kindRecv, kindSendError, kindRecvError = 0, 2, 13, 14

type completion struct {
	kind                     uint8
	syndrome                 Syndrome
	index, opcodeQPN, length uint32
	position                 uint16
}

// cqe is struct mlx5_cqe64, or struct mlx5_err_cqe.
type cqe struct {
	_      structs.HostLayout
	_      [32]byte
	index  [4]byte
	_      [8]byte
	length [4]byte
	// The last byte of the timestamp is a failure's syndrome.
	timestamp [8]byte
	opcodeQPN [4]byte
	// last has the position, a signature, the kind and the owner bit.
	last atomic.Uint32
}

// Unpolled returns how many completions the doorbell record has yet to count.
func (q *CQ) Unpolled() int { return int((q.produced - counter(q.Record, recordConsumed)) & low24Bits) }

func (q *CQ) push(c completion) error {
	if q.Unpolled() >= q.Ring.Entries {
		return ErrOverrun
	}
	// Of a wide entry, the second half counts.
	e := abi.View[cqe](q.Ring.from(q.produced)[q.Ring.EntrySize-abi.Size[cqe]():])
	binary.BigEndian.PutUint32(e.index[:], c.index)
	binary.BigEndian.PutUint32(e.length[:], c.length)
	binary.BigEndian.PutUint32(e.opcodeQPN[:], c.opcodeQPN)
	timestamp := q.Clock
	if c.syndrome != Success {
		timestamp = uint64(c.syndrome)
	}
	binary.BigEndian.PutUint64(e.timestamp[:], timestamp)
	owner := uint8(min(q.produced&uint32(q.Ring.Entries), 1))
	e.last.Store(binary.NativeEndian.Uint32([]byte{byte(c.position >> 8), byte(c.position), 0, c.kind<<4 | owner}))
	q.produced++
	return nil
}

// Notify raises a completion event, whether or not the CQ is armed.
func (q *CQ) Notify() error {
	_, err := q.channel.Write(abi.Bytes(&abi.CompEventDesc{CQHandle: q.token}))
	return err
}
