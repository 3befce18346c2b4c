package rdmanet

import "github.com/goverbs/goverbs/uverbs"

// The methods in this file need c.mu.

// receive takes a message whose write had the given length.
func (c *Conn) receive(m message, length int) error {
	switch {
	case m.kind() == kindData && c.theirs >= closedWrite:
		return violationf("wrote after the end of its stream")
	case m.kind() == kindData:
		c.carry(&c.readBuffer, length)
		return c.in.arrive(m, length, c.readBuffer.bytes(), c.landingBytes)
	case m.kind() == kindGrant && length == spanSize:
		// The peer can write the slot at any time, so only a copy is worth checking.
		copy(c.span[:], c.slotBytes[c.allowance.awaited*spanSize:])
		offer, err := decodeSpan(&c.span, c.flags.order())
		if err != nil {
			return err
		}
		if err := c.allowance.extend(offer); err != nil {
			return err
		}
		return c.allowance.renew(m)
	case m.kind() == kindGrant && length == 0:
		return c.allowance.renew(m)
	case m == messageDisconnect:
		c.theirs = closedBoth
		c.in.withdraw()
	case m == messageShutdown:
		c.theirs = max(c.theirs, closedWrite)
		c.in.withdraw()
	case m == messageRecall && c.peer.Flags.native():
		c.allowance.giveBack()
		c.owesReturn = true
	case m == messageReturn && c.recalled:
		c.in.withdraw()
		c.recalled = false
	case m.kind() != kindControl:
		return violationf("sent the unknown message %#x with %d bytes", uint32(m), length)
	}
	return nil
}

// sendControl posts what the peer is owed. What finds the queue full goes after the
// next completion.
func (c *Conn) sendControl() {
	for c.err == nil && c.out.hasControlRoom() {
		// A peer may exit on seeing the closure, before it has answered a probe.
		unconfirmed := c.probesRead && c.out.data.awaited
		switch {
		case c.told != c.ours && !unconfirmed:
			c.sendClosure()
		case (c.owesProbe || c.told != c.ours) && !c.out.probe.awaited:
			c.sendProbe()
		case c.told == closedBoth:
			return
		case c.owesReturn:
			c.owesReturn = false
			c.sendMessage(messageReturn, false)
		case c.readBuffer.idleButLocked() && c.in.offeredDirectly() && c.peer.Flags.native() && !c.recalled:
			c.recalled = true
			c.sendMessage(messageRecall, false)
		case c.theirs == notClosed && !c.recalled && c.in.canPromise(c.offersDirectly()):
			c.sendOffer()
		case c.theirs == notClosed && c.in.owesCredits():
			c.sendMessage(c.in.grant(), false)
		default:
			return
		}
	}
}

func (c *Conn) sendClosure() {
	m := messageShutdown
	if c.ours == closedBoth {
		m = messageDisconnect
	}
	c.sendMessage(m, true)
	if c.told == notClosed {
		c.out.end = c.out.last()
	}
	c.told, c.owesProbe = c.ours, c.probesRead
}

func (c *Conn) sendProbe() {
	wr := c.probe()
	c.post(&wr, true)
	c.out.probe, c.owesProbe = c.out.last(), false
}

func (c *Conn) offersDirectly() bool { return c.readBuffer.busy && c.readBuffer.region != nil }

// promise makes the next offer, which must be possible.
func (c *Conn) promise() span {
	o, region := c.in.promise(c.offersDirectly()), c.landing
	if o.direct {
		region = c.readBuffer.region
	}
	return spanOf(region.Slice(o.offset, o.offset+o.left))
}

func (c *Conn) sendOffer() {
	c.promise().encode(&c.span, c.peer.Flags.order())
	slot := span{c.peer.Slots.Addr + uint64(c.peerSlot)*spanSize, c.peer.Slots.Key, spanSize}
	c.peerSlot = (c.peerSlot + 1) % c.peer.Slots.Len
	c.post(&uverbs.SendWR{Op: uverbs.OpWriteImm, Imm: uint32(c.in.grant()), Inline: c.span[:], Remote: slot.remote()}, false)
}

// sendMessage posts a message that comes with no bytes.
func (c *Conn) sendMessage(m message, awaited bool) {
	c.post(&uverbs.SendWR{Op: uverbs.OpWriteImm, Imm: uint32(m)}, awaited)
}

// post sends a request that has room. One that is awaited is sure to have a completion.
func (c *Conn) post(wr *uverbs.SendWR, awaited bool) {
	// A probe's slice is no part of the write buffer.
	isMessage, held := wr.Op == uverbs.OpWriteImm, 0
	if isMessage {
		held = wr.Local.Len()
	}
	if signal := c.out.add(uint32(held), awaited); !signal {
		wr.Flags = uverbs.Unsignaled
	}
	wr.ID = c.out.posted.id()
	var err error
	switch {
	case !isMessage:
		_, err = c.qp.PostSend(*wr)
	case c.mailbox != nil:
		err = c.postApart(wr)
	default:
		c.out.message = c.out.last()
		_, err = c.qp.PostSend(*wr)
	}
	if err != nil {
		c.end(err)
	}
}
