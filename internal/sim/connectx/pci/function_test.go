package pci

import (
	"slices"
	"testing"
)

func TestBARSizing(t *testing.T) {
	f := NewFunction(Config{BARSize: 32 << 20, Vectors: 1})
	bar := []byte{0xff, 0xff, 0xff, 0xff}
	f.writeConfig(0x10, bar)
	f.readConfig(0x10, bar)
	if !slices.Equal(bar, []byte{0, 0, 0, 0xfe}) {
		t.Errorf("got %x", bar)
	}
}

func TestMaskedInterruptWaits(t *testing.T) {
	var got []uint64
	f := NewFunction(Config{BARSize: 1 << 20, Vectors: 2, TableOffset: 0x3000, Signal: func(address uint64, data uint32) {
		got = append(got, address, uint64(data))
	}})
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
