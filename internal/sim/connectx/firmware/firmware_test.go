package firmware

import (
	"encoding/binary"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

// The guest tests of package connectx cover what a sound driver does.

type flatMemory []byte

func (m flatMemory) Slice(address uint64, n int) []byte {
	if address+uint64(n) > uint64(len(m)) {
		return nil
	}
	return m[address:][:n]
}

func newFirmware(t *testing.T, p Profile) (*Firmware, flatMemory, *[]error) {
	memory, faults := make(flatMemory, 8192), new([]error)
	f := New(new(engine.Fabric), Config{Profile: p, Memory: memory, Fault: func(err error) { *faults = append(*faults, err) }})
	t.Cleanup(f.Close)
	return f, memory, faults
}

func TestCommandStatus(t *testing.T) {
	f, memory, faults := newFirmware(t, Profile{UARs: 1})
	be := binary.BigEndian
	f.Write(0x14, be.AppendUint32(nil, 4096))
	for _, test := range []struct {
		name   string
		opcode uint16
		want   byte
	}{
		{"unknown opcode", 0x7ff, 0x02},
		{"CREATE_QP without a context", 0x500, 0x50},
		{"QUERY_QP without room", 0x50b, 0x51},
		{"DESTROY_CQ of nothing", 0x401, 0x05},
		{"unknown register", 0x805, 0x03},
		{"the only UAR", 0x802, 0x00},
		{"one UAR too many", 0x802, 0x08},
	} {
		slot := memory[4096+3*64:][:64]
		be.PutUint32(slot[4:], 16)
		be.PutUint16(slot[16:], test.opcode)
		be.PutUint32(slot[56:], 16)
		slot[63] = 1
		f.Write(0x18, be.AppendUint32(nil, 1<<3))
		if slot[32] != test.want || slot[63] != 0 {
			t.Errorf("%s: status %#x and owner %d, want %#x and 0", test.name, slot[32], slot[63], test.want)
		}
	}
	if len(*faults) > 0 {
		t.Error(*faults)
	}
}

func TestFaults(t *testing.T) {
	for want, do := range map[string]func(*Firmware){
		"write-only":       func(f *Firmware) { f.Read(16*4096+0x800, make([]byte, 1)) },
		"no such register": func(f *Firmware) { f.Write(0x100, make([]byte, 4)) },
		"names no EQ":      func(f *Firmware) { f.Write(16*4096+0x40, make([]byte, 4)) },
		"outside memory":   func(f *Firmware) { f.Write(0x10, []byte{0, 0, 0, 1}); f.Write(0x18, []byte{0, 0, 0, 1}) },
	} {
		f, _, faults := newFirmware(t, Profile{})
		do(f)
		if len(*faults) != 1 || !strings.Contains((*faults)[0].Error(), want) {
			t.Errorf("got %v, want one fault with %q", *faults, want)
		}
	}
}

func TestKeysOfAUserContext(t *testing.T) {
	f, _, _ := newFirmware(t, Profile{})
	out := make([]byte, 16)
	f.execute([]byte{0x08, 0x00, 0, 7, 15: 0}, out)
	pd := out[11]
	for name, test := range map[string]struct{ user, mode, entries, want byte }{
		"indirect":          {7, 2, 4, 0x00},
		"in another's PD":   {8, 2, 4, 0x05},
		"physical":          {7, 0, 4, 0x03},
		"part of one block": {7, 2, 3, 0x03},
	} {
		clear(out)
		f.execute([]byte{0x02, 0x00, 0, test.user, 18: test.mode, 31: pd, 71: test.entries, 0x10f: 0}, out)
		if out[0] != test.want {
			t.Errorf("%s: status %#x, want %#x", name, out[0], test.want)
		}
	}
}

func TestFlowCommands(t *testing.T) {
	f, _, _ := newFirmware(t, Profile{})
	run := func(what string, want byte, in []byte) (number byte) {
		out := make([]byte, 16)
		f.execute(append(in, make([]byte, 0x400-len(in))...), out)
		if out[0] != want {
			t.Errorf("%s: status %#x, want %#x", what, out[0], want)
		}
		return out[11]
	}
	run("a table for sent frames", 0x03, []byte{0x09, 0x30, 16: 1})
	table := run("a table", 0, []byte{0x09, 0x30})
	run("a group on a flow label", 0x03, []byte{0x09, 0x33, 23: table, 63: 2})
	group := run("a group of four", 0, []byte{0x09, 0x33, 23: table, 39: 3, 63: 1})
	run("a drop", 0, []byte{0x09, 0x36, 23: table, 35: 3, 71: group, 79: 2})
	run("a drop past the group", 0x03, []byte{0x09, 0x36, 23: table, 35: 4, 71: group, 79: 2})
	run("a rewrite", 0x03, []byte{0x09, 0x36, 23: table, 71: group, 79: 0x44})
	run("a forward to no TIR", 0x05, []byte{0x09, 0x36, 23: table, 71: group, 79: 4, 83: 1, 0x340: 2, 0x343: 99})
	run("deleting no entry", 0x05, []byte{0x09, 0x38, 23: table, 35: 2})
}
