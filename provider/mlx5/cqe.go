package mlx5

import (
	"encoding/binary"
	"structs"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
)

// cqe is a completion entry: struct mlx5_cqe64 in include/linux/mlx5/device.h.
type cqe struct {
	_        structs.HostLayout
	_        [17]byte
	pathBits uint8
	_        [4]byte
	slid     [2]byte
	source   [4]byte
	// checks has a bit for each layer of a frame that the adapter found right.
	checks  uint8
	_       [3]byte
	index   [4]byte
	operand [4]byte
	_       [4]byte
	length  [4]byte
	// timestamp ends, in a failure, with the vendor's code and the syndrome.
	timestamp [8]byte
	qpn       [4]byte
	last      atomic.Uint32
}

const (
	cqeSize   = 64
	low24Bits = 1<<24 - 1
)

// trailer is an entry's last word, which the adapter writes last.
type trailer uint32

func (e *cqe) trailer() trailer { return trailer(be32(e.last.Load())) }

func (t trailer) position() uint32 { return uint32(t >> 16) }
func (t trailer) kind() cqeKind    { return cqeKind(t >> 4 & 0xf) }

// owner flips with each lap of the ring.
func (t trailer) owner() uint32 { return uint32(t & 1) }

func (e *cqe) invalidate() { e.last.Store(be32(uint32(kindInvalid) << 4)) }

type cqeKind uint8

const (
	kindSend            cqeKind = 0
	kindRecvWrite       cqeKind = 1
	kindRecv            cqeKind = 2
	kindRecvImm         cqeKind = 3
	kindRecvInvalidated cqeKind = 4
	kindResize          cqeKind = 5
	kindSendError       cqeKind = 13
	kindRecvError       cqeKind = 14
	kindInvalid         cqeKind = 15
)

// source describes the sender of a datagram.
type source uint32

func (s source) qpn() uint32         { return uint32(s & low24Bits) }
func (s source) serviceLevel() uint8 { return uint8(s >> 24 & 0xf) }
func (s source) hasGRH() bool        { return s>>28&3 != 0 }

// A queue's user index, which its completions repeat, is the index that uverbs gave it,
// under two bits for what else they have.
type entryClass uint32

const (
	plainEntries entryClass = iota * (entryClass(driver.MaxIndex) + 2)
	datagramEntries
	frameEntries
	// domainEntries have the index of an XRC SRQ, and no QP's.
	domainEntries
	classMask = domainEntries
)

func newUserIndex(index driver.Index, class entryClass) uint32 { return uint32(index) | uint32(class) }

func (e *cqe) class() entryClass { return entryClass(binary.BigEndian.Uint32(e.index[:])) & classMask }

func (e *cqe) owner() driver.Index {
	return driver.Index(binary.BigEndian.Uint32(e.index[:])) & (driver.MaxIndex + 1)
}

func (e *cqe) ticket(t trailer) uint64 { return driver.Ticket(e.owner(), t.position()) }

// A scattered payload is in the entry's first half, or in the 64 bytes before it.
const scatteredWithin, scatteredBefore trailer = 1 << 2, 1 << 3

func (e *cqe) stamp() uint64 { return binary.BigEndian.Uint64(e.timestamp[:]) }

// isAbsent reports whether the adapter has yet to write the entry in the lap that has owner.
func (t trailer) isAbsent(owner uint32) bool { return t.owner() != owner || t.kind() == kindInvalid }

// is reports whether the entry is of a kind, from that lap, and without a payload.
func (t trailer) is(kind cqeKind, owner uint32) bool { return uint32(t)&0xfd == uint32(kind)<<4|owner }

// decode fills wc, which is not of a successful send, from a ready entry.
func (e *cqe) decode(wc *driver.Completion, t trailer, ethernet bool) {
	operand := binary.BigEndian.Uint32(e.operand[:])
	wc.Op = driver.OpRecv
	if e.class() == domainEntries {
		wc.ID, wc.QP = wc.ID+driver.Ticket(driver.FirstSRQ, 0), binary.BigEndian.Uint32(e.qpn[:])&low24Bits
	}
	switch t.kind() {
	case kindRecv:
	case kindRecvWrite:
		wc.Op, wc.Flags, wc.Imm = driver.OpRecvWrite, driver.HasImm, operand
	case kindRecvImm:
		wc.Flags, wc.Imm = driver.HasImm, operand
	case kindRecvInvalidated:
		wc.Flags, wc.Invalidated = driver.HasInvalidated, operand
	case kindSendError:
		wc.Op = driver.OpSend
		fallthrough
	case kindRecvError:
		vendor, syndrome := e.timestamp[6], e.timestamp[7]
		wc.Status, wc.VendorError, wc.Timestamp = status(syndrome), vendor, 0
		const pageFault = 0x93
		if wc.Op == driver.OpRecv && wc.Status == driver.StatusRemoteAborted && vendor == pageFault {
			wc.Status = driver.StatusFaulted
		}
		return
	default:
		// Only features that we never enable have other entries. No QP has this index.
		wc.ID = driver.Ticket(driver.MaxIndex+1, 0)
		return
	}
	wc.Len = int(binary.BigEndian.Uint32(e.length[:]))
	const ipRight, transportRight = 1 << 1, 1 << 2
	if e.class() == frameEntries && e.checks&(ipRight|transportRight) == ipRight|transportRight {
		wc.Flags |= driver.ChecksumOK
	}
	if e.class() != datagramEntries {
		return
	}
	from := source(binary.BigEndian.Uint32(e.source[:]))
	// On RoCE, the fields for InfiniBand's addressing hold other things.
	wc.SourceQP = from.qpn()
	if !ethernet {
		wc.ServiceLevel, wc.SourceLID, wc.PathBits = from.serviceLevel(), binary.BigEndian.Uint16(e.slid[:]), e.pathBits&0x7f
	}
	if from.hasGRH() {
		wc.Flags |= driver.HasGRH
	}
}

var statuses = map[uint8]driver.Status{
	0x01: driver.StatusLocalLength,
	0x02: driver.StatusLocalOperation,
	0x04: driver.StatusLocalProtection,
	0x05: driver.StatusFlushed,
	0x06: driver.StatusBind,
	0x10: driver.StatusBadResponse,
	0x11: driver.StatusLocalAccess,
	0x12: driver.StatusRemoteInvalidRequest,
	0x13: driver.StatusRemoteAccess,
	0x14: driver.StatusRemoteOperation,
	0x15: driver.StatusRetryExceeded,
	0x16: driver.StatusRNRRetryExceeded,
	0x22: driver.StatusRemoteAborted,
}

func status(syndrome uint8) driver.Status {
	if known, ok := statuses[syndrome]; ok {
		return known
	}
	return driver.StatusGeneral
}
