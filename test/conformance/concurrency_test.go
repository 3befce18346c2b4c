package conformance

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// together runs count goroutines, of which the first to fail stops the others.
func together(t *testing.T, count int, work func(ctx context.Context, i int) error) {
	t.Helper()
	ctx, cancel := context.WithCancelCause(rdmatest.Context(t))
	defer cancel(nil)
	var group sync.WaitGroup
	for i := range count {
		group.Go(func() {
			if err := work(ctx, i); err != nil {
				cancel(fmt.Errorf("goroutine %d: %w", i, err))
			}
		})
	}
	group.Wait()
	rdmatest.Check(t, context.Cause(ctx))
}

// complete posts a request, and waits for one successful completion.
func complete(ctx context.Context, s *rdmatest.Side, wr uverbs.SendWR) (uverbs.Completion, error) {
	var wcs [1]uverbs.Completion
	wr.To = s.Peer
	if _, err := s.QP.PostSend(wr); err != nil {
		return wcs[0], err
	}
	if _, err := s.CQ.Wait(ctx, wcs[:]); err != nil {
		return wcs[0], err
	}
	return wcs[0], wcs[0].Err()
}

// mappings counts the pieces of a device that this process has mapped.
func mappings(t *testing.T, dev *uverbs.Device) int {
	t.Helper()
	rdmatest.NeedsKernel(t, "a simulated device maps nothing")
	return bytes.Count(rdmatest.Must(os.ReadFile("/proc/self/maps"))(t), []byte(dev.Info().Node+"\n"))
}

// An adapter has few doorbell registers. QPs of different goroutines share them,
// whether or not they have locks of their own.
func TestSharedDoorbells(t *testing.T) {
	// A device maps a clock, a page of plain doorbells, and up to 8 for BlueFlame.
	const qps, rounds, stride, mostMappings = 36, 12, 256, 10
	dev := rdmatest.Open(t)
	base := newSide(t, dev, uverbs.QPConfig{})
	inline := min(stride, dev.Attr().MaxInline)
	var sides []loop
	for i := range qps {
		single := i%3 == 0
		cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 2, SingleOwner: single}))(t)
		sides = append(sides, loopback(t, base, uverbs.QPConfig{SendCQ: cq, SendDepth: 2, RecvDepth: 1, MaxInline: inline, SingleOwner: single}))
	}
	t.Run("mappings", func(t *testing.T) {
		if count := mappings(t, dev); dev.Info().Driver.String() == "mlx5" && (count == 0 || count > mostMappings) {
			t.Errorf("%d QPs take %d mappings, not from 1 to %d", qps, count, mostMappings)
		}
	})

	together(t, qps, func(ctx context.Context, i int) error {
		target := base.MR.Slice(i*stride, (i+1)*stride)
		for round := range rounds {
			data := bytes.Repeat([]byte{byte(i), byte(round)}, 1+(7*round+i)%min(100, inline/2))
			wr := uverbs.SendWR{ID: uint64(round), Op: uverbs.OpWrite, Inline: data, Remote: target.Remote()}
			// Only there does a write's completion say that inline bytes have arrived.
			sends := !dev.Supports(uverbs.FeatureConnect)
			if sends {
				wr.Op = uverbs.OpSend
				if err := sides[i].far.QP.Recv(wr.ID, target); err != nil {
					return err
				}
			}
			wc, err := complete(ctx, sides[i].Side, wr)
			if err == nil && sends {
				wc, err = sides[i].CQ.Next(ctx)
			}
			if err != nil {
				return err
			}
			if got := target.Bytes()[:len(data)]; wc.ID != uint64(round) || !bytes.Equal(got, data) {
				return fmt.Errorf("round %d completed as %+v, and wrote %x", round, wc, got)
			}
		}
		return nil
	})
	rdmatest.Check(t, dev.Close())
	t.Run("mappings after Close", func(t *testing.T) { equal(t, "their number", mappings(t, dev), 0) })
}

// Goroutines share a QP and its CQ: each request runs once, and one of them sees it.
func TestSharedQP(t *testing.T) {
	const goroutines, rounds = 4, 50
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{SendDepth: goroutines})
	var seen sync.Map
	together(t, goroutines, func(ctx context.Context, i int) error {
		for id := i * rounds; id < (i+1)*rounds; id++ {
			from := l.a.MR.Slice(2*id, 2*id+2)
			binary.BigEndian.PutUint16(from.Bytes(), uint16(id+1))
			wc, err := complete(ctx, l.a, uverbs.SendWR{ID: uint64(id), Op: uverbs.OpWrite, Local: from, Remote: l.b.MR.Slice(2*id, 2*id+2).Remote()})
			if err != nil {
				return err
			}
			if _, twice := seen.LoadOrStore(wc.ID, nil); twice || wc.ID >= goroutines*rounds {
				return fmt.Errorf("unexpected completion %+v", wc)
			}
		}
		return nil
	})
	settle(t, l.a, l.b)
	for id := range goroutines * rounds {
		equal(t, "a written value", binary.BigEndian.Uint16(l.b.MR.Bytes()[2*id:]), uint16(id+1))
	}
}

func TestSingleOwner(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport, SingleOwner: true, SendDepth: 2, RecvDepth: 2})
		for range 3 {
			l.transfer(t, withImm(l.a, uverbs.OpSendImm), layout{local: []span{{1, 9}, {99, 70}}, room: []span{{0, 100}}, imm: 5})
		}
		l.b.Recv(t, uverbs.RecvWR{ID: 1, Local: l.b.MR.Slice(0, 64)}, uverbs.RecvWR{ID: 2, Local: l.b.MR.Slice(0, 64)})
		woken := sleepOn(t, l.b.CQ.Wait)
		l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, To: l.to})
		rdmatest.Check(t, l.a.QP.Drain(rdmatest.Context(t)))
		match(t, l.b.QP, woken(), done(1, uverbs.OpRecv, l.header))

		if dev.Supports(uverbs.FeatureResize) {
			rdmatest.Check(t, l.b.CQ.Resize(8))
		}
		rdmatest.Check(t, l.b.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
		expect(t, l.b, flushed(2, uverbs.OpRecv))
		l.reconnect(t, uverbs.ConnectOptions{})
		l.ping(t)
	})
}
