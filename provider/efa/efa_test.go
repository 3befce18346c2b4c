package efa_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.EFA) }

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

func errorOf[T any](_ T, err error) error { return err }

// pair is two QPs in PDs of their own. Only a's has a handle for the other.
type pair struct {
	a, b *rdmatest.Side
	to   uverbs.Destination
	// header is the room before a received payload.
	header int
}

func newPair(t *testing.T, config uverbs.QPConfig) *pair {
	t.Helper()
	dev := rdmatest.Open(t, uverbs.FeatureSRD|uverbs.FeatureSRDRead|uverbs.FeatureSRDWrite)
	p := &pair{a: rdmatest.NewSide(t, dev, config), b: rdmatest.NewSide(t, dev, config)}
	rdmatest.Connect(t, p.a.QP, p.b.QP, uverbs.ConnectOptions{})
	if p.to = p.a.To(t, p.b); config.Type == uverbs.UD {
		p.header = uverbs.GRHLen
	}
	return p
}

func onBoth(t *testing.T, config uverbs.QPConfig, test func(*testing.T, *pair)) {
	for _, config.Type = range []uverbs.QPType{uverbs.UD, uverbs.SRD} {
		t.Run(config.Type.String(), func(t *testing.T) { test(t, newPair(t, config)) })
	}
}

func (p *pair) ping(t *testing.T) uverbs.Completion {
	t.Helper()
	p.b.Recv(t, uverbs.RecvWR{Local: p.b.MR.All()})
	p.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("ping"), To: p.to})
	p.a.Succeed(t)
	return p.b.Succeed(t)
}

func TestMessages(t *testing.T) {
	onBoth(t, uverbs.QPConfig{}, func(t *testing.T, p *pair) {
		from := p.a.MR.Slice(3, 4003)
		for i, wr := range []uverbs.SendWR{
			{Op: uverbs.OpSend, Local: from}, {Op: uverbs.OpSend}, {Op: uverbs.OpSend, Inline: from.Bytes()[:32]},
			{Op: uverbs.OpSendImm, Imm: 0x01020304, Inline: from.Bytes()[:1]},
			{Op: uverbs.OpSendImm, Imm: 7, SGL: []uverbs.Slice{from.Slice(0, 5), {}, from.Slice(5, 100)}},
		} {
			rdmatest.Fill(from.Bytes(), uint8(i))
			length := wr.Local.Len() + len(wr.Inline)
			for _, s := range wr.SGL {
				length += s.Len()
			}
			// The second slice is longer than a descriptor can say.
			rest := must(p.b.PD.Alloc(1<<16, uverbs.LocalWrite))(t)
			p.b.Recv(t, uverbs.RecvWR{ID: 9, Local: p.b.MR.Slice(0, 50), SGL: []uverbs.Slice{rest.All()}})
			wr.ID, wr.To = 8, p.to
			p.a.Send(t, wr)
			sent, got := p.a.Succeed(t), p.b.Succeed(t)
			want := uverbs.Completion{
				ID: 9, Op: uverbs.OpRecv, QP: p.b.QP.Number(), Len: p.header + length, Imm: wr.Imm,
				SourceQP: p.a.QP.Number(), SourceGID: must(p.a.QP.Endpoint())(t).GID,
			}
			if wr.Imm != 0 {
				want.Flags = uverbs.HasImm
			}
			if got != want || sent != (uverbs.Completion{ID: 8, Op: wr.Op, QP: p.a.QP.Number(), Len: length}) {
				t.Errorf("request %d: sent %+v, received %+v, want %+v", i, sent, got, want)
			}
			if !bytes.Equal(slices.Concat(p.b.MR.Bytes()[:50], rest.Bytes())[p.header:][:length], from.Bytes()[:length]) {
				t.Errorf("request %d arrived altered", i)
			}
		}
	})
}

func TestReply(t *testing.T) {
	onBoth(t, uverbs.QPConfig{}, func(t *testing.T, p *pair) {
		// The second time, the adapter names the sender by the handle from the first.
		for range 2 {
			back := must(p.b.QP.ReplyTo(p.ping(t), p.b.MR.Bytes()))(t)
			(&pair{a: p.b, b: p.a, to: back}).ping(t)
			rdmatest.Check(t, back.AH.Close())
		}
		rdmatest.Check(t, errors.Join(p.b.QP.Close(), p.b.MR.Close(), p.b.PD.Close()))
	})
}

// These leave the fast path after the provider has consumed their entries.
func TestLonePollsOfUnusualRequests(t *testing.T) {
	onBoth(t, uverbs.QPConfig{}, func(t *testing.T, p *pair) {
		p.b.To(t, p.a)
		closed := must(p.b.PD.Alloc(64, uverbs.LocalWrite))(t)
		p.b.Recv(t, uverbs.RecvWR{ID: 9, Local: closed.All()})
		if err := closed.Close(); !errors.Is(err, uverbs.ErrInUse) {
			t.Fatalf("closing the region gave %v", err)
		}
		p.a.Send(t, uverbs.SendWR{ID: 8, Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: []byte("hello"), To: p.to})
		if got := p.b.Succeed(t); got.ID != 9 || got.Op != uverbs.OpRecv || got.Len != p.header+5 || got.SourceQP != p.a.QP.Number() {
			t.Errorf("received %+v", got)
		}
		for ctx := rdmatest.Context(t); p.a.QP.Stats().Send.Outstanding != 0; rdmatest.Check(t, ctx.Err()) {
			var wcs [1]uverbs.Completion
			if must(p.a.CQ.Poll(wcs[:]))(t) != 0 {
				t.Fatalf("the silent send gave %+v", wcs[0])
			}
		}
	})
}

func TestTransfers(t *testing.T) {
	const size = 1<<17 + 5
	p := newPair(t, uverbs.QPConfig{Type: uverbs.SRD})
	ours := must(p.a.PD.Alloc(size, uverbs.LocalWrite))(t)
	theirs := must(p.b.PD.Alloc(size+9, uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RemoteWrite))(t).Slice(9, size+9)
	wr := uverbs.SendWR{Op: uverbs.OpRead, Local: ours.All(), Remote: theirs.Remote(), To: p.to, Imm: 5}
	p.a.Send(t, wr)
	if err := p.a.CQ.Explain(rdmatest.Await(t, p.a.CQ, 1)[0]); !errors.Is(err, uverbs.StatusRemoteOperation) {
		t.Errorf("a read from a peer that has no handle for us gave %v", err)
	}
	p.b.To(t, p.a)
	p.b.Recv(t, uverbs.RecvWR{Local: p.b.MR.Slice(0, 1)})
	for _, wr.Op = range []uverbs.Opcode{uverbs.OpRead, uverbs.OpWrite, uverbs.OpWriteImm} {
		from := ours.Bytes()
		if wr.Op == uverbs.OpRead {
			from = theirs.Bytes()
		}
		rdmatest.Fill(from, uint8(wr.Op))
		want := slices.Clone(from)
		p.a.Send(t, wr)
		if p.a.Succeed(t); !bytes.Equal(ours.Bytes(), want) || !bytes.Equal(theirs.Bytes(), want) {
			t.Errorf("%v moved the wrong bytes", wr.Op)
		}
	}
	if wc := p.b.Succeed(t); wc.Op != uverbs.OpRecvWrite || wc.Len != size || wc.Imm != 5 {
		t.Errorf("the write's receive is %+v", wc)
	}
}

// Batches of every size go round each ring several times, while other handles for the peer come and go.
func TestEveryRequestEndsOnce(t *testing.T) {
	const depth, rounds = 40, 60
	onBoth(t, uverbs.QPConfig{SendDepth: depth, RecvDepth: depth}, func(t *testing.T, p *pair) {
		random, buffers, path := rand.New(rand.NewPCG(1, 2)), p.b.MR.Split(100), must(p.b.QP.Endpoint())(t).Path()
		for round := range rounds {
			n := 1 + random.IntN(depth)
			var sends []uverbs.SendWR
			for id := range uint64(n) {
				p.b.Recv(t, uverbs.RecvWR{ID: id, Local: buffers[id]})
				sends = append(sends, uverbs.SendWR{ID: id, Op: uverbs.OpSend, Inline: []byte{byte(round), byte(id)}, To: p.to})
			}
			other := must(p.a.PD.NewAH(path))(t)
			p.a.Send(t, sends...)
			rdmatest.Check(t, other.Close())
			var sent, received, carried [depth]int
			arrivals := rdmatest.Await(t, p.b.CQ, n)
			for i, wc := range rdmatest.Await(t, p.a.CQ, n) {
				rdmatest.Check(t, errors.Join(wc.Err(), arrivals[i].Err()))
				sent[wc.ID]++
				received[arrivals[i].ID]++
				if payload := buffers[arrivals[i].ID].Bytes()[p.header:]; payload[0] == byte(round) {
					carried[payload[1]]++
				}
			}
			if slices.Contains(sent[:n], 0) || sent != received || sent != carried {
				t.Fatalf("of %d requests: sent %v, received %v, with payloads %v", n, sent, received, carried)
			}
		}
	})
}

func TestFailures(t *testing.T) {
	p := newPair(t, uverbs.QPConfig{Type: uverbs.SRD})
	p.b.To(t, p.a)
	rdmatest.Check(t, errors.Join(p.a.QP.Reset(), p.a.QP.ActivateWithOptions(uverbs.ConnectOptions{RNRRetries: uverbs.NoRetries})))
	local, stranger, forged := p.a.MR.Slice(0, 8), p.to, p.b.MR.Remote()
	stranger.QKey, forged.Key = stranger.QKey^1, forged.Key^0x7700
	for want, wr := range map[uverbs.Status]uverbs.SendWR{
		uverbs.StatusRNRRetryExceeded:     {Op: uverbs.OpSend, Local: local, To: p.to},
		uverbs.StatusRemoteInvalidRequest: {Op: uverbs.OpSend, Local: local, To: stranger},
		uverbs.StatusRemoteAccess:         {Op: uverbs.OpRead, Local: local, To: p.to, Remote: forged},
	} {
		wr.Flags = uverbs.Unsignaled
		p.a.Send(t, wr)
		if wc := rdmatest.Await(t, p.a.CQ, 1)[0]; wc.Status != want {
			t.Errorf("got %v, want %v", wc.Status, want)
		}
		p.ping(t)
		rdmatest.Check(t, p.a.QP.Err())
	}
}

func TestRefusals(t *testing.T) {
	p := newPair(t, uverbs.QPConfig{Type: uverbs.SRD})
	post := func(wr uverbs.SendWR) error {
		wr.To.AH, wr.Remote = p.to.AH, p.b.MR.Remote()
		return errorOf(p.a.QP.PostSend(wr))
	}
	word := p.a.MR.Slice(0, 8)
	for _, c := range []struct {
		got, want error
		text      string
	}{
		{errorOf(p.a.PD.NewQP(uverbs.QPConfig{SendCQ: p.a.CQ})), errors.ErrUnsupported, "SRD"},
		{p.a.CQ.Resize(2000), errors.ErrUnsupported, "resize"},
		{errorOf(p.a.QP.PostRecv(uverbs.RecvWR{})), uverbs.ErrMessageSize, "one byte"},
		{post(uverbs.SendWR{Op: uverbs.OpSend, Local: p.a.MR.All()}), uverbs.ErrMessageSize, "for a send"},
		{post(uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Fence}), errors.ErrUnsupported, "Fence"},
		{post(uverbs.SendWR{Op: uverbs.OpSend, To: uverbs.Destination{QP: 1 << 16}}), syscall.EINVAL, "To.QP"},
		{post(uverbs.SendWR{Op: uverbs.OpRead}), syscall.EINVAL, "not empty"},
		{post(uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte{1}}), syscall.EINVAL, "Inline"},
		{post(uverbs.SendWR{Op: uverbs.OpWrite, Local: word, SGL: []uverbs.Slice{word}}), syscall.EINVAL, "SGL"},
		{post(uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: word}), syscall.EINVAL, "type of QP"},
	} {
		if !errors.Is(c.got, c.want) || !strings.Contains(c.got.Error(), c.text) {
			t.Errorf("got %v, want %v about %s", c.got, c.want, c.text)
		}
	}
	p.ping(t)
}

func TestFailAndReset(t *testing.T) {
	onBoth(t, uverbs.QPConfig{}, func(t *testing.T, p *pair) {
		p.ping(t)
		mr := must(p.a.PD.Alloc(100, uverbs.LocalWrite))(t)
		p.a.Recv(t, uverbs.RecvWR{Local: mr.All()}, uverbs.RecvWR{Local: mr.All()})
		if err := mr.Close(); !errors.Is(err, uverbs.ErrInUse) {
			t.Errorf("closing a posted region gave %v", err)
		}
		rdmatest.Check(t, p.a.QP.Fail(syscall.ECANCELED))
		p.a.Recv(t, uverbs.RecvWR{Local: p.a.MR.All()})
		p.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, To: p.to})
		for _, wc := range rdmatest.Await(t, p.a.CQ, 4) {
			if err := p.a.CQ.Explain(wc); !errors.Is(err, uverbs.StatusFlushed) || !errors.Is(err, syscall.ECANCELED) {
				t.Errorf("got %v", err)
			}
		}
		rdmatest.Check(t, errors.Join(mr.Close(), p.a.QP.Reset(), p.a.QP.Activate()))
		p.ping(t)
		(&pair{a: p.b, b: p.a, to: p.b.To(t, p.a)}).ping(t)
	})
}

// A completion has only its QP's number, which the adapter gives to the next QP at once.
func TestClosedQPsLeaveNoCompletions(t *testing.T) {
	p := newPair(t, uverbs.QPConfig{Type: uverbs.SRD})
	var churn sync.WaitGroup
	for range 2 {
		churn.Go(func() {
			for range 10 {
				qp, err := p.a.PD.NewQP(uverbs.QPConfig{Type: uverbs.SRD, SendCQ: p.a.CQ, RecvDepth: 1})
				if err == nil {
					err = errors.Join(qp.Recv(1, p.a.MR.All()), qp.Fail(syscall.ECANCELED), qp.Close())
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	churn.Wait()
	p.ping(t)
	rdmatest.Check(t, p.a.MR.Close())
}

func TestNoAllocation(t *testing.T) {
	onBoth(t, uverbs.QPConfig{}, func(t *testing.T, p *pair) {
		ctx := rdmatest.Context(t)
		p.b.To(t, p.a)
		rdmatest.NoAllocation(t, func() {
			var text [8]byte
			rdmatest.Check(t, p.b.QP.Recv(0, p.b.MR.All()))
			rdmatest.Check(t, errorOf(p.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Inline: text[:], To: p.to})))
			rdmatest.Check(t, errorOf(p.a.CQ.Next(ctx)))
			rdmatest.Check(t, errorOf(p.b.CQ.Next(ctx)))
		})
	})
}
