package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// Whoever needs a completion polls for it, and handles those of the others too, so
// a busy connection hands nothing from one goroutine to another. When nobody has
// polled for a while, the connection's own goroutine, its attendant, takes over.
//
// Except for attend and wait, the methods in this file need c.mu.

// attendAfter is how long a connection goes unpolled before the attendant steps in.
const attendAfter = 10 * time.Millisecond

// await returns when something may have changed.
func (c *Conn) await() {
	c.awaits++
	if c.polling {
		c.changed.Wait()
	} else {
		c.poll()
	}
	c.awaits++
}

func (c *Conn) poll() {
	c.polling = true
	ctx := c.pollContext
	c.mu.Unlock()
	succeeded, err := c.wait(ctx)
	c.mu.Lock()
	c.polling = false
	if len(succeeded) > 0 && c.err == nil {
		received, violation := c.handle(succeeded)
		err = cmp.Or(violation, err)
		if err == nil {
			err = c.postReceives(received)
		}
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

// wait returns a batch of completions up to its first failure, and the reason for that.
func (c *Conn) wait(ctx context.Context) ([]uverbs.Completion, error) {
	n, err := c.cq.Wait(ctx, c.completions[:])
	for i := range n {
		if wc := &c.completions[i]; wc.Status != uverbs.StatusSuccess {
			return c.completions[:i], c.explain(wc)
		}
	}
	return c.completions[:n], err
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
		case c.awaits == seen && c.polling:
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
	c.releaseErr = errors.Join(c.link.Close(), c.queues.close(), c.unlockShare(c.readBuffer.region), c.unlockShare(c.writeBuffer.region))
	close(c.released)
}

// handle takes successful completions, and returns how many were of receives.
func (c *Conn) handle(completions []uverbs.Completion) (received int, err error) {
	c.silence.ticks = 0
	for i := range completions {
		switch wc := &completions[i]; {
		case wc.Op == uverbs.OpRecvWrite:
			err = c.receive(message(wc.Imm), wc.Len)
		case wc.Op != uverbs.OpRecv:
			c.out.ack(markOf(wc.ID), wc.Op == uverbs.OpRead || !c.probesRead)
			continue
		case c.mailbox != nil:
			err = c.receiveApart(wc)
		default:
			err = violationf("used a send, not an RDMA write")
		}
		if err != nil {
			return 0, err
		}
		received++
	}
	return received, nil
}
