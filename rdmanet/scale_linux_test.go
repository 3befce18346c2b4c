package rdmanet_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

func processStatus(t testing.TB, field string) (value int) {
	t.Helper()
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))(t)), "\n"+field+":")
	must(fmt.Sscan(rest, &value))(t)
	return value
}

// census is what the process holds, as the kernel and the runtime see it.
type census struct {
	Descriptors, Goroutines, PinnedKiB int
	Kernel                             netlink.Summary
}

func takeCensus(t *testing.T) census {
	t.Helper()
	index := deviceIndex(t)
	conn := must(netlink.Dial())(t)
	defer conn.Close()
	return census{
		len(must(os.ReadDir("/proc/self/fd"))(t)), runtime.NumGoroutine(), processStatus(t, "VmPin"),
		must(conn.Summary(t.Context(), index))(t),
	}
}

func deviceIndex(t *testing.T) netlink.DeviceIndex {
	t.Helper()
	for _, info := range must(uverbs.Devices())(t) {
		if info.Name == testenv.Device(t) {
			return info.Index
		}
	}
	t.Fatal("the device is not listed")
	return 0
}

// wantCensus waits, since goroutines and the shared device end in the background.
func wantCensus(t *testing.T, want census) {
	t.Helper()
	for ctx := rdmatest.Context(t); ; time.Sleep(10 * time.Millisecond) {
		got := takeCensus(t)
		got.Goroutines = max(got.Goroutines, want.Goroutines)
		if got == want {
			return
		}
		if ctx.Err() != nil {
			t.Fatalf("the process holds\n%+v, and held\n%+v", got, want)
		}
	}
}

// isolated runs a test in a process of its own, which has started no threads and
// holds nothing, and which the test may change for good.
func isolated(t *testing.T, test func()) {
	t.Helper()
	testenv.Guest(t)
	testenv.Addr(t)
	if *role != "" {
		test()
		return
	}
	args := again(t, "child")
	out, err := exec.CommandContext(t.Context(), args[0], args[1:]...).CombinedOutput()
	t.Log(strings.ReplaceAll(string(out), "\n", "\n| "))
	if err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("child: %v", err)
	}
}

// serveEcho echoes on every connection until l is closed.
func serveEcho(t *testing.T, l net.Listener, running *sync.WaitGroup) {
	for {
		conn, err := l.Accept()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				t.Error(err)
			}
			return
		}
		running.Go(func() {
			if err := errors.Join(errorOf(io.CopyBuffer(conn, conn, make([]byte, 4096))), conn.Close()); err != nil {
				t.Error(err)
			}
		})
	}
}

// echo uses bytes that no other connection does, and closes conn.
func echo(conn net.Conn, id, size int) error {
	want := pattern(make([]byte, size), id<<16)
	if err := errors.Join(errorOf(conn.Write(want)), conn.(*rdmanet.Conn).CloseWrite()); err != nil {
		return errors.Join(err, conn.Close())
	}
	got, err := io.ReadAll(conn)
	if err == nil && string(got) != string(want) {
		err = fmt.Errorf("connection %d got other bytes back", id)
	}
	return errors.Join(err, conn.Close())
}

// patient lets a slow machine be busy with others for as long as it takes.
func patient() rdmanet.Config {
	config := smallest
	config.KeepAlive, config.Linger, config.HandshakeTimeout = time.Minute, 5*time.Minute, 5*time.Minute
	return config
}

func TestThousandConnectionsAtOnce(t *testing.T) {
	notOnIWARP(t) // Its dialers wait too briefly for an emulated listener.
	const count = 1000
	isolated(t, func() {
		before, config := takeCensus(t), patient()
		l := listen(t, config)
		var dialing, running, clients sync.WaitGroup
		running.Go(func() { serveEcho(t, l, &running) })
		begin := make(chan struct{})
		for id := range count {
			dialing.Add(1)
			clients.Go(func() {
				conn, err := config.Dial(t.Context(), l.Addr().String())
				dialing.Done()
				<-begin
				if err == nil {
					err = echo(conn, id, 1500)
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		dialing.Wait()
		open := takeCensus(t)
		t.Logf("with all open: %+v", open)
		if open.PinnedKiB < 2*count*12 {
			t.Error("the connections are not all open")
		}
		close(begin)
		clients.Wait()
		check(t, l.Close())
		running.Wait()
		wantCensus(t, before)

		// Go ends no thread that it started for a system call, so this is the peak.
		threads, limit := processStatus(t, "Threads"), 32+4*runtime.GOMAXPROCS(0)
		t.Logf("%d threads", threads)
		if threads > limit {
			t.Errorf("that is more than %d", limit)
		}
	})
}

// Every turn to set something up is taken, as in a storm of connections.
func TestCanceledDialsDoNotWaitTheirTurn(t *testing.T) {
	isolated(t, func() {
		before := takeCensus(t)
		l := listen(t, rdmanet.Config{})
		a, b := dial(t, rdmanet.Config{}, l.Addr().String()), accept(t, l)
		open := pinnedKiB(t)

		var hogs sync.WaitGroup
		storm, endStorm := context.WithCancel(t.Context())
		defer endStorm()
		for range 64 {
			hogs.Go(func() { _ = throttle.Do(storm, func() error { <-storm.Done(); return nil }) })
		}
		eventually(t, "every turn to be taken", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			return throttle.Do(ctx, func() error { return nil }) != nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		var dials []func() error
		for range 20 {
			dials = append(dials, background(t, func() error { return errorOf(rdmanet.Dial(ctx, l.Addr().String())) }))
		}
		for _, result := range dials {
			wantTimeout(t, result(), context.DeadlineExceeded)
		}
		// Buffers that wait to be locked hold up neither the stream nor Close.
		writeAhead(t, a, b)
		if kib := pinnedKiB(t); kib != open {
			t.Errorf("%d KiB more are locked", kib-open)
		}
		check(t, background(t, func() error { return errors.Join(a.Close(), b.Close(), l.Close()) })())
		endStorm()
		hogs.Wait()
		wantCensus(t, before)
	})
}

func liveHeap() int {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// One connection stays open throughout, so that closing the device cannot hide a leak.
func TestThousandCyclesLeakNothing(t *testing.T) {
	const count = 1000
	isolated(t, func() {
		before, config := takeCensus(t), patient()
		l := listen(t, config)
		a, b := dial(t, config, l.Addr().String()), accept(t, l)
		cycle := func(id int) {
			dialed := must(config.Dial(t.Context(), l.Addr().String()))(t)
			accepted := must(l.Accept())(t)
			ends := []net.Conn{dialed, accepted}
			first, second := ends[id%2], ends[1-id%2]
			check(t, errors.Join(first.SetDeadline(time.Now().Add(time.Hour)), writeError(first), first.Close(), readError(second), second.Close()))
		}
		cycle(0)
		open, heap := takeCensus(t), liveHeap()
		for id := range count {
			cycle(id)
		}
		wantCensus(t, open)
		if grown := liveHeap() - heap; grown > 128<<10 {
			t.Errorf("the heap grew by %d bytes", grown)
		}
		check(t, errors.Join(a.Close(), b.Close(), l.Close()))
		wantCensus(t, before)
	})
}
