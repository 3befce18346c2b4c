package cm

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/cmid"
)

// Lookup is a peer's question for a [UDConn]'s QP. It is good for one Accept or
// Reject. It is safe for concurrent use.
type Lookup struct {
	conn        *UDConn
	id          cmid.ID
	remote      netip.AddrPort
	privateData []byte
	answered    atomic.Bool
}

// RemoteAddr returns the peer's address. The port is not the one that it listens at.
func (l *Lookup) RemoteAddr() netip.AddrPort { return l.remote }

// PrivateData returns the peer's greeting, padded with zeros to [MaxLookupData].
// It is the caller's to keep.
func (l *Lookup) PrivateData() []byte { return slices.Clone(l.privateData) }

// Accept tells the peer the QP's number, and up to [MaxAnswerData] bytes. After
// an error, the peer is refused.
func (l *Lookup) Accept(privateData []byte) error {
	return l.answer("accept", func() error {
		if err := cmp.Or(checkPrivateData(privateData, MaxAnswerData), l.conn.needQP(context.Background())); err != nil {
			return err
		}
		return l.id.Accept(cmid.Params{QP: uint32(l.conn.b.qp.Number()), PrivateData: privateData})
	})
}

// Reject refuses the peer, with up to [MaxAnswerData] bytes.
func (l *Lookup) Reject(privateData []byte) error {
	return l.answer("reject", func() error { return reject(l.id, privateData, MaxAnswerData) })
}

func (l *Lookup) answer(op string, send func() error) error {
	err := net.ErrClosed
	wasAnswered := l.answered.Swap(true)
	if !wasAnswered {
		err = cmp.Or(send(), l.id.Close())
	}
	return fail(op, l.remote.String(), err)
}
