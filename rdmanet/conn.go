package rdmanet

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// Conn is the [net.Conn] that Dial and Accept return. It is safe for concurrent
// use, and concurrent Writes do not interleave. It owns its buffers, and copies to
// and from the caller's, which need no registration. One that is never closed is
// released only when the peer ends it.
//
// Apart from io.EOF, its errors are of type [*net.OpError], and match what TCP's do.
type Conn struct {
	queues
	link          *cm.Conn
	local, remote net.Addr
	config        Config
	// flags are those of our greeting.
	flags greetingFlags
	peer  greeting

	mu sync.Mutex
	// reading and writing are held for a whole Read or Write, which can therefore
	// release mu while it copies.
	reading, writing turn

	in        inbox
	out       outbox
	allowance allowance
	// peerSlot is the one of the peer's slots that our next offer is written to.
	peerSlot uint32
	// recalled says that we await messageReturn, and owesReturn that the peer does.
	recalled, owesReturn bool
	// span and message hold encodings. Local arrays would escape to the heap.
	span                        [spanSize]byte
	message                     [messageSize]byte
	readDeadline, writeDeadline deadline

	readBuffer, writeBuffer buffer
	// review ends a period in which the buffers' use is measured, if reviewing is set.
	review    *time.Timer
	reviewing bool
	// background has the goroutines that lock and unlock the buffers.
	background sync.WaitGroup

	// ours is how far the program has closed the connection, and theirs how far the peer has.
	ours, theirs closure
	// told is the last closure that was posted to the peer. It lags behind ours while
	// the send queue is full.
	told closure
	// err is why the connection has ended. Once it is set, the queues are not used.
	err error

	// One goroutine at a time waits on the CQ; see progress.go. Polling says that one
	// does, and cancelPoll wakes it.
	polling     bool
	pollContext context.Context
	cancelPoll  context.CancelFunc
	completions [batchSize]uverbs.Completion
	// When a poll ends, changed wakes the program's other calls, and vacant the attendant.
	changed, vacant sync.Cond
	// awaits counts the times that the program's calls began or ended a wait. While it grows,
	// the attendant leaves the polling to them.
	awaits uint64

	keepAlive *time.Timer
	silence   silence
	owesProbe bool
	// probesRead says that probes are reads, and that no other request shows what the peer has.
	probesRead bool

	// lifetime ends when err is set, and released is closed when releaseErr is.
	lifetime    context.Context
	endLifetime context.CancelFunc
	released    chan struct{}
	releaseErr  error
}

// closure is how much of a connection one end has closed.
type closure uint8

const (
	notClosed closure = iota
	closedWrite
	closedBoth
)

// maxMessage bounds the copying that a Write does before the adapter can start.
const maxMessage = 64 << 10

// Read implements [net.Conn]. What arrived before the connection ended can still
// be read. After that comes io.EOF if the peer closed it in order, and otherwise
// the cause: [syscall.ECONNRESET] if the peer's process exited without closing it.
func (c *Conn) Read(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reading.take()
	defer c.reading.pass()
	for {
		switch {
		case c.ours == closedBoth:
			return 0, c.opError("read", net.ErrClosed)
		case len(b) == 0:
			return 0, nil
		case c.readDeadline.passed:
			return 0, c.opError("read", os.ErrDeadlineExceeded)
		case c.in.buffered > 0:
			return c.readBuffered(b[:min(len(b), c.in.buffered)]), nil
		case c.theirs >= closedWrite:
			return 0, io.EOF
		case c.err != nil:
			return 0, c.opError("read", c.err)
		}
		c.await()
	}
}

func (c *Conn) readBuffered(b []byte) int {
	ring, start := c.readBuffer.memory, c.in.start
	c.mu.Unlock()
	n := copy(b, ring[start:])
	copy(b[n:], ring)
	c.mu.Lock()
	c.in.consume(len(b))
	c.sendControl()
	return len(b)
}

// Write implements [net.Conn]. It returns when all of b is on its way, and so waits
// while the peer's read buffer is full. Once either end has closed this direction,
// it fails with [syscall.EPIPE].
func (c *Conn) Write(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writing.take()
	defer c.writing.pass()
	for written := 0; ; {
		if err := c.whyNotWrite(); err != nil {
			return written, c.opError("write", err)
		}
		rest := b[written:]
		inline := len(rest) <= maxInline
		if n := min(len(rest), int(min(c.allowance.room(), c.out.room(inline), maxMessage))); n > 0 {
			written += c.sendData(rest[:n], inline)
		} else if len(b) > 0 {
			c.await()
		}
		if written == len(b) {
			return written, nil
		}
	}
}

func (c *Conn) whyNotWrite() error {
	switch {
	case c.ours == closedBoth:
		return net.ErrClosed
	case c.writeDeadline.passed:
		return os.ErrDeadlineExceeded
	case c.ours == closedWrite, c.theirs == closedBoth:
		return syscall.EPIPE
	}
	return c.err
}

// sendData posts b, which has room. It returns len(b), or zero if that has changed
// while b was copied.
func (c *Conn) sendData(b []byte, inline bool) int {
	wr := uverbs.SendWR{Op: uverbs.OpWriteImm, Imm: uint32(kindData | message(len(b)))}
	if inline {
		wr.Inline = b
	} else {
		ring, offset := c.sendRing(), c.out.next
		wr.Local = ring.Slice(int(offset), int(offset)+len(b))
		memory := wr.Local.Bytes()
		c.mu.Unlock()
		copy(memory, b)
		c.mu.Lock()
		if c.whyNotWrite() != nil || ring != c.sendRing() || offset != c.out.next || uint32(len(b)) > c.allowance.room() {
			return 0
		}
		c.carry(&c.writeBuffer, len(b))
	}
	wr.Remote = c.allowance.take(uint32(len(b))).remote()
	c.post(&wr, false)
	if c.err != nil {
		return 0
	}
	c.out.data = c.out.last()
	return len(b)
}

func (c *Conn) sendRing() *uverbs.MR { return cmp.Or(c.writeBuffer.region, c.stage) }

// CloseWrite ends the stream to the peer, which reads io.EOF after what was
// written and can go on writing. Close must still be called.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ours == closedBoth:
		return c.opError("close", net.ErrClosed)
	case c.err != nil && c.theirs != closedBoth && c.ours != closedWrite:
		return c.opError("close", c.err)
	}
	c.shut(closedWrite)
	return nil
}

// Close implements [net.Conn]. It waits up to [Config.Linger] for what was written
// to reach the peer's read buffer, which needs no help from the peer's program, so
// the process may exit as soon as it returns. If that is in doubt and the peer had
// not closed the connection itself, Close returns the reason. Unread data is dropped,
// and the connection is released in any case. As with TCP, a second Close returns
// [net.ErrClosed].
func (c *Conn) Close() error { return c.close(c.config.Linger) }

func (c *Conn) close(linger time.Duration) error {
	c.mu.Lock()
	if c.ours == closedBoth {
		c.mu.Unlock()
		return c.opError("close", net.ErrClosed)
	}
	var err error
	if linger < 0 {
		c.end(net.ErrClosed)
		c.shut(closedBoth)
	} else {
		c.shut(closedBoth)
		err = c.deliver(linger)
	}
	c.readDeadline.set(time.Time{})
	c.writeDeadline.set(time.Time{})
	c.mu.Unlock()

	<-c.released
	return c.opError("close", cmp.Or(err, c.releaseErr))
}

func (c *Conn) shut(how closure) {
	c.ours = how
	c.sendControl()
	c.interrupt()
}

var errLinger = timeoutError{fmt.Errorf("%w: the peer has not taken all that was written within Linger", syscall.ETIMEDOUT)}

// farewell replaces Linger once the peer has finished, and so needs no more data.
// It allows for one retry at the usual AckTimeout.
const farewell = time.Second

// deliver waits until the peer's adapter has acknowledged all that was sent, and then
// ends the connection. It waits briefly even for a peer that has finished: if our
// acknowledgement of that peer's last message was lost, our QP must be there to repeat it.
func (c *Conn) deliver(linger time.Duration) error {
	giveUp := time.Now().Add(linger)
	timer := time.AfterFunc(linger, c.locked(func() { c.end(errLinger) }))
	defer timer.Stop()
	for c.err == nil && (c.told != closedBoth || c.out.outstanding() > 0 || c.awaitsHangUp()) {
		if c.peerHasFinished() && time.Until(giveUp) > farewell {
			giveUp = time.Now().Add(farewell)
			timer.Reset(farewell)
		}
		c.await()
	}
	c.end(net.ErrClosed)
	if c.out.data.awaited && c.theirs != closedBoth {
		return c.err
	}
	return nil
}

// peerHasFinished reports whether the peer has closed, or may have: once both streams
// have ended, librdmacm closes without saying so.
func (c *Conn) peerHasFinished() bool {
	return c.theirs == closedBoth || (c.theirs == closedWrite || c.awaitsHangUp()) && c.told != notClosed && !c.out.end.awaited
}

// LocalAddr returns a [*net.TCPAddr], which is what users of a net.Conn expect.
// The port is the connection manager's, and except on iWARP has nothing to do with TCP's.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr is like [Conn.LocalAddr], for the peer.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

func (c *Conn) String() string { return fmt.Sprintf("stream from %v to %v", c.local, c.remote) }

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}
