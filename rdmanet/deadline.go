package rdmanet

import (
	"net"
	"time"
)

// A deadline belongs to a connection, under its lock.
type deadline struct {
	conn   *Conn
	at     time.Time
	passed bool
	timer  *time.Timer
}

func (d *deadline) init(c *Conn) {
	d.conn = c
	// The timer may be late for a deadline that has been replaced, so it looks again.
	d.timer = c.newTimer(func() { d.set(d.at) })
}

func (d *deadline) set(at time.Time) {
	d.at, d.passed = at, false
	if at.IsZero() {
		d.timer.Stop()
	} else if left := time.Until(at); left > 0 {
		d.timer.Reset(left)
	} else {
		d.passed = true
		d.conn.interrupt()
	}
}

// SetDeadline implements [net.Conn]. A call that times out leaves the connection usable.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*deadline) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ours == closedBoth {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		d.set(t)
	}
	return nil
}
