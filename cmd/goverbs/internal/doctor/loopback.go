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

// datagramSize fits a send on SRD, where not every adapter can write or read.
const datagramSize = 4 << 10

const readLog = "dmesg --level=err,warn"

const allAccess = uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead

var connectedOps = []uverbs.Opcode{uverbs.OpSend, uverbs.OpWrite, uverbs.OpRead}

func (p *portExam) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, p.timeout, fmt.Errorf("no completion within %v", p.timeout))
}

func (p *portExam) loopback(ctx context.Context) verdict {
	ctx, cancel := p.limit(ctx)
	defer cancel()
	config := uverbs.QPConfig{Port: p.port.Number, Source: p.source, SendDepth: 1, RecvDepth: 1}
	if p.dev.Supports(uverbs.FeatureSRD) {
		config.Type = uverbs.SRD
	}
	switch err := exchange(ctx, p.dev.Name(), config); {
	case config.Type == uverbs.SRD && errors.Is(err, uverbs.StatusResponseTimeout):
		return problemf("%v; the interface's security group must allow all traffic from and to itself", err).fixedBy(
			"aws ec2 authorize-security-group-ingress --group-id GROUP --protocol all --source-group GROUP",
			"aws ec2 authorize-security-group-egress --group-id GROUP --protocol all --source-group GROUP")
	case err != nil:
		return problemf("%v; the kernel's log may say why", err).fixedBy(readLog)
	case config.Type == uverbs.SRD:
		return okf("sent %d KiB by SRD; other hosts need a security group that allows all traffic from and to itself", datagramSize>>10)
	}
	return okf("sent, wrote and read %d KiB", messageSize>>10)
}

// end is one of two QPs on the same port.
type end struct {
	mr       *uverbs.MR
	cq       *uverbs.CQ
	qp       *uverbs.QP
	endpoint uverbs.Endpoint
	to       uverbs.Destination
}

func (e *end) open(dev *uverbs.Device, pd *uverbs.PD, config uverbs.QPConfig) (err error) {
	size, access := messageSize, allAccess
	if config.Type == uverbs.SRD {
		size, access = datagramSize, uverbs.LocalWrite
	}
	e.mr, err = pd.Alloc(size, access)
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
	ops := connectedOps
	if config.Type == uverbs.SRD {
		ops, a.to.QP = ops[:1], b.endpoint.QP
		a.to.AH, err = pd.NewAH(b.endpoint.Path())
		err = cmp.Or(err, a.qp.Activate(), b.qp.Activate())
	} else {
		err = cmp.Or(a.qp.Connect(b.endpoint), b.qp.Connect(a.endpoint))
	}
	if err != nil {
		return err
	}
	return transfer(ctx, ops, &a, &b)
}

func transfer(ctx context.Context, ops []uverbs.Opcode, a, b *end) error {
	if err := b.qp.Recv(0, b.mr.All()); err != nil {
		return err
	}
	for _, op := range ops {
		if err := equalize(ctx, op, a, b); err != nil {
			return fmt.Errorf("%v: %w", op, err)
		}
	}
	return nil
}

func (e *end) do(ctx context.Context, wr uverbs.SendWR) error {
	if _, err := e.qp.PostSend(wr); err != nil {
		return err
	}
	return e.await(ctx)
}

// equalize has op make two different buffers equal.
func equalize(ctx context.Context, op uverbs.Opcode, a, b *end) error {
	rand.Read(a.mr.Bytes())
	if err := a.do(ctx, uverbs.SendWR{Op: op, Local: a.mr.All(), Remote: b.mr.Remote(), To: a.to}); err != nil {
		return err
	}
	// On iWARP, a write completes before it has arrived, and a read only after.
	if op == uverbs.OpWrite {
		if err := a.do(ctx, uverbs.SendWR{Op: uverbs.OpRead, Local: a.mr.Slice(0, 1), Remote: b.mr.Remote()}); err != nil {
			return err
		}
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
