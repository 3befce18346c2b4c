package pci

import (
	"slices"
	"testing"
)

func TestBARSizing(t *testing.T) {
	f := newFunction(Config{BARSizes: [BARs]int{32 << 20}, Vectors: 1}, nil)
	bar := []byte{0xff, 0xff, 0xff, 0xff}
	f.writeConfig(0x10, bar)
	f.readConfig(0x10, bar)
	if !slices.Equal(bar, []byte{0, 0, 0, 0xfe}) {
		t.Errorf("got %x", bar)
	}
}

func TestDecode(t *testing.T) {
	f := newFunction(Config{BARSizes: [BARs]int{0: 0x4000, 2: 0x10000}, Vectors: 1}, nil)
	f.writeConfig(0x10, []byte{0, 0, 1, 0xc0})
	f.writeConfig(0x18, []byte{0, 0, 0, 0xc0})
	for address, want := range map[uint64][2]int{0xc0000000: {2, 0}, 0xc000ffff: {2, 0xffff}, 0xc0010004: {0, 4}} {
		if bar, offset, ok := f.decode(address); !ok || [2]int{bar, offset} != want {
			t.Errorf("%#x is at %#x in BAR %d (%t), want %x", address, offset, bar, ok, want)
		}
	}
	if bar, _, ok := f.decode(0xc0014000); ok {
		t.Errorf("an address past the last BAR is in BAR %d", bar)
	}
}

func TestMaskedInterruptWaits(t *testing.T) {
	var got []uint64
	f := newFunction(Config{Vectors: 2, TableOffset: 0x3000}, func(address uint64, data uint32) {
		got = append(got, address, uint64(data))
	})
	f.writeConfig(0x43, []byte{0xc0}) // enabled, with the whole function masked
	f.accessTable(0x3010, []byte{0, 0, 0xe0, 0xfe, 0, 0, 0, 0, 0x21, 0, 0, 0, 0, 0, 0, 0}, true)
	f.Interrupt(0) // its entry stays masked
	f.Interrupt(1)
	f.Interrupt(1)
	if len(got) > 0 {
		t.Fatalf("signalled %x while masked", got)
	}
	f.writeConfig(0x43, []byte{0x80})
	if !slices.Equal(got, []uint64{0xfee00000, 0x21}) {
		t.Errorf("signalled %x", got)
	}
}
