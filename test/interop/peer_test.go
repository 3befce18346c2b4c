package interop

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// No two bytes of these are alike, so a wrong byte order shows.
	immediate = 0x01020304
	qkey      = 0x11223344
	dcKey     = 0x4142434445464748
	oldWord   = 0x0102030405060708
	newWord   = 0x1112131415161718

	sendID, recvID = 0x2122232425262728, 0x3132333435363739
	maxInline      = 200
)

// side is an end, and what its region should hold.
type side struct {
	end
	t *testing.T
	// qp sends, and receiver receives.
	qp, receiver uverbs.QPN
	want         []byte
	seed         uint8
	ethernet     bool
	// config is the QP's, as far as the device can go.
	config uverbs.QPConfig
	// room is where messages arrive.
	room []span
}

// refill gives the region bytes that it has not held before.
func (s *side) refill() {
	s.seed += 2
	rdmatest.Fill(s.want, s.seed)
	s.store(s.want)
}

func (s *side) gather(spans []span) (data []byte) {
	for _, sp := range spans {
		data = append(data, sp.of(s.want)...)
	}
	return data
}

func (s *side) scatter(spans []span, data []byte) {
	for _, sp := range spans {
		data = data[copy(sp.of(s.want), data):]
	}
}

func (s *side) expect(want completion) {
	s.t.Helper()
	if want.QP = s.qp; want.ID == recvID {
		want.QP = s.receiver
	}
	got := s.await(1)[0]
	if s.ethernet {
		got.ServiceLevel = 0 // It has no meaning there, and mlx5 reports the kind of packet.
	}
	if got != want {
		s.t.Fatalf("completion (-want +got):\n%s", cmp.Diff(want, got))
	}
}

// do posts a request, which must succeed.
func (s *side) do(r request) {
	s.t.Helper()
	r.id = sendID
	s.send(r)
	s.succeed(r)
}

func (s *side) succeed(r request) {
	s.t.Helper()
	if c, ok := s.end.(*cEnd); ok && c.efa && r.op == uverbs.OpRead {
		r.op = uverbs.OpSend // as libefa reports it
	}
	s.expect(completion{ID: sendID, Op: opcodes[r.op].completion, Len: r.length()}.defined(uverbs.RC))
}

// check compares the whole region, so it also finds bytes that went astray.
func (s *side) check(what string) {
	s.t.Helper()
	if got := s.load(); !bytes.Equal(got, s.want) {
		i := 0
		for got[i] == s.want[i] {
			i++
		}
		s.t.Fatalf("%s: from byte %d the region holds %.16x, want %.16x", what, i, got[i:], s.want[i:])
	}
}

func (s *side) at(offset int) uverbs.Remote {
	return uverbs.Remote{Addr: s.remote().Addr + uint64(offset), Key: s.remote().Key}
}

// bench is a device with a C peer on it.
type bench struct {
	*peer
	dev    *uverbs.Device
	via    route
	region registration
	// transports are those on which to test transfers.
	transports []uverbs.QPType
}

func newBench(t *testing.T, features ...uverbs.Features) bench {
	t.Helper()
	dev := rdmatest.Open(t, features...)
	var source uverbs.GIDEntry
	if !rdmatest.IsIWARP(dev) {
		source = rdmatest.Must(dev.SourceGID(1, uverbs.GID{}))(t)
	}
	return bench{peer: startPeer(t, dev, source), dev: dev}
}

func plain(transport uverbs.QPType) config {
	return config{
		qp: uverbs.QPConfig{
			Type: transport, SendDepth: 4, RecvDepth: 4, SendSGEs: 3, RecvSGEs: 3, MaxInline: maxInline,
			Windows: transport == uverbs.RC || transport == uverbs.UC, QKey: qkey, Port: 1,
		},
		cq:   uverbs.CQConfig{Depth: 16},
		srq:  receivers[transport] != 0,
		psns: []uverbs.PSN{0xfffff0, 0xfffff0}, // soon wraps
	}
}

// eachWay runs test from this library to libibverbs, and the other way.
func (b bench) eachWay(t *testing.T, c config, test func(t *testing.T, from, to *side)) {
	t.Run(c.qp.Type.String()+"/Go to C", func(t *testing.T) {
		ours, theirs := b.pair(t, c)
		test(t, ours, theirs)
	})
	t.Run(c.qp.Type.String()+"/C to Go", func(t *testing.T) {
		c.cDials = true
		ours, theirs := b.pair(t, c)
		test(t, theirs, ours)
	})
}

// pair returns two ends that are connected to each other.
func (b bench) pair(t *testing.T, c config) (ours, theirs *side) {
	t.Helper()
	ours, theirs = b.sides(t, c)
	if !rdmatest.IsIWARP(b.dev) {
		ours.connect(theirs.endpoint())
		theirs.connect(ours.endpoint())
	}
	return ours, theirs
}

// sides returns two ends, which on iWARP are connected already.
func (b bench) sides(t *testing.T, c config) (ours, theirs *side) {
	t.Helper()
	rdmatest.NeedsType(t, b.dev, c.qp.Type)
	c.qp.Source, c.via, c.region = b.source, b.via, b.region
	attr := b.dev.Attr()
	c.qp.SendSGEs, c.qp.RecvSGEs = min(c.qp.SendSGEs, attr.MaxSGEs), min(c.qp.RecvSGEs, attr.MaxSGEs)
	c.qp.MaxInline, c.qp.Windows = min(c.qp.MaxInline, attr.MaxInline), c.qp.Windows && b.dev.Supports(uverbs.FeatureWindowType2)
	inGo, inC := newGoEnd(t, b.dev, c), b.newEnd(t, c)
	switch {
	case !rdmatest.IsIWARP(b.dev):
	case c.cDials:
		inGo.accept(inC)
	default:
		inGo.dial(inC)
	}
	ours, theirs = &side{end: inGo}, &side{end: inC, seed: 1}
	for _, s := range []*side{ours, theirs} {
		self := s.endpoint()
		s.t, s.qp, s.receiver, s.want = t, self.sender.QP, self.QP, make([]byte, regionSize)
		s.ethernet, s.config, s.room = b.ethernet, c.qp, room[len(room)-c.qp.RecvSGEs:]
		s.refill()
	}
	return ours, theirs
}

// eachReliable is eachWay on the transports that can fetch.
func (b bench) eachReliable(t *testing.T, test func(t *testing.T, from, to *side)) {
	for _, transport := range b.transports {
		if transport != uverbs.UC {
			b.eachWay(t, plain(transport), test)
		}
	}
}

// payloads lie on both sides of the sizes at which an encoding changes: what
// fits a CQE, a packet of 1 or 4 KiB, an inline segment.
var payloads = [][]span{
	nil, {{1, 1}}, {{2, 32}}, {{3, 33}}, {{5, 1024}}, {{6, 1025}}, {{7, 4097}}, {{4000, 20001}},
	{{900, 3}, {100, 5}}, {{9000, 1500}, {11, 2596}}, {{9000, 1500}, {11, 1}, {20000, 7000}},
}

// requests returns, of those that s can post, one of each opcode for each payload, some
// inline ones, and the longest message.
func (b bench) requests(s *side, ops ...uverbs.Opcode) (all []request) {
	port := rdmatest.Must(b.dev.Port(1))(s.t)
	longest := min(int(port.MaxMessage), room[len(room)-1].length)
	if s.config.Type == uverbs.UD {
		longest = int(port.MTU)
	}
	if !b.dev.Supports(uverbs.FeatureImmediate) {
		ops = slices.DeleteFunc(ops, func(op uverbs.Opcode) bool { return op == uverbs.OpSendImm || op == uverbs.OpWriteImm })
	}
	for _, op := range ops {
		for _, spans := range append(slices.Clone(payloads), []span{{8, longest}}) {
			all = append(all, request{op: op, imm: immediate, spans: spans})
		}
		for _, length := range []int{1, 12, 13, s.config.MaxInline} {
			r := request{op: op, imm: immediate, inline: make([]byte, length)}
			rdmatest.Fill(r.inline, uint8(length))
			all = append(all, r)
		}
		if !b.efa && op == uverbs.OpSend { // libefa refuses the flag.
			all = append(all, request{op: op, flags: uverbs.Solicited, spans: []span{{4, 100}}})
		}
	}
	return slices.DeleteFunc(all, func(r request) bool {
		isSend := r.op == uverbs.OpSend || r.op == uverbs.OpSendImm
		switch {
		case len(r.spans) > s.config.SendSGEs, isSend && r.length() > longest:
			return true
		case r.op == uverbs.OpRead && (r.inline != nil || len(r.spans) > b.dev.Attr().MaxReadSGEs):
			return true
		}
		return s.config.Type == uverbs.SRD && !isSend && len(r.spans) != 1
	})
}

func (r request) String() string {
	return fmt.Sprintf("%v of %v and %d inline bytes", r.op, r.spans, len(r.inline))
}

// arrival is the completion of the receive that r uses up.
func arrival(r request) completion {
	c := completion{ID: recvID, Op: "recv", Len: r.length()}
	switch r.op {
	case uverbs.OpWriteImm:
		c.Op, c.Flags, c.Imm = "recv_write", uverbs.HasImm, r.imm
	case uverbs.OpSendImm:
		c.Flags, c.Imm = uverbs.HasImm, r.imm
	case uverbs.OpSendInvalidate:
		c.Flags, c.Invalidated = uverbs.HasInvalidated, r.invalidate
	default:
	}
	return c
}

var room = []span{{60000, 7}, {50000, 2000}, {1000, 30000}}

// deliver sends r into the receiver's room, and waits for it at both ends.
func deliver(from, to *side, r request) {
	from.t.Helper()
	to.recv(request{id: recvID, spans: to.room})
	r.id = sendID
	from.send(r)
	want := arrival(r)
	want.SourceQP = from.qp
	to.expect(want.defined(to.config.Type)) // First, since an SRQ gets past a page fault only when polled.
	from.succeed(r)
	if r.op != uverbs.OpWriteImm {
		to.scatter(to.room, append(from.gather(r.spans), r.inline...))
	}
}

func TestPeer(t *testing.T) {
	b := newBench(t)
	b.transports = []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.XRCSend, uverbs.DCInitiator, uverbs.SRD}
	t.Run("send", b.testSend)
	t.Run("write", b.testWrite)
	t.Run("read", b.testRead)
	t.Run("atomics", b.testAtomics)
	t.Run("RemoteIO", b.testRemoteIO)
	t.Run("atomic write", b.testAtomicWrite)
	t.Run("flush", b.testFlush)
	t.Run("windows", b.testWindows)
	t.Run("lists", b.testLists)
	t.Run("datagrams", b.testDatagrams)
	t.Run("shared domain", b.testSharedDomain)
	t.Run("frames", b.testFrames)
	t.Run("regions", b.testRegions)
}

func (b bench) rxe() bool { return b.dev.Info().Driver.String() == "rxe" }

func (b bench) need(t *testing.T, features uverbs.Features) {
	t.Helper()
	rdmatest.Needs(t, b.dev, features)
}

func (b bench) testSend(t *testing.T) {
	test := func(_ *testing.T, from, to *side) {
		for _, r := range b.requests(from, uverbs.OpSend, uverbs.OpSendImm) {
			deliver(from, to, r)
			to.check(r.String())
		}
		from.check("the sender")
	}
	for _, transport := range b.transports {
		b.eachWay(t, plain(transport), test)
	}
	t.Run("SRQ", func(t *testing.T) {
		b.need(t, uverbs.FeatureSRQ)
		c := plain(uverbs.RC)
		c.srq = true
		b.eachWay(t, c, test)
	})
}

func (b bench) testWrite(t *testing.T) {
	for _, transport := range b.transports {
		b.eachWay(t, plain(transport), func(t *testing.T, from, to *side) {
			if transport == uverbs.SRD {
				b.need(t, uverbs.FeatureSRDWrite)
			}
			if b.oldEFA {
				need.NewRDMACore.Skip(t, "install micromamba")
			}
			for i, r := range b.requests(from, uverbs.OpWrite, uverbs.OpWriteImm) {
				offset := 1 + 1001*i
				r.remote = to.at(offset)
				if r.op == uverbs.OpWrite {
					from.do(r)
					deliver(from, to, request{op: uverbs.OpSend}) // arrives after the write
				} else {
					deliver(from, to, r)
				}
				copy(to.want[offset:], append(from.gather(r.spans), r.inline...))
				to.check(r.String())
			}
			from.check("the writer")
		})
	}
}

func (b bench) testRead(t *testing.T) {
	b.eachReliable(t, func(t *testing.T, from, to *side) {
		if from.config.Type == uverbs.SRD {
			b.need(t, uverbs.FeatureSRDRead)
		}
		for i, r := range b.requests(from, uverbs.OpRead) {
			offset := 1 + 1001*i
			r.remote = to.at(offset)
			from.do(r)
			from.scatter(r.spans, to.want[offset:])
			from.check(r.String())
		}
		to.check("the source")
	})
}

func (b bench) testAtomics(t *testing.T) {
	b.need(t, uverbs.FeatureAtomics)
	b.eachReliable(t, func(_ *testing.T, from, to *side) {
		const target, result = 808, 16
		binary.NativeEndian.PutUint64(to.want[target:], oldWord)
		to.store(to.want)
		for _, step := range []struct {
			name                  string
			op                    uverbs.Opcode
			compare, value, after uint64
		}{
			{"a swap that misses", uverbs.OpCompareSwap, 0x0807060504030201, newWord, oldWord},
			{"a swap", uverbs.OpCompareSwap, oldWord, newWord, newWord},
			{"an addition that carries", uverbs.OpFetchAdd, 0, 0x00000001_f00000f0, 0x11121316_05161808},
			{"an addition that wraps", uverbs.OpFetchAdd, 0, 0xffffffff_ffffffff, 0x11121316_05161807},
		} {
			from.do(request{op: step.op, spans: []span{{result, 8}}, remote: to.at(target), compare: step.compare, value: step.value})
			copy(from.want[result:][:8], to.want[target:])
			binary.NativeEndian.PutUint64(to.want[target:], step.after)
			from.check("the result of " + step.name)
			to.check("the target of " + step.name)
		}
	})
}

func (b bench) testAtomicWrite(t *testing.T) {
	b.need(t, uverbs.FeatureAtomicWrite)
	c := plain(uverbs.RC)
	c.atomicWrite = true
	b.eachWay(t, c, func(_ *testing.T, from, to *side) {
		const target = 808
		from.do(request{op: uverbs.OpAtomicWrite, remote: to.at(target), value: newWord})
		binary.NativeEndian.PutUint64(to.want[target:], newWord)
		to.check("the target")
	})
}

// testFlush goes one way, since libibverbs 44 cannot post a flush.
func (b bench) testFlush(t *testing.T) {
	b.need(t, uverbs.FeatureFlush)
	for name, want := range map[string]completion{
		"granted": {ID: sendID, Op: "flush"},
		"refused": {ID: sendID, Status: uverbs.StatusRemoteInvalidRequest},
	} {
		t.Run(name, func(t *testing.T) {
			c := plain(uverbs.RC)
			c.flush = want.Status == uverbs.StatusSuccess
			from, to := b.pair(t, c)
			target := to.at(100)
			target.Len = 5000
			from.send(
				request{op: uverbs.OpWrite, flags: uverbs.Unsignaled, spans: []span{{0, 5000}}, remote: target},
				request{id: sendID, op: uverbs.OpFlush, remote: target})
			from.expect(want)
			copy(to.want[100:], from.want[:5000])
			to.check("the flushed write")
		})
	}
}
