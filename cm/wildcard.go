package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/netlink"
)

// hasIWARP reports whether some device is iWARP. None can be opened without netlink.
func hasIWARP() bool {
	conn, err := netlink.Dial()
	if err != nil {
		return false
	}
	defer conn.Close()
	devices, _ := conn.Devices(context.Background())
	return slices.ContainsFunc(devices, func(d netlink.Device) bool { return d.NodeType == netlink.NodeRNIC })
}

// bothFamilies is a wildcard with an ID for each IP family. On iWARP, the kernel drops an
// IPv4 request to an IPv6 wildcard, whose mapped address it cannot find (iw_conn_req_handler).
type bothFamilies struct {
	cmid.ID
	ipv4    cmid.ID
	arrived chan arrival
	// open ends with Close.
	open     context.Context
	stop     context.CancelFunc
	relaying sync.WaitGroup
}

type arrival struct {
	event cmid.Event
	err   error
}

// addIPv4 takes over the ID of a wildcard for IPv6 alone.
func addIPv4(ipv6 cmid.ID, options Options) (cmid.ID, error) {
	b := &bothFamilies{ID: ipv6, arrived: make(chan arrival)}
	bound, err := ipv6.Binding()
	if err == nil {
		b.ipv4, err = bindOne(cmid.Connected, netip.AddrPortFrom(netip.IPv4Unspecified(), bound.Local.Port()), options)
	}
	if err != nil {
		return nil, withCleanup(err, ipv6.Close())
	}
	b.open, b.stop = context.WithCancel(context.Background())
	return b, nil
}

func (b *bothFamilies) Listen(backlog uint32) error {
	for _, id := range []cmid.ID{b.ID, b.ipv4} {
		if err := id.Listen(backlog); err != nil {
			return err
		}
		b.relaying.Go(func() { b.relay(id) })
	}
	return nil
}

func (b *bothFamilies) relay(id cmid.ID) {
	for b.open.Err() == nil {
		event, err := id.Next(b.open)
		if err != nil && b.open.Err() != nil {
			return
		}
		select {
		case b.arrived <- arrival{event, err}:
		case <-b.open.Done():
			if event.Request != nil {
				_ = event.Request.Close() // This refuses it.
			}
		}
	}
}

func (b *bothFamilies) Next(ctx context.Context) (cmid.Event, error) {
	if ctx.Err() != nil {
		return cmid.Event{}, ctx.Err()
	}
	select {
	case a := <-b.arrived:
		return a.event, a.err
	case <-ctx.Done():
		return cmid.Event{}, ctx.Err()
	case <-b.open.Done():
		return cmid.Event{}, net.ErrClosed
	}
}

func (b *bothFamilies) Close() error {
	b.stop()
	b.relaying.Wait()
	return errors.Join(b.ID.Close(), b.ipv4.Close())
}
