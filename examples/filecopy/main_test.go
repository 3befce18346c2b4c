package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// A server is a running "filecopy receive".
type server struct {
	address, dir string
	output       *bufio.Reader
}

// startServer has start run the command with the given arguments and output.
func startServer(t *testing.T, start func(args []string, out *os.File)) *server {
	listen := netip.AddrPortFrom(testenv.Addr(t), 0).String()
	output, writer, err := os.Pipe()
	rdmatest.Check(t, err)
	t.Cleanup(func() { _ = errors.Join(output.Close(), writer.Close()) })
	deadline, _ := rdmatest.Context(t).Deadline()
	rdmatest.Check(t, output.SetReadDeadline(deadline))
	s := &server{dir: t.TempDir(), output: bufio.NewReader(output)}
	start([]string{"receive", listen, s.dir}, writer)
	s.address = strings.Fields(s.expect(t, "listening at"))[2]
	return s
}

func newServer(t *testing.T) *server {
	return startServer(t, func(args []string, out *os.File) {
		done := make(chan error)
		go func() { done <- run(t.Context(), args, out) }()
		t.Cleanup(func() { rdmatest.Check(t, <-done) })
	})
}

// expect returns the server's next line, which must contain text.
func (s *server) expect(t *testing.T, text string) string {
	t.Helper()
	line := rdmatest.Must(s.output.ReadString('\n'))(t)
	if !strings.Contains(line, text) {
		t.Fatalf("the receiver printed %q, want %q", line, text)
	}
	return line
}

// files lists the server's directory, hidden files too.
func (s *server) files(t *testing.T) []string {
	return rdmatest.Must(fs.Glob(os.DirFS(s.dir), "*"))(t)
}

// refuses checks that both ends report a failure, and that it leaves just the given files.
func (s *server) refuses(t *testing.T, err error, reason string, files ...string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		t.Errorf("the sender got %v, want %q", err, reason)
	}
	s.expect(t, reason)
	if got := s.files(t); !slices.Equal(got, files) {
		t.Errorf("the directory has %q, want %q", got, files)
	}
}

// talk runs a sender that need not keep to the protocol, and hangs up.
func (s *server) talk(t *testing.T, do func(context.Context, *sender) error) error {
	ctx := rdmatest.Context(t)
	conn := rdmatest.Must(cm.Dial(ctx, s.address, nil, options))(t)
	defer conn.Close()
	sender := rdmatest.Must(newSender(conn))(t)
	defer sender.Close()
	return do(ctx, sender)
}

func TestSizes(t *testing.T) {
	s := newServer(t)
	for _, size := range []int{0, 1, bufferSize, (buffers+2)*bufferSize + 1} {
		want := make([]byte, size)
		rdmatest.Fill(want, uint8(size))
		name := fmt.Sprint("größe ", size)
		source := filepath.Join(t.TempDir(), name)
		rdmatest.Check(t, os.WriteFile(source, want, 0o600))
		rdmatest.Check(t, run(rdmatest.Context(t), []string{"send", s.address, source}, io.Discard))
		if got := rdmatest.Must(os.ReadFile(filepath.Join(s.dir, name)))(t); !bytes.Equal(got, want) {
			t.Errorf("a copy of %d bytes has %d, and differs", size, len(got))
		}
		s.expect(t, "received "+name)
	}
	if files := s.files(t); len(files) != 4 {
		t.Errorf("the directory has %q", files)
	}
}

func TestBadSenders(t *testing.T) {
	s := newServer(t)
	s.refuses(t, s.talk(t, func(ctx context.Context, sender *sender) error {
		return sender.call(ctx, []byte("../escaped"))
	}), "no slash")

	s.refuses(t, s.talk(t, func(ctx context.Context, sender *sender) error {
		rdmatest.Check(t, sender.call(ctx, []byte("damaged")))
		rdmatest.Check(t, sender.stream(ctx, strings.NewReader("these bytes")))
		sum := sha256.Sum256([]byte("those bytes"))
		return sender.call(ctx, sum[:])
	}), errChecksum.Error())

	s.refuses(t, s.talk(t, func(ctx context.Context, sender *sender) error {
		rdmatest.Check(t, sender.call(ctx, []byte("oversized")))
		chunk := sender.ours.Slice(0, bufferSize+1)
		rdmatest.Check(t, sender.post(uverbs.SendWR{Op: uverbs.OpWriteImm, Local: chunk, Remote: sender.theirs}))
		return sender.settle(ctx, 0)
	}), "a chunk has at most")

	rdmatest.Check(t, os.WriteFile(filepath.Join(s.dir, "taken"), nil, 0o600))
	s.refuses(t, send(rdmatest.Context(t), s.address, "taken", strings.NewReader("new")), "exists", "taken")
}

func TestUnreadableSource(t *testing.T) {
	s := newServer(t)
	content := io.MultiReader(strings.NewReader("a start"), iotest.ErrReader(io.ErrUnexpectedEOF))
	if err := send(rdmatest.Context(t), s.address, "file", content); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("send: %v", err)
	}
	s.expect(t, "failed")
	if files := s.files(t); len(files) > 0 {
		t.Errorf("the directory has %q", files)
	}
}

func TestSenderDies(t *testing.T) {
	s := newServer(t)
	sender := exec.CommandContext(rdmatest.Context(t), testenv.Built(t, "filecopy"), "send", s.address, "/dev/stdin")
	input := rdmatest.Must(sender.StdinPipe())(t)
	sender.Stderr = os.Stderr
	rdmatest.Check(t, sender.Start())
	// The pipe's 16 pages and the pool hold less than this, so the receiver has stored some of it.
	rdmatest.Must(input.Write(make([]byte, 16*os.Getpagesize()+buffers*bufferSize+1)))(t)
	if files := s.files(t); len(files) != 1 || files[0] == "stdin" {
		t.Errorf("half way, the directory has %q", files)
	}
	rdmatest.Check(t, sender.Process.Kill())
	_ = sender.Wait()
	s.expect(t, "failed")
	if files := s.files(t); len(files) > 0 {
		t.Errorf("the directory has %q", files)
	}
}

func TestReceiverDies(t *testing.T) {
	var receiver *exec.Cmd
	s := startServer(t, func(args []string, out *os.File) {
		receiver = exec.CommandContext(t.Context(), testenv.Built(t, "filecopy"), args...)
		receiver.Stdout, receiver.Stderr = out, out
		rdmatest.Check(t, receiver.Start())
	})
	err := s.talk(t, func(ctx context.Context, sender *sender) error {
		rdmatest.Check(t, sender.call(ctx, []byte("file")))
		rdmatest.Check(t, sender.stream(ctx, strings.NewReader("a start")))
		rdmatest.Check(t, sender.settle(ctx, 0))
		rdmatest.Check(t, receiver.Process.Kill())
		_ = receiver.Wait()
		return sender.stream(ctx, bytes.NewReader(make([]byte, 2*buffers*bufferSize)))
	})
	// Either the kernel's farewell or the end of our retries comes first.
	if !errors.Is(err, cm.ErrDisconnected) && !errors.Is(err, uverbs.StatusRetryExceeded) {
		t.Errorf("the sender got %v", err)
	}
	if files := s.files(t); slices.Contains(files, "file") {
		t.Errorf("the directory has %q", files)
	}
}

func TestBadArguments(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	for _, test := range []struct {
		args []string
		want error
	}{
		{nil, errUsage},
		{[]string{"send", "192.0.2.1:7471"}, errUsage},
		{[]string{"send", "192.0.2.1:7471", missing}, fs.ErrNotExist},
		{[]string{"receive", ":7471", missing}, fs.ErrNotExist},
	} {
		if err := run(t.Context(), test.args, io.Discard); !errors.Is(err, test.want) {
			t.Errorf("%q: got %v, want %v", test.args, err, test.want)
		}
	}
}
