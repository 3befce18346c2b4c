//go:build linux

package safety_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

const nobody = 65534

// dropPrivileges gives each thread credentials of its own, without CAP_IPC_LOCK.
func dropPrivileges(t *testing.T) { check(t, syscall.Setuid(nobody)) }

func limitLockedMemory(t *testing.T, limit uint64) {
	check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
}

func TestLockedMemoryLimit(t *testing.T) {
	testenv.Guest(t)
	dev := rdmatest.Open(t)
	isolated(t, func() {
		const limit, size = 256 << 10, 1 << 20
		s := newSide(t, dev, smallQP)
		limitLockedMemory(t, limit)
		dropPrivileges(t)
		before := takeCensus(t)
		advice := []string{"RLIMIT_MEMLOCK", fmt.Sprint(limit, " bytes"), fmt.Sprint("VmPin at ", before.PinnedKiB, " kB")}
		for _, kind := range []uverbs.Memory{uverbs.GoMemory, uverbs.OffHeap} {
			err := errorOf(s.PD.AllocWithOptions(size, readWrite, uverbs.AllocOptions{Memory: kind}))
			wantError(t, err, syscall.ENOMEM, append(advice, fmt.Sprint(size, " bytes"))...)
		}
		// For the others, the kernel allocates the rings, and does not count them.
		if isMlx5(dev) {
			const depth = 8192
			wantError(t, errorOf(dev.NewCQ(uverbs.CQConfig{Depth: depth})), syscall.ENOMEM, advice...)
			wantError(t, s.CQ.Resize(depth), syscall.ENOMEM, advice...)
			wantError(t, errorOf(s.PD.NewQP(uverbs.QPConfig{SendCQ: s.CQ, RecvDepth: depth})), syscall.ENOMEM, advice...)
			wantError(t, errorOf(s.PD.NewSRQ(uverbs.SRQConfig{Depth: depth})), syscall.ENOMEM, advice...)
			// The failed QP took a page of doorbells, which stays with the device.
			before.SharedBytes = takeCensus(t).SharedBytes
		}
		wantCensus(t, before)
		check(t, must(s.PD.Alloc(64, readWrite))(t).Close())

		limitLockedMemory(t, 0)
		refusal := syscall.EPERM
		if isIWARP(s) && !testenv.KernelAtLeast(6, 12) { // Soft-iWARP pinned pages by itself.
			refusal = syscall.ENOMEM
		}
		wantError(t, errorOf(s.PD.Alloc(64, readWrite)), refusal, "RLIMIT_MEMLOCK", "limit of 0 bytes")
	})
}

func TestPrivilegeDrop(t *testing.T) {
	testenv.Guest(t)
	dev := rdmatest.Open(t)
	isolated(t, func() {
		a, b := newPair(t, dev, uverbs.QPConfig{})
		check(t, os.Chmod(dev.Info().Node, 0o666)) // as rdma-core's udev rules do
		if isIWARP(a) {
			check(t, os.Chmod("/dev/infiniband/rdma_cm", 0o666))
		}
		dropPrivileges(t)
		later := rdmatest.Open(t)
		for thread := range uint8(4) {
			t.Run(fmt.Sprint("thread ", thread), func(t *testing.T) {
				runtime.LockOSThread() // The thread ends with the test, so the next gets another.
				exchange(t, a, b, thread)
				for _, dev := range []*uverbs.Device{dev, later} {
					a, b := newPair(t, dev, uverbs.QPConfig{})
					exchange(t, a, b, thread)
				}
			})
		}
	})
}

// Doorbells and arming go by write() until the kernel first refuses one. Each device
// here meets that refusal in another way, and on a thread that did not cause it.
func TestPrivilegeDropLosesNoRequest(t *testing.T) {
	testenv.Guest(t)
	ringing, arming, busy := rdmatest.Open(t), rdmatest.Open(t), rdmatest.Open(t)
	isolated(t, func() {
		sender, receiver := newSide(t, ringing, uverbs.QPConfig{}), newSide(t, arming, uverbs.QPConfig{})
		join(t, sender, receiver)
		a, b := newPair(t, busy, uverbs.QPConfig{})
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		exchange(t, a, b, 0)
		during(t, func() error { return syscall.Setuid(nobody) }, func(round uint8) { exchange(t, a, b, round) })

		// This wait arms the CQ, and the next relies on that.
		ended, end := context.WithCancel(t.Context())
		end()
		wantError(t, waitOne(ended, receiver.CQ), context.Canceled)
		received := inBackground(t, func() error { return errorOf(receiver.CQ.Next(t.Context())) })
		// A message that came twice would complete the second receive.
		receiver.Recv(t, uverbs.RecvWR{Local: receiver.MR.All()})
		receiver.Recv(t, uverbs.RecvWR{Local: receiver.MR.All()})
		sender.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
		sender.Succeed(t)
		check(t, received())
		sender.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: sender.MR.Slice(0, 2)})
		sender.Succeed(t)
		if wc := receiver.Succeed(t); wc.Len != 2 {
			t.Errorf("the second receive has %+v, not the second message", wc)
		}
		for _, side := range []*rdmatest.Side{sender, receiver, a, b} {
			wantNoCompletion(t, side.CQ)
		}
	})
}

// during keeps calling work until disturb has returned, and at least once after.
func during(t *testing.T, disturb func() error, work func(round uint8)) {
	t.Helper()
	ctx, finished := context.WithCancel(t.Context())
	result := inBackground(t, func() error {
		defer finished()
		return disturb()
	})
	for round, last := uint8(0), false; !last; round++ {
		last = ctx.Err() != nil
		work(round)
	}
	check(t, result())
}

func TestExecDuringTraffic(t *testing.T) {
	testenv.Guest(t) // Elsewhere, user namespaces may be forbidden.
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	ls := testenv.Program(t, "ls")
	during(t, func() error {
		// A new user namespace makes Go fork for real, which write-protects our pages.
		for _, flags := range []uintptr{0, unix.CLONE_NEWUSER, 0, unix.CLONE_NEWUSER} {
			cmd := exec.CommandContext(t.Context(), ls, "-l", "/proc/self/fd/")
			cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: flags}
			out, err := cmd.CombinedOutput()
			if err != nil {
				return fmt.Errorf("%w: %s", err, out)
			}
			if !strings.Contains(string(out), "pipe:") || strings.Contains(string(out), "infiniband") {
				return fmt.Errorf("the child has other descriptors than its own:\n%s", out)
			}
		}
		return nil
	}, func(round uint8) { exchange(t, a, b, round) })
}

func TestSignalStorm(t *testing.T) {
	name := testenv.Device(t)
	if pprof.StartCPUProfile(io.Discard) == nil { // It may be running already.
		defer pprof.StopCPUProfile()
	}
	ctx, stop := context.WithCancel(t.Context())
	var storm sync.WaitGroup
	defer storm.Wait()
	defer stop()
	storm.Go(func() {
		for ; ctx.Err() == nil; yield() {
			threads, _ := os.ReadDir("/proc/self/task")
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // The thread may have ended.
			}
		}
	})
	for range 2 {
		dev := must(uverbs.Open(name))(t)
		t.Cleanup(func() { check(t, dev.Close()) })
		a, b := newPair(t, dev, uverbs.QPConfig{})
		idle := must(dev.NewCQ(uverbs.CQConfig{}))(t)
		waited := inBackground(t, func() error { return waitOne(t.Context(), idle) })
		for round := range uint8(20) {
			exchange(t, a, b, round)
		}
		check(t, dev.Close())
		wantError(t, waited(), os.ErrClosed)
	}
}

// atDepth calls f under so many small frames.
//
//go:noinline
func atDepth(frames int, f func() error) error {
	if frames == 0 {
		return f()
	}
	return atDepth(frames-1, f)
}

// A stack is copied when it runs out. Starting a command ever closer to the end
// of a new goroutine's stack makes that happen at each call within it.
func TestStackGrowthDuringCommands(t *testing.T) {
	a, _ := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	want := must(a.QP.Query())(t)
	for frames := range 512 {
		check(t, inBackground(t, func() error {
			return atDepth(frames, func() error {
				if got, err := a.QP.Query(); err != nil {
					return err
				} else if got != want {
					return fmt.Errorf("under %d frames, got %+v, want %+v", frames, got, want)
				}
				return nil
			})
		})())
	}
}

func TestRegisteringALocalVariable(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	var local [messageSize]byte
	mr := must(a.PD.Register(local[:], uverbs.LocalWrite))(t)
	check(t, atDepth(100_000, func() error { return nil }))
	if want := readInto(t, a, b, mr, 1); local != [messageSize]byte(want) {
		t.Error("the device wrote where the variable was before the stack moved")
	}
}
