package uverbstest_test

import (
	"math"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

const module = "github.com/goverbs/goverbs/"

// goroutinesCreated counts wake-ups: each timer and doorbell starts a goroutine.
func goroutinesCreated() uint64 {
	sample := []metrics.Sample{{Name: "/sched/goroutines-created:goroutines"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// An hour passes on a fake clock, with QPs in every state that waits without a limit.
func TestIdle(t *testing.T) {
	runtime.GC() // The first one starts goroutines.
	synctest.Test(t, func(t *testing.T) {
		noReceive, _ := connected(t, patient)
		noReceive.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
		noAnswer, silent := connected(t, patient)
		silent.SetReachable(false)
		noAnswer.write(t, silent, "anyone?")
		rdmatest.Check(t, silent.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
		synctest.Wait()

		before := goroutinesCreated()
		time.Sleep(time.Hour)
		if woken := goroutinesCreated() - before; woken != 0 {
			t.Errorf("%d wake-ups", woken)
		}
		stacks := make([]byte, 1<<20)
		for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
			simulates := strings.Contains(stack, module+"internal/sim/simkernel") || strings.Contains(stack, module+"internal/sim/connectx")
			if simulates && strings.Contains(stack, "synctest bubble") && !strings.Contains(stack, "[sync.Cond.Wait") {
				t.Errorf("a goroutine does more than wait for events:\n%s", stack)
			}
		}

		silent.Recv(t, uverbs.RecvWR{})
		synctest.Wait()
		if goroutinesCreated() == before {
			t.Error("a post is not counted as a wake-up")
		}
	})
}

// dependencies returns all that is linked with some packages of this module.
func dependencies(t *testing.T, packages ...string) []string {
	t.Helper()
	args := []string{"list", "-deps"}
	for _, name := range packages {
		args = append(args, module+name)
	}
	cmd := exec.CommandContext(t.Context(), testenv.Program(t, "go"), args...)
	cmd.Stderr = os.Stderr
	return strings.Fields(string(rdmatest.Must(cmd.Output())(t)))
}

func TestLinkedOnlyIfImported(t *testing.T) {
	if os.Getenv(testenv.GuestVar) != "" {
		need.Host.Skip(t, "it runs the go command")
	}
	without := dependencies(t, "uverbs", "provider/...", "cm", "rdmanet", "netlink", "mmio", "cmd/goverbs")
	with := dependencies(t, "uverbs/uverbstest")
	for _, part := range []string{"uverbs/uverbstest", "internal/sim/simkernel", "internal/sim/connectx", "internal/sim/efa"} {
		isPart := func(name string) bool { return strings.HasPrefix(name, module+part) }
		if slices.ContainsFunc(without, isPart) || !slices.ContainsFunc(with, isPart) {
			t.Errorf("%s must be linked with uverbstest, and not without", part)
		}
	}
	if slices.Contains(with, "testing") || !slices.Contains(with, module+"provider/mlx5") || !slices.Contains(with, module+"provider/efa") {
		t.Errorf("uverbstest must bring its providers, and not package testing: %v", with)
	}
}

func TestVastRegionIsNotOnTheHeap(t *testing.T) {
	if runtime.GOOS != "linux" || strconv.IntSize < 64 {
		t.Skip("only 64-bit Linux maps it")
	}
	const size = min(64<<30, math.MaxInt)
	a, b := connected(t, uverbs.ConnectOptions{})
	vast := must(b.PD.AllocWithOptions(size, uverbs.OnDemand|uverbs.RemoteWrite, uverbs.AllocOptions{Memory: uverbs.OffHeap}))
	end := vast.Slice(size-5, size)
	check(a.QP.WriteInline(0, []byte("there"), end.Remote()))
	a.expectStatus(t, uverbs.StatusSuccess)
	if got := string(end.Bytes()); got != "there" {
		t.Errorf("the end holds %q", got)
	}
}
