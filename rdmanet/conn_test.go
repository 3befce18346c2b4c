package rdmanet_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/race"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/rdmanet"
)

func TestBothDirectionsAtOnce(t *testing.T) {
	for name, tt := range map[string]struct {
		dialer, listener rdmanet.Config
		total            int
	}{
		"defaults":  {total: 600_011},
		"smallest":  {smallest, smallest, 80_021},
		"odd sizes": {rdmanet.Config{ReadBuffer: 5001, WriteBuffer: 70_001, QueueDepth: 17}, rdmanet.Config{WriteBuffer: 4099}, 150_001},
	} {
		t.Run(name, func(t *testing.T) {
			l := listen(t, tt.listener)
			a, b := dial(t, tt.dialer, l.Addr().String()), accept(t, l)
			other := background(t, func() error { return exchange(b, tt.total) })
			check(t, exchange(a, tt.total))
			check(t, other())
			check(t, a.Close())
			check(t, b.Close())
		})
	}
}

func TestHalfClose(t *testing.T) {
	a, b := pair(t, smallest)
	check(t, send(a, 100))
	check(t, a.CloseWrite())
	check(t, a.CloseWrite())
	wantError(t, writeError(a), syscall.EPIPE)
	check(t, receive(b, 100))
	wantEOF(t, b)
	wantEOF(t, b)

	// More than a buffer, so the end that cannot write must still make room.
	sent := background(t, func() error { return errors.Join(send(b, 20_000), b.Close()) })
	check(t, receive(a, 20_000))
	wantEOF(t, a)
	check(t, sent())
	check(t, a.Close())
}

func TestCloseDeliversToAPeerThatIsNotReading(t *testing.T) {
	a, b := pair(t, rdmanet.Config{})
	const total = 128 << 10
	check(t, send(b, 10)) // Never read.
	check(t, send(a, total))
	check(t, a.Close())

	var err error
	eventually(t, "the peer to notice", func() bool { err = errorOf(b.Write(nil)); return err != nil })
	wantError(t, err, syscall.EPIPE)
	check(t, receive(b, total))
	wantEOF(t, b)
	check(t, b.CloseWrite())
	check(t, b.Close())
}

func TestNegativeLingerResets(t *testing.T) {
	a, b := pair(t, rdmanet.Config{Linger: -1})
	check(t, a.Close())
	wantError(t, readError(b), syscall.ECONNRESET)
	wantError(t, writeError(b), syscall.ECONNRESET)
	wantError(t, b.CloseWrite(), syscall.ECONNRESET)
	check(t, b.Close())
}

// fill starts a Write that cannot finish, and returns once it has begun.
func fill(t *testing.T, from, to *rdmanet.Conn) (result func() error) {
	t.Helper()
	result = background(t, func() error { return errorOf(from.Write(make([]byte, 1<<20))) })
	check(t, readError(to))
	return result
}

func TestClosingWakesWaiters(t *testing.T) {
	t.Run("Close", func(t *testing.T) {
		a, b := pair(t, smallest)
		reads := []func() error{background(t, func() error { return readError(a) }), background(t, func() error { return readError(a) })}
		write := fill(t, a, b)
		check(t, a.Close())
		for _, err := range []error{
			reads[0](), reads[1](), write(),
			readError(a), writeError(a), errorOf(a.Read(nil)), a.CloseWrite(), a.SetDeadline(time.Time{}), a.Close(),
		} {
			wantError(t, err, net.ErrClosed)
		}
	})
	t.Run("CloseWrite", func(t *testing.T) {
		a, b := pair(t, smallest)
		write := fill(t, a, b)
		check(t, a.CloseWrite())
		wantError(t, write(), syscall.EPIPE)
		must(io.Copy(io.Discard, b))(t)
	})
	t.Run("the peer's Close", func(t *testing.T) {
		a, b := pair(t, smallest)
		write := fill(t, a, b)
		check(t, b.Close())
		wantError(t, write(), syscall.EPIPE)
		wantEOF(t, a)
	})
}

func TestBothEndsCloseAtOnce(t *testing.T) {
	for range 3 {
		a, b := pair(t, smallest)
		check(t, send(a, 1000))
		check(t, send(b, 1000))
		closed := background(t, b.Close)
		check(t, a.Close())
		check(t, closed())
	}
}

func TestBackPressure(t *testing.T) {
	const writeAhead = 128 << 10
	a, b := pair(t, rdmanet.Config{})
	data := pattern(make([]byte, 2*writeAhead), 0)
	// The peer's buffer fills although nobody reads, and then nothing more goes.
	must(a.Write(data[:writeAhead]))(t)
	check(t, a.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	n, err := a.Write(data[writeAhead:])
	wantTimeout(t, err, os.ErrDeadlineExceeded)
	if n != 0 {
		t.Fatalf("%d bytes went beyond the peer's buffer", n)
	}

	check(t, a.SetWriteDeadline(time.Time{}))
	rest := background(t, func() error { return errorOf(a.Write(data[writeAhead:])) })
	check(t, receive(b, len(data)))
	check(t, rest())
}

func TestWriteThatTimesOutCountsWhatItSent(t *testing.T) {
	a, b := pair(t, smallest)
	var n int
	write := background(t, func() (err error) { n, err = a.Write(make([]byte, 1<<20)); return err })
	check(t, readError(b))
	check(t, a.SetWriteDeadline(longAgo))
	wantTimeout(t, write(), os.ErrDeadlineExceeded)
	check(t, a.Close())
	if got := 1 + must(io.Copy(io.Discard, b))(t); got != int64(n) {
		t.Errorf("Write counted %d bytes, and %d arrived", n, got)
	}
}

func TestCreditsAreRenewedWhileNobodyReads(t *testing.T) {
	a, b := pair(t, smallest)
	data := pattern(make([]byte, 10*smallest.QueueDepth), 0)
	for i := range data {
		must(a.Write(data[i : i+1]))(t)
	}
	check(t, receive(b, len(data)))
}

func TestReadDeadline(t *testing.T) {
	a, b := pair(t, smallest)
	check(t, a.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	wantTimeout(t, readError(a), os.ErrDeadlineExceeded)

	// It holds with data waiting, and does not concern writing.
	check(t, send(b, 10))
	check(t, send(a, 10))
	check(t, receive(b, 10))
	wantTimeout(t, readError(a), os.ErrDeadlineExceeded)
	check(t, a.SetReadDeadline(time.Time{}))
	check(t, receive(a, 10))

	// One that was replaced does not fire, and a new one reaches a Read that waits.
	check(t, a.SetReadDeadline(time.Now().Add(time.Millisecond)))
	check(t, a.SetReadDeadline(time.Now().Add(time.Hour)))
	read := background(t, func() error { return readError(a) })
	time.Sleep(20 * time.Millisecond)
	check(t, writeError(b))
	check(t, read())
	read = background(t, func() error { return readError(a) })
	time.Sleep(20 * time.Millisecond)
	check(t, a.SetDeadline(longAgo))
	wantTimeout(t, read(), os.ErrDeadlineExceeded)
	wantTimeout(t, writeError(a), os.ErrDeadlineExceeded)
}

func TestEmptyReadAndWrite(t *testing.T) {
	a, b := pair(t, smallest)
	if n := must(a.Read(nil))(t) + must(a.Write(nil))(t); n != 0 {
		t.Errorf("%d bytes moved", n)
	}
	check(t, a.CloseWrite())
	wantEOF(t, b)
}

func TestWritesDoNotInterleave(t *testing.T) {
	const writers, each, size = 4, 4, 9001
	a, b := pair(t, smallest)
	var running sync.WaitGroup
	defer running.Wait()
	for id := range byte(writers) {
		running.Go(func() {
			for range each {
				if _, err := a.Write(bytes.Repeat([]byte{id}, size)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	record := make([]byte, size)
	for i := range writers * each {
		must(io.ReadFull(b, record))(t)
		if bytes.Count(record, record[:1]) != size {
			t.Errorf("record %d has several authors", i)
		}
	}
}

func TestKeepAlivesLeaveALiveConnectionAlone(t *testing.T) {
	config := smallest
	config.KeepAlive = time.Hour
	a, b := pair(t, config)
	// More probes than the peer has receives, or than may go unanswered.
	for range 2 * config.QueueDepth {
		a.Probe()
		eventually(t, "the answer", a.Answered)
	}
	check(t, send(a, 10))
	check(t, receive(b, 10))
}

func bothLocked(conn *rdmanet.Conn) bool {
	read, write := conn.Locked()
	return read && write
}

func TestNoAllocations(t *testing.T) {
	if race.Enabled {
		need.NoRace.Skip(t, "it makes sync.Pool allocate")
	}
	needsLockedBuffers(t)
	for name, tt := range map[string]struct {
		config rdmanet.Config
		size   int
	}{"inline": {smallest, 32}, "beyond the buffers": {smallest, 10_000}, "locked buffers": {rdmanet.Config{}, 10_000}} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, tt.config)
			there, back := make([]byte, tt.size), make([]byte, tt.size)
			echo := background(t, func() error {
				for {
					if _, err := io.ReadFull(b, back); err != nil {
						return err
					}
					if _, err := b.Write(back); err != nil {
						return err
					}
				}
			})
			// A call has several trips, so that what happens only now and then counts too.
			trips := func() {
				for range 8 {
					if errors.Join(a.SetDeadline(time.Now().Add(time.Hour)), errorOf(a.Write(there)), errorOf(io.ReadFull(a, there))) != nil {
						t.Fatal("the echo failed")
					}
				}
			}
			// Locking a buffer allocates, once for as long as it is busy.
			for tt.config.ReadBuffer == 0 && (!bothLocked(a) || !bothLocked(b)) {
				trips()
			}
			a.ExtendPeriod()
			b.ExtendPeriod()
			runtime.GC()
			rdmatest.NoAllocation(t, trips)
			check(t, a.Close())
			if err := echo(); err != io.EOF { //nolint:errorlint // It must be bare.
				t.Error(err)
			}
		})
	}
}
