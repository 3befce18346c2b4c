package rdmanet

import (
	"errors"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// iWARP has no immediates, so there a message is a small send, which follows its write.
// And a request completes once TCP has it, so only a read shows that the peer is there.
//
// The methods of Conn in this file need c.mu.

const (
	messageSize = 4
	// withSpan marks a grant that follows the write of a span. librdmacm ignores it.
	withSpan message = 1 << 16
)

// A mailbox has a place for the message of each receive, and a last one for probes to read into.
type mailbox struct {
	*uverbs.MR
	places, next int
}

func newMailbox(pd *uverbs.PD, receives int) (*mailbox, error) {
	region, err := pd.Alloc((receives+1)*messageSize, uverbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	return &mailbox{MR: region, places: receives}, nil
}

func (m *mailbox) place(i int) uverbs.Slice { return m.Slice(i*messageSize, (i+1)*messageSize) }

// close succeeds if receives still hold the mailbox, which then goes with their QP. That
// is so after a dial that the kernel has yet to give up.
func (m *mailbox) close() error {
	if err := m.Close(); !errors.Is(err, uverbs.ErrInUse) {
		return err
	}
	return nil
}

// postReceives relies on receives ending in order.
func (m *mailbox) postReceives(qp *uverbs.QP, n int) error {
	for range n {
		if err := qp.Recv(uint64(m.next), m.place(m.next)); err != nil {
			return err
		}
		m.next = (m.next + 1) % m.places
	}
	return nil
}

// adaptToIWARP precedes a connection's first message.
func (c *Conn) adaptToIWARP(listener bool) {
	c.out.depth /= 2
	if c.peer.Flags.native() {
		// Either end's options may forbid reads, and a C peer's keys always do.
		attr, err := c.qp.Query()
		c.probesRead = err == nil && attr.ReadDepth > 0
	} else {
		// A message that finds no receive ends the connection, and C posts them late.
		c.allowance.reserve = c.peer.Credits / 2
	}
	if listener {
		c.letDialerSpeak()
	}
}

// firstMessageWait is how long the dialer's kernel is given to take in our greeting.
const firstMessageWait = 250 * time.Millisecond

// letDialerSpeak waits for the first message, since one of ours that arrives with our
// greeting aborts the dial. This package sends one at once, but a C program may never.
func (c *Conn) letDialerSpeak() {
	defer time.AfterFunc(firstMessageWait, c.locked(c.interrupt)).Stop()
	c.poll()
}

// postApart posts what would be a write with an immediate.
func (c *Conn) postApart(wr *uverbs.SendWR) error {
	m, length := message(wr.Imm), wr.Local.Len()+len(wr.Inline)
	if m.kind() == kindGrant && length != 0 {
		m |= withSpan
	}
	c.peer.Flags.order().PutUint32(c.message[:], uint32(m))
	requests := [...]uverbs.SendWR{
		{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: wr.Local, Inline: wr.Inline, Remote: wr.Remote},
		{ID: wr.ID, Op: uverbs.OpSend, Flags: wr.Flags, Inline: c.message[:]},
	}
	_, err := c.qp.PostSend(requests[1-min(length, 1):]...)
	return err
}

// receiveApart takes a message that came as a send, and works out how long its write was.
func (c *Conn) receiveApart(wc *uverbs.Completion) error {
	if wc.Len != messageSize {
		return violationf("sent a message of %d bytes", wc.Len)
	}
	order := c.flags.order()
	m := message(order.Uint32(c.mailbox.place(int(wc.ID)).Bytes()))
	if m.kind() == kindData {
		return c.receive(m, m.number())
	}
	// librdmacm does not say which grants have a span, but all its spans are as long as its first.
	slot := c.slotBytes[c.allowance.awaited*spanSize:][:spanSize]
	offered := m&withSpan != 0 || !c.peer.Flags.native() && order.Uint32(slot[spanLenOffset:]) == c.peer.Buffer.Len
	if m.kind() != kindGrant || !offered {
		return c.receive(m, 0)
	}
	// The peer writes this slot again only after we have used the span.
	defer clear(slot)
	return c.receive(m, spanSize)
}

// probe returns a request that needs nothing of the peer's program.
func (c *Conn) probe() uverbs.SendWR {
	if !c.probesRead {
		return uverbs.SendWR{Op: uverbs.OpWrite}
	}
	// Soft-iWARP mishandles an empty read that has to queue.
	from := span{c.peer.Slots.Addr, c.peer.Slots.Key, messageSize}
	return uverbs.SendWR{Op: uverbs.OpRead, Local: c.mailbox.place(c.mailbox.places), Remote: from.remote()}
}

// awaitsHangUp reports whether only the peer's closing can show that it has everything.
// If we closed first, its next grant would make our TCP drop what it has yet to send.
func (c *Conn) awaitsHangUp() bool {
	return c.mailbox != nil && !c.probesRead && c.theirs != closedBoth
}
