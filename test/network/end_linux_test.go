package network

import (
	"context"
	"encoding/gob"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

const firstPort = 7471

// An end is one side of a scenario. It keeps in step with the other over TCP, so
// that when one fails, the other does too.
type end struct {
	network    guest.Network
	leads      bool // it dials
	here, peer netip.Addr
	port       uint16 // in TCP's space and in RDMA's
	// ctx ends when the other side has gone.
	ctx   context.Context
	out   *gob.Encoder
	heard chan string
}

func newEnd(t *testing.T, n guest.Network, port uint16, leads bool) *end {
	e := &end{
		network: n, leads: leads, port: port, heard: make(chan string, 1),
		here: testenv.Addr(t), peer: peerAddr(),
	}
	var conn net.Conn
	if leads {
		await(t, "the other side", func() bool {
			var err error
			conn, err = net.Dial("tcp", e.at(e.peer))
			return err == nil
		})
	} else {
		l := rdmatest.Must(net.Listen("tcp", e.at(e.here)))(t)
		defer l.Close()
		conn = rdmatest.Must(l.Accept())(t)
	}
	t.Cleanup(func() { rdmatest.Check(t, conn.Close()) })
	ctx, cancel := context.WithCancel(rdmatest.Context(t))
	e.ctx, e.out = ctx, gob.NewEncoder(conn)
	go func() {
		defer cancel()
		defer close(e.heard)
		var text string
		for in := gob.NewDecoder(conn); in.Decode(&text) == nil; {
			e.heard <- text
		}
	}()
	return e
}

func (e *end) at(addr netip.Addr) string { return netip.AddrPortFrom(addr, e.port).String() }

// swap gives the other side a text, and returns the one that it gives.
func (e *end) swap(t *testing.T, ours string) string {
	t.Helper()
	rdmatest.Check(t, e.out.Encode(ours))
	theirs, ok := <-e.heard
	if !ok {
		t.Fatal("the other side has failed")
	}
	return theirs
}

// meet returns when the other side has called it too.
func (e *end) meet(t *testing.T) {
	t.Helper()
	e.swap(t, "")
}

// checkAddrs holds what a connection reports to the network and to the other side.
// A link-local address has the zone by which this side can dial it.
func (e *end) checkAddrs(t *testing.T, local, remote string) {
	t.Helper()
	ours, theirs := netip.MustParseAddrPort(local), netip.MustParseAddrPort(remote)
	equal(t, "local address", ours.Addr(), e.here)
	equal(t, "remote address", theirs.Addr(), e.peer)
	equal(t, "remote port", theirs.Port(), netip.MustParseAddrPort(e.swap(t, local)).Port())
}

// portName returns the interface under the device.
func portName(t *testing.T) string {
	return attribute(t, "/sys/class/infiniband/"+testenv.Device(t)+"/parent")
}

func peerAddr() netip.Addr { return netip.MustParseAddr(os.Getenv(testenv.PeerVar)) }

func attribute(t *testing.T, path string) string {
	t.Helper()
	return strings.TrimSpace(string(rdmatest.Must(os.ReadFile(path))(t)))
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), testenv.Program(t, program), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func await(t *testing.T, what string, ready func() bool) {
	t.Helper()
	for ctx := rdmatest.Context(t); !ready(); time.Sleep(20 * time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// pattern returns bytes that depend on the seed alone.
func pattern(size int, seed uint8) []byte {
	b := make([]byte, size)
	rdmatest.Fill(b, seed)
	return b
}
