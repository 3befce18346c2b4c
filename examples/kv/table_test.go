package main

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
)

// version returns a value that differs from other versions in every byte.
func version(n int) string { return strings.Repeat(string(rune('a'+n%26)), maxValue) }

func TestEveryTearIsSeen(t *testing.T) {
	slots := [][]byte{
		make([]byte, slotSize),
		rdmatest.Must(encode("key", version(0)))(t),
		rdmatest.Must(encode("key", version(1)))(t),
		rdmatest.Must(encode("key", ""))(t),
	}
	for _, head := range slots {
		for _, tail := range slots {
			for cut := range slotSize {
				mixed := slices.Concat(head[:cut], tail[cut:])
				whole := bytes.Equal(mixed, head) || bytes.Equal(mixed, tail)
				if _, _, err := decode(mixed); whole && err != nil || !whole && !errors.Is(err, errTorn) {
					t.Fatalf("decode(%x) = %v", mixed, err)
				}
			}
		}
	}
}

func FuzzPut(f *testing.F) {
	f.Add(rdmatest.Must(encode("key", "value"))(f))
	f.Add(make([]byte, slotSize))
	f.Add([]byte("short"))
	f.Fuzz(func(t *testing.T, request []byte) {
		table := newTable(1)
		refusal := table.put(request)
		if key, _, err := decode(table.memory); err != nil || (key == "") != (refusal != nil) {
			t.Errorf("put gave %v, and left the key %q, %v", refusal, key, err)
		}
	})
}
