package selftest

import (
	"math/bits"
	"strings"
	"testing"
)

func TestMessagesVary(t *testing.T) {
	const limit = 5000
	room, seen, scales := make([]byte, limit), map[string]bool{}, map[int]bool{}
	for i := range 1024 {
		m := message{seed: 1 + i%2, lane: i / 2 % 4, fromClient: i/8%2 == 0, step: step(i / 16 % 4), round: uint64(i / 64)}
		payload := string(m.generate(room, limit))
		if payload != string(m.generate(room, limit)) || len(payload) >= 8 && seen[payload] {
			t.Fatalf("%+v is not repeatable, or not unique", m)
		}
		seen[payload], scales[bits.Len(uint(len(payload)))] = true, true
	}
	if scales[0] || len(scales) != bits.Len(limit) {
		t.Errorf("lengths have only these numbers of bits: %v", scales)
	}
}

func TestLandingSeesEveryByte(t *testing.T) {
	const text = "a message"
	l := landing{room: make([]byte, len(text)+guardLen)}
	copy(l.room, text)
	if l.expect([]byte(text)); l.verify(len(text)) == nil {
		t.Error("what was there before passes")
	}
	copy(l.room, text)
	if err := l.verify(len(text)); err != nil {
		t.Fatal(err)
	}
	if l.verify(len(text)-1) == nil {
		t.Error("a short message passes")
	}
	for i := range l.room {
		l.room[i] ^= 1
		if l.verify(len(text)) == nil {
			t.Errorf("a wrong byte at %d passes", i)
		}
		l.room[i] ^= 1
	}
}

func TestCPUModel(t *testing.T) {
	for cpuinfo, want := range map[string]string{
		"processor\t: 0\ncpu family\t: 6\nmodel name\t: Some CPU\n\nmodel name\t: Another\n": "Some CPU",
		"CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n":                  "0x41 0xd0c",
		"": "unknown",
	} {
		if got := cpuModel(cpuinfo); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestPeerCannotControlTheTerminal(t *testing.T) {
	const e = "\x1b[2J"
	var out strings.Builder
	machine{Device: e, Driver: e, Board: e, Firmware: e, LinkLayer: e, CPU: e, Kernel: e, Build: e}.printable().print(&out, "Peer")
	if strings.Count(out.String(), `\x1b[2J`) != 8 {
		t.Errorf("%q", &out)
	}
}
