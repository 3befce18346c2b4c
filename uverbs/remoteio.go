package uverbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

const (
	defaultBuffers    = 8
	defaultBufferSize = 32 << 10
)

// RemoteIOConfig sizes the buffers of a [RemoteIO]. It pins Buffers times
// BufferSize bytes, 256 KiB by default, whatever the size and number of calls.
type RemoteIOConfig struct {
	_ [0]func()

	// Buffers is how many requests can be outstanding, for all calls together.
	// The default is 8.
	Buffers int
	// BufferSize is the most bytes in a request. The default is 32 KiB.
	BufferSize int
}

// RemoteIO is a range of a peer's memory as an [io.ReaderAt] and an [io.WriterAt].
// It is safe for concurrent use. It takes any slice, and copies it through
// registered buffers of its own, so the device never touches the caller's memory.
//
// The program may go on using the QP and its CQs, and need not poll them for the
// RemoteIO's sake. It sees none of the RemoteIO's completions, and its own stay in
// the CQ, in order. The two do share the send queue, so a post may meet
// [ErrQueueFull] sooner; see [QP.WaitRoom]. They also share their fate: a request
// that fails moves the QP to the error state.
//
// A call is not atomic. Where it overlaps another that writes, or writes by the
// peer itself, the bytes may be any mixture.
type RemoteIO struct {
	ctx context.Context
	*conduit
}

// conduit is what a RemoteIO shares with those made by WithContext.
type conduit struct {
	qp     *QP
	remote Remote
	// resets identifies the QP's connection.
	resets uint32
	mr     *MR
	// idle has the buffers that no call holds. One that a call gave up on may
	// still be the device's.
	idle      chan *buffer
	closed    chan struct{}
	closeOnce sync.Once
}

// NewRemoteIO returns a RemoteIO for a range of known length, on a connected RC QP
// without SingleOwner. It lasts for this connection: after [QP.Reset] its calls
// fail with [ErrState], since the key may mean something else to the next peer.
func (qp *QP) NewRemoteIO(remote Remote, config RemoteIOConfig) (*RemoteIO, error) {
	d := qp.res.dev
	count, size := cmp.Or(config.Buffers, defaultBuffers), cmp.Or(config.BufferSize, defaultBufferSize)
	c := &conduit{qp: qp, remote: remote, closed: make(chan struct{})}
	err := firstError(invalid.Range("Buffers", count, d.attr.MaxQPDepth), invalid.Range("BufferSize", size, maxAlloc/count), c.attach())
	if err != nil {
		return nil, d.fail("create RemoteIO on "+qp.res.name, err)
	}
	if c.mr, err = qp.pd.Alloc(count*size, LocalWrite); err != nil {
		return nil, err
	}
	// The limit is fixed for as long as the connection lasts.
	usable := min(size, int(qp.send.maxLength.Load()))
	c.idle = make(chan *buffer, count)
	for i := range count {
		c.idle <- &buffer{room: c.mr.Slice(i*size, i*size+usable)}
	}
	return &RemoteIO{context.Background(), c}, nil
}

// attach checks the QP and the range, and notes the QP's present connection.
func (c *conduit) attach() error {
	switch config := &c.qp.config; {
	case !c.qp.transport.Operations.Has(driver.OpRead), c.qp.transport.Addressing != driver.Connected, !c.qp.send.ordered:
		return invalid.Errorf("the QP is %v; only RC has reads, and one peer that acknowledges writes", config.Type)
	case config.SingleOwner:
		return invalid.Errorf("the QP has SingleOwner, so it lacks the locks that concurrent calls need")
	case c.remote.Len == 0 && c.remote.Access != NoAccess:
		return invalid.Errorf("the Remote's length is unknown; set its Len")
	case c.remote.Len > math.MaxInt64:
		return invalid.Errorf("the Remote's length is %d, above the greatest offset of %d", c.remote.Len, int64(math.MaxInt64))
	}
	s := &c.qp.send
	s.lock()
	defer s.unlock()
	if s.gate.Load() != 0 {
		return s.explain(s.whyShut())
	}
	c.resets = s.resets
	return c.remote.check()
}

// WithContext returns a RemoteIO whose calls return ctx.Err() once ctx has ended.
// It shares all else with r, and closing either closes both. Without a context, a
// call waits for as long as the QP retries.
func (r *RemoteIO) WithContext(ctx context.Context) *RemoteIO { return &RemoteIO{ctx, r.conduit} }

// Size returns the length of the range.
func (r *RemoteIO) Size() int64 { return int64(r.remote.Len) }

// ReadAt reads len(p) bytes from offset off of the range. If that has fewer, it
// reads those and returns [io.EOF]. Whatever the error, p[n:] is untouched.
func (r *RemoteIO) ReadAt(p []byte, off int64) (n int, err error) {
	if err := r.begin(OpRead, off); err != nil {
		return 0, err
	}
	if off >= r.Size() {
		return 0, io.EOF
	}
	n, err = r.transfer(OpRead, p[:min(int64(len(p)), r.Size()-off)], uint64(off))
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAt writes p at offset off of the range, and returns once the peer's adapter
// has acknowledged all of it, or on [IWARP] once TCP has it. If p would pass the end,
// it writes nothing and returns [ErrOutOfRange]. After another error, any of p[n:] may
// have been written too, or may yet be if the QP still works.
func (r *RemoteIO) WriteAt(p []byte, off int64) (n int, err error) {
	if err := r.begin(OpWrite, off); err != nil {
		return 0, err
	}
	if int64(len(p)) > r.Size()-off {
		return 0, r.fail(OpWrite, fmt.Errorf("%d bytes at offset %d of %d: %w", len(p), off, r.Size(), ErrOutOfRange))
	}
	return r.transfer(OpWrite, p, uint64(off))
}

func (r *RemoteIO) begin(op Opcode, off int64) error {
	if off < 0 {
		return r.fail(op, fmt.Errorf("offset %d is negative: %w", off, ErrOutOfRange))
	}
	return r.interruption(op)
}

// Close ends the calls in progress and releases the buffers. It leaves the QP open.
// Requests that are still outstanding go on, and keep the buffers pinned until the
// CQ is polled after their end, or the QP is reset or closed.
func (r *RemoteIO) Close() error {
	r.closeOnce.Do(func() { close(r.closed) })
	r.qp.waiters.wake()
	if err := r.mr.Close(); !errors.Is(err, ErrInUse) {
		return err
	}
	return nil
}
