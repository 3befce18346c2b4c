package uverbstest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// The suites of cm and rdmanet hold the simulator to the kernel. These tests are of what
// only the simulator has: its addresses, its faults and fake time.

// A site is a client's adapter and a server's, which listens.
type site struct {
	client, server *uverbstest.Adapter
	net.Listener
}

func addressOf(a *uverbstest.Adapter) string { return netip.AddrPortFrom(a.Addr(), 7471).String() }

// keep has the test close an object, which may be closed or broken by then.
func keep[T io.Closer](object T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		rdmatest.Check(t, err)
		t.Cleanup(func() { _ = object.Close() })
		return object
	}
}

// onEachLink runs a test in a bubble for each kind of fabric. The bubbles run side by
// side, on the same port, and each fails if a goroutine outlives it.
func onEachLink(t *testing.T, test func(*testing.T, site)) {
	for name, infiniBand := range map[string]bool{"RoCE": false, "InfiniBand": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				fabric := newFabric(t, uverbstest.Config{InfiniBand: infiniBand})
				client, server := fabric.NewAdapter(), fabric.NewAdapter()
				test(t, site{client, server, keep(rdmanet.Listen(addressOf(server)))(t)})
			})
		})
	}
}

func (s site) dial(ctx context.Context) (net.Conn, error) {
	return rdmanet.Dial(ctx, addressOf(s.server))
}

func (s site) pair(t *testing.T) (dialled, accepted net.Conn) {
	t.Helper()
	dialled, accepted = keep(s.dial(t.Context()))(t), keep(s.Accept())(t)
	carry(t, dialled, accepted)
	return dialled, accepted
}

func carry(t *testing.T, from, to net.Conn) {
	t.Helper()
	const text = "hello"
	rdmatest.Must(io.WriteString(from, text))(t)
	if got := rdmatest.Must(io.ReadAll(io.LimitReader(to, int64(len(text)))))(t); string(got) != text {
		t.Fatalf("read %q, want %q", got, text)
	}
}

func readError(conn net.Conn) error { return errorOf(conn.Read(make([]byte, 1))) }

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func wantElapsed(t *testing.T, since time.Time, least, most time.Duration) {
	t.Helper()
	if took := time.Since(since); took < least || took > most {
		t.Errorf("it took %v, want from %v to %v", took, least, most)
	}
}

func TestString(t *testing.T) {
	fabric := newFabric(t, uverbstest.Config{InfiniBand: true})
	a := fabric.NewAdapter()
	if got, want := fmt.Sprintf("%v, %+v", fabric, a), fmt.Sprint("simulated InfiniBand fabric, ", a.Name(), " at ", a.Addr()); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// The times are those in the manual.
func TestTimeToGiveUp(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		s.server.SetReachable(false)
		began := time.Now()
		wantError(t, errorOf(s.dial(t.Context())), syscall.ETIMEDOUT)
		wantElapsed(t, began, 4*time.Second, 4*time.Second)

		s.server.SetReachable(true)
		l := keep(cm.Listen(s.server.Addr().String()+":0", cm.Options{}))(t)
		go func() {
			conn, err := cm.Dial(t.Context(), l.Addr().String(), nil, cm.Options{})
			if wantError(t, err, nil); err == nil {
				t.Cleanup(func() { _ = conn.Close() })
			}
		}()
		qp := keep(rdmatest.Must(l.Next(t.Context()))(t).Accept(t.Context(), nil))(t).QP()
		s.server.SetReachable(false)
		began = time.Now()
		rdmatest.Check(t, qp.SendInline(1, nil))
		wantError(t, errorOf(qp.SendCQ().Next(t.Context())), uverbs.StatusRetryExceeded)
		wantElapsed(t, began, 3500*time.Millisecond, 4500*time.Millisecond)

		// Linux sends a request 16 times, and allows 4,096 ms for the answer and 256 for each way.
		began = time.Now()
		wantError(t, errorOf(s.dial(t.Context())), syscall.ETIMEDOUT)
		wantElapsed(t, began, 73728*time.Millisecond, 73728*time.Millisecond)
	})
}

func TestSources(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		for source, want := range map[netip.Addr]netip.Addr{{}: s.client.Addr(), s.server.Addr(): s.server.Addr()} {
			config := rdmanet.Config{CM: cm.Options{Source: netip.AddrPortFrom(source, 0)}}
			keep(config.Dial(t.Context(), addressOf(s.server)))(t)
			if got := keep(s.Accept())(t).RemoteAddr().(*net.TCPAddr).AddrPort().Addr(); got != want {
				t.Errorf("a dial from %v came from %v, want %v", source, got, want)
			}
		}
		// The server's port is its own.
		wantError(t, errorOf(rdmanet.Dial(t.Context(), addressOf(s.client))), syscall.ECONNREFUSED)
		keep(rdmanet.Listen(addressOf(s.client)))(t)
	})
}

func TestFabricsAreApart(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		other := newFabric(t, uverbstest.Config{})
		stranger := other.NewAdapter()
		config := rdmanet.Config{CM: cm.Options{Source: netip.AddrPortFrom(stranger.Addr(), 0)}}
		wantError(t, errorOf(config.Dial(t.Context(), addressOf(s.server))), syscall.ETIMEDOUT)
		other.Close()
		wantError(t, errorOf(rdmanet.Dial(t.Context(), addressOf(stranger))), syscall.ENETUNREACH)
	})
}

func TestStreamOutlastsACutLink(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		dialled, accepted := s.pair(t)
		began := time.Now()
		s.server.SetLink(false)
		time.AfterFunc(time.Second, func() { s.server.SetLink(true) })
		carry(t, dialled, accepted)
		wantElapsed(t, began, time.Second, 2*time.Second)

		s.server.SetLink(false)
		wantError(t, readError(dialled), syscall.ETIMEDOUT)
		wantError(t, readError(accepted), syscall.ETIMEDOUT)
	})
}

func TestPeerDiesAndReturns(t *testing.T) {
	const keepAlive = 5 * time.Second
	onEachLink(t, func(t *testing.T, s site) {
		dialled, accepted := s.pair(t)
		began := time.Now()
		s.server.SetReachable(false)
		_, _ = accepted.Close(), s.Close()
		wantError(t, readError(dialled), syscall.ETIMEDOUT)
		wantElapsed(t, began, keepAlive, 4*keepAlive)

		s.server.SetReachable(true)
		wantError(t, errorOf(s.dial(t.Context())), syscall.ECONNREFUSED)
		s.Listener = keep(rdmanet.Listen(addressOf(s.server)))(t)
		s.pair(t)
	})
}

func TestDialOutlastsAnOutage(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		// The first loses its questions for the neighbour, and the second its requests.
		for _, outage := range []time.Duration{1500 * time.Millisecond, 30 * time.Second} {
			began := time.Now()
			s.server.SetReachable(false)
			time.AfterFunc(outage, func() { s.server.SetReachable(true) })
			s.pair(t)
			wantElapsed(t, began, outage, outage+5*time.Second)
		}
	})
}

func TestSetRefusing(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		dialled, accepted := s.pair(t)
		keep(cm.ListenUD(addressOf(s.server), cm.Options{}))(t)
		asker := keep(cm.DialUD(t.Context(), addressOf(s.server), cm.Options{}))(t)
		rdmatest.Must(asker.NewQP(nil, uverbs.QPConfig{}))(t)

		s.server.SetRefusing(true)
		_, _, lookup := asker.Lookup(t.Context(), addressOf(s.server), nil)
		unheard := errorOf(rdmanet.Dial(t.Context(), s.server.Addr().String()+":1"))
		for _, err := range []error{errorOf(s.dial(t.Context())), lookup, unheard} {
			if refusal, ok := errors.AsType[*cm.RejectError](err); !ok || refusal.Reason != cm.RejectByPeer {
				t.Errorf("got %v, want a refusal by the peer", err)
			}
		}
		carry(t, accepted, dialled)
		s.server.SetRefusing(false)
		s.pair(t)
	})
}

func TestHoldHandshakes(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		for _, held := range []*uverbstest.Adapter{s.server, s.client} {
			began, release := time.Now(), held.HoldHandshakes()
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			wantError(t, errorOf(s.dial(ctx)), context.DeadlineExceeded)
			cancel()

			// Neither the abandoned dial nor a repeated message makes a connection of its own.
			time.AfterFunc(time.Second, release)
			time.AfterFunc(2*time.Second, release)
			time.AfterFunc(10*time.Second, held.HoldHandshakes())
			s.pair(t)
			wantElapsed(t, began, 40*time.Second, 40*time.Second)
		}
	})
}

func TestHeldDisconnection(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		dialled := keep(rdmanet.Config{Linger: -1}.Dial(t.Context(), addressOf(s.server)))(t)
		accepted, began := keep(s.Accept())(t), time.Now()
		time.AfterFunc(time.Second, s.server.HoldHandshakes())
		rdmatest.Check(t, dialled.Close())
		wantError(t, readError(accepted), syscall.ECONNRESET)
		wantElapsed(t, began, time.Second, time.Second)
	})
}

func TestRemoveUnderConnections(t *testing.T) {
	onEachLink(t, func(t *testing.T, s site) {
		dialled, accepted := s.pair(t)
		route := keep(cm.Resolve(t.Context(), addressOf(s.client), cm.Options{}))(t)
		service := keep(cm.ListenUD(addressOf(s.server), cm.Options{}))(t)
		rdmatest.Must(service.NewQP(nil, uverbs.QPConfig{}))(t)
		group := rdmatest.Must(service.Join(t.Context(), netip.MustParseAddr("239.1.2.3"), cm.JoinOptions{}))(t)

		s.server.Remove()
		synctest.Wait()
		for _, err := range []error{
			readError(accepted), errorOf(s.Accept()), errorOf(route.Connect(t.Context(), nil)), service.Err(), group.Err(),
		} {
			wantError(t, err, uverbs.ErrDeviceRemoved)
		}
		wantError(t, readError(dialled), syscall.ETIMEDOUT)
		wantError(t, errorOf(s.dial(t.Context())), syscall.ETIMEDOUT)
		wantError(t, errorOf(rdmanet.Listen(addressOf(s.server))), syscall.EADDRNOTAVAIL)
	})
}

// A goroutine that waited for a mutex, or on a channel from outside, would stop the clock.
func TestCrowdsLetTimePass(t *testing.T) {
	const conns, callers, timeout = 20, 2, 30 * time.Second
	onEachLink(t, func(t *testing.T, s site) {
		s.server.SetReordering(true)
		deadline, tooMuch := time.Now().Add(timeout), make([]byte, 256<<10)
		var crowd sync.WaitGroup
		for range conns {
			crowd.Go(func() {
				conn, err := s.dial(t.Context())
				if err != nil {
					t.Error(err)
					return
				}
				t.Cleanup(func() { _ = conn.Close() })
				wantError(t, conn.SetDeadline(deadline), nil)
				for range callers {
					crowd.Go(func() { wantError(t, readError(conn), os.ErrDeadlineExceeded) })
					crowd.Go(func() { wantError(t, errorOf(conn.Write(tooMuch)), os.ErrDeadlineExceeded) })
				}
			})
		}
		crowd.Wait()
		wantElapsed(t, deadline, 0, 0)
	})
}
