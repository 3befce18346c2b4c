package adapter

import (
	"context"
	"fmt"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// Link is a QP, and the memory that it offers its peer.
type Link struct {
	QP      *uverbs.QP
	Offered uverbs.Remote
}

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

// Connect connects each QP to its like at the peer, and returns the memory that
// those offer. Both ends are ready for traffic when it returns.
func Connect(ctx context.Context, c *peer.Channel, links []Link, options uverbs.ConnectOptions) (remotes []uverbs.Remote, err error) {
	type offer struct {
		Endpoint uverbs.Endpoint
		Memory   uverbs.Remote
	}
	ours := make([]offer, len(links))
	for i, link := range links {
		ours[i].Memory = link.Offered
		ours[i].Endpoint, err = link.QP.Endpoint()
		if err != nil {
			return nil, err
		}
	}
	theirs, err := peer.Swap(ctx, c, ours)
	if err != nil {
		return nil, err
	}
	if len(theirs) != len(ours) {
		return nil, fmt.Errorf("the peer has %d QPs, not %d", len(theirs), len(ours))
	}
	for i, link := range links {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if err := link.QP.ConnectWithOptions(theirs[i].Endpoint, options); err != nil {
			return nil, err
		}
		remotes = append(remotes, theirs[i].Memory)
	}
	_, err = peer.Swap(ctx, c, "connected")
	return remotes, err
}
