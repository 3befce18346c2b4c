package dispatch

import (
	"cmp"
	"context"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

// Message is a receive that has succeeded. Its bytes are the handler's only until it returns.
type Message struct {
	_ struct{}
	// Queue is nil only for an XRC SRQ, if the QP that took the message is not attached.
	Queue *Queue
	// Completion has the buffer's index as its ID.
	Completion uverbs.Completion
	// Data is the payload. It is empty for [uverbs.OpRecvWrite], and for a dma-buf.
	Data []byte
	// Header is what precedes a datagram's payload, for [uverbs.QP.ReplyTo].
	Header []byte
}

// Handler takes messages one at a time and in order, on a goroutine of its own. It may block, and
// may submit requests. It must not call Close, which waits for it. To end a connection it
// returns an error: that fails the message's QP, whose further messages are dropped. A DC target
// cannot be failed, so the error is ignored there, as it is for a message with no Queue.
type Handler func(Message) error

// Receive posts the buffers, passes each message to the handler, and then posts its buffer again,
// until the QP fails or the queue is closed. Call it once, before the peer can send.
// If a buffer is refused, the error is a [RequestError], and those before it stay in use.
func (q *Queue) Receive(buffers []uverbs.Slice, handler Handler) error {
	config := q.qp.Config()
	if config.SRQ != nil {
		return invalid("%v has an SRQ; use ReceiveShared", q.qp)
	}
	select {
	case <-q.stopping:
		return q.err
	default:
	}
	q.d.mu.Lock()
	defer q.d.mu.Unlock()
	if q.receiver != nil {
		return invalid("%v has a handler already", q.qp)
	}
	r := &receiver{buffers: slices.Clone(buffers), handler: handler, queue: q}
	started, err := q.d.start(r, max(config.RecvDepth, 0))
	if started {
		q.receiver = r
	}
	return err
}

// ReceiveShared is [Queue.Receive] for all the queues that use an SRQ, which must all be attached
// to this dispatcher. It takes over the SRQ, and goes on until the dispatcher is closed. Messages
// that wait for the handler when their queue is closed are dropped.
func (d *Dispatcher) ReceiveShared(srq *uverbs.SRQ, buffers []uverbs.Slice, handler Handler) error {
	if cq := srq.Config().CQ; cq != nil && cq != d.recvCQ {
		return invalid("%v was not created with the dispatcher's RecvCQ", srq)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.shared[srq] != nil {
		return invalid("%v has a handler already", srq)
	}
	r := &receiver{buffers: slices.Clone(buffers), handler: handler, srq: srq}
	started, err := d.start(r, srq.Config().Depth)
	if started {
		d.shared[srq] = r
	}
	return err
}

type receiverID uint32

// receiver runs a handler for one queue, or for one SRQ.
type receiver struct {
	id      receiverID
	queue   *Queue
	srq     *uverbs.SRQ
	buffers []uverbs.Slice
	handler Handler
	// inbox has room for every buffer, so that a slow handler never holds up the poller.
	inbox            chan Message
	abandoned, ended chan struct{}
}

// start posts a receiver's buffers, and reports whether any are in use. The caller holds the mutex.
func (d *Dispatcher) start(r *receiver, depth int) (started bool, err error) {
	switch count := len(r.buffers); {
	case d.err != nil:
		return false, d.err
	case r.handler == nil || count == 0:
		return false, invalid("receiving needs a handler and at least one buffer")
	case count > depth:
		return false, invalid("%d buffers exceed the receive queue's depth of %d", count, depth)
	case count > d.recvCQ.Depth()-d.buffers:
		return false, invalid("%d more buffers beside %d exceed the CQ's Depth of %d", count, d.buffers, d.recvCQ.Depth())
	}
	// The numbers may have wrapped around.
	for d.lastID++; d.receivers[d.lastID] != nil; {
		d.lastID++
	}
	r.id = d.lastID
	for i := range r.buffers {
		if refusal := r.post(i); refusal != nil {
			r.buffers, err = r.buffers[:i], &RequestError{Index: i, Err: refusal}
			break
		}
	}
	if len(r.buffers) == 0 {
		return false, err
	}
	r.inbox, r.abandoned, r.ended = make(chan Message, len(r.buffers)), make(chan struct{}), make(chan struct{})
	d.receivers[r.id] = r
	d.buffers += len(r.buffers)
	d.running.Go(func() {
		defer close(r.ended)
		r.run()
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.receivers, r.id)
		d.buffers -= len(r.buffers)
	})
	return true, err
}

func (r *receiver) post(index int) (err error) {
	wr := uverbs.RecvWR{ID: requestID(uint32(r.id), index), Local: r.buffers[index]}
	if r.srq != nil {
		_, err = r.srq.PostRecv(wr)
	} else {
		_, err = r.queue.qp.PostRecv(wr)
	}
	return err
}

// run returns when no buffer is posted any more.
func (r *receiver) run() {
	for posted := len(r.buffers); posted > 0; {
		select {
		case m := <-r.inbox:
			if !r.handle(m) {
				posted--
			}
		case <-r.abandoned:
			for len(r.inbox) > 0 {
				r.handle(<-r.inbox)
			}
			return
		}
	}
}

// handle reports whether it has posted the buffer again.
func (r *receiver) handle(m Message) bool {
	wc, q := &m.Completion, m.Queue
	if wc.Status == uverbs.StatusFlushed && r.srq == nil {
		return false
	}
	if wc.Status == uverbs.StatusSuccess {
		r.deliver(m)
	}
	err := r.post(int(wc.ID))
	if err != nil && q != nil {
		// Without this, the peer would wait for a receive and nobody would know why.
		_ = q.qp.Fail(err)
	}
	return err == nil
}

func (r *receiver) deliver(m Message) {
	q, header := m.Queue, 0
	if q != nil {
		q.handling <- struct{}{}
		defer func() { <-q.handling }()
		header = q.header
	}
	// An XRC request may come by a QP that is another process's.
	if q != nil && q.deaf || q == nil && r.srq.Number() == 0 {
		return
	}
	if bytes := r.buffers[m.Completion.ID].Bytes(); m.Completion.Op == uverbs.OpRecv && bytes != nil {
		m.Header, m.Data = bytes[:header:header], bytes[header:m.Completion.Len]
	}
	if err := r.handler(m); err != nil && q != nil && q.qp.Config().Type != uverbs.DCTarget {
		q.deaf = true
		_ = q.qp.Fail(err) // It may be closed or gone already.
	}
}

// abandon ends a receiver, if there is one, whose buffers were dropped without a completion.
func (r *receiver) abandon() {
	if r != nil {
		close(r.abandoned)
	}
}

// routeReceives passes completions to their receivers, until the CQ fails or is closed.
func (d *Dispatcher) routeReceives() error {
	var wcs [pollSize]uverbs.Completion
	for {
		n, err := d.recvCQ.Wait(context.Background(), wcs[:])
		if err != nil {
			return err
		}
		d.mu.Lock()
		for _, wc := range wcs[:n] {
			id, index := splitID(wc.ID)
			if r := d.receivers[receiverID(id)]; r != nil && index < len(r.buffers) {
				wc.ID = uint64(index)
				r.inbox <- Message{Queue: cmp.Or(r.queue, d.queues[wc.QP]), Completion: wc}
			}
		}
		d.mu.Unlock()
	}
}
