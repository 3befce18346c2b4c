//go:build linux

package guest_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

var bare = guest.Config{Devices: []string{testenv.NoDevice}}

// limited ends a hang before go test does, so that the console is shown.
func limited(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func boot(t *testing.T, cfg guest.Config) *guest.Guest {
	t.Helper()
	testenv.Host(t)
	g, err := guest.Boot(limited(t), cfg)
	if err != nil {
		t.Fatal(err)
	}
	closeAfter(t, g)
	return g
}

func closeAfter(t *testing.T, g *guest.Guest) {
	t.Cleanup(func() {
		if err := g.Close(); err != nil {
			t.Error(err)
		}
	})
}

func shell(script string) guest.Command { return guest.Command{Args: []string{"sh", "-ec", script}} }

type result struct {
	status         int
	stdout, stderr string
}

func run(t *testing.T, g *guest.Guest, cmd guest.Command) result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	status, err := g.Run(limited(t), cmd)
	if err != nil {
		t.Error(err)
	}
	return result{status, stdout.String(), stderr.String()}
}

func TestCommands(t *testing.T) {
	private, shared := t.TempDir(), filepath.Join(t.TempDir(), "a, b")
	if err := errors.Join(os.Mkdir(shared, 0o755), os.WriteFile(private+"/old", []byte("host"), 0o644)); err != nil {
		t.Fatal(err)
	}
	g := boot(t, guest.Config{Devices: bare.Devices, Share: shared, CPUs: 2})
	wd, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	var numbers strings.Builder
	for i := range 200_000 {
		fmt.Fprintln(&numbers, i)
	}
	for _, tt := range []struct {
		name, script string
		want         result
	}{
		{"streams and status", "echo out; echo err >&2; exit 7", result{7, "out\n", "err\n"}},
		{"signal", "kill -TERM $$", result{status: 143}},
		{"binary output", `printf '\0\r\n\033\377'`, result{stdout: "\x00\r\n\x1b\xff"}},
		{"much output", "seq 0 199999", result{stdout: numbers.String()}},
		{"a fault's words in output", "echo '[ 1.0] BUG: quoted'", result{stdout: "[ 1.0] BUG: quoted\n"}},
		{"child left running", "sleep 1000 &", result{}},
		{"working directory", "pwd", result{stdout: wd + "\n"}},
		{"CPUs", "nproc", result{stdout: "2\n"}},
		{"RDMA core without a device", "ls /sys/class/infiniband; echo $GOVERBS_TEST_GUEST", result{stdout: "none\n"}},
		{"files", `cd "$PRIVATE"; cat old; echo guest >new; printf guest >"$SHARED/new"`, result{stdout: "host"}},
	} {
		cmd := shell(tt.script)
		cmd.Env = []string{"PRIVATE=" + private, "SHARED=" + shared}
		if got := run(t, g, cmd); got != tt.want {
			t.Errorf("%s: got %.200s, want %.200s", tt.name, fmt.Sprint(got), fmt.Sprint(tt.want))
		}
	}
	if _, err := os.Stat(private + "/new"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a write outside the share reached the host: %v", err)
	}
	if got, err := os.ReadFile(shared + "/new"); string(got) != "guest" {
		t.Errorf("shared file: got %q, %v", got, err)
	}
}

func TestFailures(t *testing.T) {
	testenv.Host(t)
	for _, tt := range []struct {
		name string
		cmd  guest.Command
		want []string
	}{
		{"no such program", guest.Command{Args: []string{"no-such-program"}}, []string{"no-such-program", "not found"}},
		{"panic", shell("echo c >/proc/sysrq-trigger"), []string{"kernel fault", "Kernel panic", "Call Trace"}},
		{"warning on the console", shell("echo '<4>WARNING: CPU: 0 PID: 1 at x.c:1' >/dev/kmsg"), []string{"kernel fault", "x.c:1"}},
		{"silent warning", shell("echo 512 >/proc/sys/kernel/tainted"), []string{"kernel fault", "tainted"}},
	} {
		t.Run(tt.name, func(t *testing.T) {
			_, err := guest.Run(limited(t), bare, tt.cmd)
			wantContains(t, fmt.Sprint(err), tt.want...)
		})
	}
}

type writerFunc func()

func (f writerFunc) Write(p []byte) (int, error) {
	f()
	return len(p), nil
}

// The deadline comes when the command says that it hangs, not by the clock.
func TestHangShowsConsole(t *testing.T) {
	testenv.Host(t)
	ctx, cancel := context.WithCancelCause(limited(t))
	defer cancel(nil)
	cmd := shell("trap '' QUIT; echo '<4>last words' >/dev/kmsg; echo hanging; sleep 1000")
	cmd.Stdout = writerFunc(func() { cancel(context.DeadlineExceeded) })
	_, err := guest.Run(ctx, bare, cmd)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want a time-out", err)
	}
	wantContains(t, fmt.Sprint(err), "last words")
}

func TestTwoDevicesCountingInstructions(t *testing.T) {
	g := boot(t, guest.Config{Devices: []string{"rxe", "rxe"}, ICount: true})
	// An idle guest skips ahead, so this would otherwise outlast the limit.
	got := run(t, g, shell("sleep 600; ls /sys/class/infiniband; echo $GOVERBS_TEST_DEVICE2 $GOVERBS_TEST_ADDR2"))
	if want := (result{stdout: "rxe0\nrxe1\nrxe1 192.0.2.2\n"}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestPair(t *testing.T) {
	testenv.Host(t)
	a, b, err := guest.BootPair(limited(t), guest.Config{Kernel: "6.1"}, guest.Config{Kernel: "6.12"})
	if err != nil {
		t.Fatal(err)
	}
	closeAfter(t, a)
	closeAfter(t, b)

	const pingpong = "ibv_rc_pingpong -g 1 -e -c -n 20"
	listening := make(chan struct{})
	var server result
	var wg sync.WaitGroup
	wg.Go(func() {
		signal := sync.OnceFunc(func() { close(listening) })
		defer signal()
		var stdout strings.Builder
		cmd := shell("uname -r; " + pingpong + " & until ss -Hltn | grep -q .; do sleep 0.1; done; echo >&2; wait $!")
		cmd.Stdout, cmd.Stderr = &stdout, writerFunc(signal)
		status, err := a.Run(limited(t), cmd)
		if err != nil {
			t.Error(err)
		}
		server = result{status: status, stdout: stdout.String()}
	})
	<-listening
	client := run(t, b, shell("uname -r; "+pingpong+" $GOVERBS_TEST_PEER"))
	wg.Wait()
	if server.status != 0 || client.status != 0 {
		t.Errorf("server: %+v\nclient: %+v", server, client)
	}
	wantContains(t, server.stdout, "6.1.", "::ffff:192.0.2.9", "20 iters")
	wantContains(t, client.stdout, "6.12.", "::ffff:192.0.2.1", "20 iters")
}

func TestBadNetworks(t *testing.T) {
	for want, c := range map[string]struct {
		cfg      guest.Config
		networks []guest.Network
	}{
		"from 1 to 16":   {},
		"takes no bond":  {networks: []guest.Network{{Router: true, Bond: guest.Balanced}}},
		"only rxe sends": {guest.Config{Devices: []string{"mlx5"}}, guest.Networks},
	} {
		_, err := guest.BootNetworks(t.Context(), c.cfg, c.cfg, c.networks...)
		wantContains(t, fmt.Sprint(err), want)
	}
}

func TestBadConfig(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		need.Architecture.Skip(t, "guests need amd64")
	}
	for want, cfg := range map[string]guest.Config{
		`unknown kernel "5.4"`:               {Kernel: "5.4"},
		`cannot add device "hfi1"`:           {Devices: []string{"hfi1"}},
		`cannot add device "none"`:           {Devices: []string{"rxe", "none"}},
		`unknown architecture "vax"`:         {Arch: "vax"},
		"instructions need an amd64 machine": {Arch: "arm", ICount: true},
		"guests need an amd64 machine":       {Arch: "s390x", Devices: []string{"mlx5"}},
		"at most 8":                          {Devices: slices.Repeat([]string{"rxe"}, 9)},
		"needs at least one":                 {CPUs: -1},
		"needs at least 256":                 {MemoryMiB: 64},
		"emulation and one CPU":              {ICount: true, CPUs: 2},
	} {
		_, err := guest.Boot(t.Context(), cfg)
		wantContains(t, fmt.Sprint(err), want)
	}
}
