package engine

import "slices"

// SetIsolated cuts the device off from the others, or joins it again. Address handles
// can still be made, as they can where a security group drops the traffic.
func (d *Device) SetIsolated(isolated bool) {
	d.lock()
	defer d.unlock()
	d.isolated = isolated
	d.fabric.unblock()
}

// SetReordering has each read or write of the device's memory reach its end before
// its start, or stops that.
func (d *Device) SetReordering(on bool) {
	d.lock()
	defer d.unlock()
	d.reordering = on
}

// Hold keeps the device's completions back until a matching Release. Those before a
// QP's reset or destruction come regardless, since a driver collects them then.
func (d *Device) Hold() {
	d.lock()
	defer d.unlock()
	d.holds++
}

// Release undoes one Hold.
func (d *Device) Release() {
	d.lock()
	defer d.unlock()
	if d.holds--; d.holds == 0 {
		for _, c := range d.cqs.slots {
			d.release(c.object, len(c.object.held))
		}
	}
}

// release delivers the first n completions that were kept back.
func (d *Device) release(c *cq, n int) {
	for i := range n {
		d.deliver(c, &c.held[i])
	}
	c.held = slices.Delete(c.held, 0, n)
}

// releaseCompletions delivers what was kept back for q, and all before it.
func (q *qp) releaseCompletions() {
	for _, c := range [...]*cq{q.sendCQ, q.receiveCQ} {
		n := len(c.held)
		for n > 0 && c.held[n-1].qp != q.Number {
			n--
		}
		q.dev.release(c, n)
	}
}
