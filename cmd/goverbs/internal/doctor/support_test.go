package doctor

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
)

// report is the outcome of goverbs doctor --json.
type report struct {
	exit     int
	findings []finding
}

func parse(t *testing.T, exit int, stdout, stderr string) report {
	t.Helper()
	r := report{exit: exit}
	if err := json.Unmarshal([]byte(stdout), &r.findings); err != nil || (stderr == "") != (exit == cli.ExitOK) {
		t.Fatalf("status %d, %v\n%s%s", exit, err, stdout, stderr)
	}
	return r
}

func run(t *testing.T, args ...string) (exit int, stdout, stderr string) {
	var out, errs strings.Builder
	exit = cli.Run(rdmatest.Context(t), cli.Console{Out: &out, Err: &errs}, []cli.Command{Command}, append([]string{"doctor"}, args...))
	return exit, out.String(), errs.String()
}

// examine runs the command in this process, on one device or for "" on all.
func examine(t *testing.T, device string) report {
	t.Helper()
	exit, stdout, stderr := run(t, "--json", "--timeout=1m", "-d", device)
	return parse(t, exit, stdout, stderr)
}

// examineAfter runs the binary at the end of a shell script, to confine it.
func examineAfter(t *testing.T, script, device string) report {
	t.Helper()
	cmd := exec.CommandContext(rdmatest.Context(t), "sh", "-ec", script+` "$@"`, "sh",
		testenv.Built(t, "goverbs"), "doctor", "--json", "--timeout=1m", "-d", device)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, _ := cmd.Output() // parse judges the status.
	return parse(t, cmd.ProcessState.ExitCode(), string(stdout), stderr.String())
}

// asNobody starts a command without any privilege.
const asNobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"

func (r report) find(c check, s status, words string) int {
	return slices.IndexFunc(r.findings, func(f finding) bool {
		return f.Check == c && f.Status == s && strings.Contains(f.Message, words)
	})
}

// want checks for a finding and for the exit status that it implies, and returns
// the fix as a script.
func (r report) want(t *testing.T, c check, s status, words string) string {
	t.Helper()
	exit := cli.ExitOK
	if s == statusProblem {
		exit = cli.ExitFailure
	}
	i := r.find(c, s, words)
	if i < 0 || r.exit != exit {
		t.Fatalf("want status %d and %s %s with %q, got %d and\n%s", exit, s, c, words, r.exit, r)
	}
	return strings.Join(r.findings[i].Fix, "\n")
}

func (r report) String() string {
	text, _ := json.MarshalIndent(r.findings, "", " ") // They came from JSON.
	return string(text)
}

func (r report) healthy() bool {
	return r.exit == cli.ExitOK && !slices.ContainsFunc(r.findings, func(f finding) bool { return f.Status != statusOK })
}

func (r report) wantHealthy(t *testing.T) {
	t.Helper()
	if !r.healthy() {
		t.Fatalf("status %d and\n%s", r.exit, r)
	}
}

// until examines a device until the kernel has caught up with a change.
func until(t *testing.T, device string, done func(report) bool) report {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		r := examine(t, device)
		if done(r) {
			return r
		}
		if time.Now().After(deadline) {
			t.Fatalf("still status %d and\n%s", r.exit, r)
		}
	}
}

// await is want for a finding that takes a moment to appear.
func await(t *testing.T, device string, c check, s status, words string) string {
	t.Helper()
	return until(t, device, func(r report) bool { return r.find(c, s, words) >= 0 }).want(t, c, s, words)
}

// shell has no context, so that it also serves for cleaning up.
func shell(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

// cure runs a fix, after which nothing may be left to report.
func cure(t *testing.T, device, fix string) {
	t.Helper()
	shell(t, fix)
	until(t, device, report.healthy)
}

// needProfile skips the test except in a guest with one of the given devices alone.
func needProfile(t *testing.T, profiles ...string) {
	t.Helper()
	if !slices.Contains(profiles, testenv.Guest(t)) {
		need.Profile.Skip(t, strings.Join(profiles, " or "))
	}
}

func model(t *testing.T) (m *remote.Model, device string) {
	t.Helper()
	needProfile(t, "mlx5", "mlx5-ib")
	device = testenv.Device(t)
	return rdmatest.Must(remote.Open(device))(t), device
}
