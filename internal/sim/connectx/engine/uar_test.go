package engine

import (
	"slices"
	"testing"
)

func TestFaults(t *testing.T) {
	for _, test := range []struct {
		name, want string
		do         func(r *rig)
	}{
		{"read", "write-only", func(r *rig) { r.ReadUAR(r.uar, 0x800) }},
		{"unallocated UAR", "not allocated", func(r *rig) { r.WriteUAR(r.uar+1, 0x800, r.a.write()[:8]) }},
		{"32-bit write", "64-bit", func(r *rig) { r.WriteUAR(r.uar, 0x800, r.a.write()[:4]) }},
		{"no register", "no register", func(r *rig) { r.WriteUAR(r.uar, 0x400, r.a.write()[:8]) }},
		{"no QP", "names no send queue", func(r *rig) { r.WriteUAR(r.uar, 0x800, make([]byte, 8)) }},
		{"doorbell on the wrong UAR", "wrong UAR", func(r *rig) { r.WriteUAR(r.number(r.AllocUAR()), 0x800, r.a.write()[:8]) }},
		{"doorbell unlike the ring", "differs from the ring", func(r *rig) {
			w := r.a.write()
			w[3] = byte(opSend)
			r.WriteUAR(r.uar, 0x800, w[:8])
		}},
		{"doorbell before its record", "the doorbell record says", func(r *rig) {
			w := r.a.write()
			clear(r.memory[r.a.record:][:8])
			r.WriteUAR(r.uar, 0x800, w[:8])
		}},
		{"doorbell of a batch's first WQE", "the doorbell record says", func(r *rig) {
			first := r.a.write()
			r.a.write()
			r.WriteUAR(r.uar, 0x800, first[:8])
		}},
		{"overfull send ring", "in a ring of 8", func(r *rig) {
			for range ringBlocks / 2 {
				r.a.write()
			}
			r.a.post(r.a.build(opNop))
		}},
		{"overfull receive ring", "announces 5 receives", func(r *rig) {
			for range 5 {
				r.b.receive(r.b.data(8))
			}
			r.a.post(r.a.build(opSend))
		}},
		{"BlueFlame unlike the ring", "byte 96 differs from the ring", func(r *rig) {
			w := r.a.write()
			w[100] ^= 1
			r.WriteUAR(r.uar, 0x800, w)
		}},
		{"repeated BlueFlame write", "is repeated", func(r *rig) {
			w := r.a.write()
			r.WriteUAR(r.uar, 0x800, w)
			r.WriteUAR(r.uar, 0x840, w[64:72])
		}},
		{"skipped BlueFlame write", "out of order", func(r *rig) {
			w := r.a.write()
			r.WriteUAR(r.uar, 0x800, w[:16])
			r.WriteUAR(r.uar, 0x818, w[24:32])
		}},
		{"long BlueFlame copy", "past the WQE", func(r *rig) { r.WriteUAR(r.uar, 0x800, append(r.a.write(), make([]byte, 8)...)) }},
		{"short BlueFlame copy", "stopped after 64 of 128", func(r *rig) {
			r.WriteUAR(r.uar, 0x800, r.a.write()[:64])
			r.WriteUAR(r.uar, 0x900, r.a.write())
		}},
		{"BlueFlame of a large WQE", "larger than half", func(r *rig) {
			r.WriteUAR(r.uar, 0x800, r.a.queue(r.a.build(opWrite, r.b.remote(), inlineSegment(make([]byte, 256))))[:16])
		}},
		{"BlueFlame without a doorbell", "follows no doorbell", func(r *rig) { r.WriteUAR(r.uar, 0x808, r.a.write()[8:16]) }},
		{"two copies in one half", "must alternate", func(r *rig) {
			r.WriteUAR(r.uar, 0x800, r.a.write())
			r.WriteUAR(r.uar, 0x800, r.a.write())
		}},
		{"copy after a doorbell in one half", "must alternate", func(r *rig) {
			r.WriteUAR(r.uar, 0x800, r.a.write()[:8])
			r.WriteUAR(r.uar, 0x800, r.a.write())
		}},
		{"writer interrupted in mid-copy", "interleaved", func(r *rig) {
			r.WriteUAR(r.uar, 0x800, r.a.write()[:32])
			r.WriteUAR(r.uar, 0x900, r.b.write())
		}},
		{"writer interrupted after one word", "interleaved", func(r *rig) {
			w := r.a.write()
			r.WriteUAR(r.uar, 0x800, w[:8])
			r.WriteUAR(r.uar, 0x900, r.b.write())
			r.WriteUAR(r.uar, 0x808, w[8:])
		}},
		{"a user's probe", "differs from the ring", func(r *rig) { r.a.probe() }},
		{"arm on the wrong UAR", "wrong UAR", func(r *rig) { r.a.arm(r.number(r.AllocUAR()), 0, 0) }},
		{"arm of no CQ", "names no CQ", func(r *rig) { r.WriteUAR(r.uar, 0x20, make([]byte, 8)) }},
		{"arm past the producer", "past its producer", func(r *rig) { r.a.arm(r.uar, 0, 1) }},
		{"arm with a later sequence number", "sequence number 1", func(r *rig) { r.a.arm(r.uar, 1, 0) }},
		{"DMA outside memory", "outside memory", func(r *rig) {
			key := r.number(r.CreateMKey(MKey{PD: testPD, QP: AnyQP, Access: LocalRead, Unbounded: true}))
			r.a.post(r.a.build(opWrite, r.b.remote(), dataSegment(8, key, 1<<40)))
		}},
	} {
		t.Run(test.name, func(t *testing.T) {
			r := newRig(t)
			test.do(r)
			r.expectFault(test.want)
		})
	}
}

func TestBlueFlameAtEveryRingPosition(t *testing.T) {
	r := newRig(t)
	for i := range 4 * ringBlocks {
		w := r.a.queue(r.a.build(opWrite, r.b.remote(), inlineSegment(slices.Repeat([]byte{byte(i)}, 150))))
		r.WriteUAR(r.uar, 0xa00+i%2*0x100, w)
		r.a.expect(0)
		if got := r.b.bytes()[:151]; !slices.Equal(got, append(slices.Repeat([]byte{byte(i)}, 150), 0)) {
			t.Fatalf("write %d placed %x", i, got)
		}
	}
}

func TestPlainDoorbellsShareOneAddress(t *testing.T) {
	r := newRig(t)
	for _, e := range []*end{r.a, r.b, r.b, r.a} {
		r.WriteUAR(r.uar, 0x800, e.write()[:8])
		e.expect(0)
	}
}

func TestDoorbellsDuringTeardown(t *testing.T) {
	r := newRig(t)
	r.a.post(r.a.build(opNop))
	r.a.expect(0)
	r.number(0, r.ModifyQP(r.a.qpn, ToReset, 0, QPAttr{}))
	for range ringBlocks {
		r.WriteUAR(r.uar, 0x900, r.a.write())
	}
	r.number(0, r.DestroyQP(r.a.qpn))
	r.WriteUAR(r.uar, 0x800, r.a.write())
	r.a.expectNothing()
	r.number(0, r.DestroyCQ(r.a.cqn))
	r.a.arm(r.uar, 0, 1)
	if len(r.faults) > 0 {
		t.Fatalf("faults: %q", r.faults)
	}

	r.b.qpn++
	r.b.post(r.b.build(opNop))
	r.expectFault("names no send queue")
	r.b.cqn++
	r.b.arm(r.uar, 0, 0)
	r.expectFault("names no CQ")
}

func TestTranslationOfWholeBlocks(t *testing.T) {
	for octowords, want := range map[byte]syndrome{4: success, 1: localOperation} {
		r := newRig(t)
		window := r.number(r.CreateMKey(MKey{Mode: Indirect, PD: testPD, QP: AnyQP, Free: true, Modifiable: true, Capacity: 64}))
		control := make([]byte, 48)
		control[0], control[5] = 0x80, octowords // inline
		w := r.a.build(opUMR, control, make([]byte, 64), r.a.data(8), make([]byte, 48))
		be.PutUint32(w[12:], window)
		r.a.post(w)
		r.a.expect(byte(want))
	}
}

// probe posts a NOP that is signalled only in its BlueFlame copy.
func (e *end) probe() {
	w := e.build(opNop)
	quiet := slices.Clone(w)
	quiet[11] = 0
	e.queue(quiet)
	e.WriteUAR(e.uar, 0x800, w)
}

func TestWriteCombiningProbe(t *testing.T) {
	kernel := newRig(t).newEnd(Frames, true)
	kernel.probe()
	kernel.expect(0)

	r := newRig(t, func(c *Config, _ *QPAttr) { c.NoBlueFlame = true })
	kernel = r.newEnd(Frames, true)
	kernel.probe()
	kernel.expectNothing()
	r.WriteUAR(r.uar, 0x900, r.a.write())
	r.expectFault("without write combining")
}

func TestArmSequence(t *testing.T) {
	r := newRig(t)
	r.a.post(r.a.build(opNop))
	for _, step := range []struct {
		sequence, index uint32
		events          int
	}{{0, 0, 1}, {0, 0, 1}, {1, 0, 2}, {2, 1, 2}} {
		r.a.arm(r.uar, step.sequence, step.index)
		if len(r.events) != step.events {
			t.Fatalf("%d events after %+v", len(r.events), step)
		}
	}
	r.a.post(r.a.build(opNop))
	if want := (Event{Type: EventCompletion, Object: r.a.cqn}); len(r.events) != 3 || r.events[2] != want {
		t.Errorf("events %v, want a third: %v", r.events, want)
	}
}
