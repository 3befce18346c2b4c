package rdmanet_test

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

// A dead host's QP answers nothing, as does one that has been reset.
func TestSilentPeer(t *testing.T) {
	t.Run("keepalive", func(t *testing.T) {
		config := smallest
		config.KeepAlive, config.CM.AckTimeout = time.Hour, uverbs.Forever
		conn, m := withMock(t, config)
		check(t, m.QP.Reset())
		read := background(t, func() error { return readError(conn) })
		for range 3 {
			conn.Probe()
		}
		check(t, errorOf(conn.Write(nil)))
		conn.Probe()
		wantTimeout(t, read(), syscall.ETIMEDOUT)
		wantTimeout(t, writeError(conn), syscall.ETIMEDOUT)
		m.wantDisconnected(t)
	})
	t.Run("retries", func(t *testing.T) {
		config := smallest
		config.KeepAlive, config.CM = -1, cm.Options{Retries: 1, AckTimeout: 100 * time.Millisecond}
		conn, m := withMock(t, config)
		check(t, m.QP.Reset())
		check(t, writeError(conn))
		wantTimeout(t, readError(conn), syscall.ETIMEDOUT)
		wantError(t, readError(conn), uverbs.StatusRetryExceeded)
		wantTimeout(t, conn.Close(), syscall.ETIMEDOUT)
	})
}

// outlast wants conn to be waiting for the peer's receives, and to live for as long as
// a dead peer would take to be given up twice over.
func outlast(t *testing.T, conn *rdmanet.Conn) {
	t.Helper()
	check(t, conn.SetReadDeadline(time.Now().Add(3*time.Second)))
	wantTimeout(t, readError(conn), os.ErrDeadlineExceeded)
	check(t, conn.SetReadDeadline(time.Time{}))
	if conn.Idle() {
		t.Fatal("the peer has taken every message")
	}
}

// Adapters retry for ever while the peer has no receive, and probes wait their turn.
func TestPeerWithoutReceives(t *testing.T) {
	notOnIWARP(t)
	config := rdmanet.Config{KeepAlive: 250 * time.Millisecond}
	stuck := func(t *testing.T, config rdmanet.Config) (*rdmanet.Conn, *mock) {
		l := listen(t, config)
		m, route := mockFor(t, l, 0)
		return m.connect(t, route, l), m
	}
	t.Run("is alive until it dies", func(t *testing.T) {
		conn, m := stuck(t, config)
		outlast(t, conn)
		check(t, m.QP.Reset())
		wantTimeout(t, background(t, func() error { return readError(conn) })(), syscall.ETIMEDOUT)
	})
	t.Run("linger", func(t *testing.T) {
		conn, _ := stuck(t, rdmanet.Config{KeepAlive: -1, Linger: 10 * time.Millisecond})
		check(t, writeError(conn))
		wantTimeout(t, background(t, conn.Close)(), syscall.ETIMEDOUT)
	})
	// The program has its adapter ask for the longest pause between tries.
	withC(t, config, smallest, "pause echo", func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		conn.UseReceives(smallest.QueueDepth)
		outlast(t, conn)
		check(t, peer.stdin.Close())
		echoes(1000)(t, conn, peer)
	})
}
