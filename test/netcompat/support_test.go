package netcompat

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
)

// large is several times a connection's buffers, and no multiple of anything.
const large = 600_011

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.RoCE, rdmatest.InfiniBand) }

var check = rdmatest.Check

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

func listen(t *testing.T) net.Listener {
	t.Helper()
	l := must(rdmanet.Listen(netip.AddrPortFrom(testenv.Addr(t), 0).String()))(t)
	t.Cleanup(func() { _ = l.Close() }) // A server will have closed it.
	return l
}

// connect needs no goroutine, since a listener shakes hands in the background.
func connect(t *testing.T, l net.Listener) (dialed, accepted net.Conn, err error) {
	dialed, err = rdmanet.Dial(rdmatest.Context(t), l.Addr().String())
	if err != nil {
		return nil, nil, err
	}
	accepted, err = l.Accept()
	return dialed, accepted, err
}

// background starts f, and returns the channel of its result.
func background(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

func await[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-rdmatest.Context(t).Done():
		t.Fatal("gave up waiting")
	}
	return value
}

func noise(size int) []byte {
	b := make([]byte, size)
	rdmatest.Fill(b, uint8(size))
	return b
}

func wantBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("got %d bytes (%.20q), want %d (%.20q)", len(got), got, len(want), want)
	}
}

// tlsConfigs returns a server with a new certificate, and a client that trusts only that.
func tlsConfigs(t *testing.T) (server, client *tls.Config) {
	t.Helper()
	const name = "server.example"
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	template := &x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(24 * time.Hour)}
	der := must(x509.CreateCertificate(rand.Reader, template, template, public, private))(t)
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(der))(t))
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}},
		&tls.Config{RootCAs: roots, ServerName: name}
}
