package main

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
)

// overfull is more than a connection's and a pipe's buffers hold together.
const overfull = 500_009

// A catRun is a goverbs cat to be started. By default its input is empty and its
// output is kept.
type catRun struct {
	in  io.Reader
	out io.Writer
}

// catProcess is a process whose errors can be read while it runs.
type catProcess struct {
	*process
	errors *bufio.Reader
}

func (c catRun) start(t *testing.T, args ...string) catProcess {
	t.Helper()
	testenv.Addr(t)
	r := &process{ended: make(chan struct{})}
	r.cmd = exec.CommandContext(rdmatest.Context(t), testenv.Built(t, "goverbs"), append([]string{"cat"}, args...)...)
	errorsOut, errorsIn := pipe(t)
	r.cmd.Stdin, r.cmd.Stdout, r.cmd.Stderr = c.in, cmp.Or[io.Writer](c.out, &r.stdout), io.MultiWriter(&r.stderr, errorsIn)
	rdmatest.Check(t, r.cmd.Start())
	go func() {
		_, _ = r.cmd.Wait(), errorsIn.Close() // expect reads the status.
		close(r.ended)
	}()
	t.Cleanup(func() { <-r.ended })
	return catProcess{r, bufio.NewReader(errorsOut)}
}

// listen listens on every device, and returns the address on the one under test.
func (c catRun) listen(t *testing.T) (*process, string) {
	t.Helper()
	p := c.start(t, "-l", ":0")
	line, _ := p.errors.ReadString('\n')
	port := regexp.MustCompile(`^goverbs cat: listening on .*:(\d+)\n`).FindStringSubmatch(line)
	if port == nil {
		t.Fatalf("the listener said %q", line)
	}
	return p.process, net.JoinHostPort(testenv.Addr(t).String(), port[1])
}

// meet returns a listening cat and the other end of its connection.
func (c catRun) meet(t *testing.T) (*process, *rdmanet.Conn) {
	t.Helper()
	p, address := c.listen(t)
	conn := rdmatest.Must(rdmanet.Dial(rdmatest.Context(t), address))(t)
	t.Cleanup(func() { _ = conn.Close() }) // Most tests have closed or broken it.
	deadline, _ := rdmatest.Context(t).Deadline()
	rdmatest.Check(t, conn.SetDeadline(deadline))
	return p, conn.(*rdmanet.Conn)
}

func pipe(t *testing.T) (r, w *os.File) {
	t.Helper()
	r, w, err := os.Pipe()
	rdmatest.Check(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() }) // A test may have closed either.
	return r, w
}

// silence is an input that has no data and does not end.
func silence(t *testing.T) *os.File {
	r, _ := pipe(t)
	return r
}

func noise(size int, seed uint8) []byte {
	b := make([]byte, size)
	rdmatest.Fill(b, seed)
	return b
}

func wantBytes(t *testing.T, got string, want []byte) {
	t.Helper()
	if got != string(want) {
		t.Errorf("the %d bytes that arrived are not the %d that were sent", len(got), len(want))
	}
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the peer's stream ended with %v, want a reset", err)
	}
}

func TestCatBadUsage(t *testing.T) {
	for args, want := range map[string]string{
		"":                "want one ADDRESS:PORT",
		"-l":              "want one ADDRESS:PORT",
		"localhost 7471":  "want one ADDRESS:PORT",
		"-l 7471":         "missing port",
		"::1:7471":        "too many colons",
		"localhost:65536": "invalid port",
		"localhost:0":     "want a host and a port",
		":7471":           "-l to listen",
	} {
		status, stdout, stderr := run(t, strings.Fields("cat "+args)...)
		if status != cli.ExitUsage || stdout != "" {
			t.Errorf("%q: status %d and output %q", args, status, stdout)
		}
		match(t, stderr, want)
	}
}

func TestCatWithItself(t *testing.T) {
	for _, sizes := range [][2]int{{overfull, overfull + 1}, {0, overfull}, {1, 0}, {0, 0}} {
		t.Run(fmt.Sprint(sizes[0], " and ", sizes[1]), func(t *testing.T) {
			down, up := noise(sizes[0], 1), noise(sizes[1], 2)
			server, address := catRun{in: bytes.NewReader(down)}.listen(t)
			client := catRun{in: bytes.NewReader(up)}.start(t, address)
			wantBytes(t, client.expect(t, 0, "^$"), down)
			wantBytes(t, server.expect(t, 0, "^.*listening.*\n$"), up)
		})
	}
}

func TestCatTakesOneConnection(t *testing.T) {
	server, conn := catRun{}.meet(t)
	// The end of its input comes after the listener has closed.
	rdmatest.Must(io.ReadAll(conn))(t)
	catRun{}.start(t, conn.RemoteAddr().String()).expect(t, cli.ExitFailure, "^goverbs cat: dial .*refused.*\n$")
	rdmatest.Must(io.WriteString(conn, "still open"))(t)
	rdmatest.Check(t, conn.Close())
	match(t, server.succeed(t), "^still open$")
}

func TestCatPortIsTaken(t *testing.T) {
	address := netip.AddrPortFrom(testenv.Addr(t), 0).String()
	listener := rdmatest.Must(rdmanet.Listen(address))(t)
	defer listener.Close()
	catRun{}.start(t, "-l", listener.Addr().String()).expect(t, cli.ExitFailure, "^goverbs cat: listen .*in use.*\n$")
}

// echoedBy has cat dial an echoing program and be dialled by it. The program takes
// "listen" or "dial", a host and a port before the rest. Listening, it prints its port.
func echoedBy(t *testing.T, path string, env []string, rest ...string) {
	data, host := noise(overfull, 3), testenv.Addr(t).String()
	command := func(t *testing.T, role, port string) *exec.Cmd {
		cmd := exec.CommandContext(rdmatest.Context(t), path, append([]string{role, host, port}, rest...)...)
		cmd.Env, cmd.Stderr = append(cmd.Environ(), env...), t.Output()
		return cmd
	}
	t.Run("cat listens", func(t *testing.T) {
		server, address := catRun{in: bytes.NewReader(data)}.listen(t)
		_, port, _ := net.SplitHostPort(address)
		rdmatest.Check(t, command(t, "dial", port).Run())
		wantBytes(t, server.succeed(t), data)
	})
	t.Run("cat dials", func(t *testing.T) {
		server := command(t, "listen", "0")
		stdout := rdmatest.Must(server.StdoutPipe())(t)
		rdmatest.Check(t, server.Start())
		var port string
		rdmatest.Must(fmt.Fscan(stdout, &port))(t)
		wantBytes(t, catRun{in: bytes.NewReader(data)}.start(t, net.JoinHostPort(host, port)).succeed(t), data)
		rdmatest.Check(t, server.Wait())
	})
}

func TestCatWithRsockets(t *testing.T) {
	testenv.Addr(t)
	echoedBy(t, testenv.Built(t, "rsocket_peer"), nil, "0", "0", "echo")
}

func TestCatWithPreload(t *testing.T) {
	testenv.Guest(t)
	testenv.Addr(t)
	path := testenv.Built(t, "tcp_echo")
	libraries := rdmatest.Must(filepath.Glob("/usr/lib/*-linux-*/rsocket/librspreload.so"))(t)
	if len(libraries) == 0 {
		t.Fatal("librdmacm1 has no librspreload.so")
	}
	echoedBy(t, path, []string{"LD_PRELOAD=" + libraries[0]})
}

func TestCatCannotDeliver(t *testing.T) {
	// The output is held up, so that writing fails while there is still some to come.
	from, to := pipe(t)
	server, conn := catRun{in: bytes.NewReader(noise(overfull, 4)), out: to}.meet(t)
	rdmatest.Check(t, to.Close())
	lastWords := noise(120_000, 5)
	rdmatest.Must(conn.Write(lastWords))(t)
	rdmatest.Check(t, conn.Close())
	wantBytes(t, string(rdmatest.Must(io.ReadAll(from))(t)), lastWords)
	server.expect(t, cli.ExitFailure, "goverbs cat: write rdma .*broken pipe\n$")
}

// The kernel may take a dying process's regions before its QP, and a write then names that.
const peerDied = "reset by peer(: .*remote access error.*)?\n$"

func TestCatPeerIsKilled(t *testing.T) {
	input, feed := pipe(t)
	rdmatest.Must(feed.WriteString("part"))(t)
	server, address := catRun{in: silence(t)}.listen(t)
	client := catRun{in: input}.start(t, address)
	server.until(t, server.stdout.written.Load)
	rdmatest.Check(t, client.cmd.Process.Kill())
	match(t, server.expect(t, cli.ExitFailure, "goverbs cat: read rdma .*"+peerDied), "^part$")
}

func TestCatInputFails(t *testing.T) {
	directory := rdmatest.Must(os.Open(t.TempDir()))(t)
	defer directory.Close()
	server, conn := catRun{in: directory}.meet(t)
	server.expect(t, cli.ExitFailure, "goverbs cat: read /dev/stdin: is a directory\n$")
	wantReset(t, conn)
}

func TestCatOutputFails(t *testing.T) {
	testenv.Addr(t)
	full := rdmatest.Must(os.OpenFile("/dev/full", os.O_WRONLY, 0))(t)
	defer full.Close()
	server, conn := catRun{in: silence(t), out: full}.meet(t)
	rdmatest.Must(conn.Write([]byte{0}))(t)
	server.expect(t, cli.ExitFailure, "goverbs cat: write /dev/stdout: no space left on device\n$")
	wantReset(t, conn)
}

func TestCatOutputIsClosed(t *testing.T) {
	from, to := pipe(t)
	rdmatest.Check(t, from.Close())
	server, address := catRun{in: silence(t), out: to}.listen(t)
	client := catRun{in: bytes.NewReader(noise(overfull, 6))}.start(t, address)
	client.expect(t, cli.ExitFailure, peerDied)
	<-server.ended
	match(t, server.cmd.ProcessState.String(), "^signal: broken pipe$")
}

func TestCatInterrupt(t *testing.T) {
	interrupt := func(t *testing.T, p *process) {
		t.Helper()
		rdmatest.Check(t, p.cmd.Process.Signal(os.Interrupt))
		p.expect(t, cli.ExitInterrupted, "goverbs cat: interrupted\n$")
	}
	t.Run("listening", func(t *testing.T) {
		server, _ := catRun{}.listen(t)
		interrupt(t, server)
	})
	t.Run("input and output blocked", func(t *testing.T) {
		_, unread := pipe(t)
		server, conn := catRun{in: silence(t), out: unread}.meet(t)
		// This is more than the connection holds, so cat has begun to fill the pipe.
		rdmatest.Must(conn.Write(make([]byte, 129<<10)))(t)
		interrupt(t, server)
		wantReset(t, conn)
	})
}
