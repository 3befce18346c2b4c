package engine

import (
	"slices"
	"testing"
)

func TestTraffic(t *testing.T) {
	send := func(size uint32) func(*rig) {
		return func(r *rig) {
			r.b.receive(r.b.data(bufferSize))
			r.a.post(r.a.build(opSend, r.a.data(size)))
		}
	}
	read := func(size uint32) func(*rig) {
		return func(r *rig) { r.a.post(r.a.build(opRead, r.b.remote(), r.a.data(size))) }
	}
	atomic := func(op opcode, compare uint64) func(*rig) {
		return func(r *rig) {
			r.a.post(r.a.build(op, r.b.remote(), be.AppendUint64(make([]byte, 8), compare), r.a.data(8)))
		}
	}
	// Each sum of reads has the send entry first, and each of writes the CQEs.
	for _, test := range []struct {
		name    string
		scatter int
		do      func(*rig)
		want    Traffic
	}{
		{"send", 0, send(32), Traffic{1, 1 + 1 + 1, 2 + 1}},
		{"scattered send", 32, send(32), Traffic{1, 1 + 1 + 1, 2}},
		{"send too long to scatter", 32, send(33), Traffic{1, 1 + 1 + 1, 2 + 1}},
		{"long send", 0, send(1025), Traffic{1, 1 + 3 + 1, 2 + 5}},
		{"send of two slices into two", 0, func(r *rig) {
			r.b.receive(r.b.data(4), r.b.data(100))
			r.a.post(r.a.build(opSend, r.a.data(8), r.a.data(8)))
		}, Traffic{1, 1 + 2 + 1, 2 + 2}},
		{"read", 0, read(1024), Traffic{1, 1 + 2, 1 + 4}},
		{"scattered read", 32, read(32), Traffic{1, 1 + 1, 1}},
		{"fetch-and-add", 0, atomic(opFetchAdd, 0), Traffic{1, 1 + 1, 1 + 2}},
		{"compare-and-swap that fails", 32, atomic(opCompareSwap, 1), Traffic{1, 1 + 1, 1}},
		{"inline write", 0, func(r *rig) { r.WriteUAR(r.uar, 0x800, r.a.write()[:8]) }, Traffic{1, 1, 1 + 1}},
		{"BlueFlame of two blocks", 0, func(r *rig) { r.WriteUAR(r.uar, 0x800, r.a.write()) }, Traffic{2, 0, 1 + 1}},
		{"BlueFlame after another entry", 0, func(r *rig) {
			r.a.write()
			r.WriteUAR(r.uar, 0x800, r.a.write())
		}, Traffic{2, 1, 2 + 2}},
		{"batch", 0, func(r *rig) {
			for range 3 {
				r.a.write()
			}
			r.a.post(r.a.build(opNop))
		}, Traffic{1, 1, 4 + 3}},
		{"unsignalled", 0, func(r *rig) {
			w := r.a.build(opWrite, r.b.remote(), inlineSegment(slices.Repeat([]byte{1}, 8)))
			w[11] = 0
			r.a.post(w)
		}, Traffic{1, 1, 1}},
		{"arming", 0, func(r *rig) { r.a.arm(r.uar, 0, 0) }, Traffic{1, 0, 0}},
	} {
		t.Run(test.name, func(t *testing.T) {
			r := newRig(t)
			for _, q := range r.qps.objects {
				q.ScatterSend, q.ScatterReceive = test.scatter, test.scatter
			}
			test.do(r)
			if got := r.Traffic(); got != test.want {
				t.Errorf("got %+v, want %+v", got, test.want)
			}
		})
	}
}
