package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc64"
	"iter"
	"sync"
)

// The table is an array of slots, each of which holds one record.
const (
	maxKey   = 54
	maxValue = 192
	slotSize = 256
)

var (
	errTorn     = errors.New("record does not match its checksum")
	errNotFound = errors.New("no such key")
	errFull     = errors.New("the table is full")

	crcTable = crc64.MakeTable(crc64.ECMA)
)

// A record is the layout of a slot, and of a put on the wire. A slot of zeros is
// free.
type record struct {
	KeyLen, ValueLen uint8
	Key              [maxKey]byte
	Value            [maxValue]byte
	Sum              uint64
}

func checksum(slot []byte) uint64 {
	return crc64.Checksum(slot[:slotSize-crc64.Size], crcTable)
}

func checkKey(key string) error {
	if len(key) == 0 || len(key) > maxKey {
		return fmt.Errorf("a key has 1 to %d bytes, not %d", maxKey, len(key))
	}
	return nil
}

// encode returns the contents of a slot that holds key and value.
func encode(key, value string) ([]byte, error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	if len(value) > maxValue {
		return nil, fmt.Errorf("a value has at most %d bytes, not %d", maxValue, len(value))
	}
	r := record{KeyLen: uint8(len(key)), ValueLen: uint8(len(value))}
	copy(r.Key[:], key)
	copy(r.Value[:], value)
	slot, err := binary.Append(nil, binary.BigEndian, r)
	if err != nil {
		return nil, err
	}
	binary.BigEndian.PutUint64(slot[slotSize-crc64.Size:], checksum(slot))
	return slot, nil
}

// decode returns what a slot holds. The key of a free one is empty.
func decode(slot []byte) (key, value string, err error) {
	var r record
	if _, err := binary.Decode(slot, binary.BigEndian, &r); err != nil {
		return "", "", fmt.Errorf("a record has %d bytes, not %d", slotSize, len(slot))
	}
	switch {
	case r == record{}:
		return "", "", nil
	case r.Sum != checksum(slot):
		return "", "", errTorn
	case r.KeyLen == 0 || r.KeyLen > maxKey || r.ValueLen > maxValue:
		return "", "", errors.New("malformed record")
	}
	return string(r.Key[:r.KeyLen]), string(r.Value[:r.ValueLen]), nil
}

// probe yields the offsets at which to look for key, in order. Keys never move
// and are never deleted, so a free slot ends the search.
func probe(key string, tableSize int64) iter.Seq[int64] {
	return func(yield func(int64) bool) {
		slots := uint64(tableSize / slotSize)
		for i := range slots {
			home := crc64.Checksum([]byte(key), crcTable) % slots
			if !yield(int64((home+i)%slots) * slotSize) {
				return
			}
		}
	}
}

// A table is the server's memory. The mutex keeps writers apart; readers are on
// other machines and cannot take it.
type table struct {
	mu     sync.Mutex
	memory []byte
}

func newTable(slots int) *table {
	return &table{memory: make([]byte, slots*slotSize)}
}

// put stores an encoded record.
func (t *table) put(encoded []byte) error {
	key, _, err := decode(encoded)
	if err != nil {
		return err
	}
	if err := checkKey(key); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for offset := range probe(key, int64(len(t.memory))) {
		slot := t.memory[offset:][:slotSize]
		if held, _, _ := decode(slot); held == "" || held == key {
			copy(slot, encoded)
			return nil
		}
	}
	return errFull
}
