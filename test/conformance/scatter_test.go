package conformance

import (
	"encoding/binary"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// With ScatterToCQE, a device may put a small payload in the completion, for the CPU
// to copy. A program sees the same bytes either way, so these tests run on any device.

// scatterLengths lie around what fits a narrow entry, and a wide one.
var scatterLengths = []int{0, 1, 7, 8, 9, 29, 30, 31, 32, 33, 34, 35, 61, 62, 63, 64, 65, 66, 67}

// scatterStride is the distance between the places of one payload and the next.
const scatterStride = 256

// A shape cuts room for n bytes from at into slices.
type shape struct {
	name string
	cut  func(at, n int) []span
}

var (
	oneSlice      = shape{"one slice", func(at, n int) []span { return []span{{at + 1, n}} }}
	severalSlices = shape{"several slices", func(at, n int) []span {
		return []span{{at + 200, n / 3}, {at, 0}, {at + 3, n / 3}, {at + 100, n - n/3*2}}
	}}
	shapes = []shape{oneSlice, severalSlices}
)

func scatterConfig(t *testing.T, dev *uverbs.Device, transport uverbs.QPType, cq uverbs.CQConfig) uverbs.QPConfig {
	t.Helper()
	sges := dev.Attr().MaxSGEs
	return uverbs.QPConfig{
		Type: transport, SendCQ: rdmatest.Must(dev.NewCQ(cq))(t), SingleOwner: cq.SingleOwner,
		SendDepth: 32, RecvDepth: 32, SendSGEs: min(3, sges), RecvSGEs: min(4, sges), ScatterToCQE: true,
	}
}

// scatterLink joins two QPs that scatter, each with a CQ of its own.
func scatterLink(t *testing.T, dev *uverbs.Device, transport uverbs.QPType, cq uverbs.CQConfig) *link {
	t.Helper()
	side := func() *rdmatest.Side { return newSide(t, dev, scatterConfig(t, dev, transport, cq)) }
	return join(t, side(), side(), uverbs.ConnectOptions{})
}

// An arrival is a payload of each length on its way into a region of b.
type arrival struct {
	*link
	mr       *uverbs.MR
	want     []byte
	outcomes []outcome
}

func (l *link) newArrival(mr *uverbs.MR) *arrival {
	l.fill()
	rdmatest.Fill(mr.Bytes()[:playground], l.seed+1)
	return &arrival{link: l, mr: mr, want: slices.Clone(mr.Bytes()[:playground])}
}

// room returns the i-th payload, and its slices in the two fields of a request.
func (v *arrival) room(i int, spans []span) (payload, local uverbs.Slice, sgl []uverbs.Slice) {
	payload = v.a.MR.Slice(i*scatterStride, i*scatterStride+scatterLengths[i])
	scatter(v.want, spans, append(make([]byte, v.header), payload.Bytes()...))
	if sgl = slicesOf(v.mr, spans); len(sgl) == 1 {
		return payload, sgl[0], nil
	}
	return payload, local, sgl
}

// receiving has a send the payloads, and leaves b's completions unpolled. Every other
// receive has room to spare, and every third message an immediate value.
func (l *link) receiving(t *testing.T, mr *uverbs.MR, s shape) *arrival {
	t.Helper()
	v, post := l.newArrival(mr), l.b.QP.PostRecv
	if srq := l.b.QP.Config().SRQ; srq != nil {
		post = srq.PostRecv
	}
	var sends []uverbs.SendWR
	for i, n := range scatterLengths {
		payload, local, sgl := v.room(i, s.cut(i*scatterStride, l.header+n+i%2*20))
		rdmatest.Must(post(uverbs.RecvWR{ID: uint64(i), Local: local, SGL: sgl}))(t)
		wr, want := uverbs.SendWR{Op: uverbs.OpSend, Local: payload, To: l.to}, done(uint64(i), uverbs.OpRecv, l.header+n)
		if i%3 == 0 && l.a.PD.Device().Supports(uverbs.FeatureImmediate) {
			wr.Op, wr.Imm, want = uverbs.OpSendImm, 0x01020304, want.withImm(0x01020304)
		}
		sends, v.outcomes = append(sends, wr), append(v.outcomes, want)
	}
	l.a.Send(t, sends...)
	rdmatest.Await(t, l.a.CQ, len(sends))
	return v
}

// reading has b read the payloads, and leaves its completions unpolled. The last is
// signalled, and so is one in every so many before it.
func (l *link) reading(t *testing.T, mr *uverbs.MR, s shape, every int) *arrival {
	t.Helper()
	v := l.newArrival(mr)
	for i, n := range scatterLengths {
		payload, local, sgl := v.room(i, s.cut(i*scatterStride, n))
		wr := uverbs.SendWR{ID: uint64(i), Op: uverbs.OpRead, Local: local, SGL: sgl, Remote: payload.Remote()}
		if (len(scatterLengths)-1-i)%every == 0 {
			v.outcomes = append(v.outcomes, done(wr.ID, wr.Op, n))
		} else {
			wr.Flags = uverbs.Unsignaled
		}
		if wr.Flags == 0 && sgl == nil {
			rdmatest.Check(t, l.b.QP.Read(wr.ID, wr.Local, wr.Remote))
		} else {
			l.b.Send(t, wr)
		}
	}
	// When this arrives the reads are over, and b has not had to poll.
	l.a.Recv(t, uverbs.RecvWR{})
	l.b.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled | uverbs.Fence})
	l.a.Succeed(t)
	return v
}

// check polls the completions, the first half one by one, and compares all the memory.
func (v *arrival) check(t *testing.T) {
	t.Helper()
	half := len(v.outcomes) / 2
	for _, want := range v.outcomes[:half] {
		expect(t, v.b, want)
	}
	expect(t, v.b, v.outcomes[half:]...)
	sameBytes(t, "the region", v.mr.Bytes()[:playground], v.want)
}

func (l *link) readsInto(s shape) bool { return len(s.cut(0, 0)) <= l.b.PD.Device().Attr().MaxReadSGEs }

// eachArrival starts receives and then reads, in each shape.
func (l *link) eachArrival(t *testing.T, test func(t *testing.T, start func(*uverbs.MR) *arrival)) {
	t.Helper()
	for _, s := range shapes {
		t.Run("receive into "+s.name, func(t *testing.T) {
			test(t, func(mr *uverbs.MR) *arrival { return l.receiving(t, mr, s) })
		})
		if l.b.QP.Config().Type == uverbs.RC && l.readsInto(s) {
			t.Run("read into "+s.name, func(t *testing.T) {
				test(t, func(mr *uverbs.MR) *arrival { return l.reading(t, mr, s, 1) })
			})
		}
	}
}

// The other tests would also pass if the option did nothing.
func TestScatterTakesEffect(t *testing.T) {
	needsKnownDevice(t)
	dev := rdmatest.Open(t, uverbs.FeatureWideEntries) // as only a ConnectX has
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		l, size := scatterLink(t, dev, uverbs.RC, uverbs.CQConfig{WideEntries: wide}), 32
		if wide {
			size = 64
		}
		sent, before := l.fill()
		room := l.b.MR.Slice(0, size)
		rdmatest.Check(t, l.b.QP.Recv(1, room))
		rdmatest.Check(t, l.a.QP.Send(2, l.a.MR.Slice(0, size)))
		l.a.Succeed(t)
		sameBytes(t, "the room before the poll", room.Bytes(), before[:size])
		l.b.Succeed(t)
		sameBytes(t, "the room after the poll", room.Bytes(), sent[:size])
	})
}

func TestScatterLengths(t *testing.T) {
	dev := rdmatest.Open(t)
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		each(t, connected, func(t *testing.T, transport uverbs.QPType) {
			l := scatterLink(t, dev, transport, uverbs.CQConfig{WideEntries: wide, SingleOwner: transport == uverbs.UC})
			l.eachArrival(t, func(t *testing.T, start func(*uverbs.MR) *arrival) { start(l.b.MR).check(t) })
		})
	})
}

func TestScatterDatagrams(t *testing.T) {
	dev := rdmatest.Open(t)
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		l := scatterLink(t, dev, uverbs.UD, uverbs.CQConfig{WideEntries: wide})
		// With its header, a payload of 24 bytes would just fit a wide entry.
		for _, size := range []int{0, 1, 24, 25, 32, 33, 64, 65} {
			for _, s := range shapes {
				if c := (layout{local: []span{{0, size}}, room: s.cut(0, size)}); l.takes(t, uverbs.OpSend, c) {
					l.transfer(t, uverbs.OpSend, c)
				}
			}
		}
	})
}

// A payload in a completion takes the place of fields that other completions have.
func TestScatterLeavesOtherFields(t *testing.T) {
	dev := rdmatest.Open(t)
	l := scatterLink(t, dev, uverbs.RC, uverbs.CQConfig{})
	var wcs [2]uverbs.Completion
	for i := range wcs {
		rdmatest.Check(t, l.b.QP.Recv(1, l.b.MR.All()))
		rdmatest.Check(t, l.a.QP.SendInline(2, slices.Repeat([]byte{byte(-i)}, 32)))
		l.a.Succeed(t)
		wcs[i] = l.b.Succeed(t)
	}
	equal(t, "the completion of a message of ones, beside one of zeros", wcs[1], wcs[0])
}

// In these regions, the address in a request is not where the CPU finds the bytes.
func TestScatterRegions(t *testing.T) {
	const offset, highIOVA = 4001, 0xfedcba98 << 32
	l := scatterLink(t, rdmatest.Open(t, uverbs.FeatureIOVA), uverbs.RC, uverbs.CQConfig{})
	pd, inPage := l.b.PD, (l.b.MR.Remote().Addr+playground+offset)%uint64(os.Getpagesize())
	for name, mr := range map[string]*uverbs.MR{
		"zero-based":   rdmatest.Must(pd.AllocWithOptions(playground, uverbs.LocalWrite, uverbs.AllocOptions{ZeroBased: true}))(t),
		"off the heap": rdmatest.Must(pd.AllocWithOptions(playground, uverbs.LocalWrite, uverbs.AllocOptions{ZeroBased: true, Memory: uverbs.OffHeap}))(t),
		"high IOVA":    rdmatest.Must(pd.RegisterAt(l.b.MR.Bytes()[playground+offset:], highIOVA+inPage, uverbs.LocalWrite))(t),
	} {
		t.Run(name, func(t *testing.T) {
			l.eachArrival(t, func(t *testing.T, start func(*uverbs.MR) *arrival) { start(mr).check(t) })
		})
	}
}

func TestScatterAcrossRegions(t *testing.T) {
	l := scatterLink(t, rdmatest.Open(t, uverbs.FeatureIOVA), uverbs.RC, uverbs.CQConfig{})
	other := rdmatest.Must(l.b.PD.AllocWithOptions(20, uverbs.LocalWrite, uverbs.AllocOptions{ZeroBased: true}))(t)
	sgl, payload := []uverbs.Slice{other.All(), l.b.MR.Slice(0, 12)}, l.a.MR.Slice(0, 32)
	for name, post := range map[string]func(){
		"receive": func() {
			l.b.Recv(t, uverbs.RecvWR{SGL: sgl})
			rdmatest.Check(t, l.a.QP.Send(0, payload))
			l.a.Succeed(t)
		},
		"read": func() { l.b.Send(t, uverbs.SendWR{Op: uverbs.OpRead, SGL: sgl, Remote: payload.Remote()}) },
	} {
		l.fill()
		post()
		l.b.Succeed(t)
		sameBytes(t, name, slices.Concat(sgl[0].Bytes(), sgl[1].Bytes()), payload.Bytes())
	}
}

func TestScatterSRQ(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureSRQ, uverbs.FeatureIOVA)
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		base := newSide(t, dev, uverbs.QPConfig{})
		srq := rdmatest.Must(base.PD.NewSRQ(uverbs.SRQConfig{Depth: 2 * len(scatterLengths), SGEs: 3, ScatterToCQE: true}))(t)
		other := rdmatest.Must(base.PD.AllocWithOptions(playground, uverbs.LocalWrite, uverbs.AllocOptions{ZeroBased: true}))(t)
		plain := rdmatest.Must(base.PD.NewSRQ(uverbs.SRQConfig{}))(t)
		expectError(t, errorOf(base.PD.NewQP(uverbs.QPConfig{RecvCQ: base.CQ, SRQ: plain, ScatterToCQE: true})), syscall.EINVAL, "SRQ", "ScatterToCQE")
		var links [2]*link
		for i := range links {
			cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{WideEntries: wide}))(t)
			qp := rdmatest.Must(base.PD.NewQP(uverbs.QPConfig{RecvCQ: cq, SRQ: srq, ScatterToCQE: true}))(t)
			b := &rdmatest.Side{PD: base.PD, CQ: cq, QP: qp, MR: rdmatest.Must(base.PD.Alloc(playground, uverbs.LocalWrite))(t)}
			links[i] = join(t, newSide(t, dev, uverbs.QPConfig{}), b, uverbs.ConnectOptions{})
		}
		// Polling the later receives first leaves the queue's slots out of order for the next round.
		for _, s := range slices.Repeat(shapes, 2) {
			first, second := links[0].receiving(t, links[0].b.MR, s), links[1].receiving(t, other, s)
			second.check(t)
			first.check(t)
		}
	})
}

func TestScatterUnsignaledReads(t *testing.T) {
	l := scatterLink(t, rdmatest.Open(t), uverbs.RC, uverbs.CQConfig{})
	for _, every := range []int{2, 3, len(scatterLengths)} {
		for _, s := range shapes {
			if l.readsInto(s) {
				l.reading(t, l.b.MR, s, every).check(t)
			}
		}
	}
	t.Run("long ones take no entry", func(t *testing.T) {
		notOnIWARP(t, l.b) // Every request takes one there.
		l := scatterLink(t, rdmatest.Open(t), uverbs.RC, uverbs.CQConfig{Depth: 7})
		room, remote := l.b.MR.Slice(0, 33), l.a.MR.Remote()
		for _, wr := range []uverbs.SendWR{{Local: room}, {SGL: []uverbs.Slice{room.Slice(0, 8), room.Slice(8, 33)}}} {
			wr.Op, wr.Flags, wr.Remote = uverbs.OpRead, uverbs.Unsignaled, remote
			wrs := slices.Repeat([]uverbs.SendWR{wr}, 24)
			wrs[len(wrs)-1].Flags = 0
			l.b.Send(t, wrs...)
			expect(t, l.b, done(0, uverbs.OpRead, 33))
		}
	})
	t.Run("drained", func(t *testing.T) {
		const size, reads = 32, 100
		want, _ := l.fill()
		for at := 0; at < reads*size; at += size {
			rdmatest.Check(t, l.b.QP.WaitRoom(rdmatest.Context(t)))
			l.b.Send(t, uverbs.SendWR{
				Op: uverbs.OpRead, Flags: uverbs.Unsignaled, Local: l.b.MR.Slice(at, at+size), Remote: l.a.MR.Slice(at, at+size).Remote(),
			})
		}
		rdmatest.Check(t, l.b.QP.Drain(rdmatest.Context(t)))
		sameBytes(t, "the region", l.b.MR.Bytes()[:reads*size], want[:reads*size])
		expectNothing(t, l.b.CQ)
	})
}

func TestScatterAtomics(t *testing.T) {
	const first, addend, swapped = 0x0102030405060708, 0x10, 0x1112131415161718
	dev := rdmatest.Open(t, uverbs.FeatureAtomics)
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		l := scatterLink(t, dev, uverbs.RC, uverbs.CQConfig{WideEntries: wide})
		results := rdmatest.Must(l.b.PD.AllocWithOptions(32, uverbs.LocalWrite, uverbs.AllocOptions{ZeroBased: true}))(t)
		for _, flags := range []uverbs.SendFlags{0, uverbs.Unsignaled} {
			clear(results.Bytes())
			word := l.a.MR.Slice(0, 8)
			binary.NativeEndian.PutUint64(word.Bytes(), first)
			l.b.Send(t,
				uverbs.SendWR{Op: uverbs.OpFetchAdd, Flags: flags, Value: addend, Local: results.Slice(0, 8), Remote: word.Remote()},
				uverbs.SendWR{Op: uverbs.OpCompareSwap, Flags: flags, Compare: first + addend, Value: swapped, Local: results.Slice(8, 16), Remote: word.Remote()},
				uverbs.SendWR{Op: uverbs.OpCompareSwap, Local: results.Slice(16, 24), Remote: word.Remote()})
			if flags == 0 {
				expect(t, l.b, done(0, uverbs.OpFetchAdd, 8), done(0, uverbs.OpCompareSwap, 8))
			}
			expect(t, l.b, done(0, uverbs.OpCompareSwap, 8))
			want := rdmatest.Must(binary.Append(nil, binary.NativeEndian, []uint64{first, first + addend, swapped, 0}))(t)
			sameBytes(t, "the results", results.Bytes(), want)
		}
	})
}

// The library moves completions that wait, and their payloads must not be left behind.
func TestScatterWaiting(t *testing.T) {
	dev := rdmatest.Open(t)
	eachWidth(t, dev, func(t *testing.T, wide bool) {
		l, depth := scatterLink(t, dev, uverbs.RC, uverbs.CQConfig{Depth: 32, WideEntries: wide}), 32
		for name, meanwhile := range map[string]func(*testing.T){
			"resize": func(t *testing.T) {
				depth = 100 - depth
				rdmatest.Check(t, l.b.CQ.Resize(depth))
			},
			"drain": func(t *testing.T) {
				l.b.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled})
				rdmatest.Check(t, l.b.QP.Drain(rdmatest.Context(t)))
			},
			"another QP closes": func(t *testing.T) {
				other := loopback(t, l.b, uverbs.QPConfig{})
				other.Send(t, uverbs.SendWR{Op: uverbs.OpWrite})
				rdmatest.Check(t, other.QP.Close())
			},
		} {
			t.Run(name, func(t *testing.T) {
				if name == "resize" {
					needs(t, dev, uverbs.FeatureResize)
				}
				l.eachArrival(t, func(t *testing.T, start func(*uverbs.MR) *arrival) {
					v := start(l.b.MR)
					meanwhile(t)
					v.check(t)
				})
			})
		}
	})
}

func TestScatterClosedRegion(t *testing.T) {
	l := scatterLink(t, rdmatest.Open(t), uverbs.RC, uverbs.CQConfig{})
	l.eachArrival(t, func(t *testing.T, start func(*uverbs.MR) *arrival) {
		v := start(rdmatest.Must(l.b.PD.Alloc(playground, uverbs.LocalWrite))(t))
		memory := v.mr.Bytes()
		expectError(t, v.mr.Close(), uverbs.ErrInUse)
		expect(t, l.b, v.outcomes...)
		sameBytes(t, "the region", memory, v.want)

		// The last completion unmaps this one, so a late copy would crash.
		v = start(rdmatest.Must(l.b.PD.AllocWithOptions(playground, uverbs.LocalWrite, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(t))
		expectError(t, v.mr.Close(), uverbs.ErrInUse)
		expect(t, l.b, v.outcomes...)
	})
}

// A reset drops completions and gives their memory back, so no payload may land afterwards.
func TestScatterDropped(t *testing.T) {
	l := scatterLink(t, rdmatest.Open(t), uverbs.RC, uverbs.CQConfig{})
	l.eachArrival(t, func(t *testing.T, start func(*uverbs.MR) *arrival) {
		l.reconnect(t, uverbs.ConnectOptions{})
		start(l.b.MR)
		l.reconnect(t, uverbs.ConnectOptions{})
		_, want := l.fill()
		l.ping(t)
		sameBytes(t, "the region", l.b.MR.Bytes()[:playground], want)
	})
}

func TestScatterAfterClose(t *testing.T) {
	dev := rdmatest.Open(t)
	for name, start := range map[string]func(*link, *uverbs.MR){
		"receive": func(l *link, mr *uverbs.MR) { l.receiving(t, mr, oneSlice) },
		"read":    func(l *link, mr *uverbs.MR) { l.reading(t, mr, oneSlice, 2) },
	} {
		l := scatterLink(t, dev, uverbs.RC, uverbs.CQConfig{})
		start(l, l.b.MR)
		rdmatest.Check(t, l.b.QP.Close())
		_, want := l.fill()
		// This QP may take the closed one's place in the library's tables.
		loopback(t, l.b, uverbs.QPConfig{ScatterToCQE: true}).Recv(t, uverbs.RecvWR{Local: l.b.MR.All()})
		expectNothing(t, l.b.CQ)
		sameBytes(t, "the region after a "+name, l.b.MR.Bytes()[:playground], want)
	}
}

func TestScatterNoAllocation(t *testing.T) {
	l := scatterLink(t, rdmatest.Open(t), uverbs.RC, uverbs.CQConfig{})
	payload, room, sinks := l.a.MR.Slice(0, 32), l.b.MR.Slice(0, 32), min(2, l.b.PD.Device().Attr().MaxReadSGEs)
	rdmatest.NoAllocation(t, func() {
		sgl := []uverbs.Slice{room.Slice(0, 8), room.Slice(8, 32)}
		for _, err := range []error{
			l.b.QP.Recv(0, room), errorOf(l.b.QP.PostRecv(uverbs.RecvWR{SGL: sgl})),
			l.a.QP.Send(0, payload), l.a.QP.Send(0, payload),
			l.b.QP.Read(0, room, payload.Remote()), errorOf(l.b.QP.PostSend(uverbs.SendWR{Op: uverbs.OpRead, SGL: sgl[:sinks], Remote: payload.Remote()})),
		} {
			if err != nil {
				t.Fatal(err)
			}
		}
		spinFor(t, l.a.CQ, 2, uverbs.StatusSuccess)
		spinFor(t, l.b.CQ, 4, uverbs.StatusSuccess)
	})
}
