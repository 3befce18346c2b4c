package engine

import "slices"

// Mischief is harm done on purpose to what a device's user QPs send. Each
// count runs down in turn, in the order of the fields.
type Mischief struct {
	// Spare lets this many transmissions pass.
	Spare int
	// Drop loses this many transmissions. RC sends a lost message again after
	// its timeout, and that counts as another.
	Drop int
	// Corrupt inverts the last byte of this many payloads, with no error on
	// either side. Messages without a payload do not count.
	Corrupt int
}

// SetMischief replaces whatever mischief is left to do.
func (d *Device) SetMischief(m Mischief) {
	d.lock()
	defer d.unlock()
	d.mischief = m
}

// interfere reports whether m is lost, and may mark it to be corrupted.
func (d *Device) interfere(m *message) (lost bool) {
	switch left := &d.mischief; {
	case m.from.Kernel:
	case left.Spare > 0:
		left.Spare--
	case left.Drop > 0:
		left.Drop--
		return true
	case left.Corrupt > 0 && m.length > 0:
		m.corrupt = true
	}
	return false
}

// SetIsolated cuts a device off from all others, or joins it to them again. Its
// links stay up.
func (d *Device) SetIsolated(isolated bool) {
	d.lock()
	defer d.unlock()
	d.isolated, d.fabric.changed = isolated, true
}

// Hold keeps the device's completions back until a matching Release. Those that a
// driver counts on come regardless: the ones before a QP's reset, its destruction
// or its last-WQE event.
func (d *Device) Hold() {
	d.lock()
	defer d.unlock()
	d.holds++
}

// Release undoes one Hold.
func (d *Device) Release() {
	d.lock()
	defer d.unlock()
	d.holds--
	if d.holds == 0 {
		for _, c := range d.cqs.objects {
			c.release(len(c.held))
		}
	}
}

// release delivers the first n completions that were kept back.
func (c *cq) release(n int) {
	for i := range n {
		c.deliver(&c.held[i])
	}
	c.held = slices.Delete(c.held, 0, n)
}

// releaseCompletions delivers what was kept back for q, and all before it.
func (q *qp) releaseCompletions() {
	for _, c := range []*cq{q.sendCQ, q.receiveCQ} {
		if c == nil {
			continue
		}
		n := len(c.held)
		for n > 0 && cqeQP.Uint32(c.held[n-1].entry[:]) != q.number {
			n--
		}
		c.release(n)
	}
}

// SetReordering has each RDMA write or read of the device's memory reach its end
// before its start, or stops that.
func (d *Device) SetReordering(on bool) {
	d.lock()
	defer d.unlock()
	d.reordering = on
}
