package engine

import (
	"slices"
	"time"
)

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
	if d.holds--; d.holds == 0 {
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

// SetReordering has the end of each RDMA write to the device's memory arrive
// before its start, or stops that.
func (d *Device) SetReordering(on bool) {
	d.lock()
	defer d.unlock()
	d.reordering = on
}

// writeBackwards fills the second half of s, and after a pause the first. The
// whole fabric pauses, so that nothing overtakes the write.
func (s spans) writeBackwards(src spans) {
	const longEnoughToBeSeen = time.Millisecond
	length := 0
	for _, span := range s {
		length += len(span)
	}
	if length <= wordSize {
		s.move(copyToShared, 0, src)
		return
	}
	// The cut must not tear a word.
	lead := unaligned(s[0])
	cut := lead + (length-lead)/2&^(wordSize-1)
	if cut == 0 {
		cut = wordSize
	}
	first, second := src.cut(cut)
	s.move(copyToShared, cut, second)
	time.Sleep(longEnoughToBeSeen)
	s.move(copyToShared, 0, first)
}

// cut returns the bytes of s before an offset, and the rest.
func (s spans) cut(at int) (before, after spans) {
	for _, span := range s {
		n := min(at, len(span))
		before, after, at = append(before, span[:n]), append(after, span[n:]), at-n
	}
	return before, after
}
