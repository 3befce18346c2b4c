package addresses

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// peer is how an address answers.
type peer struct {
	after time.Duration
	err   error
	// deaf makes it succeed even though the attempt was cancelled.
	deaf bool
}

type connection struct {
	port int
	open *atomic.Int32
}

func (c connection) Close() error {
	c.open.Add(-1)
	return nil
}

func TestTry(t *testing.T) {
	const never = time.Hour
	refused, silent := peer{err: syscall.ECONNREFUSED}, peer{after: never}
	for name, test := range map[string]struct {
		peers    []peer
		deadline time.Duration
		// want is the winner, unless there is wantErr.
		want    int
		wantErr error
		took    time.Duration
	}{
		"the first answers":        {peers: []peer{{}, {}}},
		"refusals cost no time":    {peers: []peer{refused, refused, {}}, want: 2},
		"silence":                  {peers: []peer{silent, {}}, want: 1, took: headStart},
		"a short deadline":         {peers: []peer{silent, silent, {}}, deadline: 900 * time.Millisecond, want: 2, took: 600 * time.Millisecond},
		"a slow peer keeps its go": {peers: []peer{{after: 9 * time.Second}, refused}, deadline: 10 * time.Second, took: 9 * time.Second},
		"a late success":           {peers: []peer{{after: never, deaf: true}, {}}, want: 1, took: headStart},
		"the peer's own answer":    {peers: []peer{{err: Final(io.EOF)}, {}}, wantErr: io.EOF},
		"the furthest failure":     {peers: []peer{{err: syscall.ENODEV}, refused, {err: io.EOF}}, wantErr: syscall.ECONNREFUSED},
		"out of time":              {peers: []peer{refused, silent}, deadline: time.Minute, wantErr: context.DeadlineExceeded, took: time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, began := t.Context(), time.Now()
				if test.deadline != 0 {
					var cancel func()
					ctx, cancel = context.WithTimeout(ctx, test.deadline)
					defer cancel()
				}
				var addrs []netip.AddrPort
				for i := range test.peers {
					addrs = append(addrs, netip.AddrPortFrom(netip.Addr{}, uint16(i)))
				}
				var open atomic.Int32
				got, err := tryAll(ctx, addrs, func(ctx context.Context, addr netip.AddrPort) (connection, error) {
					p := test.peers[addr.Port()]
					select {
					case <-time.After(p.after):
					case <-ctx.Done():
						if !p.deaf {
							p.err = ctx.Err()
						}
					}
					if p.err == nil {
						open.Add(1)
					}
					return connection{int(addr.Port()), &open}, p.err
				})
				if took := time.Since(began); got.port != test.want || !errors.Is(err, test.wantErr) || took != test.took {
					t.Errorf("got %d and %v after %v, want %d and %v after %v", got.port, err, took, test.want, test.wantErr, test.took)
				}
				if err == nil {
					_ = got.Close()
				}
				if n := open.Load(); n != 0 {
					t.Errorf("%d other connections are open", n)
				}
			})
		})
	}
}
