package interop

import (
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/uverbs"
)

const readWrite = uverbs.RemoteRead | uverbs.RemoteWrite

var exposed = span{5000, 3000}

// grant binds a window over spans of s.
func (s *side) grant(kind uverbs.WindowType, access uverbs.Access, over ...span) uverbs.Remote {
	s.t.Helper()
	window := s.bind(binding{id: sendID, kind: kind, spans: over, access: access})
	s.expect(completion{ID: sendID, Op: "bind"})
	// Without Len and Access, it is the owner that has to refuse.
	return uverbs.Remote{Addr: window.Addr, Key: window.Key}
}

// useWindow writes all of a window over the given spans, and reads it back.
func useWindow(from, owner *side, window uverbs.Remote, over ...span) {
	from.t.Helper()
	from.refill()
	length := request{spans: over}.length()
	source, sink := span{1, length}, span{9000, length}
	from.do(request{op: uverbs.OpWrite, spans: []span{source}, remote: window})
	from.do(request{op: uverbs.OpRead, spans: []span{sink}, remote: window})
	owner.scatter(over, source.of(from.want))
	copy(sink.of(from.want), source.of(from.want))
	owner.check("a write through the window")
	from.check("a read through the window")
}

func refuseWrite(from, owner *side, window uverbs.Remote, length int) {
	from.t.Helper()
	from.send(request{id: sendID, op: uverbs.OpWrite, spans: []span{{40000, length}}, remote: window})
	from.expect(completion{ID: sendID, Status: uverbs.StatusRemoteAccess})
	owner.check("a refused write")
}

func (b bench) testWindows(t *testing.T) {
	run := func(name string, feature uverbs.Features, transport uverbs.QPType, test func(from, owner *side)) {
		t.Run(name, func(t *testing.T) {
			b.need(t, feature)
			b.eachWay(t, plain(transport), func(_ *testing.T, from, to *side) { test(from, to) })
		})
	}
	run("remote invalidation", uverbs.FeatureWindowType2, uverbs.RC, func(from, owner *side) {
		var window uverbs.Remote
		for _, r := range []request{{spans: []span{{7, 5000}}}, {inline: []byte("done")}, {}} {
			window = owner.grant(uverbs.WindowType2, readWrite, exposed)
			useWindow(from, owner, window, exposed)
			r.op, r.invalidate = uverbs.OpSendInvalidate, window.Key
			deliver(from, owner, r)
			owner.check(r.String())
		}
		refuseWrite(from, owner, window, 1)
	})
	run("local invalidation", uverbs.FeatureWindowType2, uverbs.RC, func(from, owner *side) {
		window := owner.grant(uverbs.WindowType2, readWrite, exposed)
		useWindow(from, owner, window, exposed)
		owner.do(request{op: uverbs.OpLocalInvalidate, invalidate: window.Key})
		refuseWrite(from, owner, window, 1)
	})
	run("rebinding", uverbs.FeatureWindowType1, uverbs.RC, func(from, owner *side) {
		old := owner.grant(uverbs.WindowType1, readWrite, exposed)
		useWindow(from, owner, old, exposed)
		useWindow(from, owner, owner.grant(uverbs.WindowType1, readWrite, exposed), exposed)
		refuseWrite(from, owner, old, 1)
	})
	run("bounds", uverbs.FeatureWindowType2, uverbs.RC, func(from, owner *side) {
		if b.rxe() {
			need.ConnectX.Skip(from.t, "rxe checks the region's bounds, not the window's (check_rkey in rxe_resp.c)")
		}
		refuseWrite(from, owner, owner.grant(uverbs.WindowType2, readWrite, span{5000, 100}), 101)
	})
	run("rights", uverbs.FeatureWindowType2, uverbs.RC, func(from, owner *side) {
		refuseWrite(from, owner, owner.grant(uverbs.WindowType2, uverbs.RemoteRead, exposed), 1)
	})
	run("unreliable", uverbs.FeatureWindowType2, uverbs.UC, func(from, owner *side) {
		window := owner.grant(uverbs.WindowType2, uverbs.RemoteWrite, exposed)
		deliver(from, owner, request{op: uverbs.OpWriteImm, imm: immediate, spans: []span{{0, exposed.length}}, remote: window})
		copy(exposed.of(owner.want), from.want)
		owner.check("a write through the window")
		if !b.rxe() { // It invalidates only on RC (rxe_opcode.c).
			owner.do(request{op: uverbs.OpLocalInvalidate, invalidate: window.Key})
		}
	})
}

// testLists sets a list window against libmlx5's indirect key.
func (b bench) testLists(t *testing.T) {
	list := []span{{30001, 7}, {100, 4500}, {60000, 1}, {20000, 300}, {4600, 9}}
	c := plain(uverbs.RC)
	c.qp.BindSGEs = len(list)
	run := func(name string, test func(from, owner *side, window uverbs.Remote)) {
		t.Run(name, func(t *testing.T) {
			b.need(t, uverbs.FeatureWindowList)
			b.eachWay(t, c, func(_ *testing.T, from, owner *side) {
				window := owner.grant(uverbs.WindowList, readWrite, list...)
				useWindow(from, owner, window, list...)
				test(from, owner, window)
			})
		})
	}
	run("rebinding and bounds", func(from, owner *side, _ uverbs.Remote) {
		window := owner.grant(uverbs.WindowList, readWrite, list[2:4]...)
		useWindow(from, owner, window, list[2:4]...)
		window.Addr++
		refuseWrite(from, owner, window, request{spans: list[2:4]}.length())
	})
	run("rights", func(from, owner *side, _ uverbs.Remote) {
		refuseWrite(from, owner, owner.grant(uverbs.WindowList, uverbs.RemoteRead, list...), 1)
	})
	run("local invalidation", func(from, owner *side, window uverbs.Remote) {
		owner.do(request{op: uverbs.OpLocalInvalidate, invalidate: window.Key})
		refuseWrite(from, owner, window, 1)
	})
	run("remote invalidation", func(from, owner *side, window uverbs.Remote) {
		deliver(from, owner, request{op: uverbs.OpSendInvalidate, invalidate: window.Key})
		refuseWrite(from, owner, window, 1)
	})
}
