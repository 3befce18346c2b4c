package selftest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"math/rand/v2"
)

// guardLen bytes after a message must stay as they were.
const guardLen = 16

// message names a payload, so that either end can make it.
type message struct {
	seed, lane int
	fromClient bool
	round      uint64
	step       step
}

// generate puts the message at the start of room, and returns it. Its length is
// from 1 to limit, with each power of two about as likely.
func (m message) generate(room []byte, limit int) []byte {
	const laneShift, roundShift = 32, 8
	stream := m.round<<roundShift | uint64(m.step)<<1
	if m.fromClient {
		stream |= 1
	}
	random := rand.NewPCG(uint64(m.lane)<<laneShift|uint64(m.seed), stream)
	scale := min(uint64(limit), 2<<(random.Uint64()%uint64(bits.Len(uint(limit)))))
	payload := room[:1+random.Uint64()%scale]
	var word [8]byte
	for rest := payload; len(rest) > 0; rest = rest[copy(rest, word[:]):] {
		binary.LittleEndian.PutUint64(word[:], random.Uint64())
	}
	return payload
}

// landing is memory where a known message is due.
type landing struct {
	room, want []byte
}

var guard = bytes.Repeat([]byte{0xa5}, guardLen)

// expect makes every byte of the room wrong, so that none can be right by being left alone.
func (l *landing) expect(want []byte) {
	l.want = append(l.want[:0], want...)
	for i, b := range want {
		l.room[i] = ^b
	}
	copy(l.room[len(want):], guard)
}

// verify checks the message that has landed, which its completion says has length bytes.
func (l *landing) verify(length int) error {
	if length != len(l.want) {
		return fmt.Errorf("corrupt data: %d bytes arrived, not %d", length, len(l.want))
	}
	if !bytes.Equal(l.room[:length], l.want) {
		for i, b := range l.want {
			if l.room[i] != b {
				return fmt.Errorf("corrupt data: byte %d of %d is %#02x, not %#02x", i, length, l.room[i], b)
			}
		}
		return fmt.Errorf("corrupt data: some of %d bytes arrived after their completion", length)
	}
	if !bytes.HasPrefix(l.room[length:], guard) {
		return fmt.Errorf("corrupt data: memory beyond a message of %d bytes was overwritten", length)
	}
	return nil
}
