//go:build linux

package safety_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

var (
	soak = flag.Duration("soak", 0, "repeat in full, and walk the API for this long")
	seed = flag.Uint64("seed", 1, "the first seed of the random walk")
	role = flag.String("role", "", "the part that this process plays in a test that started it")
)

const readWrite = uverbs.RemoteRead | uverbs.RemoteWrite

var check = rdmatest.Check

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

// errorOf drops a call's first result.
func errorOf[T any](_ T, err error) error { return err }

// wantError checks that err matches target and has each of the words.
func wantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error %q lacks %q", err, word)
		}
	}
}

// eventually waits for a condition that nothing announces. Cleanups use it too, so
// it cannot go by the test's context.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	const patience = 2 * time.Minute
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// inBackground starts a call, and returns a function that waits for its result.
func inBackground(t testing.TB, call func() error) (result func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error {
		t.Helper()
		select {
		case err := <-done:
			return err
		case <-rdmatest.Context(t).Done():
			t.Fatal("the call never returned")
			return nil
		}
	}
}

// goroutinesIn returns the stacks of the goroutines that are inside a function.
func goroutinesIn(function string) (stacks []string) {
	dump := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(dump[:runtime.Stack(dump, true)]), "\n\n") {
		if strings.Contains(stack, function) {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

// awaitSleepers waits until n goroutines are asleep in package uverbs, which
// they entered through method.
func awaitSleepers(t testing.TB, n int, method string) {
	t.Helper()
	eventually(t, method+" to sleep", func() bool {
		asleep := 0
		for _, stack := range goroutinesIn("uverbs." + method + "(") {
			if strings.Contains(stack, " [select") {
				asleep++
			}
		}
		return asleep == n
	})
}

func waitOne(ctx context.Context, cq *uverbs.CQ) error {
	return errorOf(cq.Wait(ctx, make([]uverbs.Completion, 1)))
}

func wantNoCompletion(t testing.TB, cq *uverbs.CQ) {
	t.Helper()
	if wcs := make([]uverbs.Completion, 1); must(cq.Poll(wcs))(t) != 0 {
		t.Fatalf("unexpected completion %+v", wcs[0])
	}
}

func awaitEvent(t testing.TB, dev *uverbs.Device, kind uverbs.EventType) uverbs.Event {
	t.Helper()
	for ctx := rdmatest.Context(t); ; {
		if event := must(dev.NextEvent(ctx))(t); event.Type == kind {
			return event
		}
	}
}

func pattern(size int, seed uint8) []byte {
	b := make([]byte, size)
	rdmatest.Fill(b, seed)
	return b
}

func wantBytes(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s: got %d bytes %.16x..., want %d bytes %.16x...", what, len(got), got, len(want), want)
	}
}

// newSide is of the device's reliable transport, unless config names another.
func newSide(t testing.TB, dev *uverbs.Device, config uverbs.QPConfig) *rdmatest.Side {
	t.Helper()
	config.Type = cmp.Or(config.Type, rdmatest.Reliable(dev))
	return rdmatest.NewSide(t, dev, config)
}

// join makes a connection that neither gives up on a busy machine nor hammers a
// peer that has no receive. Except on iWARP, a send on it stays outstanding, and
// is read from memory again and again, until the peer posts one.
func join(t testing.TB, a, b *rdmatest.Side) {
	t.Helper()
	rdmatest.Join(t, a, b, patienceOf(a.PD.Device()))
}

func newPair(t testing.TB, dev *uverbs.Device, config uverbs.QPConfig) (a, b *rdmatest.Side) {
	t.Helper()
	a, b = newSide(t, dev, config), newSide(t, dev, config)
	join(t, a, b)
	return a, b
}

func patienceOf(dev *uverbs.Device) uverbs.ConnectOptions {
	if !dev.Supports(uverbs.FeatureConnect) {
		return uverbs.ConnectOptions{}
	}
	return uverbs.ConnectOptions{AckTimeout: 4 * time.Second, RNRTimer: 5 * time.Millisecond}
}

func isIWARP(s *rdmatest.Side) bool { return rdmatest.IsIWARP(s.PD.Device()) }

func isSRD(s *rdmatest.Side) bool { return s.QP.Config().Type == uverbs.SRD }

// notOnIWARP skips a test there that resets a QP, or has a send wait for its receive.
func notOnIWARP(t testing.TB, s *rdmatest.Side) {
	t.Helper()
	if isIWARP(s) {
		rdmatest.Needs(t, s.PD.Device(), uverbs.FeatureConnect)
	}
}

// leastWrite returns a write from a to b that is empty, or on SRD has the last byte of their regions.
func leastWrite(a, b *rdmatest.Side, id uint64, flags uverbs.SendFlags) uverbs.SendWR {
	wr := uverbs.SendWR{ID: id, Op: uverbs.OpWrite, Flags: flags}
	if isSRD(a) {
		const last = rdmatest.RegionSize - 1
		wr.Local, wr.Remote, wr.To = a.MR.Slice(last, last+1), b.MR.Slice(last, last+1).Remote(), a.Peer
	}
	return wr
}

// wantSuccesses waits for the requests of s whose IDs count up from zero, which are in order except on SRD.
func wantSuccesses(t testing.TB, s *rdmatest.Side, count int) {
	t.Helper()
	wcs := rdmatest.Await(t, s.CQ, count)
	if isSRD(s) {
		slices.SortFunc(wcs, func(a, b uverbs.Completion) int { return cmp.Compare(a.ID, b.ID) })
	}
	for i, wc := range wcs {
		if wc.ID != uint64(i) || wc.QP != s.QP.Number() || wc.Status != uverbs.StatusSuccess {
			t.Fatalf("completion %d is %+v", i, wc)
		}
	}
	wantNoCompletion(t, s.CQ)
}

// exchange sends a message that depends on seed, and checks what arrives.
func exchange(t testing.TB, a, b *rdmatest.Side, seed uint8) {
	t.Helper()
	const size = 5000
	rdmatest.Fill(a.MR.Bytes()[:size], seed)
	b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, size)})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: a.MR.Slice(0, size)})
	a.Succeed(t)
	wantBytes(t, "message", b.MR.Bytes()[:b.Succeed(t).Len], pattern(size, seed))
}

func isRxe(dev *uverbs.Device) bool { return dev.Info().Driver.String() == "rxe" }

func isMlx5(dev *uverbs.Device) bool { return dev.Info().Driver.String() == "mlx5" }

// run runs an installed program, and returns what it prints.
func run(t testing.TB, name string, args ...string) string {
	t.Helper()
	// Not the test's context, which has ended by the time that cleanups run.
	out, err := exec.CommandContext(context.WithoutCancel(t.Context()), testenv.Program(t, name), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return string(out)
}

// again returns the command line that runs this test once more, in a role.
func again(t *testing.T, role string) []string {
	return []string{must(os.Executable())(t), "-test.v", "-test.run=^" + t.Name() + "$", "-role=" + role}
}

// isolated runs a test that changes its process for good in a process of its own.
func isolated(t *testing.T, test func()) {
	t.Helper()
	if *role != "" {
		test()
		return
	}
	args := again(t, "child")
	out, err := exec.CommandContext(rdmatest.Context(t), args[0], args[1:]...).CombinedOutput()
	if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatalf("child: %v\n\t%s", err, bytes.ReplaceAll(out, []byte("\n"), []byte("\n\t")))
	}
}

// yield lets the kernel's workers have the CPU, of which a guest may have only one.
func yield() { time.Sleep(50 * time.Microsecond) }

func builtWith(key, value string) bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: key, Value: value})
}

// long marks a test that repeats one goroutine's work for many seconds.
func long(t *testing.T) {
	t.Helper()
	if builtWith("-race", "true") && *soak == 0 {
		need.NoRace.Skip(t, "it is long and sequential, so with -race it takes -soak")
	}
}
