package rdmanet_test

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

var role = flag.String("role", "", "the part that this process plays in a test that started it")

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.RoCE) }

var check = rdmatest.Check

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

func errorOf[T any](_ T, err error) error { return err }

// smallest has the least of everything, so that its limits are soon reached.
var smallest = rdmanet.Config{ReadBuffer: 4096, WriteBuffer: 4096, QueueDepth: 16}

var longAgo = time.Unix(1, 0)

func anyPort(t testing.TB) string { return netip.AddrPortFrom(testenv.Addr(t), 0).String() }

// hosts returns the ways to listen on the device. No wildcard reaches a simulated one.
func hosts(t testing.TB) []string {
	if rdmatest.Simulated() != nil {
		return []string{testenv.Addr(t).String()}
	}
	return []string{testenv.Addr(t).String(), ""}
}

// notOnIWARP skips a test of what needs immediates, or InfiniBand's handshake and retries.
func notOnIWARP(t testing.TB) {
	t.Helper()
	dev := must(uverbs.Open(testenv.Device(t)))(t)
	defer dev.Close()
	rdmatest.Needs(t, dev, uverbs.FeatureImmediate|uverbs.FeatureConnect)
}

// needsLockedBuffers skips a test that would wait for ever for buffers to be locked.
func needsLockedBuffers(t testing.TB) {
	if rdmatest.Simulated() == nil && sys.Pinnable() < 2<<20 {
		need.Guest.Skip(t, "or a locked-memory limit of 2 MiB")
	}
}

func listen(t testing.TB, config rdmanet.Config) net.Listener {
	t.Helper()
	l := must(config.Listen(anyPort(t)))(t)
	t.Cleanup(func() { _ = l.Close() }) // Some tests have closed it.
	return l
}

// own closes conn with the test, and keeps a call from hanging for ever.
func own(t testing.TB, conn net.Conn) *rdmanet.Conn {
	t.Helper()
	t.Cleanup(func() { _ = conn.Close() }) // Many tests have closed or broken it.
	deadline, _ := rdmatest.Context(t).Deadline()
	check(t, conn.SetDeadline(deadline))
	return conn.(*rdmanet.Conn)
}

func dial(t testing.TB, config rdmanet.Config, address string) *rdmanet.Conn {
	t.Helper()
	return own(t, must(config.Dial(rdmatest.Context(t), address))(t))
}

func accept(t testing.TB, l net.Listener) *rdmanet.Conn {
	t.Helper()
	var conn net.Conn
	check(t, background(t, func() (err error) { conn, err = l.Accept(); return err })())
	return own(t, conn)
}

func pair(t testing.TB, config rdmanet.Config) (dialed, accepted *rdmanet.Conn) {
	t.Helper()
	l := listen(t, config)
	defer l.Close()
	return dial(t, config, l.Addr().String()), accept(t, l)
}

// background starts f, and returns a function that waits for its result.
func background(t testing.TB, f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error {
		t.Helper()
		select {
		case err := <-result:
			return err
		case <-rdmatest.Context(t).Done():
			t.Fatal("a call hangs")
			return nil
		}
	}
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for ctx := rdmatest.Context(t); !condition(); time.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// again returns the command line that runs this test once more, in a role.
func again(t *testing.T, role string) []string {
	return []string{must(os.Executable())(t), "-test.v", "-test.run=^" + t.Name() + "$", "-role=" + role}
}

// wantError wants a *net.OpError that matches target and has all the words.
func wantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if _, ok := err.(*net.OpError); !ok || !errors.Is(err, target) { //nolint:errorlint // Users of package net assert the type.
		t.Fatalf("got %v (%T), want a *net.OpError that matches %q", err, err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q does not say %q", err, word)
		}
	}
}

func wantTimeout(t testing.TB, err, target error) {
	t.Helper()
	wantError(t, err, target)
	if cause, _ := errors.AsType[net.Error](err); !cause.Timeout() {
		t.Errorf("%v is no timeout", err)
	}
}

// temporary is how net/http and gRPC tell whether to call Accept again.
func temporary(err error) bool {
	cause, ok := err.(interface{ Temporary() bool })
	return ok && cause.Temporary()
}

func wantEOF(t testing.TB, r io.Reader) {
	t.Helper()
	if n, err := r.Read(make([]byte, 1)); n != 0 || err != io.EOF {
		t.Fatalf("read %d bytes and %v, want the end of the stream", n, err)
	}
}

func readError(r io.Reader) error  { return errorOf(r.Read(make([]byte, 1))) }
func writeError(w io.Writer) error { return errorOf(w.Write(make([]byte, 1))) }

// pattern returns part of the stream that internal/rig/peers/rsocket_peer.c also knows.
func pattern(b []byte, position int) []byte {
	for i := range b {
		b[i] = byte(uint32(position+i) * 2654435761 >> 24)
	}
	return b
}

// oddSizes lie around the limits of inline data, a page, a message and a buffer.
var oddSizes = []int{1, 64, 65, 5, 4095, 63, 4097, 65537, 2, 65535, 300_007}

// send writes the pattern's first total bytes.
func send(w io.Writer, total int) error {
	buffer := make([]byte, min(total, 300_007))
	for done, turn := 0, 0; done < total; turn++ {
		n, err := w.Write(pattern(buffer[:min(oddSizes[turn%len(oddSizes)], total-done)], done))
		done += n
		if err != nil {
			return err
		}
	}
	return nil
}

// receive reads the pattern's first total bytes.
func receive(r io.Reader, total int) error {
	got, want := make([]byte, min(total, 300_007)), make([]byte, min(total, 300_007))
	for done, turn := 0, 0; done < total; turn++ {
		n, err := r.Read(got[:min(oddSizes[turn%len(oddSizes)], total-done)])
		if err != nil {
			return fmt.Errorf("after %d of %d bytes: %w", done, total, err)
		}
		if string(got[:n]) != string(pattern(want[:n], done)) {
			return fmt.Errorf("the %d bytes from %d are wrong", n, done)
		}
		done += n
	}
	return nil
}

// exchange sends the pattern and ends the stream, while it expects the same.
func exchange(conn *rdmanet.Conn, total int) error {
	sent := make(chan error, 1)
	go func() { sent <- errors.Join(send(conn, total), conn.CloseWrite()) }()
	if err := receive(conn, total); err != nil {
		return err
	}
	if n, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		return errors.Join(fmt.Errorf("read %d bytes in place of the end", n), err)
	}
	return <-sent
}
