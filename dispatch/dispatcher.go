package dispatch

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

const (
	defaultDepth = 4096
	// pollSize is how many completions are polled at once.
	pollSize = 64
)

// Dispatcher polls two CQs for all the QPs that are attached to it. It is safe for concurrent use.
type Dispatcher struct {
	sends  sends
	recvCQ *uverbs.CQ
	// running has all of the dispatcher's goroutines.
	running sync.WaitGroup
	closing chan struct{}
	close   func() error

	// mu guards the rest.
	mu sync.Mutex
	// err is why the dispatcher has stopped.
	err       error
	queues    map[uverbs.QPN]*Queue
	receivers map[receiverID]*receiver
	shared    map[*uverbs.SRQ]*receiver
	lastID    receiverID
	// buffers counts those of the receivers.
	buffers int
}

// New creates a dispatcher and its two CQs, both as config says. Their Depth limits
// the outstanding sends of all QPs together, and likewise the receives. Its default is 4,096.
func New(dev *uverbs.Device, config uverbs.CQConfig) (*Dispatcher, error) {
	if config.SingleOwner {
		return nil, invalid("many goroutines use its CQs, so they cannot have SingleOwner")
	}
	config.Depth = cmp.Or(config.Depth, min(defaultDepth, dev.Attr().MaxCQDepth))
	sendCQ, err := dev.NewCQ(config)
	if err != nil {
		return nil, err
	}
	recvCQ, err := dev.NewCQ(config)
	if err != nil {
		return nil, errors.Join(err, sendCQ.Close())
	}
	d := &Dispatcher{
		recvCQ: recvCQ, closing: make(chan struct{}),
		queues: map[uverbs.QPN]*Queue{}, receivers: map[receiverID]*receiver{}, shared: map[*uverbs.SRQ]*receiver{},
	}
	d.sends.init(sendCQ)
	d.close = sync.OnceValue(d.dismantle)
	d.running.Go(func() { d.stop(d.sends.serve(d.closing)) })
	d.running.Go(func() { d.stop(d.routeReceives()) })
	return d, nil
}

// SendCQ returns the CQ that a QP needs as its SendCQ. Only the dispatcher may poll or resize it.
func (d *Dispatcher) SendCQ() *uverbs.CQ { return d.sends.cq }

// RecvCQ returns the CQ that a QP needs as its RecvCQ. Only the dispatcher may poll or resize it.
func (d *Dispatcher) RecvCQ() *uverbs.CQ { return d.recvCQ }

func (d *Dispatcher) String() string { return "dispatcher of " + d.sends.cq.String() }

// Attach takes over a QP that has the dispatcher's CQs and no requests. It may be connected
// before or afterwards. From then on, post only through the Queue. Closing or resetting the
// QP, as closing its cm.Conn does, closes the Queue too.
func (d *Dispatcher) Attach(qp *uverbs.QP) (*Queue, error) {
	if qp.SendCQ() != d.SendCQ() || qp.RecvCQ() != d.RecvCQ() {
		return nil, invalid("%v was not created with the dispatcher's SendCQ and RecvCQ", qp)
	}
	if qp.Config().Type == uverbs.DCTarget && qp.Number() == 0 {
		return nil, invalid("%v has no number yet; call Activate first", qp)
	}
	if stats := qp.Stats(); stats.Send.Outstanding+stats.Recv.Outstanding != 0 {
		return nil, invalid("%v has requests already", qp)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	switch earlier := d.queues[qp.Number()]; {
	case d.err != nil:
		return nil, d.err
	case earlier != nil && earlier.qp == qp:
		return nil, invalid("%v is attached already", qp)
	}
	q := newQueue(d, qp)
	d.queues[qp.Number()] = q
	d.running.Go(func() {
		select {
		case <-q.dropped:
			q.stop(errClosed)
		case <-q.stopping:
		}
	})
	return q, nil
}

// Close closes every Queue, the SRQs given to [Dispatcher.ReceiveShared], and the CQs.
// It returns once all batches have ended and all handlers have returned.
func (d *Dispatcher) Close() error { return d.close() }

func (d *Dispatcher) dismantle() error {
	var errs []error
	for _, q := range d.stop(errClosed) {
		errs = append(errs, q.Close())
	}
	// Nothing is added to a dispatcher that has stopped.
	for srq, r := range d.shared {
		errs = append(errs, srq.Close())
		r.abandon()
	}
	close(d.closing)
	errs = append(errs, d.SendCQ().Close(), d.RecvCQ().Close())
	d.running.Wait()
	return errors.Join(errs...)
}

// stop stops every queue, and returns them. It waits for no handler, since one may be
// blocked on a queue that is yet to be stopped.
func (d *Dispatcher) stop(cause error) []*Queue {
	d.mu.Lock()
	d.err = cmp.Or(d.err, cause)
	cause, queues := d.err, slices.Collect(maps.Values(d.queues))
	d.mu.Unlock()
	for _, q := range queues {
		q.stop(cause)
	}
	return queues
}
