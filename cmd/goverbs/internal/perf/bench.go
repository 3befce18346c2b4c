package perf

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// bench is one end's queues and memory. One goroutine at a time uses it.
type bench struct {
	plan
	cq  *uverbs.CQ
	qps []*uverbs.QP
	wcs [32]uverbs.Completion
	// All QPs send from out and receive into in, and nothing reads their contents.
	// Messages end where these do, so that each covers the last word.
	out, in *uverbs.MR
	remote  uverbs.Remote

	completed atomic.Int64
}

func newBench(ctx context.Context, c *peer.Channel, a *adapter.Adapter, p plan, client bool) (*bench, error) {
	if p.Test.uses("atomic") && !a.Supports(uverbs.FeatureAtomics) {
		return nil, fmt.Errorf("%s has no atomics: %w", a.Name(), errors.ErrUnsupported)
	}
	source, err := a.AgreeOnSource(ctx, c, client)
	if err != nil {
		return nil, err
	}
	b := &bench{plan: p}
	_, access := p.operation()
	length := (p.Size + wordSize - 1) / wordSize * wordSize
	b.in, err = a.PD.Alloc(length, uverbs.LocalWrite|access)
	if err != nil {
		return nil, err
	}
	// Only a test in which both ends transmit needs a second buffer.
	b.out = b.in
	if p.Test == "send_lat" || p.Test == "write_lat" {
		b.out, err = a.PD.Alloc(length, uverbs.LocalWrite)
		if err != nil {
			return nil, err
		}
	}
	receives := 0
	if p.Test == "send_lat" || p.Test == "send_bw" && !client {
		receives = p.RxDepth
	}
	b.cq, err = a.NewCQ(uverbs.CQConfig{Depth: p.QPs * (p.TxDepth + receives), Spin: -1, SingleOwner: true})
	if err != nil {
		return nil, err
	}
	var links []adapter.Link
	for i := range p.QPs {
		qp, err := a.PD.NewQP(uverbs.QPConfig{
			SendCQ: b.cq, SendDepth: p.TxDepth, RecvDepth: max(receives, 1), SendSGEs: 1, RecvSGEs: 1,
			MaxInline: p.Inline, Port: a.Port.Number, Source: source, SingleOwner: true, ScatterToCQE: true,
		})
		if err != nil {
			return nil, err
		}
		b.qps, links = append(b.qps, qp), append(links, adapter.Link{QP: qp, Offered: b.in.Remote()})
		for range receives {
			if err := b.postRecv(uint64(i)); err != nil {
				return nil, err
			}
		}
	}
	remotes, err := adapter.Connect(ctx, c, links, uverbs.ConnectOptions{
		MTU: p.MTU, ServiceLevel: uint8(p.ServiceLevel), TrafficClass: uint8(p.TrafficClass), ReadDepth: p.ReadDepth,
	})
	if err != nil {
		return nil, err
	}
	b.remote = remotes[0]
	return b, nil
}

func (b *bench) postRecv(qp uint64) error {
	_, err := b.qps[qp].PostRecv(uverbs.RecvWR{ID: qp, Local: b.in.Slice(0, b.in.Len())})
	return err
}

// request returns the test's operation on size bytes.
func (b *bench) request(size int) (wr uverbs.SendWR, err error) {
	end := b.out.Len()
	wr.Op, _ = b.operation()
	wr.Local = b.out.Slice(end-size, end)
	if b.Test.uses("atomic") {
		wr.Value = 1
	} else if wr.Op != uverbs.OpRead && size <= b.Inline {
		wr.Local, wr.Inline = uverbs.Slice{}, wr.Local.Bytes()
	}
	if wr.Op != uverbs.OpSend {
		wr.Remote, err = b.remote.Slice(uint64(end-size), uint64(end))
	}
	return wr, err
}

func (b *bench) await(ctx context.Context) ([]uverbs.Completion, error) {
	return adapter.Await(ctx, b.cq, b.wcs[:], b.Events)
}

// respond does a server's part. Most tests need none.
func (b *bench) respond(ctx context.Context) error {
	switch b.Test {
	case "send_bw":
		return b.absorb(ctx)
	case "send_lat", "write_lat":
		return b.echo(ctx)
	}
	return nil
}
