package plainefa

import "encoding/binary"

// The authority for these formats is the kernel's hw/efa/efa_io_defs.h.
const (
	// SendSize is that of a send entry.
	SendSize = 64
	recvSize = 16

	sendID, sendControl, recvID = 0, 2, 8

	phaseBit, ofSend, ofReceive, hasImm, opShift = 1, 1 << 1, 2 << 1, 1 << 3, 4
	opMask, opWrite                              = 7, 2
)

var le = binary.LittleEndian

// QP is the adapter's side of a queue pair. Filling in its fields gives the same
// view of another library's. One goroutine at a time may use it and its CQs.
type QP struct {
	Number     uint16
	Send, Recv Queue
}

// Queue is a ring of Size bytes at the start of Memory. Its register starts Doorbell.
type Queue struct {
	Memory, Doorbell []byte
	Size             int
	CQ               *CQ
	taken            int
}

// take returns the next entry that the doorbell has announced, and the number of its lap.
func (q *Queue) take(size int) (entry []byte, lap int) {
	if uint32(uint16(q.taken)) == le.Uint32(q.Doorbell) {
		return nil, 0
	}
	at := q.taken * size
	q.taken++
	return q.Memory[at%q.Size:][:size], at / q.Size
}

// TakeSend returns the next send entry in place, or nil, and the phase that it should have.
func (q *QP) TakeSend() (entry []byte, phase uint8) {
	entry, lap := q.Send.take(SendSize)
	return entry, uint8(lap % 2)
}

// TakeRecv returns the next descriptor in place, or nil.
func (q *QP) TakeRecv() []byte {
	descriptor, _ := q.Recv.take(recvSize)
	return descriptor
}

// CompleteSend ends the request of a send entry with a status of enum efa_io_comp_status.
func (q *QP) CompleteSend(entry []byte, status uint8) {
	q.Send.CQ.next(0, q.Number, entry[sendID:], status, ofSend|entry[sendControl]&opMask<<opShift)
}

// Arrival is what a receive has taken.
type Arrival struct {
	Length           int
	Handle, SourceQP uint16
	// GID is the sender's, if the PD has no handle for it.
	GID           [16]byte
	Imm           uint32
	HasImm, Write bool
}

// CompleteRecv ends the receive of a descriptor. It uses the CQ's last ring, and sends its first.
func (q *QP) CompleteRecv(descriptor []byte, status uint8, a Arrival) {
	flags, cq := uint8(ofReceive), q.Recv.CQ
	if a.HasImm {
		flags |= hasImm
	}
	if a.Write {
		flags |= opWrite << opShift
		le.PutUint16(a.GID[:], uint16(a.Length>>16))
	}
	rest := cq.next(len(cq.produced)-1, q.Number, descriptor[recvID:], status, flags)
	rest = le.AppendUint32(le.AppendUint16(le.AppendUint16(le.AppendUint16(rest, uint16(a.Length)), a.Handle), a.SourceQP), a.Imm)
	copy(rest[len(rest):cap(rest)], a.GID[:])
}

// CQ is the adapter's side of a completion queue, whose rings follow each other in Memory.
type CQ struct {
	Memory, Doorbell   []byte
	entries, entrySize int
	produced           []int
}

// NewCQ returns one that lacks only its memory.
func NewCQ(rings, entries, entrySize int) *CQ {
	return &CQ{entries: entries, entrySize: entrySize, produced: make([]int, rings)}
}

// next writes the start of a completion, and returns it with the rest as its capacity.
func (c *CQ) next(ring int, qp uint16, id []byte, status, flags uint8) []byte {
	count := c.produced[ring]
	c.produced[ring]++
	if count/c.entries%2 == 0 {
		flags |= phaseBit
	}
	entry := c.Memory[(ring*c.entries+count%c.entries)*c.entrySize:][:0:c.entrySize]
	return le.AppendUint16(append(entry, id[0], id[1], status, flags), qp)
}

// Unpolled returns how many completions the doorbell has not acknowledged.
func (c *CQ) Unpolled() int {
	total := 0
	for _, count := range c.produced {
		total += count
	}
	return int(uint16(total) - le.Uint16(c.Doorbell))
}
