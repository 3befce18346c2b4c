package dispatch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// Queue is a QP that is attached to a [Dispatcher]. It is safe for concurrent use.
type Queue struct {
	d  *Dispatcher
	qp *uverbs.QP
	// largest is the most requests that a batch can have.
	largest int
	// header is the room before a received payload.
	header int

	// The mutex of the dispatcher's sends guards these. err is set when stopping is closed.
	room   room
	posted line
	err    error

	// The dispatcher's mutex guards this.
	receiver *receiver

	stopping chan struct{}
	stopOnce sync.Once
	closeErr error
	// refusing says that a handler has returned an error. It belongs to the receiver's goroutine.
	refusing bool
}

func newQueue(d *Dispatcher, qp *uverbs.QP) *Queue {
	config := qp.Config()
	q := &Queue{d: d, qp: qp, largest: min(config.SendDepth, d.SendCQ().Depth()), stopping: make(chan struct{})}
	q.room.free = config.SendDepth
	if config.Type == uverbs.UD {
		q.header = uverbs.GRHLen
	}
	return q
}

// QP returns the queue's QP. Its [uverbs.QP.Failed] and [uverbs.QP.Err] tell of a lost connection.
func (q *Queue) QP() *uverbs.QP { return q.qp }

func (q *Queue) String() string { return "queue of " + q.qp.String() }

// Do is [Queue.Submit] followed by [Batch.Wait]. Unless the error is a
// [PendingError], the device has let go of the requests' memory.
func (q *Queue) Do(ctx context.Context, wrs ...uverbs.SendWR) error {
	batch, err := q.Submit(ctx, wrs...)
	if err != nil {
		return err
	}
	return batch.Wait(ctx)
}

// Submit waits its turn for room in the send queue and in the CQ, and then posts the requests
// together and in order. It overwrites each one's ID and clears [uverbs.Unsignaled], so
// goroutines must not share wrs, and []byte(s) for Inline makes a copy. A batch that could
// never fit is refused at once.
//
// With an error, nothing was posted. If a request after the first is refused, those before
// it run, and Wait tells of the refusal.
func (q *Queue) Submit(ctx context.Context, wrs ...uverbs.SendWR) (Batch, error) {
	if err := ctx.Err(); err != nil || len(wrs) == 0 {
		return Batch{}, err
	}
	if len(wrs) > q.largest {
		return Batch{}, invalid("a batch of %d requests exceeds the depth of %d that %v and its CQ allow", len(wrs), q.largest, q.qp)
	}
	s := &q.d.sends
	batch, err := s.begin(ctx, q, len(wrs))
	if err != nil {
		return Batch{}, err
	}
	slot := batch.record.slot
	for i := range wrs {
		wrs[i].ID = requestID(slot, i)
		wrs[i].Flags &^= uverbs.Unsignaled
	}
	n, err := q.qp.PostSend(wrs...)
	if err == nil {
		return batch, nil
	}
	refusal := &RequestError{Index: n, Err: err}
	if n < len(wrs) {
		s.cutShort(batch, refusal)
	}
	if n == 0 {
		return Batch{}, refusal
	}
	if errors.Is(err, syscall.EIO) {
		// The doorbell failed, so only a flush will end them. If that fails too, the device is gone.
		_ = q.qp.Fail(err)
	}
	return batch, nil
}

// Close fails what is outstanding with an error that matches [os.ErrClosed], and closes
// the QP. It returns once every batch has ended, and the handler of [Queue.Receive] has
// had the messages that came before. All their memory is then free.
func (q *Queue) Close() error {
	q.stop(errClosed)
	q.d.mu.Lock()
	r := q.receiver
	q.d.mu.Unlock()
	if r != nil {
		<-r.ended
	}
	return q.closeErr
}

// flushPatience is how long a device gets to flush a QP, which takes it microseconds.
const flushPatience = 30 * time.Second

// stop ends every request and closes the QP.
func (q *Queue) stop(cause error) {
	q.stopOnce.Do(func() {
		d, s := q.d, &q.d.sends
		s.beginStop(q, cause)
		defer s.endStop()
		ctx, cancel := context.WithTimeout(context.Background(), flushPatience)
		defer cancel()
		_ = q.qp.Fail(cause) // This only gives the flushes their reason.
		unflushed := q.qp.Shutdown(ctx)
		if unflushed == nil {
			// A poller may have the last completions in hand, and needs the QP to explain them.
			s.awaitAll(q)
		}
		q.closeErr = q.qp.Close()

		d.mu.Lock()
		r := q.receiver
		// A new QP may have the number already.
		if d.queues[q.qp.Number()] == q {
			delete(d.queues, q.qp.Number())
		}
		d.mu.Unlock()
		if unflushed != nil {
			// Only now that the QP is gone has the device let go of the memory.
			s.dropAll(q, fmt.Errorf("%w; %w", cause, unflushed))
			r.abandon()
		}
	})
}
