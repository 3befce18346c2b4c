package cm

import (
	"cmp"
	"context"
	"slices"

	"github.com/goverbs/goverbs/internal/cmid"
)

// Request is a peer's request for a connection. It is good for one Accept or
// Reject; closing it rejects it. It is safe for concurrent use.
type Request struct {
	pending
	asked cmid.Params
}

// PrivateData returns the peer's greeting, padded with zeros to [MaxConnectData].
// It is the caller's to keep.
func (r *Request) PrivateData() []byte { return slices.Clone(r.asked.PrivateData) }

// Accept accepts the request, with up to [MaxAcceptData] bytes for the peer, and
// waits until the peer confirms. It creates the QP if NewQP has not. A peer can
// keep it waiting for a minute, so a server calls it in a goroutine of its own.
// After any error, the request and its QP are closed. On iWARP, the dialler must send first.
func (r *Request) Accept(ctx context.Context, privateData []byte) (*Conn, error) {
	return r.conclude("accept", func() (outcome, error) {
		offer, err := r.offer(ctx, privateData, MaxAcceptData)
		if err != nil {
			return outcome{}, err
		}
		offer.ReadDepth, offer.ResponderDepth = min(offer.ReadDepth, r.asked.ReadDepth), min(offer.ResponderDepth, r.asked.ResponderDepth)
		return r.newHandshake().accept(ctx, offer, r.asked)
	})
}

// Reject refuses the request, with up to [MaxRejectData] bytes for the peer, and
// closes it. After an error, the peer is refused without them.
func (r *Request) Reject(privateData []byte) error {
	if err := r.start(); err != nil {
		return r.fail("reject", err)
	}
	return r.fail("reject", cmp.Or(r.closing.cause(), reject(r.id, privateData, MaxRejectData), r.Close()))
}

func reject(id cmid.ID, privateData []byte, limit int) error {
	if err := checkPrivateData(privateData, limit); err != nil {
		return err
	}
	return explainAbandoned(id.Reject(privateData))
}
