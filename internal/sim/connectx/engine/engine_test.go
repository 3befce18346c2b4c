package engine

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestRequestErrors(t *testing.T) {
	rekey := func(e *end, change func(*MKey)) { change(e.keys.objects[e.key>>8]) }
	write := func(r *rig) []byte { return r.a.build(opWrite, r.b.remote(), r.a.data(8)) }
	for _, test := range []struct {
		name  string
		want  byte
		build func(r *rig) []byte
	}{
		{"sound", 0x00, write},
		{"unknown opcode", 0x02, func(r *rig) []byte { return r.a.build(0x33) }},
		{"opcode modifier", 0x02, func(r *rig) []byte { w := write(r); w[0] = 1; return w }},
		{"no remote address", 0x02, func(r *rig) []byte { return r.a.build(opWrite) }},
		{"inline past the end", 0x02, func(r *rig) []byte { return r.a.build(opSend, inlineSegment(make([]byte, 13))[:16]) }},
		{"inline read", 0x02, func(r *rig) []byte { return r.a.build(opRead, r.b.remote(), inlineSegment([]byte{1})) }},
		{"zero is 2 GiB", 0x01, func(r *rig) []byte { return r.a.build(opWrite, r.b.remote(), r.a.data(0)) }},
		{"atomic of four bytes", 0x01, func(r *rig) []byte { return r.a.build(opFetchAdd, r.b.remote(), make([]byte, 16), r.a.data(4)) }},
		{"local key", 0x04, func(r *rig) []byte { r.a.key++; return write(r) }},
		{"local length", 0x04, func(r *rig) []byte { return r.a.build(opWrite, r.b.remote(), r.a.data(bufferSize+1)) }},
		{"local PD", 0x04, func(r *rig) []byte { rekey(r.a, func(m *MKey) { m.PD++ }); return write(r) }},
		{"remote key", 0x13, func(r *rig) []byte { r.b.key += 0x100; return write(r) }},
		{"remote start", 0x13, func(r *rig) []byte { r.b.buf--; return write(r) }},
		{"remote address wraps", 0x13, func(r *rig) []byte { r.b.buf = 1<<64 - 4; return write(r) }},
		{"remote PD", 0x13, func(r *rig) []byte { rekey(r.b, func(m *MKey) { m.PD++ }); return write(r) }},
		{"key that UMR may not change", 0x06, func(r *rig) []byte {
			w := r.a.build(opUMR, make([]byte, 48+64))
			be.PutUint32(w[12:], r.a.key)
			return w
		}},
	} {
		t.Run(test.name, func(t *testing.T) {
			r := newRig(t)
			r.a.post(test.build(r))
			r.a.expect(test.want)
			if state, _, _ := r.QueryQP(r.a.qpn); (state == StateError) != (test.want != 0) {
				t.Errorf("state %d", state)
			}
		})
	}
}

func TestWrongIndexInBatch(t *testing.T) {
	r := newRig(t)
	w := r.a.build(opNop)
	w[2]++
	r.a.queue(w)
	r.a.post(r.a.build(opNop))
	r.a.expect(0x02)
	r.a.expect(0x05)
}

func TestNoAtomics(t *testing.T) {
	r := newRig(t, func(c *Config, _ *QPAttr) { c.NoAtomics = true })
	r.a.post(r.a.build(opFetchAdd, r.b.remote(), make([]byte, 16), r.a.data(8)))
	r.a.expect(0x02)
}

func TestEmptyReceiveSegmentSwallowsTheMessage(t *testing.T) {
	r := newRig(t)
	r.b.receive(r.b.data(0), dataSegment(8, r.b.key, r.b.buf+100))
	r.a.post(r.a.build(opSend, inlineSegment([]byte{42})))
	r.b.expect(0)
	if got := r.b.bytes(); got[0] != 42 || got[100] != 0 {
		t.Errorf("the segments got %d and %d", got[0], got[100])
	}
}

func TestScatteredPages(t *testing.T) {
	r := newRig(t)
	const iova, first, second = 0x7000_0ffc, 0x1f000, 0x1a000
	key := r.number(r.CreateMKey(MKey{
		Mode: Paged, PD: testPD, QP: AnyQP, Access: LocalRead, Start: iova, Length: 8, PageShift: 12, Translation: PageList(first, second),
	}))
	copy(r.memory[first+0xffc:], "page")
	copy(r.memory[second:], "list")
	r.a.post(r.a.build(opWrite, r.b.remote(), dataSegment(7, key, iova+1)))
	r.a.expect(0)
	if got := string(r.b.bytes()[:7]); got != "agelist" {
		t.Errorf("got %q", got)
	}
}

// The values are those of enum ib_rnr_timeout in include/rdma/ib_verbs.h.
func TestRNRDelay(t *testing.T) {
	for code, micros := range map[uint8]int64{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 31: 491520} {
		if got := rnrDelay(code); got.Microseconds() != micros {
			t.Errorf("timer %d is %v", code, got)
		}
	}
}

// sleep lets the fake clock of a synctest bubble run.
func sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestRetryCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counts := func(_ *Config, a *QPAttr) { a.Retries, a.RNRRetries, a.RNRTimer = 2, 3, 12 }
		r := newRig(t, counts)
		r.a.post(r.a.build(opSend))
		sleep(3*640*time.Microsecond - 1)
		r.a.expectNothing()
		sleep(1)
		r.a.expect(0x16)

		r = newRig(t, counts)
		r.number(0, r.SetLink(1, false))
		r.a.post(r.a.build(opSend))
		sleep(3*4096<<14 - 1)
		r.a.expectNothing()
		sleep(1)
		r.a.expect(0x15)
	})
}

func TestAnnouncedReceives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(c *Config, a *QPAttr) { c.AnnouncesReceives, a.RNRRetries = true, 7 })
		r.a.post(r.a.build(opSend))
		sleep(time.Minute)
		r.a.expectNothing()
		r.b.receive()
		r.ReceivesPosted(r.b.qpn)
		r.a.expect(0)
		r.b.expect(0)

		r.number(0, r.ModifyQP(r.b.qpn, ToError, 0, QPAttr{}))
		r.b.receive()
		sleep(time.Minute)
		r.b.expectNothing() // nothing polls
		r.ReceivesPosted(r.b.qpn)
		r.b.expect(0x05)
	})
}

func TestResetAbandonsRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(_ *Config, a *QPAttr) { a.RNRRetries = 7 })
		r.a.post(r.a.build(opSend))
		r.number(0, r.ModifyQP(r.a.qpn, ToReset, 0, QPAttr{}))
		r.b.receive()
		sleep(time.Minute)
		r.a.expectNothing()
		r.b.expectNothing()
	})
}

func TestRefusals(t *testing.T) {
	r := newRig(t)
	r.number(r.AllocUAR())
	fresh := r.newEnd(RC, false)
	for name, test := range map[string]struct{ got, want error }{
		"UAR over the limit":  {errorOf(r.AllocUAR()), ErrLimit},
		"CQ in use":           {r.DestroyCQ(r.a.cqn), ErrInUse},
		"CQ on no UAR":        {errorOf(r.CreateCQ(CQConfig{CQRing: CQRing{Contiguous(0), 4, 64}})), ErrNoObject},
		"CQ beyond its pages": {errorOf(r.CreateCQ(CQConfig{CQRing: CQRing{Buffer{[]uint64{0}, 12, 0}, 7, 64}, UAR: r.uar})), ErrParameter},
		"unknown transport":   {errorOf(r.CreateQP(QPConfig{Transport: 4})), ErrParameter},
		"wrong state":         {r.ModifyQP(r.a.qpn, InitToRTR, 0, QPAttr{}), ErrState},
		"wrong attribute":     {r.ModifyQP(r.a.qpn, RTSToRTS, SetPort, QPAttr{}), ErrParameter},
		"no such port":        {r.ModifyQP(fresh.qpn, ResetToInit, 0, QPAttr{Path: Path{Port: 2}}), ErrParameter},
		"RC in a group":       {r.Join(r.a.qpn, [16]byte{0xff}), ErrParameter},
	} {
		if !errors.Is(test.got, test.want) {
			t.Errorf("%s: got %v, want %v", name, test.got, test.want)
		}
	}
}

// A simulated device runs the engine inside its user's calls to post, which must not allocate.
func TestExecutingAllocatesNothing(t *testing.T) {
	r := newRig(t)
	requests := [][]byte{
		r.a.build(opSend, r.a.data(100)),
		r.a.build(opRead, r.b.remote(), r.a.data(100)),
		r.a.build(opFetchAdd, r.b.remote(), make([]byte, 16), r.a.data(8)),
	}
	for range 4 {
		r.b.receive(r.b.data(100))
	}
	allocations := testing.AllocsPerRun(100, func() {
		for _, w := range requests {
			be.PutUint16(w[1:], r.a.sent)
			r.a.post(w)
			r.a.expect(0)
		}
		r.b.expect(0)
		r.b.posted++
		be.PutUint32(r.memory[r.b.record:], uint32(r.b.posted))
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestRecordHidesWhatVaries(t *testing.T) {
	r := newRig(t)
	r.Log.Start()
	r.a.post(r.a.build(opWrite, r.b.remote(), r.a.data(5)))
	records, err := r.Log.Stop()
	if err != nil || len(records) != 2 {
		t.Fatalf("got %v, %v; want a doorbell and a WQE", records, err)
	}
	want := slices.Concat([]byte{3: 0x08, 7: 3, 11: 0x08, 15: 0}, make([]byte, 16), []byte{3: 5, 15: 0})
	if got := records[1].Comparable().Bytes; !slices.Equal(got, want) {
		t.Errorf("got  %x\nwant %x", got, want)
	}
}

func TestOtherTransportsAllocateNothing(t *testing.T) {
	frames, receiver, _, root := ethernet(t)
	frames.number(0, frames.SetRule(root, 0, receiver.everything()))
	r := newRig(t)
	xrcd := r.number(r.AllocXRCD())
	extended, _ := xrcPair(r, xrcd)
	inbox, srq := r.newSRQ(xrcd)
	dynamic, target := r.newInitiator(), r.newTarget(allRights)
	for from, build := range map[*end]func() []byte{
		extended: func() []byte { return extended.build(opWrite, xrcSegment(srq), inbox.remote(), extended.data(8)) },
		dynamic:  func() []byte { return dynamic.build(opWrite, target.address(), target.remote(), dynamic.data(8)) },
		frames: func() []byte {
			receiver.receive(receiver.data(100))
			return frames.build(opSend, []byte{4: 0xc0, 15: 0}, frames.data(uint32(len(testFrame))))
		},
	} {
		// The first doorbell warms up, and the second is counted.
		var doorbells [][]byte
		for range 2 {
			doorbells = append(doorbells, from.queue(build())[:8])
		}
		allocations := testing.AllocsPerRun(1, func() {
			w := doorbells[0]
			doorbells = doorbells[1:]
			be.PutUint32(from.memory[from.record+4:], uint32(be.Uint16(w[1:]))+uint32(w[7]+3)/4)
			from.WriteUAR(from.uar, 0x800, w)
		})
		from.expect(0)
		from.expect(0)
		if allocations != 0 {
			t.Errorf("transport %#x: %v allocations", from.config.Transport, allocations)
		}
	}
}
