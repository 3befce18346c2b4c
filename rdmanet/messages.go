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
	for c.err == nil && c.told != closedBoth && c.out.hasControlRoom() {
		switch {
		case c.told != c.ours:
			c.sendClosure()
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
		case c.owesProbe:
			c.owesProbe = false
			c.post(&uverbs.SendWR{Op: uverbs.OpWrite}, true)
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
	c.told = c.ours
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
	signal := c.out.add(uint32(wr.Local.Len()), awaited)
	if !signal {
		wr.Flags = uverbs.Unsignaled
	}
	wr.ID = c.out.posted.id()
	if wr.Op == uverbs.OpWriteImm {
		c.out.message = c.out.last()
	}
	if _, err := c.qp.PostSend(*wr); err != nil {
		c.end(err)
	}
}
