package uverbs

import "fmt"

// buffer carries one request of a RemoteIO at a time. All but request belongs to
// the call that holds it.
type buffer struct {
	request hiddenSend
	room    Slice
	// length is how much of room the request uses.
	length int
	// next is the buffer that the call took after this one.
	next *buffer
}

// pipeline lists the buffers that a call holds, oldest first.
type pipeline struct{ first, last *buffer }

func (l *pipeline) push(b *buffer) {
	b.next = nil
	if l.first == nil {
		l.first = b
	} else {
		l.last.next = b
	}
	l.last = b
}

func (l *pipeline) pop() *buffer {
	b := l.first
	l.first = b.next
	return b
}

// transfer reads or writes all of p, which lies within the range. It keeps as many
// requests outstanding as it can get buffers for, and gives back each when it has
// ended, so that a long call takes turns with others.
func (r *RemoteIO) transfer(op Opcode, p []byte, off uint64) (n int, err error) {
	var held pipeline
	defer func() {
		for held.first != nil {
			r.idle <- held.pop()
		}
	}()
	for started := 0; n < len(p); {
		for started < len(p) {
			// To wait for a buffer while holding one could deadlock.
			b, err := r.take(op, held.first == nil)
			if err != nil {
				return n, err
			}
			if b == nil {
				break
			}
			held.push(b)
			if err := r.start(b, op, p[started:], off+uint64(started)); err != nil {
				return n, err
			}
			started += b.length
		}
		b := held.first
		if err := r.finish(b, op); err != nil {
			return n, err
		}
		if op == OpRead {
			copy(p[n:], b.room.Bytes()[:b.length])
		}
		n += b.length
		r.idle <- held.pop()
	}
	return n, nil
}

// take returns an idle buffer, or nil if there is none and it is not to wait.
func (r *RemoteIO) take(op Opcode, wait bool) (*buffer, error) {
	if err := r.interruption(op); err != nil {
		return nil, err
	}
	select {
	case b := <-r.idle:
		return b, nil
	default:
		if !wait {
			return nil, nil
		}
	}
	// If the QP ends, the calls that hold buffers notice and give them back.
	select {
	case b := <-r.idle:
		return b, nil
	case <-r.closed:
	case <-r.ctx.Done():
	}
	return nil, r.interruption(op)
}

// start posts a request for as much of p as fits in b.
func (r *RemoteIO) start(b *buffer, op Opcode, p []byte, off uint64) error {
	if err := r.await(op, func() bool { return r.ended(b) }); err != nil {
		return err
	}
	b.length = min(len(p), b.room.Len())
	wr := SendWR{Op: op, Local: b.room.Slice(0, b.length), Remote: r.remote}
	wr.Remote.Addr, wr.Remote.Len = r.remote.Addr+off, r.remote.Len-off
	if op == OpWrite {
		copy(wr.Local.Bytes(), p)
	}
	why := r.post(b, wr)
	if why == refusedFull {
		// A full queue always awaits a completion.
		if err := r.await(op, func() bool {
			r.qp.send.cq.collectUnlessFailed()
			why = r.post(b, wr)
			return why != refusedFull
		}); err != nil {
			return err
		}
	}
	switch why {
	case accepted:
		return nil
	case refusedState:
		return r.fail(op, r.whyStopped())
	default:
		return firstError(r.interruption(op), r.fail(op, r.qp.send.explain(why)))
	}
}

func (c *conduit) post(b *buffer, wr SendWR) reason {
	s := &c.qp.send
	s.lock()
	defer s.unlock()
	if s.resets != c.resets {
		return refusedState
	}
	return c.qp.postHidden(&b.request, wr)
}

// finish waits for the end of b's request, and returns its outcome.
func (r *RemoteIO) finish(b *buffer, op Opcode) error {
	if err := r.await(op, func() bool { return r.ended(b) }); err != nil {
		return err
	}
	switch h := &b.request; h.state {
	case hiddenSucceeded:
		return nil
	case hiddenFailed:
		return r.fail(op, r.qp.explainStatus(h.cause))
	case hiddenDropped:
		return r.fail(op, r.whyStopped())
	default:
		return r.fail(op, r.qp.whyFlushed(h.cause))
	}
}

// ended reports whether the device has finished with b. If so, no poller touches
// b.request any more.
func (c *conduit) ended(b *buffer) bool {
	cq := c.qp.send.cq
	cq.lock()
	defer cq.unlock()
	if b.request.state == hiddenPending && cq.failure() == nil {
		cq.collect()
	}
	return b.request.state != hiddenPending
}

// await waits until done, which looks at the CQ, is true. The event that ends its
// sleep comes whoever polls the completion.
func (r *RemoteIO) await(op Opcode, done func() bool) error {
	var interrupted error
	_, err := await(r.ctx, []*CQ{r.qp.send.cq}, r.qp, armedAny, func() bool {
		if done() {
			return true
		}
		interrupted = r.interruption(op)
		return interrupted != nil
	})
	return firstError(err, interrupted)
}

// interruption returns what keeps a call from going on, if anything does.
func (r *RemoteIO) interruption(op Opcode) error {
	select {
	case <-r.closed:
		return r.fail(op, fmt.Errorf("RemoteIO: %w", errClosed))
	default:
	}
	s := &r.qp.send
	if s.gate.Load()&gateClosed != 0 {
		return r.fail(op, errQPClosed)
	}
	if failure := s.cq.failure(); failure != nil {
		return r.fail(op, failure.Err)
	}
	return r.ctx.Err()
}

var (
	errQPClosed = fmt.Errorf("QP: %w", errClosed)
	errReset    = fmt.Errorf("%w: the QP was reset, which ends a RemoteIO", ErrState)
)

// whyStopped explains the end of the connection.
func (c *conduit) whyStopped() error {
	if c.qp.send.gate.Load()&gateClosed != 0 {
		return errQPClosed
	}
	return errReset
}

func (c *conduit) fail(op Opcode, err error) error {
	return &Error{Op: fmt.Sprintf("%v the peer's memory on %s", op, c.qp.res.name), Device: c.qp.res.dev.info.Name, Err: err}
}
