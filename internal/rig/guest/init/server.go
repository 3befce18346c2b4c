//go:build linux

package main

import (
	"encoding/gob"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

// A server runs the host's commands, one at a time.
type server struct {
	requests *gob.Decoder
	replies  *gob.Encoder
}

func newServer(port *os.File) *server {
	return &server{gob.NewDecoder(port), gob.NewEncoder(port)}
}

func (s *server) serve() error {
	for {
		var req control.Request
		if err := s.requests.Decode(&req); err != nil {
			return fmt.Errorf("read request: %w", err)
		}
		if req.Quit {
			signalAll(unix.SIGQUIT)
			continue
		}
		go func() { s.finish(s.run(req)) }()
	}
}

func (s *server) reply(r control.Reply) {
	if err := s.replies.Encode(r); err != nil {
		log.Fatalf("write reply: %v", err)
	}
}

func (s *server) finish(status int, err error) {
	r := control.Reply{Done: true, Status: status}
	if err := errors.Join(err, checkTaint()); err != nil {
		r.Err = err.Error()
	}
	s.reply(r)
}

// run returns when the command has exited, all that it left running is dead
// and all of its output is sent.
func (s *server) run(req control.Request) (int, error) {
	// Init adopts the command's directory and environment so that the command
	// is looked up in them.
	if err := os.Chdir(req.Dir); err != nil {
		return 0, err
	}
	os.Clearenv()
	for _, kv := range req.Env {
		key, value, _ := strings.Cut(kv, "=")
		if err := os.Setenv(key, value); err != nil {
			return 0, fmt.Errorf("set %q: %w", kv, err)
		}
	}

	var output sync.WaitGroup
	defer output.Wait()
	stdout, err := s.forward(&output, func(b []byte) control.Reply { return control.Reply{Stdout: b} })
	if err != nil {
		return 0, err
	}
	defer stdout.Close()
	stderr, err := s.forward(&output, func(b []byte) control.Reply { return control.Reply{Stderr: b} })
	if err != nil {
		return 0, err
	}
	defer stderr.Close()

	cmd := exec.Command(req.Args[0], req.Args[1:]...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	cmd.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	return reap(cmd.Process.Pid), cmd.Process.Release()
}

// forward returns a pipe whose contents go to the host.
func (s *server) forward(wg *sync.WaitGroup, wrap func([]byte) control.Reply) (*os.File, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	wg.Go(func() {
		defer r.Close()
		buf := make([]byte, 16<<10)
		for {
			n, err := r.Read(buf)
			if err != nil {
				return
			}
			s.reply(wrap(buf[:n]))
		}
	})
	return w, nil
}

// reap waits for pid and returns its status. Being init, it collects orphans
// meanwhile, and afterwards ends those that remain.
func reap(pid int) int {
	const signalBase = 128
	var status int
	for {
		var ws unix.WaitStatus
		switch child, err := unix.Wait4(-1, &ws, 0, nil); {
		case errors.Is(err, unix.ECHILD):
			return status
		case child == pid:
			status = ws.ExitStatus()
			if ws.Signaled() {
				status = signalBase + int(ws.Signal())
			}
			signalAll(unix.SIGKILL)
		}
	}
}

// signalAll signals every process of the guest but init.
func signalAll(sig unix.Signal) {
	_ = unix.Kill(-1, sig) // fails only when there is none
}

// checkTaint finds kernel faults even where a test has silenced the console.
func checkTaint() error {
	// Documentation/admin-guide/tainted-kernels.rst
	const badPage, died, warned = 1 << 5, 1 << 7, 1 << 9
	taint, err := strconv.Atoi(attribute("/proc/sys/kernel/tainted"))
	if err == nil && taint&(badPage|died|warned) != 0 {
		err = fmt.Errorf("kernel fault: tainted by an oops or a warning (%#x)", taint)
	}
	return err
}
