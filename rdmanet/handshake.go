package rdmanet

import (
	"context"
	"net"
	"time"

	"github.com/goverbs/goverbs/cm"
)

// newConn returns a connection that has yet to be opened and started.
func newConn(config Config) *Conn {
	c := &Conn{
		config: config, flags: hostFlags(),
		in:    newInbox(config.ReadBuffer, config.QueueDepth),
		out:   outbox{depth: uint32(config.QueueDepth), size: uint32(config.WriteBuffer)},
		ended: make(chan struct{}), released: make(chan struct{}),
	}
	c.changed.L, c.vacant.L = &c.mu, &c.mu
	c.pollContext, c.cancelPoll = context.WithCancel(context.Background())
	c.readDeadline.init(c)
	c.writeDeadline.init(c)
	return c
}

func (c *Conn) greeting() greeting {
	slots := spanOf(c.slots())
	slots.Len = slotCount
	return greeting{
		Version: protocolVersion, Flags: c.flags, Credits: c.in.window,
		Slots: slots, Buffer: spanOf(c.incoming.Slice(0, c.in.half())),
	}
}

// start takes over an established link.
func (c *Conn) start(link *cm.Conn, peer greeting) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link, c.peer, c.allowance = link, peer, newAllowance(peer)
	c.local, c.remote = net.TCPAddrFromAddrPort(link.LocalAddr()), net.TCPAddrFromAddrPort(link.RemoteAddr())
	// The greeting stands for the first slot. This offers the buffer's second half.
	c.peerSlot = 1
	c.sendControl()
	if c.config.KeepAlive > 0 {
		c.keepAlive = time.AfterFunc(c.config.KeepAlive, c.locked(c.probe))
	}
	go c.attend()
}
