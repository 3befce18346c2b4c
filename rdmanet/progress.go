package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// Whoever needs a completion polls for it, and handles those of the others too, so
// a busy connection hands nothing from one goroutine to another. When nobody has
// polled for a while, the connection's own goroutine, its attendant, takes over.
//
// Except for attend, the methods in this file need c.mu.

const (
	// attendAfter is how long a connection goes unpolled before the attendant steps in.
	attendAfter = 10 * time.Millisecond
	// maxUnanswered probes are tolerated. More than one, so that a process that
	// was suspended has time to find the answer.
	maxUnanswered = 3
)

// await returns when something may have changed.
func (c *Conn) await() {
	c.awaits++
	if c.polling {
		c.changed.Wait()
	} else {
		c.poll()
	}
}

func (c *Conn) poll() {
	c.polling = true
	ctx := c.pollContext
	c.mu.Unlock()
	n, err := c.cq.Wait(ctx, c.completions[:])
	c.mu.Lock()
	c.polling = false
	if err == nil && c.err == nil {
		err = c.handle(c.completions[:n])
	}
	if err != nil && !errors.Is(err, context.Canceled) {
		c.end(err)
	}
	if c.err == nil {
		c.unlockIdle()
	}
	c.sendControl()
	c.changed.Broadcast()
	c.vacant.Signal()
}

// interrupt makes every waiter look again, by way of the one that polls. The next
// context is made here so that waiting allocates nothing.
func (c *Conn) interrupt() {
	if c.polling {
		c.cancelPoll()
		c.pollContext, c.cancelPoll = context.WithCancel(context.Background())
	}
}

// end stops the connection, and has the attendant release it. The first cause stays.
func (c *Conn) end(cause error) {
	if c.err == nil {
		c.err = cause
		c.endLifetime()
		c.interrupt()
	}
}

// locked wraps a timer's function.
func (c *Conn) locked(f func()) func() {
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		f()
	}
}

// newTimer returns a timer that is not running, and calls f with c.mu held.
func (c *Conn) newTimer(f func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, c.locked(f))
	timer.Stop()
	return timer
}

// attend keeps the connection going while the program does not, and releases it.
func (c *Conn) attend() {
	pause := time.NewTimer(attendAfter)
	c.mu.Lock()
	for seen := c.awaits; c.err == nil; {
		switch {
		case c.polling:
			c.vacant.Wait()
		case c.awaits == seen:
			c.poll()
		default:
			seen = c.awaits
			c.mu.Unlock()
			pause.Reset(attendAfter)
			select {
			case <-pause.C:
			case <-c.lifetime.Done():
			}
			c.mu.Lock()
		}
	}
	if c.keepAlive != nil {
		c.keepAlive.Stop()
	}
	c.review.Stop()
	c.mu.Unlock()
	c.background.Wait()
	c.releaseErr = errors.Join(c.link.Close(), c.queues.close(), unlockShare(c.readBuffer.region), unlockShare(c.writeBuffer.region))
	close(c.released)
}

// probe does not leave a dead peer to the adapter's retries, which may never run
// out: the dialer chooses their number, and rxe takes 7 to mean for ever.
func (c *Conn) probe() {
	if c.unanswered == maxUnanswered {
		c.end(syscall.ETIMEDOUT)
	}
	if c.err == nil {
		c.unanswered++
		c.owesProbe = true
		c.sendControl()
		c.keepAlive.Reset(c.config.KeepAlive)
	}
}

func (c *Conn) handle(completions []uverbs.Completion) error {
	c.unanswered = 0
	received := 0
	for i := range completions {
		switch wc := &completions[i]; {
		case wc.Status != uverbs.StatusSuccess:
			return c.failure(wc)
		case wc.Op == uverbs.OpRecvWrite:
			if err := c.receive(message(wc.Imm), wc.Len); err != nil {
				return err
			}
			received++
		case wc.Op == uverbs.OpRecv:
			return violationf("used a send, not an RDMA write")
		default:
			c.out.ack(markOf(wc.ID))
		}
	}
	return c.postReceives(received)
}

// failure explains a failed completion. A disconnection arrives as one too, and so
// after everything that the peer sent before it.
func (c *Conn) failure(wc *uverbs.Completion) error {
	switch err := c.link.Err(); {
	case errors.Is(err, uverbs.ErrDeviceRemoved):
		return err
	case wc.Status == uverbs.StatusFlushed:
		return syscall.ECONNRESET
	case wc.Status == uverbs.StatusRetryExceeded:
		return syscall.ETIMEDOUT
	}
	return fmt.Errorf("%w: %w", syscall.ECONNRESET, wc.Err())
}
