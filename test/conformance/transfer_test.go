package conformance

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A span is a range of a region.
type span struct{ at, length int }

func slicesOf(mr *uverbs.MR, spans []span) (list []uverbs.Slice) {
	for _, s := range spans {
		list = append(list, mr.Slice(s.at, s.at+s.length))
	}
	return list
}

func gather(memory []byte, spans []span) (data []byte) {
	for _, s := range spans {
		data = append(data, memory[s.at:][:s.length]...)
	}
	return data
}

func scatter(memory []byte, spans []span, data []byte) {
	for _, s := range spans {
		data = data[copy(memory[s.at:][:s.length], data):]
	}
}

// A layout is where a message lies at the requester, and where a receive puts it.
type layout struct {
	name        string
	local, room []span
	inline      bool
	imm         uint32
}

const layoutSGEs, layoutInline = 4, 200

func entries(spans []span) int {
	return len(slices.DeleteFunc(slices.Clone(spans), func(s span) bool { return s.length == 0 }))
}

// takes reports whether a's QP and b's have room for a request.
func (l *link) takes(t *testing.T, op uverbs.Opcode, c layout) bool {
	config, port, length := l.a.QP.Config(), portOf(t, l.a), len(gather(l.a.MR.Bytes(), c.local))
	sends := op == uverbs.OpSend || op == uverbs.OpSendImm
	switch {
	case c.inline && (op == uverbs.OpRead || length > config.MaxInline),
		entries(c.local) > config.SendSGEs, entries(c.room)+min(l.header, 1) > config.RecvSGEs && sends,
		op == uverbs.OpRead && entries(c.local) > l.a.PD.Device().Attr().MaxReadSGEs:
		return false
	case config.Type == uverbs.UD:
		return length <= int(port.MTU)
	case config.Type == uverbs.SRD && !sends:
		return !c.inline && len(c.local) == 1
	}
	return length <= int(port.MaxMessage)
}

func layouts(mtu, inline int) []layout {
	whole := []span{{3, playground - 3}}
	return []layout{
		{name: "empty", room: whole, imm: 1},
		{name: "empty into nothing", imm: 2},
		{name: "one byte", local: []span{{7, 1}}, room: whole, imm: 0},
		{name: "exact fit", local: []span{{0, 64}}, room: []span{{64, 64}}, imm: 0x01020304},
		{name: "one packet", local: []span{{1, mtu}}, room: whole, imm: math.MaxUint32},
		{name: "over a packet", local: []span{{1, mtu + 1}}, room: whole, imm: 3},
		{name: "several packets", local: []span{{5, 3*mtu + 17}}, room: whole, imm: 4},
		{name: "unequal entries", local: []span{{900, 1}, {10, 100}, {4093, 7}}, room: []span{{8000, 50}, {1, 3}, {4090, 90}}, imm: 5},
		{
			name:  "empty entries",
			local: []span{{0, 0}, {50, 9}, {70, 0}, {70, 0}, {300, 33}, {20, 2}, {400, 5}, {playground, 0}},
			room:  []span{{9, 0}, {600, 11}, {0, 0}, {100, 80}, {5, 0}}, imm: 6,
		},
		{name: "two entries", local: []span{{900, 1}, {10, 100}}, room: []span{{8000, 50}, {1, 90}}, imm: 5},
		{name: "entries across packets", local: []span{{9000, mtu - 1}, {0, mtu + 2}}, room: []span{{0, 5}, {100, 2 * mtu}}, imm: 7},
		{name: "inline byte", inline: true, local: []span{{0, 1}}, room: whole, imm: 8},
		{name: "inline", inline: true, local: []span{{0, 45}}, room: []span{{100, 20}, {0, 30}}, imm: 9},
		{name: "most inline", inline: true, local: []span{{0, inline}}, room: whole, imm: 10},
	}
}

func TestTransfer(t *testing.T) {
	operations := map[uverbs.QPType][]uverbs.Opcode{
		uverbs.RC: {uverbs.OpSend, uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpWriteImm, uverbs.OpRead},
		uverbs.UC: {uverbs.OpSend, uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpWriteImm},
		uverbs.UD: {uverbs.OpSend, uverbs.OpSendImm},
	}
	operations[uverbs.SRD] = operations[uverbs.RC]
	dev := rdmatest.Open(t)
	sges, inline := min(layoutSGEs, dev.Attr().MaxSGEs), min(layoutInline, dev.Attr().MaxInline)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport, SendSGEs: sges, RecvSGEs: sges, MaxInline: inline})
		mtu := int(portOf(t, l.a).MTU)
		for _, op := range operations[transport] {
			for _, c := range layouts(mtu, inline) {
				if !l.takes(t, op, c) {
					continue
				}
				if !t.Run(fmt.Sprintf("%v/%s", op, c.name), func(t *testing.T) { l.transfer(t, op, c) }) {
					l.reconnect(t, uverbs.ConnectOptions{})
				}
			}
		}
	})
}

// transfer runs one request, and checks its completions and every byte of both ends.
func (l *link) transfer(t *testing.T, op uverbs.Opcode, c layout) {
	const sendID, recvID, remoteAt = 1<<63 | 1, math.MaxUint64, 1021
	if op == uverbs.OpSendImm || op == uverbs.OpWriteImm {
		needs(t, l.a.PD.Device(), uverbs.FeatureImmediate)
	}
	wantA, wantB := l.fill()
	data := gather(wantA, c.local)
	wr := uverbs.SendWR{ID: sendID, Op: op, Imm: c.imm, Remote: l.b.MR.Slice(remoteAt, playground).Remote(), To: l.to}
	if c.inline {
		wr.Inline = slices.Clone(data)
	} else if list := slicesOf(l.a.MR, c.local); len(list) > 0 {
		wr.Local, wr.SGL = list[0], list[1:]
	}

	var received []outcome
	switch op {
	case uverbs.OpSend:
		received = []outcome{done(recvID, uverbs.OpRecv, l.header+len(data))}
		scatter(wantB, c.room, data)
	case uverbs.OpSendImm:
		received = []outcome{done(recvID, uverbs.OpRecv, l.header+len(data)).withImm(c.imm)}
		scatter(wantB, c.room, data)
	case uverbs.OpWriteImm:
		received = []outcome{done(recvID, uverbs.OpRecvWrite, len(data)).withImm(c.imm)}
		fallthrough
	case uverbs.OpWrite:
		copy(wantB[remoteAt:], data)
	default:
		scatter(wantA, c.local, wantB[remoteAt:])
	}
	if received != nil {
		l.b.Recv(t, uverbs.RecvWR{ID: recvID, Local: l.b.MR.Slice(playground, playground+l.header), SGL: slicesOf(l.b.MR, c.room)})
	}

	l.a.Send(t, wr)
	clear(wr.Inline)
	clear(wr.SGL)
	expect(t, l.a, done(sendID, op, len(data)))
	if received != nil {
		expect(t, l.b, received...)
	} else {
		l.ping(t)
	}
	sameBytes(t, "the requester's memory", l.a.MR.Bytes()[:playground], wantA)
	sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], wantB)
}

func TestLargeTransfer(t *testing.T) {
	const size = 1<<20 + 3
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	ours := rdmatest.Must(l.a.PD.Alloc(2*size, uverbs.LocalWrite))(t)
	theirs := rdmatest.Must(l.b.PD.Alloc(size, uverbs.RemoteWrite|uverbs.RemoteRead))(t)
	out, back := ours.Slice(0, size), ours.Slice(size, 2*size)
	rdmatest.Fill(out.Bytes(), 1)
	l.a.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, Local: out, Remote: theirs.Remote()})
	if isSRD(l.a.QP) {
		rdmatest.Check(t, l.a.QP.Drain(rdmatest.Context(t)))
	}
	l.a.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpRead, Local: back, Remote: theirs.Remote()})
	expect(t, l.a, done(1, uverbs.OpWrite, size), done(2, uverbs.OpRead, size))
	sameBytes(t, "written", theirs.Bytes(), out.Bytes())
	sameBytes(t, "read", back.Bytes(), out.Bytes())
}

func TestAtomics(t *testing.T) {
	const before, at, resultAt = 0x0102030405060708, 4096, 72
	dev := rdmatest.Open(t)
	l := newLink(t, dev, uverbs.QPConfig{})
	for _, c := range []struct {
		name  string
		needs uverbs.Features
		wr    uverbs.SendWR
		after uint64
	}{
		{"add", uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpFetchAdd, Value: 1, Compare: 77}, before + 1},
		{"add with carry", uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpFetchAdd, Value: 0xffffffff}, before + 0xffffffff},
		{"add that wraps", uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpFetchAdd, Value: math.MaxUint64}, before - 1},
		{"swap", uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpCompareSwap, Compare: before, Value: 0xa1a2a3a4a5a6a7a8}, 0xa1a2a3a4a5a6a7a8},
		{"no swap", uverbs.FeatureAtomics, uverbs.SendWR{Op: uverbs.OpCompareSwap, Compare: 0x0807060504030201, Value: 9}, before},
		{"write", uverbs.FeatureAtomicWrite, uverbs.SendWR{Op: uverbs.OpAtomicWrite, Value: 0xb1b2b3b4b5b6b7b8}, 0xb1b2b3b4b5b6b7b8},
	} {
		t.Run(c.name, func(t *testing.T) {
			needs(t, dev, c.needs)
			wantA, wantB := l.fill()
			word := rdmatest.Must(l.b.MR.Word(at))(t)
			word.Store(before)
			binary.NativeEndian.PutUint64(wantB[at:], c.after)
			c.wr.ID, c.wr.Remote = 1, l.b.MR.Slice(at, at+8).Remote()
			if c.wr.Op != uverbs.OpAtomicWrite {
				c.wr.Local = l.a.MR.Slice(resultAt, resultAt+8)
				binary.NativeEndian.PutUint64(wantA[resultAt:], before)
			}
			l.a.Send(t, c.wr)
			expect(t, l.a, done(1, c.wr.Op, 8))
			equal(t, "the word", word.Load(), c.after)
			sameBytes(t, "the requester's memory", l.a.MR.Bytes()[:playground], wantA)
			sameBytes(t, "the responder's memory", l.b.MR.Bytes()[:playground], wantB)
		})
	}

	t.Run("more than the read depth", func(t *testing.T) {
		needs(t, dev, uverbs.FeatureAtomics)
		const count = 50
		l.reconnect(t, uverbs.ConnectOptions{ReadDepth: 2})
		rdmatest.Must(l.b.MR.Word(0))(t).Store(0)
		var wrs []uverbs.SendWR
		var want []outcome
		for i := range count {
			wrs = append(wrs, uverbs.SendWR{ID: uint64(i), Op: uverbs.OpFetchAdd, Value: 3, Local: l.a.MR.Slice(8*i, 8*i+8), Remote: l.b.MR.Remote()})
			want = append(want, done(uint64(i), uverbs.OpFetchAdd, 8))
		}
		l.a.Send(t, wrs...)
		expect(t, l.a, want...)
		for i, wr := range wrs {
			equal(t, "the old value", binary.NativeEndian.Uint64(wr.Local.Bytes()), uint64(3*i))
		}
	})
}

func TestFlush(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureFlush), uverbs.QPConfig{})
	for _, flags := range []uverbs.SendFlags{0, uverbs.FlushRegion} {
		data, want := l.fill()
		copy(want[100:], data[:5000])
		remote := l.b.MR.Slice(100, 5100).Remote()
		l.a.Send(t,
			uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: l.a.MR.Slice(0, 5000), Remote: remote},
			uverbs.SendWR{ID: 1, Op: uverbs.OpFlush, Flags: flags, Remote: remote})
		expect(t, l.a, done(1, uverbs.OpFlush, 5000))
		sameBytes(t, "flushed memory", l.b.MR.Bytes()[:playground], want)
	}

	// Ordinary memory cannot be persistent, so only the peer's refusal can be shown.
	needs(t, l.a.PD.Device(), uverbs.FeatureFlushPersistent)
	remote := l.b.MR.Remote()
	remote.Access = 0
	l.a.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpFlush, Flags: uverbs.FlushPersistent, Remote: remote})
	expect(t, l.a, failed(2, uverbs.OpFlush, uverbs.StatusRemoteAccess))
}

// A batch completes in order, and only its signalled requests say so.
func TestBatch(t *testing.T) {
	const count, stride = 24, 256
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport})
		data, _ := l.fill()
		op := withImm(l.a, uverbs.OpSendImm)
		var (
			sends         []uverbs.SendWR
			recvs         []uverbs.RecvWR
			sent, arrived []outcome
		)
		for i := range count {
			id, from := uint64(i), l.a.MR.Slice(i*stride, i*stride+i+1)
			wr := uverbs.SendWR{ID: id, Op: op, Imm: uint32(i), Local: from, To: l.to}
			if i%2 == 0 {
				wr.Local, wr.Inline = uverbs.Slice{}, from.Bytes()
			}
			if i%3 == 2 {
				sent = append(sent, done(id, op, i+1))
			} else {
				wr.Flags = uverbs.Unsignaled
			}
			sends, recvs = append(sends, wr), append(recvs, uverbs.RecvWR{ID: id, Local: l.b.MR.Slice(i*stride, (i+1)*stride)})
			arrived = append(arrived, done(id, uverbs.OpRecv, l.header+i+1))
			if op == uverbs.OpSendImm {
				arrived[i] = arrived[i].withImm(uint32(i))
			}
		}
		equal(t, "an empty batch", rdmatest.Must(l.a.QP.PostSend())(t), 0)
		equal(t, "receives posted", rdmatest.Must(l.b.QP.PostRecv(recvs...))(t), count)
		equal(t, "sends posted", rdmatest.Must(l.a.QP.PostSend(sends...))(t), count)
		expect(t, l.a, sent...)
		for i, at := range l.expectArrivals(t, arrived) {
			sameBytes(t, "a message", recvs[at].Local.Bytes()[l.header:][:i+1], data[i*stride:][:i+1])
		}
		expectNothing(t, l.a.CQ)
	})
}

// expectArrivals is expect for messages of different lengths, and returns the index of
// the receive that each took. Only on SRD may that be another than its own.
func (l *link) expectArrivals(t *testing.T, want []outcome) (took []int) {
	t.Helper()
	wcs, messages := rdmatest.Await(t, l.b.CQ, len(want)), slices.Clone(want)
	for i := range want {
		took = append(took, i)
		if got := slices.IndexFunc(wcs, func(wc uverbs.Completion) bool { return wc.Len == want[i].Len }); isSRD(l.b.QP) && got >= 0 {
			messages[i].ID, took[i] = wcs[got].ID, int(wcs[got].ID-want[0].ID)
		}
	}
	match(t, l.b.QP, wcs, messages...)
	return took
}

// A request completes after an earlier read, though it may have been done first.
func TestCompletionOrder(t *testing.T) {
	const size, rounds = 1 << 20, 4
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.RC})
	ours, theirs := rdmatest.Must(l.a.PD.Alloc(size, uverbs.LocalWrite))(t), rdmatest.Must(l.b.PD.Alloc(size, uverbs.RemoteRead))(t)
	read := uverbs.SendWR{ID: 1, Op: uverbs.OpRead, Local: ours.All(), Remote: theirs.Remote()}
	write := uverbs.SendWR{ID: 2, Op: uverbs.OpWrite, Local: l.a.MR.Slice(0, 8), Remote: l.b.MR.Remote()}
	for round := range rounds {
		rdmatest.Fill(theirs.Bytes(), uint8(round))
		want := []outcome{done(1, uverbs.OpRead, size), done(2, uverbs.OpWrite, 8)}
		if read.Flags = 0; round%2 == 1 {
			read.Flags, want = uverbs.Unsignaled, want[1:]
		}
		l.a.Send(t, read, write)
		expect(t, l.a, want...)
		sameBytes(t, "what was read", ours.Bytes(), theirs.Bytes())
	}
}

// Without the fence, the write could take its bytes before the read has put them there.
func TestFence(t *testing.T) {
	const size = playground / 2
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.RC})
	_, want := l.fill()
	copy(want[size:], want)
	relay := l.a.MR.Slice(0, size)
	l.a.Send(t,
		uverbs.SendWR{ID: 1, Op: uverbs.OpRead, Flags: uverbs.Fence, Local: relay, Remote: l.b.MR.Remote()},
		uverbs.SendWR{ID: 2, Op: uverbs.OpWrite, Flags: uverbs.Fence, Local: relay, Remote: l.b.MR.Slice(size, 2*size).Remote()})
	expect(t, l.a, done(1, uverbs.OpRead, size), done(2, uverbs.OpWrite, size))
	settle(t, l.a, l.b)
	sameBytes(t, "the copy", l.b.MR.Bytes()[:playground], want)
}

// The largest gather list and inline payload that a device states must work.
func TestStatedLimits(t *testing.T) {
	dev := rdmatest.Open(t)
	attr := dev.Attr()
	sges := attr.MaxSGEs
	var from, into []span
	for i := range sges {
		from, into = append(from, span{16 * i, 1 + i%7}), append(into, span{32 * (sges - i), 7})
	}
	t.Run("entries", func(t *testing.T) {
		l := newLink(t, dev, uverbs.QPConfig{SendDepth: 2, RecvDepth: 2, SendSGEs: sges, RecvSGEs: sges})
		for _, op := range []uverbs.Opcode{uverbs.OpSend, uverbs.OpWrite, uverbs.OpRead} {
			c := layout{local: from, room: into}
			if op == uverbs.OpRead {
				c.local = from[:min(sges, attr.MaxReadSGEs)]
			}
			if op == uverbs.OpSend || !isSRD(l.a.QP) {
				l.transfer(t, op, c)
			}
		}
	})
	t.Run("inline", func(t *testing.T) {
		l := newLink(t, dev, uverbs.QPConfig{SendDepth: 2, MaxInline: attr.MaxInline})
		for _, op := range []uverbs.Opcode{uverbs.OpSend, uverbs.OpWrite, withImm(l.a, uverbs.OpWriteImm)} {
			if op == uverbs.OpSend || !isSRD(l.a.QP) {
				l.transfer(t, op, layout{inline: true, local: []span{{0, attr.MaxInline}}, room: []span{{0, playground}}})
			}
		}
	})
}
