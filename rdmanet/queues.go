package rdmanet

import (
	"errors"

	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// maxInline is the longest Write that goes in its request, and not through the buffer.
const maxInline = 64

// queues are a connection's objects on the device. The connection manager owns the QP.
type queues struct {
	// pd serves one connection, so that the peer's key opens no other's memory.
	pd *uverbs.PD
	cq *uverbs.CQ
	qp *uverbs.QP
	// incoming is the read buffer, followed by the slots. Both regions are Go
	// memory, so what has arrived can still be read when they are closed.
	incoming, outgoing *uverbs.MR
	slotBytes          []byte
}

// An origin is a connection to be: a [cm.Route] or a [cm.Request].
type origin interface {
	Device() (*uverbs.Device, error)
	NewQP(*uverbs.PD, uverbs.QPConfig) (*uverbs.QP, error)
}

// open makes the queues ready for the peer's first message. If it fails, the
// origin must be closed, and then q.
func (q *queues) open(from origin, config *Config) error {
	dev, err := from.Device()
	if err != nil {
		return err
	}
	if err := throttle.Do(func() error { return q.allocate(dev, config) }); err != nil {
		return err
	}
	q.qp, err = from.NewQP(q.pd, uverbs.QPConfig{
		SendCQ: q.cq, SendDepth: config.QueueDepth, RecvDepth: config.QueueDepth,
		SendSGEs: 1, RecvSGEs: 1, MaxInline: maxInline,
	})
	if err != nil {
		return err
	}
	return q.postReceives(config.QueueDepth)
}

func (q *queues) allocate(dev *uverbs.Device, config *Config) (err error) {
	// These regions start at a page, and tell the peer nothing of our address space.
	zeroBased := uverbs.AllocOptions{ZeroBased: true}
	if q.pd, err = dev.NewPD(); err != nil {
		return err
	}
	if q.incoming, err = q.pd.AllocWithOptions(config.ReadBuffer+slotCount*spanSize, uverbs.RemoteWrite, zeroBased); err != nil {
		return err
	}
	q.slotBytes = q.slots().Bytes()
	if q.outgoing, err = q.pd.AllocWithOptions(config.WriteBuffer, 0, zeroBased); err != nil {
		return err
	}
	q.cq, err = dev.NewCQ(uverbs.CQConfig{Depth: 2 * config.QueueDepth})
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

// close releases whatever exists. The QP must be gone.
func (q *queues) close() error {
	return throttle.Do(func() error {
		return errors.Join(closeIfSet(q.cq), closeIfSet(q.incoming), closeIfSet(q.outgoing), closeIfSet(q.pd))
	})
}

func closeIfSet[T interface {
	comparable
	Close() error
}](object T) error {
	var unset T
	if object == unset {
		return nil
	}
	return object.Close()
}
