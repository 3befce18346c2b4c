package rdmanet

// An allowance is what the peer has let us send.
type allowance struct {
	// spans are our own copies of the peer's slots. A used one has no Len.
	spans [slotCount]span
	// current is the span being filled, and awaited the slot that the peer writes next.
	current, awaited int
	// sent counts data messages, and limit is the count that the peer allows. Both wrap around.
	sent, limit uint16
	// window is the most credits that the peer gives at once. Of those, reserve are
	// left unused, so that the peer has receives for other messages.
	window, reserve uint16
}

func newAllowance(peer greeting) allowance {
	// A peer renews credits when half are used, so no more can be held back.
	reserve := min(peer.Credits/2, max(controlReserve, peer.Credits/4))
	return allowance{spans: [slotCount]span{peer.Buffer}, awaited: 1, window: peer.Credits, reserve: reserve, limit: peer.Credits}
}

// room returns how long the next data message may be.
func (a *allowance) room() uint32 {
	if a.limit-a.sent <= a.reserve {
		return 0
	}
	return a.spans[a.current].Len
}

// take returns where a message goes that has room.
func (a *allowance) take(length uint32) span {
	s := &a.spans[a.current]
	taken := span{s.Addr, s.Key, length}
	s.Addr += uint64(length)
	s.Len -= length
	if s.Len == 0 {
		a.current = (a.current + 1) % slotCount
	}
	a.sent++
	return taken
}

func (a *allowance) renew(m message) error {
	limit := uint16(m.number())
	if credits := limit - a.sent; credits > a.window {
		return violationf("granted %d credits of a possible %d", credits, a.window)
	}
	a.limit = limit
	return nil
}

func (a *allowance) extend(s span) error {
	if a.spans[a.awaited].Len != 0 {
		return violationf("offered more than %d buffers at once", slotCount)
	}
	a.spans[a.awaited] = s
	a.awaited = (a.awaited + 1) % slotCount
	return nil
}

// giveBack forgets the spans that the peer has offered.
func (a *allowance) giveBack() { a.spans, a.current = [slotCount]span{}, a.awaited }

// A mark is a point in the send queue: the requests up to it, and the bytes of the
// write buffer that they use. Both wrap around. It serves as a request's ID.
type mark struct{ requests, bytes uint32 }

func (m mark) id() uint64   { return uint64(m.requests)<<32 | uint64(m.bytes) }
func markOf(id uint64) mark { return mark{uint32(id >> 32), uint32(id)} }

// An outbox accounts for the send queue, and for the ring that its requests send
// from: the write buffer or the stage.
type outbox struct {
	depth, size uint32
	// next is the offset of the first free byte.
	next uint32
	// signaled is the last request that asked for a completion, and acked the last that had one.
	posted, signaled, acked mark
	// data is for the last request that carried part of the stream, end for the one
	// that ended it, and message for the last that can wait for one of the peer's receives.
	data, end, message, probe receipt
}

// A receipt follows one request until the peer's adapter has acknowledged it.
type receipt struct {
	request uint32
	awaited bool
}

// ack takes the number of an acknowledged request. The numbers wrap around.
func (r *receipt) ack(request uint32) { r.awaited = r.awaited && int32(request-r.request) < 0 }

// controlSlots of the send queue are closed to data.
const controlSlots = 4

// room returns how long the next data message may be. Half of the buffer can be
// filled while the other is on its way.
func (o *outbox) room(inline bool) uint32 {
	switch {
	case o.outstanding() >= o.depth-controlSlots:
		return 0
	case inline:
		return maxInline
	}
	return min(o.size-(o.posted.bytes-o.acked.bytes), o.size-o.next, o.size/2)
}

// hasControlRoom leaves a slot for a writer that has seen room and is now copying.
func (o *outbox) hasControlRoom() bool { return o.outstanding() < o.depth-1 }

func (o *outbox) outstanding() uint32 { return o.posted.requests - o.acked.requests }

// holdsBytes reports whether a request may still be reading the ring.
func (o *outbox) holdsBytes() bool { return o.posted.bytes != o.acked.bytes }

// moveTo starts on another ring. Bytes held in the old one count against it until
// they are acknowledged, so it must be larger if there are any.
func (o *outbox) moveTo(size int) { o.size, o.next = uint32(size), 0 }

// add counts a request that uses n bytes of the buffer, and reports whether it needs
// a completion. Those cost wake-ups, so they come just often enough that a full
// queue or buffer always awaits one.
func (o *outbox) add(n uint32, awaited bool) (signal bool) {
	o.posted = mark{o.posted.requests + 1, o.posted.bytes + n}
	o.next += n
	if o.next == o.size {
		o.next = 0
	}
	signal = awaited || o.posted.requests-o.signaled.requests >= o.depth/2 || o.posted.bytes-o.signaled.bytes >= o.size/2
	if signal {
		o.signaled = o.posted
	}
	return signal
}

// last returns a receipt for the request that was added last.
func (o *outbox) last() receipt { return receipt{o.posted.requests, true} }

// ack takes a completion, which may or may not show that the peer has the requests.
func (o *outbox) ack(m mark, arrived bool) {
	o.acked = m
	if arrived {
		for _, r := range [...]*receipt{&o.data, &o.end, &o.message, &o.probe} {
			r.ack(m.requests)
		}
	}
}
