package rdmanet_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
)

// A cPeer is a run of internal/rig/peers/rsocket_peer.c, which explains its arguments.
type cPeer struct {
	cmd    *exec.Cmd
	stdin  io.Closer
	stdout io.Reader
	stderr strings.Builder
}

// startC gives the program config's sizes, if it has any. rsockets double a buffer's.
func startC(t *testing.T, role, address string, config rdmanet.Config, steps string) *cPeer {
	t.Helper()
	rdmatest.NeedsKernel(t, "the peer is another process")
	host, port, err := net.SplitHostPort(address)
	check(t, err)
	args := []string{role, host, port, strconv.Itoa(config.ReadBuffer / 2), strconv.Itoa(config.QueueDepth)}
	p := &cPeer{cmd: exec.CommandContext(rdmatest.Context(t), testenv.Built(t, "rsocket_peer"), append(args, strings.Fields(steps)...)...)}
	p.stdin, p.stdout, p.cmd.Stderr = must(p.cmd.StdinPipe())(t), must(p.cmd.StdoutPipe())(t), &p.stderr
	check(t, p.cmd.Start())
	t.Cleanup(func() {
		if p.cmd.ProcessState == nil {
			t.Logf("the C peer: %v: %s", p.cmd.Wait(), &p.stderr)
		}
	})
	return p
}

func (p *cPeer) port(t *testing.T) (port string) {
	t.Helper()
	must(fmt.Fscan(p.stdout, &port))(t)
	return port
}

func (p *cPeer) succeed(t *testing.T) {
	t.Helper()
	if err := p.cmd.Wait(); err != nil {
		t.Fatalf("the C peer: %v: %s", err, &p.stderr)
	}
}

// withC runs a test against the C program as the client, and as the server.
func withC(t *testing.T, ours, theirs rdmanet.Config, steps string, test func(*testing.T, *rdmanet.Conn, *cPeer)) {
	t.Run("C dials", func(t *testing.T) {
		l := listen(t, ours)
		peer := startC(t, "dial", l.Addr().String(), theirs, steps)
		test(t, accept(t, l), peer)
	})
	t.Run("C listens", func(t *testing.T) {
		peer := startC(t, "listen", anyPort(t), theirs, steps)
		test(t, dial(t, ours, net.JoinHostPort(testenv.Addr(t).String(), peer.port(t))), peer)
	})
}

// echoes tests a peer that echoes, and closes when we have ended our stream.
func echoes(total int) func(*testing.T, *rdmanet.Conn, *cPeer) {
	return func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		check(t, exchange(conn, total))
		check(t, conn.Close())
		peer.succeed(t)
	}
}

func TestCEcho(t *testing.T) {
	var defaults rdmanet.Config
	t.Run("defaults", func(t *testing.T) { withC(t, defaults, defaults, "echo", echoes(1_000_003)) })
	t.Run("ours smallest", func(t *testing.T) { withC(t, smallest, defaults, "echo", echoes(70_001)) })
	t.Run("theirs smallest", func(t *testing.T) { withC(t, defaults, smallest, "echo", echoes(70_001)) })
}

// librdmacm then swaps what it writes to our slots, and wants its own unswapped.
func TestCWithTheOtherByteOrder(t *testing.T) {
	notOnIWARP(t) // There librdmacm would start to use immediates.
	rdmanet.ReverseByteOrder(t)
	withC(t, smallest, smallest, "echo", echoes(15_001))
}

func TestCEndsItsStreamFirst(t *testing.T) {
	const total = 150_001
	steps := fmt.Sprintf("send=%d shutdown recv=%[1]d eof", total)
	withC(t, rdmanet.Config{}, rdmanet.Config{}, steps, func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		check(t, receive(conn, total))
		wantEOF(t, conn)
		check(t, send(conn, total))
		check(t, conn.Close())
		peer.succeed(t)
	})
}

// The C program renews credits only as it reads, and keeps no receives to spare.
func TestCRenewsCredits(t *testing.T) {
	const total = 60
	withC(t, smallest, smallest, "echo", func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		for _, b := range pattern(make([]byte, total), 0) {
			must(conn.Write([]byte{b}))(t)
		}
		check(t, receive(conn, total))
		check(t, conn.Close())
		peer.succeed(t)
	})
}

// With all our credits used, a peer that makes no calls must still have receives
// for our last messages, or probes and Close would be stuck behind them.
func TestCIsIdle(t *testing.T) {
	const credits = 8
	config := rdmanet.Config{KeepAlive: time.Hour}
	withC(t, config, smallest, fmt.Sprintf("pause recv=%d eof", credits), func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		for _, b := range pattern(make([]byte, credits), 0) {
			must(conn.Write([]byte{b}))(t)
		}
		check(t, conn.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
		wantTimeout(t, writeError(conn), os.ErrDeadlineExceeded)
		check(t, conn.CloseWrite())
		conn.Probe()
		eventually(t, "the answer", conn.Answered)
		check(t, conn.Close())
		check(t, peer.stdin.Close())
		peer.succeed(t)
	})
}

func TestCIsKilled(t *testing.T) {
	withC(t, smallest, smallest, "send=1 pause", func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		check(t, receive(conn, 1))
		write := background(t, func() error { return send(conn, 1<<20) })
		check(t, peer.cmd.Process.Kill())
		wantError(t, readError(conn), syscall.ECONNRESET)
		wantError(t, write(), syscall.ECONNRESET)
	})
}

// rstream's ends take turns, and the bytes of each count up. So an echo is a server.
func TestRstream(t *testing.T) {
	const size, rounds = 70_000, 4
	rstream := func(t *testing.T, role, address string) (wait func()) {
		rdmatest.NeedsKernel(t, "the peer is another process")
		host, port, _ := net.SplitHostPort(address)
		args := fmt.Sprintf("-T v -T b -C 1 -S %d -I %d -p %s %s %s", size, rounds, port, role, host)
		cmd, out := exec.CommandContext(rdmatest.Context(t), testenv.Program(t, "rstream"), strings.Fields(args)...), new(strings.Builder)
		cmd.Stdout, cmd.Stderr = out, out
		check(t, cmd.Start())
		return func() {
			if err := cmd.Wait(); err != nil || !strings.Contains(out.String(), "\ncustom ") || strings.Contains(out.String(), "failed") {
				t.Errorf("rstream: %v\n%s", err, out)
			}
		}
	}
	t.Run("C dials", func(t *testing.T) {
		l := listen(t, rdmanet.Config{})
		defer rstream(t, "-s", l.Addr().String())()
		conn := accept(t, l)
		must(io.CopyN(conn, conn, 16+size*rounds))(t)
		wantEOF(t, conn)
	})
	t.Run("C listens", func(t *testing.T) {
		address := net.JoinHostPort(testenv.Addr(t).String(), "7471")
		defer rstream(t, "-b", address)()
		var conn net.Conn
		eventually(t, "rstream to listen", func() bool { conn, _ = rdmanet.Dial(rdmatest.Context(t), address); return conn != nil })
		own(t, conn)
		var next byte
		for n, length := 0, 16; n <= rounds; n, length = n+1, size {
			sent, got := make([]byte, length), make([]byte, length)
			for i := range sent {
				sent[i], next = next, next+1
			}
			must(conn.Write(sent))(t)
			if must(io.ReadFull(conn, got))(t); !bytes.Equal(got, sent) {
				t.Errorf("message %d is wrong", n)
			}
		}
		wantEOF(t, conn)
	})
}
