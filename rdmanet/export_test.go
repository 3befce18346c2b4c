package rdmanet

import "testing"

// ReverseByteOrder has new connections pass for those of a machine with the other
// byte order, until the test ends.
func ReverseByteOrder(t *testing.T) {
	bigEndian = !bigEndian
	t.Cleanup(func() { bigEndian = !bigEndian })
}

// Probe acts as if a keepalive were due.
func (c *Conn) Probe() { c.tick() }

// EndPeriod acts as if the time in which the buffers' use is measured were over.
func (c *Conn) EndPeriod() { c.locked(c.reviewBuffers)() }

// ExtendPeriod keeps a period that has begun from ending.
func (c *Conn) ExtendPeriod() { c.locked(func() { c.review.Stop() })() }

// Locked reports which of the buffers are locked.
func (c *Conn) Locked() (read, write bool) {
	c.locked(func() { read, write = c.readBuffer.region != nil, c.writeBuffer.region != nil })()
	return read, write
}

// UseReceives sends n messages that the peer ignores. Each takes one of its receives.
func (c *Conn) UseReceives(n int) {
	c.locked(func() {
		for range n {
			c.sendMessage(kindControl+1, true)
		}
	})()
}

// Answered reports whether the peer has been heard since the last probe.
func (c *Conn) Answered() (answered bool) {
	c.locked(func() { answered = c.silence.ticks == 0 })()
	return answered
}

// Idle reports whether every request has been acknowledged.
func (c *Conn) Idle() (idle bool) {
	c.locked(func() { idle = c.out.outstanding() == 0 })()
	return idle
}

// PeerHasFinished reports whether Close would cut its wait short.
func (c *Conn) PeerHasFinished() (finished bool) {
	c.locked(func() { finished = c.peerHasFinished() })()
	return finished
}
