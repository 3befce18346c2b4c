package rdmanet

import (
	"context"
	"net"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// newConn returns a connection that has yet to be opened and started.
func newConn(config Config) *Conn {
	c := &Conn{
		config: config, flags: hostFlags(),
		in:       newInbox(config.ReadBuffer, config.QueueDepth),
		out:      outbox{depth: uint32(config.sendDepth()), size: uint32(min(config.WriteBuffer, maxStage))},
		released: make(chan struct{}),
	}
	c.readBuffer = buffer{size: c.in.size, access: uverbs.RemoteWrite}
	c.writeBuffer = buffer{size: config.WriteBuffer, access: uverbs.NoAccess}
	c.review = c.newTimer(c.reviewBuffers)
	c.lifetime, c.endLifetime = context.WithCancel(context.Background())
	c.changed.L, c.vacant.L, c.reading.handed.L, c.writing.handed.L = &c.mu, &c.mu, &c.mu, &c.mu
	c.pollContext, c.cancelPoll = context.WithCancel(context.Background())
	c.readDeadline.init(c)
	c.writeDeadline.init(c)
	return c
}

// greet makes the first offer, and returns the greeting that carries it.
func (c *Conn) greet() []byte {
	slots := spanOf(c.slots())
	slots.Len = slotCount
	return greeting{
		Version: protocolVersion, Flags: c.flags, Credits: c.in.window,
		Slots: slots, Buffer: c.promise(),
	}.encode()
}

// start takes over an established link.
func (c *Conn) start(link *cm.Conn, peer greeting, listener bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link, c.peer, c.allowance = link, peer, newAllowance(peer)
	c.local, c.remote = net.TCPAddrFromAddrPort(link.LocalAddr()), net.TCPAddrFromAddrPort(link.RemoteAddr())
	// The greeting stands for the first slot. This makes an offer in the second.
	c.peerSlot = 1
	if c.mailbox != nil {
		c.adaptToIWARP(listener)
	}
	c.sendControl()
	if c.config.KeepAlive > 0 {
		c.keepAlive = time.AfterFunc(c.config.KeepAlive, c.tick)
	}
	go c.attend()
}
