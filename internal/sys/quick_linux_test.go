package sys_test

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sys"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestReadRecords(t *testing.T) {
	for name, want := range map[string]error{"closed": os.ErrClosed, "ended": io.EOF} {
		t.Run(name, func(t *testing.T) {
			r, w, err := os.Pipe()
			check(t, err)
			defer r.Close()
			defer w.Close()
			records, ended := make(chan byte), make(chan error)
			go func() { ended <- sys.ReadRecords(r, func(record *byte) { records <- *record }) }()
			// The netpoller reports each burst once, however many reads it takes.
			for _, burst := range []string{"a", "bc", "def", "ghij", "klmno"} {
				_, err := w.WriteString(burst)
				check(t, err)
				for _, want := range []byte(burst) {
					if got := <-records; got != want {
						t.Fatalf("got record %c, want %c", got, want)
					}
				}
			}
			check(t, map[string]*os.File{"closed": r, "ended": w}[name].Close())
			if err := <-ended; !errors.Is(err, want) {
				t.Errorf("got error %v, want %v", err, want)
			}
		})
	}
}

// A record wakes an idle process, whose only running goroutine then spins until another
// has run. Left asleep, the runtime's monitor would allow that after a minute.
func TestRecordsLeaveGoroutinesPreemptible(t *testing.T) {
	const childVar, patience = "GOVERBS_TEST_SPINNER", 30 * time.Second
	if os.Getenv(childVar) == "" {
		// Other tests leave timers behind, which would wake the monitor.
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(cmd.Environ(), childVar+"=1", "GOGC=off")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	runtime.GOMAXPROCS(1)
	// The first record comes within a time slice of the one before it, and the second long after.
	for _, gap := range []time.Duration{3 * time.Millisecond, 200 * time.Millisecond} {
		fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, 0)
		check(t, err)
		file, err := sys.Pollable(sys.FD(fd), "timer")
		check(t, err)
		every := unix.NsecToTimespec(gap.Nanoseconds())
		check(t, unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Value: every, Interval: every}, nil))
		woken := make(chan struct{}, 1)
		go sys.ReadRecords(file, func(*uint64) { //nolint:errcheck // It ends when the file is closed.
			select {
			case woken <- struct{}{}:
			default:
			}
		})
		<-woken
		<-woken
		var ran atomic.Bool
		go ran.Store(true)
		for start := time.Now(); !ran.Load(); {
			if time.Since(start) > patience {
				t.Fatalf("with records %v apart, a spinning goroutine was not preempted", gap)
			}
		}
		check(t, file.Close())
	}
}
