package admin

import (
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sim/efa/engine"
)

type memory []byte

func (m memory) Slice(address uint64, n int) []byte {
	if address+uint64(n) > uint64(len(m)) {
		return nil
	}
	return m[address:][:n]
}

// A command is given by its 32-bit words, at the offsets of efa_admin_cmds_defs.h.
type words map[int]uint32

func (w words) put(to []byte) {
	for at, value := range w {
		le.PutUint32(to[at:], value)
	}
}

// newAdapter has PD 0 and UAR 0.
func newAdapter(t *testing.T, fault func(error)) (*Adapter, memory) {
	m := make(memory, 8*pageSize)
	a := New(new(engine.Fabric), Config{Memory: m, Interrupt: func(int) {}, Fault: fault})
	t.Cleanup(a.Close)
	if status(a, words{0: 14 << 16}) != 0 || status(a, words{0: 16 << 16}) != 0 {
		t.Fatal("no PD or UAR")
	}
	return a, m
}

func status(a *Adapter, command words) byte {
	entry := make([]byte, 64)
	command.put(entry)
	return a.run(entry)[2]
}

func TestStatuses(t *testing.T) {
	const createQP, register, createCQ = 1 << 16, 7 << 16, 9 << 16
	for name, c := range map[string]struct {
		command words
		want    byte
	}{
		"unknown opcode":    {words{0: 20 << 16}, 3},
		"unknown feature":   {words{0: 11 << 16, 16: 6 << 8}, 3},
		"queue statistics":  {words{0: 13 << 16, 16: 1 << 8}, 3},
		"unsolicited write": {words{0: createQP, 4: 4<<24 | 2<<16}, 3},
		"good CQ":           {words{0: createCQ, 4: 4<<16 | 8<<8, 24: 2}, 0},
		"one sub-CQ":        {words{0: createCQ, 4: 4<<16 | 8<<8, 24: 1}, 5},
		"CQ without a UAR":  {words{0: createCQ, 4: 4<<16 | 8<<8, 24: 1<<16 | 2}, 5},
		"CQ without an EQ":  {words{0: createCQ, 4: 4<<16 | 8<<8 | 0x20, 24: 2}, 5},
		"good region":       {words{0: register, 40: 4 * 4096, 48: 12}, 0},
		"five inline pages": {words{0: register, 40: 4*4096 + 1, 48: 12}, 5},
		"pages of 8 KiB":    {words{0: register, 40: 1, 48: 13}, 5},
		"physical region":   {words{0: register, 40: 1, 48: 0x80 | 12}, 5},
		"empty region":      {words{0: register, 48: 12}, 5},
		"short list":        {words{0: 2<<24 | register, 8: 32, 40: 5 * 4096, 48: 12}, 5},
	} {
		t.Run(name, func(t *testing.T) {
			a, _ := newAdapter(t, func(err error) { t.Error(err) })
			if got := status(a, c.command); got != c.want {
				t.Errorf("status %d, want %d", got, c.want)
			}
		})
	}
}

// The kernel makes such a list only when it cannot find contiguous memory for it.
func TestListInChunks(t *testing.T) {
	a, m := newAdapter(t, func(err error) { t.Error(err) })
	words{
		0x1000: 0x5000, 0x1008: 0x3000, 0x1010: 20, 0x1014: 0x2000, // two pages, and a link
		0x2000: 0x4000,
		0x3000: 2, 0x4000: 3, 0x5000: 1,
	}.put(m)
	want := slices.Concat(m[0x5000:0x6000], m[0x3000:0x5000])
	if got := a.readChunks(link{28, 0x1000}, 2*pageSize+8); !slices.Equal(got, want) {
		t.Errorf("got %d bytes, which are not the three pages in order", len(got))
	}
	if a.readChunks(link{28, 0x1000}, 3*pageSize+8) != nil {
		t.Error("read past the last chunk")
	}
}

func TestFaults(t *testing.T) {
	word := make([]byte, 4)
	for want, mistake := range map[string]func(map[int]Range){
		"read of 4 bytes at 0x800 of the send queues": func(r map[int]Range) { r[SendQueueBAR].Read(0x800, word) },
		"of the doorbells":                            func(r map[int]Range) { r[DoorbellBAR].Read(sendDoorbell, word) },
		"a doorbell is an aligned 32-bit word":        func(r map[int]Range) { r[DoorbellBAR].Write(sendDoorbell, make([]byte, 8)) },
		"there is no doorbell":                        func(r map[int]Range) { r[DoorbellBAR].Write(0, word) },
		"there is no register":                        func(r map[int]Range) { r[RegisterBAR].Write(0x58, word) },
		"admin doorbell":                              func(r map[int]Range) { r[RegisterBAR].Write(0x2c, word) },
		"event queue that does not exist":             func(r map[int]Range) { r[RegisterBAR].Write(0x68, word) },
	} {
		var got string
		a, _ := newAdapter(t, func(err error) { got = err.Error() })
		if mistake(a.Ranges()); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
