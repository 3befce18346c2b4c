//go:build linux

package mmio

import (
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// fileRegister returns a register of size bytes in a file, and a function that
// reads the words of the file from the register on.
func fileRegister(t *testing.T, size int) (Register, func() []uint64) {
	return fileRegisterAt(t, 0, size)
}

func fileRegisterAt(t *testing.T, page int64, size int) (Register, func() []uint64) {
	const offset = 0x800
	file, err := os.Create(filepath.Join(t.TempDir(), "registers"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })
	if err := file.Truncate(page + int64(os.Getpagesize())); err != nil {
		t.Fatal(err)
	}
	mapping, err := Map(int(file.Fd()), uint64(page), os.Getpagesize())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(mapping.Close)
	return mapping.Register(offset, size), func() []uint64 {
		words := make([]uint64, 64)
		if err := binary.Read(io.NewSectionReader(file, page+offset, int64(binary.Size(words))), binary.NativeEndian, words); err != nil {
			t.Fatal(err)
		}
		return words
	}
}

func TestRing(t *testing.T) {
	register, read := fileRegister(t, 8)
	var record uint32
	register.Ring(&record, 7, 0x0102030405060708)
	if got := read(); record != 7 || got[0] != 0x0102030405060708 || got[1] != 0 {
		t.Fatalf("record %d, register %#x", record, got[:2])
	}
}

// Drivers encode in an offset what it maps, and rxe's only ever grow.
func TestOffsetBeyond32Bits(t *testing.T) {
	testenv.Guest(t) // qemu-user 7.2 truncates such an offset.
	register, read := fileRegisterAt(t, 1<<33, 8)
	register.Ring(new(uint32), 0, 1)
	if read()[0] != 1 {
		t.Fatal("the store went elsewhere")
	}
}

func TestBurstWrapsAndStops(t *testing.T) {
	blocks := make([]Block, 4)
	for i := range 8 * len(blocks) {
		blocks[i/8][i%8] = uint64(i + 1)
	}
	for first := range blocks {
		for count := 1; count <= len(blocks); count++ {
			register, read := fileRegister(t, 256)
			var record uint32
			register.Burst(&record, 9, blocks, first, count)
			want := make([]uint64, 64)
			for i := range count {
				copy(want[8*i:], blocks[(first+i)%len(blocks)][:])
			}
			if got := read(); record != 9 || !slices.Equal(got, want) {
				t.Fatalf("%d blocks from %d: record %d, register %v", count, first, record, got)
			}
		}
	}
}

func TestBurstOne(t *testing.T) {
	register, read := fileRegister(t, 64)
	var record uint32
	register.BurstOne(&record, 9, &Block{1, 2, 3, 4, 5, 6, 7, 8})
	if got := read()[:9]; record != 9 || !slices.Equal(got, []uint64{1, 2, 3, 4, 5, 6, 7, 8, 0}) {
		t.Fatalf("record %d, register %v", record, got)
	}
}

func TestPublish(t *testing.T) {
	var records [2]uint32
	LoadFence()
	Acquire()
	Publish(&records[0], 0x81020304)
	if records != [2]uint32{0x81020304} {
		t.Fatalf("records %#x", records)
	}
}

func TestBurstRefusesWhatDoesNotFit(t *testing.T) {
	register, _ := fileRegister(t, 128)
	for _, count := range []int{0, 3} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("a burst of %d blocks into room for 2 did not panic", count)
				}
			}()
			register.Burst(new(uint32), 0, make([]Block, 4), 0, count)
		}()
	}
}
