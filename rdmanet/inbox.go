package rdmanet

// controlReserve is how many receives are kept for messages other than data, which
// the protocol's credits do not count. A message that finds no receive holds up
// everything behind it, keepalives too, until the peer's program looks at its queue.
const controlReserve = 8

// An inbox accounts for the read buffer, which is a ring. The peer is offered room
// piece by piece, and fills it in order with no gaps.
type inbox struct {
	size int
	// At the offset start are buffered bytes, which wait for Read. After them is the
	// room that has been promised to the peer.
	start, buffered, promised int
	// behind says that the last Read left bytes in the ring.
	behind bool
	// offers divide the promised room. The peer fills offers[current], then the other.
	offers  [slotCount]offer
	current int
	// window is how many data messages the peer may send beyond those that have
	// arrived. arrived counts those, and granted is its value at the last grant.
	window, arrived, granted uint16
}

// An offer is room for left more bytes at an offset: in the ring itself if it is
// direct, and otherwise in the landing.
type offer struct {
	offset, left int
	direct       bool
}

// Each of the two offers has a half of the landing to itself.
const landingHalf = maxLanding / slotCount

func newInbox(size, receives int) inbox {
	return inbox{size: size &^ 1, window: uint16(receives - controlReserve)}
}

func (in *inbox) wrap(offset int) int {
	if offset >= in.size {
		return offset - in.size
	}
	return offset
}

// arrive takes a data message whose write had the given length, and moves to the
// ring what was written to the landing.
func (in *inbox) arrive(m message, length int, ring, landing []byte) error {
	if length != m.number() {
		return violationf("wrote %d bytes and announced %d", length, m.number())
	}
	if length > in.promised {
		return violationf("wrote %d bytes with room for %d", length, in.promised)
	}
	in.arrived++
	for length > 0 {
		o := &in.offers[in.current]
		n := min(length, o.left)
		if !o.direct {
			copy(ring[in.wrap(in.start+in.buffered):], landing[o.offset:o.offset+n])
		}
		o.offset, o.left = o.offset+n, o.left-n
		in.buffered, in.promised = in.buffered+n, in.promised-n
		length -= n
		if o.left == 0 {
			in.current = (in.current + 1) % slotCount
		}
	}
	return nil
}

func (in *inbox) consume(n int) {
	in.start = in.wrap(in.start + n)
	in.buffered -= n
	in.behind = in.buffered > 0
}

// nextPlace returns the index in offers of the next offer.
func (in *inbox) nextPlace() int {
	if in.promised == 0 {
		return in.current
	}
	return (in.current + 1) % slotCount
}

// nextOffer ends at the middle or the end of the ring, if not before.
func (in *inbox) nextOffer(direct bool) offer {
	half, offset := in.size/2, in.wrap(in.start+in.buffered+in.promised)
	length := half - offset%half
	// After Read has caught up, the peer can write the whole ring, wherever that starts.
	// A reader that is behind makes room bit by bit, which is not worth an offer each.
	if in.promised == 0 && !in.behind {
		length = min(length, in.size-in.buffered)
	}
	if direct {
		return offer{offset, length, true}
	}
	share := min(half, landingHalf)
	return offer{in.nextPlace() * share, min(length, share), false}
}

// canPromise reports whether the peer has a slot for the next offer, and the ring has room.
func (in *inbox) canPromise(direct bool) bool {
	room := in.size - in.buffered - in.promised
	return room > 0 && in.offers[in.nextPlace()].left == 0 && in.nextOffer(direct).left <= room
}

func (in *inbox) promise(direct bool) offer {
	o := in.nextOffer(direct)
	in.offers[in.nextPlace()] = o
	in.promised += o.left
	return o
}

// withdraw forgets the offers, which the peer will not use.
func (in *inbox) withdraw() { in.offers, in.promised = [slotCount]offer{}, 0 }

// offeredDirectly reports whether the peer may still write the ring itself.
func (in *inbox) offeredDirectly() bool {
	for _, o := range in.offers {
		if o.direct && o.left > 0 {
			return true
		}
	}
	return false
}

func (in *inbox) owesCredits() bool { return in.arrived-in.granted >= in.window/2 }

// grant renews the peer's credits. Unlike librdmacm, which keeps a record of each
// message until it is read, we can do so as soon as messages have arrived.
func (in *inbox) grant() message {
	in.granted = in.arrived
	return kindGrant | message(in.arrived+in.window)
}
