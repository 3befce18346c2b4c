package adapter

import (
	"context"
	"fmt"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// AgreeOnSource returns the GID for QPs that will reach the peer. The client
// chooses first and the server follows, unless only the server's user has chosen.
func (a *Adapter) AgreeOnSource(ctx context.Context, c *peer.Channel, client bool) (uverbs.GIDEntry, error) {
	type proposal struct {
		GID    uverbs.GID
		Type   uverbs.GIDType
		Chosen bool
	}
	source, err := a.Source(c.LocalAddr(), uverbs.GID{})
	if err != nil {
		return source, err
	}
	chosen := !a.Chosen.GID.IsZero()
	theirs, err := peer.Swap(ctx, c, proposal{source.GID, source.Type, chosen})
	if err != nil || chosen || client && !theirs.Chosen {
		return source, err
	}
	source, err = a.SourceGID(a.Port.Number, theirs.GID)
	return uverbs.GIDEntry{GID: source.GID, Type: theirs.Type, Interface: source.Interface}, err
}

// Connect connects each link to its like at the peer. Both ends are ready for traffic when it returns.
func Connect(ctx context.Context, c *peer.Channel, links []*Link, options uverbs.ConnectOptions) (err error) {
	ours := make([]Address, len(links))
	for i, link := range links {
		if ours[i], err = link.Address(options); err != nil {
			return err
		}
	}
	theirs, err := peer.Swap(ctx, c, ours)
	if err != nil {
		return err
	}
	if len(theirs) != len(ours) {
		return fmt.Errorf("the peer has %d QPs, not %d", len(theirs), len(ours))
	}
	for i, link := range links {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := link.Connect(theirs[i], options); err != nil {
			return err
		}
	}
	_, err = peer.Swap(ctx, c, "connected")
	return err
}
