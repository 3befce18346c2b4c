package rdmanet

import (
	"context"
	"errors"

	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// maxInline is the longest Write that goes in its request, and not through the buffer.
const maxInline = 64

// queues are a connection's objects on the device. The connection manager owns the
// QP, with a CQ and a PD that serve no other, so the peer's key opens nothing else.
type queues struct {
	qp *uverbs.QP
	cq *uverbs.CQ
	// incoming is the read buffer, followed by the slots. Both regions are Go
	// memory, so what has arrived can still be read when they are closed.
	incoming, outgoing *uverbs.MR
	slotBytes          []byte
}

// An origin is a connection to be: a cm.Route or a cm.Request.
type origin interface {
	NewQP(*uverbs.PD, uverbs.QPConfig) (*uverbs.QP, error)
}

// open makes the queues ready for the peer's first message. If it fails, the
// origin must be closed, and then q.
func (q *queues) open(from origin, config *Config) (err error) {
	q.qp, err = from.NewQP(nil, uverbs.QPConfig{
		SendDepth: config.QueueDepth, RecvDepth: config.QueueDepth, SendSGEs: 1, RecvSGEs: 1, MaxInline: maxInline,
	})
	if err != nil {
		return err
	}
	if err := throttle.Do(context.Background(), func() error { return q.allocate(q.qp.PD(), config) }); err != nil {
		return err
	}
	q.cq, q.slotBytes = q.qp.SendCQ(), q.slots().Bytes()
	return q.postReceives(config.QueueDepth)
}

func (q *queues) allocate(pd *uverbs.PD, config *Config) (err error) {
	// These regions start at a page, and tell the peer nothing of our address space.
	zeroBased := uverbs.AllocOptions{ZeroBased: true}
	q.incoming, err = pd.AllocWithOptions(config.ReadBuffer+slotCount*spanSize, uverbs.RemoteWrite, zeroBased)
	if err == nil {
		q.outgoing, err = pd.AllocWithOptions(config.WriteBuffer, uverbs.NoAccess, zeroBased)
	}
	return err
}

func (q *queues) slots() uverbs.Slice {
	return q.incoming.Slice(q.incoming.Len()-slotCount*spanSize, q.incoming.Len())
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

// close releases the regions that exist. The QP must be gone.
func (q *queues) close() error {
	return throttle.Undo(func() (err error) {
		for _, region := range []*uverbs.MR{q.incoming, q.outgoing} {
			if region != nil {
				err = errors.Join(err, region.Close())
			}
		}
		return err
	})
}
