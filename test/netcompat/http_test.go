package netcompat

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/rdmanet"
)

// A site is a server and a client that differ from the usual in a listener and a dialer.
type site struct {
	server       *http.Server
	client       *http.Client
	address, url string
	// proto is what each response must have, and dials counts connections.
	proto string
	dials atomic.Int32
}

const http1, http2 = "HTTP/1.1", "HTTP/2.0"

// newSite serves HTTP/1.1 in the clear, or HTTP/2 over TLS.
func newSite(t *testing.T, proto string, handler http.HandlerFunc) *site {
	l := listen(t)
	s := &site{server: &http.Server{Handler: handler}, address: l.Addr().String(), url: "http://" + l.Addr().String(), proto: proto}
	transport := &http.Transport{
		ForceAttemptHTTP2: true,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			s.dials.Add(1)
			return rdmanet.Dial(ctx, address)
		},
	}
	s.client = &http.Client{Transport: transport}
	serve := func() error { return s.server.Serve(l) }
	if proto == http2 {
		s.server.TLSConfig, transport.TLSClientConfig = tlsConfigs(t)
		s.url = "https://" + s.address
		serve = func() error { return s.server.ServeTLS(l, "", "") }
	}
	served := background(serve)
	t.Cleanup(func() {
		transport.CloseIdleConnections()
		check(t, s.server.Close())
		if err := <-served; !errors.Is(err, http.ErrServerClosed) {
			t.Errorf("Serve: %v", err)
		}
	})
	return s
}

func bothProtocols(t *testing.T, test func(t *testing.T, proto string)) {
	t.Run("HTTP1", func(t *testing.T) { test(t, http1) })
	t.Run("HTTP2", func(t *testing.T) { test(t, http2) })
}

func (s *site) post(ctx context.Context, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url, body)
	if err != nil {
		return nil, err
	}
	response, err := s.client.Do(request)
	if err == nil && (response.Proto != s.proto || response.StatusCode != http.StatusOK) {
		return nil, errors.Join(fmt.Errorf("got %s %s", response.Proto, response.Status), response.Body.Close())
	}
	return response, err
}

// roundTrip wants data to come back.
func (s *site) roundTrip(ctx context.Context, data []byte) error {
	response, err := s.post(ctx, bytes.NewReader(data))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	got, err := io.ReadAll(response.Body)
	if err == nil && !bytes.Equal(got, data) {
		return fmt.Errorf("the %d bytes that came back are not the %d that were sent", len(got), len(data))
	}
	return err
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	_, _ = w.Write(body) // The client checks it.
}

// converse wants each of some messages back before it sends the next.
func converse(t *testing.T, w io.Writer, r io.Reader) {
	t.Helper()
	for _, size := range []int{1, 100, 10_000} {
		must(w.Write(noise(size)))(t)
		got := make([]byte, size)
		must(io.ReadFull(r, got))(t)
		wantBytes(t, got, noise(size))
	}
}

func TestHTTPKeepAlive(t *testing.T) {
	bothProtocols(t, func(t *testing.T, proto string) {
		s := newSite(t, proto, echo)
		sizes := []int{0, 1, 5000, large, 2, 0}
		for _, size := range sizes {
			check(t, s.roundTrip(rdmatest.Context(t), noise(size)))
		}
		// An HTTP/1.1 client drops a connection if its own writer is 50 ms late to report.
		if dials := int(s.dials.Load()); dials > len(sizes)/2 || proto == http2 && dials != 1 {
			t.Errorf("the requests took %d connections", dials)
		}
	})
}

// No request is answered until all have arrived.
func TestHTTPConcurrent(t *testing.T) {
	bothProtocols(t, func(t *testing.T, proto string) {
		const requests = 4
		var arrived atomic.Int32
		all, ctx := make(chan struct{}), rdmatest.Context(t)
		s := newSite(t, proto, func(w http.ResponseWriter, r *http.Request) {
			switch arrived.Add(1) {
			case 1:
			case 1 + requests:
				close(all)
			default:
				<-all
			}
			echo(w, r)
		})
		// HTTP/2 shares only a connection that it already has.
		check(t, s.roundTrip(ctx, nil))
		var results [requests]<-chan error
		for i := range results {
			results[i] = background(func() error { return s.roundTrip(ctx, noise(40_000+i)) })
		}
		for _, result := range results {
			check(t, await(t, result))
		}
		if dials := s.dials.Load(); proto == http2 && dials != 1 {
			t.Errorf("the requests took %d connections", dials)
		}
	})
}

// A response comes piece by piece, and its handler learns that the client has left.
func TestHTTPStreaming(t *testing.T) {
	bothProtocols(t, func(t *testing.T, proto string) {
		pieces, left := make(chan []byte, 1), make(chan struct{})
		s := newSite(t, proto, func(w http.ResponseWriter, r *http.Request) {
			for {
				w.(http.Flusher).Flush()
				select {
				case piece := <-pieces:
					_, _ = w.Write(piece) // The client checks it.
				case <-r.Context().Done():
					close(left)
					return
				}
			}
		})
		response := must(s.post(rdmatest.Context(t), nil))(t)
		converse(t, channelWriter(pieces), response.Body)
		check(t, response.Body.Close())
		await(t, left)
	})
}

type channelWriter chan<- []byte

func (c channelWriter) Write(b []byte) (int, error) {
	c <- bytes.Clone(b)
	return len(b), nil
}

// Hijack interrupts the server's own pending Read with a deadline in the past.
func TestHTTPHijack(t *testing.T) {
	hijacked := make(chan error, 1)
	s := newSite(t, http1, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			hijacked <- err
			return
		}
		_, upgrading := io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
		_, copying := io.Copy(conn, conn)
		hijacked <- errors.Join(upgrading, copying, conn.Close())
	})
	request := must(http.NewRequestWithContext(rdmatest.Context(t), http.MethodGet, s.url, nil))(t)
	request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
	stream := must(s.client.Do(request))(t).Body.(io.ReadWriteCloser)
	converse(t, stream, stream)
	check(t, stream.Close())
	check(t, await(t, hijacked))
}

// Shutdown lets a request finish, and refuses new connections.
func TestHTTPShutdown(t *testing.T) {
	bothProtocols(t, func(t *testing.T, proto string) {
		entered, closing, ctx := make(chan struct{}), make(chan struct{}), rdmatest.Context(t)
		s := newSite(t, proto, func(w http.ResponseWriter, r *http.Request) {
			close(entered)
			<-closing
			echo(w, r)
		})
		s.server.RegisterOnShutdown(func() { close(closing) })
		answered := background(func() error { return s.roundTrip(ctx, noise(150_000)) })
		await(t, entered)
		check(t, s.server.Shutdown(ctx))
		check(t, await(t, answered))
		if _, err := rdmanet.Dial(ctx, s.address); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a connection after Shutdown: %v", err)
		}
	})
}
