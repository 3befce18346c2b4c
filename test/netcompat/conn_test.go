package netcompat

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
)

func TestConn(t *testing.T) {
	l := listen(t)
	nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
		a, b, err = connect(t, l)
		return a, b, func() { _, _ = a.Close(), b.Close() }, err // The suite closes some itself.
	})
}

// The server answers only when the client's stream has ended.
func TestTLSCloseWrite(t *testing.T) {
	dialed, accepted, err := connect(t, listen(t))
	check(t, err)
	serverConfig, clientConfig := tlsConfigs(t)
	server, client := tls.Server(accepted, serverConfig), tls.Client(dialed, clientConfig)
	defer server.Close()
	defer client.Close()
	deadline, _ := rdmatest.Context(t).Deadline()
	check(t, errors.Join(server.SetDeadline(deadline), client.SetDeadline(deadline)))

	served := background(func() error {
		request, err := io.ReadAll(server)
		if err == nil {
			_, err = server.Write(request)
		}
		return errors.Join(err, server.Close())
	})
	data := noise(large)
	must(client.Write(data))(t)
	check(t, client.CloseWrite())
	wantBytes(t, must(io.ReadAll(client))(t), data)
	check(t, await(t, served))
	check(t, client.Close())
}
