package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
)

// A handshake connects a QP to a peer's, through an ID. Each kind of network has its
// own order of messages, and its own rule for who moves the QP. It is good for one call.
type handshake interface {
	// request asks a listener for a connection.
	request(ctx context.Context, offer cmid.Params) (outcome, error)
	// accept grants offer, whose depths are no more than the peer has asked.
	accept(ctx context.Context, offer, asked cmid.Params) (outcome, error)
}

// outcome is what a successful handshake leaves for the connection.
type outcome struct {
	// local is this end's address, whose port a second request may have changed.
	local netip.AddrPort
	// privateData is the peer's.
	privateData []byte
	// disconnected says that the peer has used the connection and ended it already.
	disconnected bool
}

var errAbandoned = fmt.Errorf("the peer has given up: %w", syscall.ECONNABORTED)

// explainAbandoned translates the answer to a command that the connection's state
// no longer allows.
func explainAbandoned(err error) error {
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return errAbandoned
	}
	return err
}
