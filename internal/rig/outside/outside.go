// Package outside runs other people's software in a test: rdma-core's programs
// and suite, perftest, and our C programs on libibverbs. A device must pass
// these before a provider's passing on it counts.
package outside

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// limit only ends a hang.
func limit(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// Run returns what a program prints, and fails the test if the program fails.
func Run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(limit(t, 2*time.Minute), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, out)
	}
	return string(out)
}

// Cases lists the cases of one of the programs internal/rig/peers/model_*.c.
func Cases(t *testing.T, program string) []string {
	t.Helper()
	names := strings.Fields(Run(t, testenv.Built(t, program)))
	if len(names) == 0 {
		t.Errorf("%s has no cases", program)
	}
	return names
}

// RunCase runs one of the [Cases], and returns what it prints.
func RunCase(t *testing.T, program, device, gid, name string) string {
	t.Helper()
	const skipped = 77
	out, err := exec.CommandContext(t.Context(), testenv.Built(t, program), device, gid, name).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == skipped {
		_, wanted, _ := strings.Cut(strings.TrimSpace(string(out)), "needs ")
		need.Need(wanted).Skip(t)
	}
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, name, err, out)
	}
	return string(out)
}

// Converse runs a program as a server and, once that listens, as its client.
// It returns what both printed.
func Converse(t *testing.T, listening func(*testing.T) bool, name string, server, client []string) string {
	t.Helper()
	program := testenv.Program(t, name)
	var output bytes.Buffer
	cmd := exec.CommandContext(limit(t, 2*time.Minute), program, server...)
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	for !listening(t) {
		select {
		case err := <-done:
			t.Fatalf("the server ended early: %v\n%s", err, &output)
		case <-time.After(20 * time.Millisecond):
		}
	}
	said := Run(t, program, client...)
	if err := <-done; err != nil {
		t.Fatalf("the server: %v\n%s", err, &output)
	}
	return output.String() + said
}

// tcpListener is a socket in /proc/net/tcp that listens on port 18515.
var tcpListener = regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, 18515))

// ListensOnTCP reports whether a server waits where the pingpong programs and
// perftest meet.
func ListensOnTCP(*testing.T) bool {
	v4, _ := os.ReadFile("/proc/net/tcp")
	v6, _ := os.ReadFile("/proc/net/tcp6")
	return tcpListener.Match(v4) || tcpListener.Match(v6)
}

// ListensOnCM reports whether a server waits at the connection manager.
func ListensOnCM(t *testing.T) bool {
	t.Helper()
	return strings.Contains(Run(t, testenv.Program(t, "rdma"), "resource", "show", "cm_id"), "LISTEN")
}
