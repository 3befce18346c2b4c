package engine

import (
	"bytes"
	"slices"
	"testing"
)

// testFrame is TCP to port 80 over IPv6, on VLAN 7. Its checksum is left zero.
var testFrame = slices.Concat(
	[]byte{2, 5: 2, 2, 11: 1, 0x81, 0, 0, 7, 0x86, 0xdd},
	[]byte{0x60, 5: 21, 6, 64, 23: 1, 39: 2},
	[]byte{3: 80, 12: 0x50, 20: 'x'},
)

// ethernet returns a send queue and two receive queues, and the root table.
func ethernet(t *testing.T) (from, first, second *end, root uint32) {
	r := newRig(t, func(c *Config, _ *QPAttr) { c.Ports[0].Ethernet, c.Ports[0].FrameSize = true, 1522 })
	from = r.newEndWith(func(c *QPConfig) { c.Transport, c.RQ = Frames, ReceiveRing{} })
	receives := func(c *QPConfig) { c.Transport, c.SendBlocks = Frames, 0 }
	first, second = r.newEndWith(receives), r.newEndWith(receives)
	for _, e := range []*end{from, first, second} {
		r.number(0, r.MoveFrameQueue(e.qpn, StateRTS))
	}
	root = r.number(r.CreateFlowTable(0, 0))
	r.number(0, r.SetRootTable(root))
	copy(from.bytes(), testFrame)
	return from, first, second, root
}

func (e *end) sendFrame(length int) {
	e.t.Helper()
	e.post(e.build(opSend, make([]byte, 16), e.data(uint32(length))))
	e.expect(0)
}

func (e *end) everything() Rule { return Rule{Receivers: []Receiver{{Queue: e.qpn}}} }

func TestFrameOffloads(t *testing.T) {
	from, to, _, root := ethernet(t)
	rule := to.everything()
	rule.Tag = 0xabc
	to.number(0, to.SetRule(root, 0, rule))
	to.receive(to.data(100))
	// The first 18 bytes are inline, and both checksums are asked for.
	from.post(from.build(opSend, []byte{4: 0xc0, 13: 18}, testFrame[:18], dataSegment(61, from.key, from.buf+18)))
	from.expect(0)
	entry := to.expect(0)
	// All three layers are sound; it is TCP over IPv6, less a tag for VLAN 7.
	if !bytes.Equal(entry[28:32], []byte{0x07, 0x15, 0, 7}) || be.Uint32(entry[44:]) != 75 || be.Uint32(entry[56:]) != 0xabc {
		t.Errorf("the completion is %x", entry)
	}
	want := slices.Concat(testFrame[:12], testFrame[16:])
	be.PutUint16(want[70:], ^uint16(1+2+21+6+80+0x5000+'x'<<8))
	if got := to.bytes()[:75]; !bytes.Equal(got, want) {
		t.Errorf("got  %x\nwant %x", got, want)
	}
}

func TestSteering(t *testing.T) {
	from, first, second, root := ethernet(t)
	r := from.rig
	heard := func(when string, want ...*end) {
		t.Helper()
		from.sendFrame(len(testFrame))
		for _, e := range []*end{first, second} {
			if got := e.poll() != nil; got != slices.Contains(want, e) {
				t.Errorf("%s: queue %#x heard it: %t", when, e.qpn, got)
			} else if got {
				e.receive(e.data(100))
			}
		}
	}
	first.receive(first.data(100))
	second.receive(second.data(100))
	next, web := r.number(r.CreateFlowTable(1, 0)), first.everything()
	web.Mask[23], web.Value[23] = 0xff, 81
	r.number(0, firstError(r.SetRule(root, 5, web), r.SetRule(next, 0, second.everything())))
	heard("another port")
	r.number(0, r.SetMissTable(root, next))
	heard("a miss", second)
	web.Value[23] = 80
	r.number(0, r.SetRule(root, 5, web))
	heard("a match", first)
	r.number(0, r.SetRule(root, 4, Rule{}))
	heard("an earlier rule that drops")
	web.Tables = []uint32{next}
	r.number(0, firstError(r.DeleteRule(root, 4), r.SetRule(root, 5, web)))
	heard("a match that goes on", first, second)
	web.Receivers = []Receiver{{Queue: first.qpn, TransportDomain: 1, OwnMulticast: true}}
	r.number(0, r.SetRule(root, 5, web))
	heard("the sender's own domain", second)

	r.refused("a loop of misses", r.SetMissTable(next, root), ErrParameter)
	r.refused("a loop of rules", r.SetRule(next, 1, web), ErrParameter)
}

func TestFramesOfAnyLength(t *testing.T) {
	from, to, _, root := ethernet(t)
	to.number(0, to.SetRule(root, 0, to.everything()))
	for length := 14; length <= len(testFrame); length++ {
		to.receive(to.data(100))
		from.post(from.build(opSend, []byte{4: 0xc0, 15: 0}, from.data(uint32(length))))
		from.expect(0)
		to.expect(0)
	}
	to.receive(to.data(100))
	from.sendFrame(1519)
	to.expectNothing()
	from.sendFrame(1518)
	to.expect(0x01)
	to.expectState(StateRTS)
}

func TestFrameMistakes(t *testing.T) {
	eth := make([]byte, 16)
	for name, test := range map[string]struct {
		build    func(*end) []byte
		syndrome byte
	}{
		"no Ethernet segment":   {func(e *end) []byte { return e.build(opSend) }, 0x02},
		"too much said inline":  {func(e *end) []byte { return e.build(opSend, []byte{13: 3, 15: 0}) }, 0x02},
		"an immediate":          {func(e *end) []byte { return e.build(opSendImmediate, eth, e.data(60)) }, 0x02},
		"shorter than a header": {func(e *end) []byte { return e.build(opSend, eth, e.data(13)) }, 0x01},
		"a wrong key":           {func(e *end) []byte { return e.build(opSend, eth, dataSegment(60, e.key+1, e.buf)) }, 0x04},
	} {
		t.Run(name, func(t *testing.T) {
			from, _, _, _ := ethernet(t)
			from.post(test.build(from))
			from.expect(test.syndrome)
			from.refused("ready after an error", from.MoveFrameQueue(from.qpn, StateRTS), ErrState)
			from.number(0, firstError(from.MoveFrameQueue(from.qpn, StateReset), from.MoveFrameQueue(from.qpn, StateRTS)))
			from.sent = 0
			from.sendFrame(60)
		})
	}
}
