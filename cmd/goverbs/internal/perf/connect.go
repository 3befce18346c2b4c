package perf

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// connect makes the QPs, and connects them by swapping their endpoints.
func (b *bench) connect(ctx context.Context, c *peer.Channel, a *adapter.Adapter) error {
	source, err := a.AgreeOnSource(ctx, c, b.client)
	if err != nil {
		return err
	}
	config := b.config()
	config.Port, config.Source = a.Port.Number, source
	for range b.QPs {
		link, err := a.NewLink(config)
		if err != nil {
			return err
		}
		if err := b.add(link); err != nil {
			return err
		}
	}
	return adapter.Connect(ctx, c, b.links, uverbs.ConnectOptions{
		MTU: b.MTU, ServiceLevel: uint8(b.ServiceLevel), TrafficClass: uint8(max(b.TrafficClass, 0)),
		ReadDepth: b.ReadDepth, AckTimeout: b.ackTimeout(),
	})
}

// connectCM has the connection manager make the QPs, between the addresses at which
// the ends met. The server listens anew, as it only now has the client's options.
func (b *bench) connectCM(ctx context.Context, c *peer.Channel, pd *uverbs.PD, met *peer.CMConn) error {
	local, remote := met.Addrs()
	options := cm.Options{Source: netip.AddrPortFrom(local, 0), MTU: b.MTU, ReadDepth: b.ReadDepth, ResponderDepth: b.ReadDepth, AckTimeout: b.ackTimeout()}
	if b.TrafficClass != unset {
		options.TOS = new(uint8(b.TrafficClass))
	}
	var listener *cm.Listener
	var port uint16
	var err error
	if b.client {
		port, err = peer.Receive[uint16](ctx, c)
	} else {
		listener, err = cm.Listen(options.Source.String(), options)
		if err != nil {
			return err
		}
		defer listener.Close()
		err = peer.Send(c, listener.Addr().Port())
	}
	for i := 0; i < b.QPs && err == nil; i++ {
		due, cancel := c.Due(ctx)
		if b.client {
			err = b.dial(due, pd, netip.AddrPortFrom(remote, port), options)
		} else {
			err = b.accept(due, pd, listener)
		}
		if err != nil {
			err = cmp.Or(context.Cause(due), err)
		}
		cancel()
	}
	if err != nil {
		return err
	}
	b.links[0].Remote, err = peer.Swap(ctx, c, b.in.Remote())
	return err
}

func (b *bench) dial(ctx context.Context, pd *uverbs.PD, server netip.AddrPort, options cm.Options) error {
	route, err := cm.Resolve(ctx, server.String(), options)
	if err != nil {
		return err
	}
	defer route.Close()
	if err := b.addQP(route.NewQP(pd, b.config())); err != nil {
		return err
	}
	return b.keep(route.Connect(ctx, nil))
}

func (b *bench) accept(ctx context.Context, pd *uverbs.PD, listener *cm.Listener) error {
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	defer request.Close()
	if err := b.addQP(request.NewQP(pd, b.config())); err != nil {
		return err
	}
	return b.keep(request.Accept(ctx, nil))
}

func (b *bench) addQP(qp *uverbs.QP, err error) error {
	if err != nil {
		return err
	}
	return b.add(adapter.LinkOf(qp))
}

func (b *bench) keep(conn *cm.Conn, err error) error {
	if err == nil {
		b.owned = append(b.owned, conn)
	}
	return err
}
