package main

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
)

const loopback = "127.0.0.1"

// process is a running program. Its output may be read once it has ended.
type process struct {
	cmd            *exec.Cmd
	stdout, stderr output
	ended          chan struct{}
}

type output struct {
	text    bytes.Buffer
	written atomic.Bool
	lines   atomic.Int64
}

func (o *output) Write(b []byte) (int, error) {
	o.written.Store(true)
	o.lines.Add(int64(bytes.Count(b, []byte("\n"))))
	return o.text.Write(b)
}

func (o *output) String() string { return o.text.String() }

// program is a command line to which arguments can be added.
type program []string

// tool returns a command of the static binary, on the device under test.
func tool(t *testing.T, command string) program {
	t.Helper()
	device := testenv.Device(t)
	return program{testenv.Built(t, "goverbs"), command, "-d", device}
}

func (p program) with(args string) program {
	return append(p[:len(p):len(p)], strings.Fields(args)...)
}

func (p program) start(t *testing.T) *process {
	t.Helper()
	r := &process{ended: make(chan struct{})}
	r.cmd = exec.CommandContext(rdmatest.Context(t), p[0], p[1:]...)
	r.cmd.Stdout, r.cmd.Stderr = &r.stdout, &r.stderr
	rdmatest.Check(t, r.cmd.Start())
	go func() {
		_ = r.cmd.Wait() // expect reads the status.
		close(r.ended)
	}()
	t.Cleanup(func() { <-r.ended })
	return r
}

// serve starts a server on a free port, and returns the flag for that port once it listens.
func (p program) serve(t *testing.T) (server *process, portFlag string) {
	t.Helper()
	listener := rdmatest.Must(net.Listen("tcp", loopback+":0"))(t)
	port := listener.Addr().(*net.TCPAddr).Port
	rdmatest.Check(t, listener.Close())
	portFlag = " -p " + strconv.Itoa(port) + " "
	server = p.with(portFlag).start(t)
	// Connecting to find out would use up the server's one connection.
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	server.until(t, func() bool {
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6") // absent without IPv6
		return listening.Match(v4) || listening.Match(v6)
	})
	return server, portFlag
}

// serveCM starts a server that listens through the connection manager, and returns
// the arguments with which to reach it.
func (p program) serveCM(t *testing.T) (server *process, target string) {
	t.Helper()
	addr := testenv.Addr(t)
	listener := rdmatest.Must(cm.Listen(":0", cm.Options{}))(t)
	port := strconv.Itoa(int(listener.Addr().Port()))
	rdmatest.Check(t, listener.Close())
	server = p.with("-p " + port).start(t)
	server.until(t, func() bool { return answer(t, "res cm_id state LISTEN src-port "+port) != "" })
	return server, "-p " + port + " " + addr.String()
}

// converse starts a server, and then its client.
func converse(t *testing.T, server, client program) (s, c *process) {
	t.Helper()
	if slices.Contains(server, "-R") || slices.Contains(server, "-z") {
		s, target := server.serveCM(t)
		return s, client.with(target).start(t)
	}
	s, port := server.serve(t)
	return s, client.with(port + loopback).start(t)
}

// until waits for a condition, during which the process must go on running.
func (r *process) until(t *testing.T, condition func() bool) {
	t.Helper()
	for !condition() {
		select {
		case <-r.ended:
			t.Fatalf("%v ended early: %v\n%s%s", r.cmd, r.cmd.ProcessState, &r.stdout, &r.stderr)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// expect waits for the process to end with a status and with errors that match
// a pattern. It returns the standard output.
func (r *process) expect(t *testing.T, status int, errors string) string {
	t.Helper()
	<-r.ended
	if r.cmd.ProcessState.ExitCode() != status || !regexp.MustCompile(errors).MatchString(r.stderr.String()) {
		t.Fatalf("%v: %v, want status %d and errors like %q\n%s%s", r.cmd, r.cmd.ProcessState, status, errors, &r.stdout, &r.stderr)
	}
	return r.stdout.String()
}

func (r *process) succeed(t *testing.T) string {
	t.Helper()
	return r.expect(t, 0, "")
}

func match(t *testing.T, text, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("want a match for %q in:\n%s", pattern, text)
	}
}

// model returns the ConnectX model behind the device under test, or skips the test.
func model(t *testing.T) *remote.Model {
	t.Helper()
	if !strings.HasPrefix(testenv.Guest(t), "mlx5") {
		need.ConnectX.Skip(t)
	}
	return rdmatest.Must(remote.Open(testenv.Device(t)))(t)
}

func disturb(t *testing.T, mischief remote.Mischief) {
	t.Helper()
	m := model(t)
	rdmatest.Check(t, m.SetMischief(mischief))
	t.Cleanup(func() { rdmatest.Check(t, m.SetMischief(remote.Mischief{})) })
}
