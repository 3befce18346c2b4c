package rdmanet

import (
	"cmp"
	"context"
	"errors"

	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// maxInline is the longest Write that goes in its request, and not through a buffer.
const maxInline = 64

// queues are what a connection always has on the device. The connection manager owns
// the QP, with a CQ and a PD that serve no other, so the peer's keys open nothing else.
type queues struct {
	qp *uverbs.QP
	cq *uverbs.CQ
	// landing and stage stand in for the read and the write buffer; see buffer.go.
	// The landing ends with the slots.
	landing, stage          *uverbs.MR
	landingBytes, slotBytes []byte
}

// An origin is a connection to be: a cm.Route or a cm.Request.
type origin interface {
	NewQP(*uverbs.PD, uverbs.QPConfig) (*uverbs.QP, error)
	Close() error
}

// open makes the queues ready for the peer's first message. If it fails, it can be
// tried again; or else the origin must be closed, and then q.
func (q *queues) open(ctx context.Context, from origin, config *Config) error {
	if err := q.createQP(ctx, from, config); err != nil {
		return err
	}
	if err := throttle.Do(ctx, func() error { return q.allocate(config) }); err != nil {
		return err
	}
	q.cq, q.landingBytes, q.slotBytes = q.qp.SendCQ(), q.landing.Bytes(), q.slots().Bytes()
	return q.postReceives(config.QueueDepth)
}

func (q *queues) createQP(ctx context.Context, from origin, config *Config) (err error) {
	if q.qp != nil {
		return nil
	}
	// NewQP takes no context, but gives up when its origin is closed.
	defer context.AfterFunc(ctx, func() { _ = from.Close() })()
	q.qp, err = from.NewQP(nil, config.qp())
	return cmp.Or(ctx.Err(), err)
}

func (q *queues) allocate(config *Config) (err error) {
	// These regions start at a page, and tell the peer nothing of our address space.
	pd, zeroBased := q.qp.PD(), uverbs.AllocOptions{ZeroBased: true}
	if q.landing == nil {
		q.landing, err = pd.AllocWithOptions(min(config.ReadBuffer, maxLanding)+slotCount*spanSize, uverbs.RemoteWrite, zeroBased)
	}
	if err == nil {
		q.stage, err = pd.AllocWithOptions(min(config.WriteBuffer, maxStage), uverbs.NoAccess, zeroBased)
	}
	return err
}

func (q *queues) slots() uverbs.Slice {
	return q.landing.Slice(q.landing.Len()-slotCount*spanSize, q.landing.Len())
}

// batchSize is how many completions are handled at once.
const batchSize = 32

// emptyReceives have no buffers, since every message is an RDMA write.
var emptyReceives [batchSize]uverbs.RecvWR

func (q *queues) postReceives(n int) error {
	for ; n > 0; n -= batchSize {
		if _, err := q.qp.PostRecv(emptyReceives[:min(n, batchSize)]...); err != nil {
			return err
		}
	}
	return nil
}

// close releases the regions that exist. No request may be using them.
func (q *queues) close() error {
	if q.landing == nil {
		return nil
	}
	return throttle.Undo(func() error {
		if q.stage == nil {
			return q.landing.Close()
		}
		return errors.Join(q.landing.Close(), q.stage.Close())
	})
}
