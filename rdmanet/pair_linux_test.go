package rdmanet_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
)

const (
	impairment = "delay 1ms reorder 1% loss 2% duplicate 0.5%"
	lossyTotal = 300_007
	lossyPort  = "7471"
)

// Two guests run the same script, one as "near" and one as "far", and keep in step over TCP.
func TestTwoHosts(t *testing.T) {
	if *role != "" {
		playHost(t, *role == "near")
		return
	}
	testenv.Host(t)
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Minute)
	defer cancel()
	config := guest.Config{Programs: filepath.Dir(testenv.Built(t, "rsocket_peer"))}
	near, far, err := guest.BootPair(ctx, config, config)
	check(t, err)
	var running sync.WaitGroup
	for name, g := range map[string]*guest.Guest{"near": near, "far": far} {
		args := again(t, name)
		running.Go(func() {
			var out strings.Builder
			status, err := g.Run(ctx, guest.Command{Args: args, Stdout: &out})
			t.Log(strings.ReplaceAll(out.String(), "\n", "\n| "))
			err = errors.Join(err, g.Close())
			if status != 0 || err != nil || !strings.Contains(out.String(), "--- PASS: TestTwoHosts ") {
				t.Errorf("%s: status %d, %v", name, status, err)
				cancel()
			}
		})
	}
	running.Wait()
}

// run also works in a cleanup, when the test's context has ended.
func run(t *testing.T, command string) string {
	t.Helper()
	args := strings.Fields(command)
	out, err := exec.CommandContext(context.WithoutCancel(t.Context()), testenv.Program(t, args[0]), args[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
	return string(out)
}

// A host is one of the two guests.
type host struct {
	near       bool
	here, peer string
	control    net.Conn
}

// meet returns when the other guest has called it too.
func (h *host) meet(t *testing.T) {
	t.Helper()
	check(t, writeError(h.control))
	check(t, readError(h.control))
}

func playHost(t *testing.T, near bool) {
	testenv.Guest(t)
	h := &host{near: near, here: testenv.Addr(t).String(), peer: os.Getenv(testenv.PeerVar)}
	if near {
		eventually(t, "the other guest", func() bool {
			var err error
			h.control, err = net.Dial("tcp", net.JoinHostPort(h.peer, lossyPort))
			return err == nil
		})
	} else {
		l := must(net.Listen("tcp", net.JoinHostPort(h.here, lossyPort)))(t)
		defer l.Close()
		h.control = must(l.Accept())(t)
	}
	defer h.control.Close()
	link := strings.TrimSpace(string(must(os.ReadFile("/sys/class/infiniband/" + testenv.Device(t) + "/parent"))(t)))
	run(t, "modprobe sch_netem")

	// The default AckTimeout would spend half a second on each loss that ends a burst.
	config := rdmanet.Config{Linger: time.Minute, HandshakeTimeout: 2 * time.Minute, CM: cm.Options{AckTimeout: 50 * time.Millisecond}}
	l := must(config.Listen(net.JoinHostPort(h.here, lossyPort)))(t)
	defer l.Close()
	run(t, "tc qdisc add dev "+link+" root netem "+impairment)
	h.meet(t)
	h.withGo(t, config, l)
	h.withC(t, config, l)
	h.meet(t)
	if counts := run(t, "tc -s qdisc show dev "+link); !regexp.MustCompile(`\(dropped [1-9]`).MatchString(counts) {
		t.Errorf("no packet was lost: %s", counts)
	}
	run(t, "tc qdisc delete dev "+link+" root")
	check(t, l.Close())
	h.die(t, link)
}

func (h *host) connect(t *testing.T, config rdmanet.Config, l net.Listener) *rdmanet.Conn {
	t.Helper()
	if h.near {
		return dial(t, config, net.JoinHostPort(h.peer, lossyPort))
	}
	return accept(t, l)
}

func (h *host) withGo(t *testing.T, config rdmanet.Config, l net.Listener) {
	conn := h.connect(t, config, l)
	check(t, exchange(conn, lossyTotal))
	check(t, conn.Close())
}

// The C program runs on the far guest: first it dials, then it listens.
func (h *host) withC(t *testing.T, config rdmanet.Config, l net.Listener) {
	if h.near {
		test := func(conn *rdmanet.Conn) {
			check(t, exchange(conn, lossyTotal))
			check(t, conn.Close())
		}
		test(accept(t, l))
		var port string
		must(fmt.Fscanln(h.control, &port))(t)
		test(dial(t, config, net.JoinHostPort(h.peer, port)))
		return
	}
	startC(t, "dial", net.JoinHostPort(h.peer, lossyPort), rdmanet.Config{}, "echo").succeed(t)
	peer := startC(t, "listen", anyPort(t), rdmanet.Config{}, "echo")
	must(fmt.Fprintln(h.control, peer.port(t)))(t)
	peer.succeed(t)
}

// die has the far guest fall silent and power off, with the near one connected.
func (h *host) die(t *testing.T, link string) {
	l := must(rdmanet.Config{KeepAlive: -1, Linger: -1}.Listen(net.JoinHostPort(h.here, lossyPort)))(t)
	defer l.Close()
	h.meet(t)
	if conn := h.connect(t, rdmanet.Config{KeepAlive: time.Second}, l); h.near {
		wantTimeout(t, readError(conn), syscall.ETIMEDOUT)
	} else {
		run(t, "tc qdisc add dev "+link+" root netem loss 100%")
	}
}
