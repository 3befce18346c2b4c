package rdmanet

import "testing"

// ReverseByteOrder has new connections pass for those of a machine with the other
// byte order, until the test ends.
func ReverseByteOrder(t *testing.T) {
	bigEndian = !bigEndian
	t.Cleanup(func() { bigEndian = !bigEndian })
}

// Probe acts as if a keepalive were due.
func (c *Conn) Probe() { c.locked(c.probe)() }

// Answered reports whether the peer has been heard since the last probe.
func (c *Conn) Answered() (answered bool) {
	c.locked(func() { answered = c.unanswered == 0 })()
	return answered
}
