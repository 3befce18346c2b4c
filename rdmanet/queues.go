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
	// mailbox is nil except on iWARP.
	mailbox *mailbox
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
	// These regions start at a page, and so need tell the peer nothing of our address space.
	pd, access := q.qp.PD(), uverbs.RemoteWrite
	zeroBased := uverbs.AllocOptions{ZeroBased: pd.Device().Supports(uverbs.FeatureIOVA)}
	if !pd.Device().Supports(uverbs.FeatureImmediate) {
		access |= uverbs.RemoteRead // For probes. The landing has only what the peer wrote.
		if q.mailbox == nil {
			q.mailbox, err = newMailbox(pd, config.QueueDepth)
		}
	}
	if err == nil && q.landing == nil {
		q.landing, err = pd.AllocWithOptions(min(config.ReadBuffer, maxLanding)+slotCount*spanSize, access, zeroBased)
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
	if q.mailbox != nil {
		return q.mailbox.postReceives(q.qp, n)
	}
	for ; n > 0; n -= batchSize {
		if _, err := q.qp.PostRecv(emptyReceives[:min(n, batchSize)]...); err != nil {
			return err
		}
	}
	return nil
}

// close releases the regions that exist. No request may be using the landing or the stage.
func (q *queues) close() error {
	if q.mailbox == nil && q.landing == nil {
		return nil
	}
	return throttle.Undo(func() (err error) {
		if q.mailbox != nil {
			err = q.mailbox.close()
		}
		for _, region := range []*uverbs.MR{q.landing, q.stage} {
			if region != nil {
				err = errors.Join(err, region.Close())
			}
		}
		return err
	})
}
