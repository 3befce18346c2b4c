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
	dropped  <-chan struct{}

	// handling is a lock, whose waiters let a testing/synctest clock run. It is held while
	// a handler has one of the queue's messages, and guards deaf, which says that it is to get no more.
	handling chan struct{}
	deaf     bool
}

func newQueue(d *Dispatcher, qp *uverbs.QP) *Queue {
	config := qp.Config()
	q := &Queue{d: d, qp: qp, largest: min(config.SendDepth, d.SendCQ().Depth()), stopping: make(chan struct{}), dropped: qp.Dropped()}
	q.room.free, q.handling = config.SendDepth, make(chan struct{}, 1)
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
	batch, err := q.begin(ctx, len(wrs))
	if batch.record == nil {
		return batch, err
	}
	slot := batch.record.slot
	for i := range wrs {
		wrs[i].ID = requestID(slot, i)
		wrs[i].Flags &^= uverbs.Unsignaled
	}
	n, err := q.qp.PostSend(wrs...)
	if err != nil {
		return q.refused(batch, len(wrs), n, err)
	}
	return batch, nil
}

// Bind is [Queue.Submit] for [uverbs.QP.BindList]. The range is valid for whatever is submitted next.
func (q *Queue) Bind(ctx context.Context, wr uverbs.BindWR, more ...uverbs.Slice) (uverbs.Remote, Batch, error) {
	batch, err := q.begin(ctx, 1)
	if err != nil {
		return uverbs.Remote{}, batch, err
	}
	wr.ID, wr.Flags = requestID(batch.record.slot, 0), wr.Flags&^uverbs.Unsignaled
	remote, err := q.qp.BindList(wr, more...)
	if err != nil {
		posted := 0
		if remote != (uverbs.Remote{}) {
			posted = 1 // Only its doorbell has failed.
		}
		batch, err = q.refused(batch, 1, posted, err)
	}
	return remote, batch, err
}

// begin returns the zero Batch if there is nothing to post.
func (q *Queue) begin(ctx context.Context, size int) (Batch, error) {
	if err := ctx.Err(); err != nil || size == 0 {
		return Batch{}, err
	}
	if size > q.largest {
		return Batch{}, invalid("a batch of %d requests exceeds the depth of %d that %v and its CQ allow", size, q.largest, q.qp)
	}
	return q.d.sends.begin(ctx, q, size)
}

// refused follows a post that has failed after so many of its requests.
func (q *Queue) refused(batch Batch, size, posted int, err error) (Batch, error) {
	refusal := &RequestError{Index: posted, Err: err}
	if posted < size {
		q.d.sends.cutShort(batch, refusal)
	}
	if posted == 0 {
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
// had the messages that came before. All their memory is then free, and no handler is called for it again.
func (q *Queue) Close() error {
	q.stop(errClosed)
	q.d.mu.Lock()
	r := q.receiver
	q.d.mu.Unlock()
	if r != nil {
		<-r.ended
	}
	q.handling <- struct{}{}
	q.deaf = true
	<-q.handling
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
		var unflushed error
		// A mere target has no requests of its own, and other processes may have it open.
		if q.largest != 0 {
			_ = q.qp.Fail(cause) // This only gives the flushes their reason.
			unflushed = q.qp.Shutdown(ctx)
		}
		select {
		case <-q.dropped:
			unflushed = errDropped
		default:
		}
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
