package perf

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/uverbs"
)

// bench is one end's queues and memory. One goroutine at a time uses it.
type bench struct {
	plan
	client bool
	cq     *uverbs.CQ
	links  []*adapter.Link
	// owned is the adapter, and then any connections of the connection manager.
	owned []io.Closer
	// receives is how many each QP keeps posted.
	receives int
	wcs      [32]uverbs.Completion
	// All QPs send from out and receive into in, and nothing reads their contents.
	// Messages end where these do, so that each covers the last word.
	out, in *uverbs.MR

	completed atomic.Int64
}

func (b *bench) close() {
	for _, object := range slices.Backward(b.owned) {
		_ = object.Close() // The results are out, and the process is about to end.
	}
}

// allocate makes all but the QPs.
func (b *bench) allocate(a *adapter.Adapter) (err error) {
	if b.Test.uses("atomic") {
		if err := a.Require(uverbs.FeatureAtomics, "atomics"); err != nil {
			return err
		}
	}
	if a.Supports(uverbs.FeatureSRD) {
		// On such an adapter a completion covers no other request, and the default for inline is too much.
		b.CQMod, b.Inline = 1, min(b.Inline, a.Attr().MaxInline)
	}
	_, access := b.operation()
	length := (b.Size + wordSize - 1) / wordSize * wordSize
	if b.requester() == uverbs.UD {
		if b.Size > int(a.Port.MTU) {
			return fmt.Errorf("a datagram of %d bytes exceeds the port's MTU of %d", b.Size, a.Port.MTU)
		}
		length += uverbs.GRHLen
	}
	b.in, err = a.PD.Alloc(length, uverbs.LocalWrite|access)
	if err != nil {
		return err
	}
	// Only a test in which both ends transmit needs a second buffer.
	b.out = b.in
	if b.Test == "send_lat" || b.Test == "write_lat" || b.Bidirectional {
		b.out, err = a.PD.Alloc(length, uverbs.LocalWrite)
		if err != nil {
			return err
		}
	}
	if b.Test == "send_lat" || b.Test == "send_bw" && b.leads(!b.client) {
		b.receives = b.RxDepth
	}
	b.cq, err = a.NewCQ(uverbs.CQConfig{Depth: b.QPs * (b.TxDepth + b.receives), Spin: -1, SingleOwner: true})
	return err
}

// config describes a QP, but for its port and address.
func (b *bench) config() uverbs.QPConfig {
	return uverbs.QPConfig{
		Type: b.requester(), SendCQ: b.cq, SendDepth: b.TxDepth, RecvDepth: max(b.receives, 1),
		SendSGEs: 1, RecvSGEs: 1, MaxInline: b.Inline, SingleOwner: true, ScatterToCQE: true,
	}
}

// add takes a new link, and posts its receives.
func (b *bench) add(link *adapter.Link) error {
	link.Offered = b.in.Remote()
	b.links = append(b.links, link)
	for range b.receives {
		if err := b.postRecv(uint64(len(b.links) - 1)); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) postRecv(link uint64) error {
	return b.links[link].PostRecv(uverbs.RecvWR{ID: link, Local: b.in.All()})
}

// request returns the test's operation on size bytes, for the first link.
func (b *bench) request(size int) (wr uverbs.SendWR, err error) {
	end := b.out.Len()
	wr.Op, _ = b.operation()
	b.links[0].Direct(&wr)
	wr.Local = b.out.Slice(end-size, end)
	if b.Test.uses("atomic") {
		wr.Value = 1
	} else if wr.Op != uverbs.OpRead && size <= b.Inline {
		wr.Local, wr.Inline = uverbs.Slice{}, wr.Local.Bytes()
	}
	if wr.Op != uverbs.OpSend {
		wr.Remote, err = b.links[0].Remote.Slice(uint64(end-size), uint64(end))
	}
	return wr, err
}

func (b *bench) await(ctx context.Context) ([]uverbs.Completion, error) {
	return adapter.Await(ctx, b.cq, b.wcs[:], b.Events)
}

// respond does the part of an end that the peer's requests go to. Most tests need none.
func (b *bench) respond(ctx context.Context) error {
	switch b.Test {
	case "send_bw":
		return b.absorb(ctx)
	case "send_lat", "write_lat":
		return b.echo(ctx)
	}
	return nil
}

// whileResponding runs wait, which must leave the queues alone.
func (b *bench) whileResponding(ctx context.Context, wait func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var responder sync.WaitGroup
	defer responder.Wait()
	defer cancel(nil)
	responder.Go(func() {
		if err := b.respond(ctx); err != nil {
			cancel(err)
		}
	})
	return wait(ctx)
}
