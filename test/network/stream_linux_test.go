package network

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/rdmanet"
)

// streamSize is more than a connection's buffers hold.
const streamSize = 300_007

func (e *end) listenStream(t *testing.T, config rdmanet.Config, address string) net.Listener {
	t.Helper()
	defer e.meet(t)
	if e.leads {
		return nil
	}
	l := rdmatest.Must(config.Listen(address))(t)
	e.closeAtEnd(t, l)
	return l
}

func (e *end) connectStream(t *testing.T, config rdmanet.Config, l net.Listener, address string) *rdmanet.Conn {
	t.Helper()
	var conn net.Conn
	if e.leads {
		conn = rdmatest.Must(config.Dial(e.ctx, address))(t)
	} else {
		conn = rdmatest.Must(l.Accept())(t)
	}
	e.closeAtEnd(t, conn)
	e.checkAddrs(t, conn.LocalAddr().String(), conn.RemoteAddr().String())
	return conn.(*rdmanet.Conn)
}

// closeAtEnd also wakes what waits on c once the other side has gone.
func (e *end) closeAtEnd(t *testing.T, c io.Closer) {
	context.AfterFunc(e.ctx, func() { _ = c.Close() })
	t.Cleanup(func() { _ = c.Close() }) // It may be closed already.
}

// exchange sends a stream each way, at once.
func exchange(t *testing.T, conn *rdmanet.Conn) {
	t.Helper()
	sent := make(chan error, 1)
	go func() {
		_, err := conn.Write(pattern(streamSize, uint8(*side)))
		if err == nil {
			err = conn.CloseWrite()
		}
		sent <- err
	}()
	got := rdmatest.Must(io.ReadAll(conn))(t)
	rdmatest.Check(t, <-sent)
	if !bytes.Equal(got, pattern(streamSize, uint8(1-*side))) {
		t.Errorf("%d bytes came, which differ from the %d sent", len(got), streamSize)
	}
}

func playStream(t *testing.T, e *end) {
	var defaults rdmanet.Config
	l := e.listenStream(t, defaults, e.everywhere())
	exchange(t, e.connectStream(t, defaults, l, e.at(e.peer)))
}
