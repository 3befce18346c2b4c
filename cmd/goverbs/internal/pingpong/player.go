package pingpong

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// qkey is that of ibv_ud_pingpong.
const qkey = 0x11111111

// player is one end of the exchange.
type player struct {
	*options
	dev  *adapter.Adapter
	cq   *uverbs.CQ
	link *adapter.Link
	send uverbs.SendWR
	recv uverbs.RecvWR
	// inbox is the part of recv that follows a datagram's header.
	inbox []byte

	exchanges atomic.Int64
}

func newPlayer(a *adapter.Adapter, o *options) (p *player, err error) {
	p = &player{options: o, dev: a}
	config := uverbs.QPConfig{
		Type: o.transport, Port: a.Port.Number, Source: a.Chosen, SendDepth: 1, RecvDepth: o.depth, SingleOwner: true, ScatterToCQE: true,
	}
	header := 0
	if o.transport == uverbs.UD {
		if o.size > int(a.Port.MTU) {
			return nil, fmt.Errorf("a datagram of %d bytes exceeds the port's MTU of %d", o.size, a.Port.MTU)
		}
		header, config.QKey = uverbs.GRHLen, qkey
	}
	p.cq, err = a.NewCQ(uverbs.CQConfig{Depth: o.depth + 1, Spin: -1, SingleOwner: true})
	if err != nil {
		return nil, err
	}
	config.SendCQ = p.cq
	p.link, err = a.NewLink(config)
	if err != nil {
		return nil, err
	}

	p.recv.Local, err = p.alloc(header + o.size)
	if err != nil {
		return nil, err
	}
	// Sending from the inbox returns the client's marks, for it to check.
	outbox := p.recv.Local.Slice(header, header+o.size)
	p.inbox = outbox.Bytes()
	if o.check {
		fill(p.inbox, poison)
		outbox, err = p.alloc(o.size)
		if err != nil {
			return nil, err
		}
	}
	// ibv_xsrq_pingpong has no -c, so there one end checks without the other.
	if o.check || o.xrc() {
		markPages(outbox.Bytes())
	}
	p.send = uverbs.SendWR{Op: uverbs.OpSend, Local: outbox}
	if o.size <= p.link.QP.Config().MaxInline {
		p.send = uverbs.SendWR{Op: uverbs.OpSend, Inline: outbox.Bytes()}
	}
	for range o.depth {
		if err := p.link.PostRecv(p.recv); err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (p *player) alloc(size int) (uverbs.Slice, error) {
	mr, err := p.dev.PD.Alloc(max(size, 1), uverbs.LocalWrite)
	if err != nil {
		return uverbs.Slice{}, err
	}
	fill(mr.Bytes(), filler)
	return mr.Slice(0, size), nil
}

// meet swaps addresses with the peer, and connects to it.
func (p *player) meet(conn net.Conn, out io.Writer) error {
	if err := conn.SetDeadline(time.Now().Add(p.peer.Timeout)); err != nil {
		return err
	}
	if p.peer.IsClient() {
		return p.greet(conn, out)
	}
	return p.answer(conn, out)
}

// part keeps the QPs of XRC until the peer has finished too.
func (p *player) part(conn net.Conn) error {
	if !p.xrc() {
		return nil
	}
	if err := conn.SetDeadline(time.Now().Add(p.peer.Timeout)); err != nil {
		return err
	}
	if _, err := io.WriteString(conn, farewell); err != nil {
		return err
	}
	return readWord(conn, farewell)
}

func (p *player) greet(conn net.Conn, out io.Writer) error {
	local, source, err := p.address(conn, uverbs.GID{})
	if err != nil {
		return err
	}
	if err := writeAddress(conn, local, p.xrc()); err != nil {
		return err
	}
	remote, err := readAddress(conn, p.xrc())
	if err != nil {
		return err
	}
	if err := p.connect(out, local, remote, source); err != nil || p.xrc() {
		return err
	}
	_, err = io.WriteString(conn, confirmation)
	return err
}

func (p *player) answer(conn net.Conn, out io.Writer) error {
	remote, err := readAddress(conn, p.xrc())
	if err != nil {
		return err
	}
	local, source, err := p.address(conn, remote.Requester.GID)
	if err != nil {
		return err
	}
	if err := p.connect(out, local, remote, source); err != nil {
		return err
	}
	if err := writeAddress(conn, local, p.xrc()); err != nil || p.xrc() {
		return err
	}
	return readWord(conn, confirmation)
}

// address returns what to tell the peer. On InfiniBand that has a GID only if
// someone wants one, since it makes the peer send a global route header.
func (p *player) address(conn net.Conn, remote uverbs.GID) (local adapter.Address, source uverbs.GIDEntry, err error) {
	local, err = p.link.Address(uverbs.ConnectOptions{})
	if err != nil {
		return local, source, err
	}
	port := p.dev.Port
	if port.LinkLayer != uverbs.InfiniBand || port.GRHRequired || !p.dev.Chosen.GID.IsZero() || !remote.IsZero() {
		source, err = p.dev.Source(peer.LocalAddr(conn), remote)
	}
	local.Requester.GID = source.GID
	return local, source, err
}

func (p *player) connect(out io.Writer, local, remote adapter.Address, source uverbs.GIDEntry) error {
	global := !remote.Requester.GID.IsZero()
	fmt.Fprintf(out, "  local address:  %s\n  remote address: %s\n", describe(local, p.xrc()), describe(remote, p.xrc()))
	if !global && (p.dev.Port.LinkLayer != uverbs.InfiniBand || p.dev.Port.GRHRequired) {
		return errors.New("the peer sent no GID, which this port needs: give the peer -g")
	}
	options := uverbs.ConnectOptions{Source: source, Global: global, ServiceLevel: uint8(p.level), MTU: p.mtu, Access: uverbs.NoAccess}
	if p.xrc() {
		// The server's first message does not wait for the client to connect.
		options.AckTimeout = time.Second
	}
	err := p.link.Connect(remote, options)
	p.link.Direct(&p.send)
	return err
}

// play makes the exchanges, and times them. A client sends first, or with XRC a server.
func (p *player) play(ctx context.Context) (time.Duration, error) {
	ctx, stop := peer.Watch(ctx, p.peer.Timeout, &p.exchanges)
	defer stop()
	lead := 0
	if p.peer.IsClient() != p.xrc() {
		lead = 1
	}
	var wcs [2]uverbs.Completion
	start := time.Now()
	for posted, sent, received := 0, 0, 0; sent < p.iters || received < p.iters; {
		if posted == sent && posted < p.iters && posted-lead < received {
			if _, err := p.link.QP.PostSend(p.send); err != nil {
				return 0, err
			}
			posted++
		}
		done, err := adapter.Await(ctx, p.cq, wcs[:], p.events)
		if err != nil {
			return 0, err
		}
		if p.xrc() && sent+received == 0 {
			start = time.Now() // The first message may have been sent again.
		}
		for _, wc := range done {
			if wc.Op != uverbs.OpRecv {
				sent++
				continue
			}
			if err := p.take(wc); err != nil {
				return 0, err
			}
			received++
			p.exchanges.Add(1)
		}
	}
	return time.Since(start), nil
}

// take checks a message if asked to, and replaces its receive.
func (p *player) take(wc uverbs.Completion) error {
	if p.check {
		header := p.recv.Local.Len() - len(p.inbox)
		message := p.inbox[:wc.Len-header]
		// An ibv_xsrq_pingpong server opens with zeros, and from then on returns what it gets.
		opening := p.xrc() && p.peer.IsClient() && p.exchanges.Load() == 0 && bytes.Count(message, []byte{0}) == p.size
		if err := verify(message, p.size); err != nil && !opening {
			return err
		}
		fill(p.inbox, poison)
	}
	return p.link.PostRecv(p.recv)
}
