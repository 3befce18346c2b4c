package rdmanet

import (
	"encoding/binary"
	"math"

	"golang.org/x/sys/cpu"

	"github.com/goverbs/goverbs/uverbs"
)

// The authority for everything in this file is rdma-core's librdmacm/rsocket.c,
// apart from flagNative and its messages, which librdmacm ignores.

// A message is the immediate value of an RDMA write: a kind and a number. For iWARP, see iwarp.go.
type message uint32

const (
	kindShift         = 29
	kindMask  message = 7 << kindShift

	// kindData counts the bytes that the write added to the stream.
	kindData message = 0 << kindShift
	// kindGrant has the number of the first data message that may not yet be sent.
	// The write is empty, or puts a span in the next slot.
	kindGrant message = 4 << kindShift
	// kindControl has one of the following, or a number that is ignored.
	kindControl message = 7 << kindShift

	// messageDisconnect ends both directions, and messageShutdown the sender's.
	messageDisconnect = kindControl + 0
	messageShutdown   = kindControl + 2

	// messageRecall asks for all offers back, so that their memory can be unlocked.
	// No more are made until messageReturn answers it. Both need flagNative.
	messageRecall = kindControl + 0x100
	messageReturn = kindControl + 0x101
)

func (m message) kind() message { return m & kindMask }
func (m message) number() int   { return int(m &^ kindMask) }

// A span is a range of memory that its owner lets the other end write.
type span struct {
	Addr uint64
	Key  uverbs.RKey
	Len  uint32
}

const (
	spanSize, spanLenOffset = 16, 12
	// slotCount is how many spans an end can be offered at once.
	slotCount = 2
)

func spanOf(s uverbs.Slice) span {
	remote := s.Remote()
	return span{remote.Addr, remote.Key, uint32(remote.Len)}
}

func (s span) remote() uverbs.Remote {
	return uverbs.Remote{Addr: s.Addr, Key: s.Key, Len: uint64(s.Len)}
}

// check takes Len to count units of the given size.
func (s span) check(unit uint64) error {
	if size := uint64(s.Len) * unit; size == 0 || size > math.MaxUint64-s.Addr {
		return violationf("offered %d bytes at %#x", size, s.Addr)
	}
	return nil
}

// encode fills b. It and decodeSpan are on the data path, where reflection is too slow.
func (s span) encode(b *[spanSize]byte, order binary.ByteOrder) {
	order.PutUint64(b[0:], s.Addr)
	order.PutUint32(b[8:], uint32(s.Key))
	order.PutUint32(b[spanLenOffset:], s.Len)
}

func decodeSpan(b *[spanSize]byte, order binary.ByteOrder) (span, error) {
	s := span{order.Uint64(b[0:]), uverbs.RKey(order.Uint32(b[8:])), order.Uint32(b[spanLenOffset:])}
	return s, s.check(1)
}

// A greeting is the private data of a connection request and of its answer. It is
// big-endian on the wire.
type greeting struct {
	Version uint8
	Flags   greetingFlags
	// Credits is how many data messages may be on their way to the greeter.
	Credits uint16
	// The last of these bytes makes room for riomap, which we do not offer.
	_ [4]byte
	// Slots is where the greeter wants to be offered spans. Its Len counts slots.
	Slots span
	// Buffer is the greeter's first offer.
	Buffer span
}

const protocolVersion = 1

type greetingFlags uint8

const (
	// flagBigEndian gives the byte order in which the greeter reads its slots.
	flagBigEndian greetingFlags = 1 << 0
	// flagNative says that the greeter is this package. It answers messageRecall, and
	// has a receive for every message that it can be sent.
	flagNative greetingFlags = 1 << 7
)

// bigEndian is the order that we declare. Tests reverse it to pass for another machine.
var bigEndian = cpu.IsBigEndian

func hostFlags() greetingFlags {
	if bigEndian {
		return flagNative | flagBigEndian
	}
	return flagNative
}

func (f greetingFlags) native() bool { return f&flagNative != 0 }

func (f greetingFlags) order() binary.ByteOrder {
	if f&flagBigEndian != 0 {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

func (g greeting) encode() []byte {
	b, _ := binary.Append(nil, binary.BigEndian, g) // Only a type of no fixed size fails.
	return b
}

// decodeGreeting ignores the padding that the connection manager adds.
func decodeGreeting(b []byte) (g greeting, err error) {
	if _, err := binary.Decode(b, binary.BigEndian, &g); err != nil {
		return g, violationf("greeted with only %d bytes", len(b))
	}
	switch {
	case g.Version != protocolVersion:
		return g, violationf("is not an rsocket: it greeted with version %d", g.Version)
	case g.Credits == 0:
		return g, violationf("greeted with no credits")
	case g.Slots.Len < slotCount:
		return g, violationf("greeted with %d slots", g.Slots.Len)
	}
	if err := g.Slots.check(spanSize); err != nil {
		return g, err
	}
	return g, g.Buffer.check(1)
}
