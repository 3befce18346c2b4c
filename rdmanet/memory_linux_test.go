package rdmanet_test

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

// The figures in this file are those of docs/rdmanet.md.
const usualLimitKiB, bufferKiB = 8 << 10, 128

type figures struct {
	// idleKiB is what an end locks by default, and leastKiB with the smallest Config.
	idleKiB, leastKiB int
	// ends fit the usual limit however busy they are.
	ends int
}

func deviceFigures(t *testing.T) figures {
	t.Helper()
	f, known := map[string]figures{"rxe": {24, 12, 170}, "mlx5": {60, 20, 68}}[testenv.Guest(t)]
	if !known || os.Getpagesize() != 4096 {
		need.Profile.Skip(t, "the figures are for rxe and mlx5, with pages of 4 KiB")
	}
	return f
}

// limitLockedMemory is for an isolated test. Root would be exempt.
func limitLockedMemory(t *testing.T, kib int) {
	t.Helper()
	const nobody = 65534
	check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: uint64(kib) << 10, Max: uint64(kib) << 10}))
	check(t, syscall.Setuid(nobody))
}

func pinnedKiB(t *testing.T) int { return processStatus(t, "VmPin") }

// writeAhead fills the peer's buffer before that is read.
func writeAhead(t *testing.T, from, to net.Conn) {
	t.Helper()
	check(t, send(from, bufferKiB<<10))
	check(t, receive(to, bufferKiB<<10))
}

func TestLockedMemory(t *testing.T) {
	want := deviceFigures(t)
	isolated(t, func() {
		// This pair pays for the page of doorbell records that mlx5 shares among 32 ends.
		pair(t, smallest)
		before := pinnedKiB(t)
		pair(t, smallest)
		if kib := (pinnedKiB(t) - before) / 2; kib != want.leastKiB {
			t.Errorf("the smallest end locks %d KiB, want %d", kib, want.leastKiB)
		}
		before = pinnedKiB(t)
		a, b := pair(t, rdmanet.Config{})
		idle := pinnedKiB(t)
		if kib := (idle - before) / 2; kib != want.idleKiB {
			t.Errorf("a default end locks %d KiB, want %d", kib, want.idleKiB)
		}

		eventually(t, "one end's write buffer and the other's read buffer to be locked", func() bool {
			writeAhead(t, a, b)
			return pinnedKiB(t) == idle+2*bufferKiB
		})
		// The reader has offered its whole buffer, and must get it back.
		check(t, send(a, 1000))
		eventually(t, "the buffers to be unlocked", func() bool { return pinnedKiB(t) == idle })
		check(t, receive(b, 1000))
		writeAhead(t, a, b)
		check(t, errors.Join(a.Close(), b.Close()))
		if kib := pinnedKiB(t); kib != before {
			t.Errorf("%d KiB stay locked", kib-before)
		}
	})
}

// The first two pairs get the buffers' share, and are kept busy so that they hold on to it.
func TestBusyConnectionsLeaveRoomForNewOnes(t *testing.T) {
	want := deviceFigures(t)
	isolated(t, func() {
		if kib := usualLimitKiB/2 + want.ends*want.idleKiB; kib > usualLimitKiB || kib+want.idleKiB <= usualLimitKiB {
			t.Errorf("%d ends and half the limit come to %d KiB", want.ends, kib)
		}
		// An eighth of the usual limit fits an eighth as many.
		limitLockedMemory(t, usualLimitKiB/8)
		l := listen(t, rdmanet.Config{})
		var pairs [][2]net.Conn
		for range want.ends / 8 / 2 {
			a, b := dial(t, rdmanet.Config{}, l.Addr().String()), accept(t, l)
			writeAhead(t, a, b)
			writeAhead(t, b, a)
			pairs = append(pairs, [2]net.Conn{a, b})
			for _, p := range pairs[:min(len(pairs), 2)] {
				writeAhead(t, p[0], p[1])
				writeAhead(t, p[1], p[0])
			}
			if kib := pinnedKiB(t); kib > usualLimitKiB/8/2+2*len(pairs)*want.idleKiB+4 {
				t.Fatalf("%d pairs lock %d KiB", len(pairs), kib)
			}
		}
	})
}

func TestStalledHandshakesYieldMemory(t *testing.T) {
	want := deviceFigures(t)
	isolated(t, func() {
		const stalled = 4
		// The newcomer's dialing end fits, and so does mlx5's page of doorbell records.
		limitLockedMemory(t, stalled*want.idleKiB+want.leastKiB+4)
		l := listen(t, rdmanet.Config{HandshakeTimeout: time.Hour})
		oldest := stall(t, l)
		for range stalled - 1 {
			stall(t, l)
		}
		wantServed(t, l)
		oldest(cmid.Rejected)
	})
}

func TestLockedMemoryRunsOut(t *testing.T) {
	want := deviceFigures(t)
	isolated(t, func() {
		// Three ends fit, with mlx5's page of doorbell records. No buffer does.
		limitLockedMemory(t, 3*want.idleKiB+4)
		wantError(t, errorOf(rdmanet.Config{ReadBuffer: 1 << 20}.Listen(anyPort(t))), syscall.ENOMEM, "ReadBuffer", "ulimit -l")
		l := listen(t, rdmanet.Config{})
		a, b := dial(t, rdmanet.Config{}, l.Addr().String()), accept(t, l)

		wantError(t, errorOf(rdmanet.Dial(rdmatest.Context(t), l.Addr().String())), syscall.ECONNREFUSED)
		err := errorOf(l.Accept())
		wantError(t, err, syscall.ENOMEM, "ulimit -l")
		if !temporary(err) {
			t.Errorf("%v is not temporary", err)
		}
		spare := must(rdmatest.Open(t).NewPD())(t)
		filler := must(spare.Alloc(want.idleKiB<<10, uverbs.LocalWrite))(t)
		wantError(t, errorOf(rdmanet.Dial(rdmatest.Context(t), l.Addr().String())), syscall.ENOMEM, "ulimit -l")
		check(t, errors.Join(filler.Close(), spare.Close()))

		writeAhead(t, a, b)
		check(t, errors.Join(a.Close(), b.Close()))
		writeAhead(t, dial(t, rdmanet.Config{}, l.Addr().String()), accept(t, l))
	})
}
