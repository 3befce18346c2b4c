package doctor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/uverbs"
)

// messageSize takes several packets at any MTU.
const messageSize = 16 << 10

const readLog = "dmesg --level=err,warn"

func (p *portExam) loopback(ctx context.Context) verdict {
	ctx, cancel := context.WithTimeoutCause(ctx, p.timeout, fmt.Errorf("no completion within %v", p.timeout))
	defer cancel()
	if err := exchange(ctx, p.dev.Name(), uverbs.QPConfig{Port: p.port.Number, Source: p.source, SendDepth: 1, RecvDepth: 1}); err != nil {
		return problemf("%v; the kernel's log may say why", err).fixedBy(readLog)
	}
	return okf("sent, wrote and read %d KiB", messageSize>>10)
}

// end is one of two QPs on the same port.
type end struct {
	mr       *uverbs.MR
	cq       *uverbs.CQ
	qp       *uverbs.QP
	endpoint uverbs.Endpoint
}

func (e *end) open(dev *uverbs.Device, pd *uverbs.PD, config uverbs.QPConfig) (err error) {
	e.mr, err = pd.Alloc(messageSize, uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RemoteRead)
	if err != nil {
		return err
	}
	e.cq, err = dev.NewCQ(uverbs.CQConfig{Depth: config.SendDepth + config.RecvDepth})
	if err != nil {
		return err
	}
	config.SendCQ = e.cq
	e.qp, err = pd.NewQP(config)
	if err != nil {
		return err
	}
	e.endpoint, err = e.qp.Endpoint()
	return err
}

func (e *end) await(ctx context.Context) error {
	_, err := adapter.Await(ctx, e.cq, make([]uverbs.Completion, 1), true)
	return err
}

// exchange uses a Device of its own, whose Close frees the locked memory for the next port.
func exchange(ctx context.Context, name string, config uverbs.QPConfig) error {
	dev, err := uverbs.Open(name)
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	var a, b end
	for _, e := range []*end{&a, &b} {
		if err := e.open(dev, pd, config); err != nil {
			return err
		}
	}
	if err := cmp.Or(a.qp.Connect(b.endpoint), b.qp.Connect(a.endpoint)); err != nil {
		return err
	}
	if _, err := b.qp.PostRecv(uverbs.RecvWR{Local: b.mr.Slice(0, messageSize)}); err != nil {
		return err
	}
	for _, op := range []uverbs.Opcode{uverbs.OpSend, uverbs.OpWrite, uverbs.OpRead} {
		if err := transfer(ctx, op, &a, &b); err != nil {
			return fmt.Errorf("%v: %w", op, err)
		}
	}
	return nil
}

// transfer has op make two different buffers equal.
func transfer(ctx context.Context, op uverbs.Opcode, a, b *end) error {
	rand.Read(a.mr.Bytes())
	if _, err := a.qp.PostSend(uverbs.SendWR{Op: op, Local: a.mr.Slice(0, messageSize), Remote: b.mr.Remote()}); err != nil {
		return err
	}
	if err := a.await(ctx); err != nil {
		return err
	}
	if op == uverbs.OpSend {
		if err := b.await(ctx); err != nil {
			return err
		}
	}
	if !bytes.Equal(a.mr.Bytes(), b.mr.Bytes()) {
		return errors.New("the data arrived damaged")
	}
	return nil
}
