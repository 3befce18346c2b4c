package conformance

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// spinFor polls until count completions of the given status have come. It has no
// deadline, since looking at one would cost what the callers measure.
func spinFor(t *testing.T, cq *uverbs.CQ, count int, status uverbs.Status) {
	var wcs [4]uverbs.Completion
	for count > 0 {
		n, err := cq.Poll(wcs[:min(count, len(wcs))])
		if err != nil {
			t.Fatal(err)
		}
		for _, wc := range wcs[:n] {
			if wc.Status != status {
				t.Fatalf("unexpected completion %+v", wc)
			}
		}
		count -= n
	}
}

// longText does not fit the 32 bytes that Go keeps on the stack for a conversion.
var longText = strings.Repeat("0123456789", 6)

// exchange posts one batch of sends, as a user would write it, and sees it arrive.
func (l *link) exchange(t *testing.T, srq *uverbs.SRQ) {
	for range 3 {
		var err error
		if sgl := [2]uverbs.Slice{l.b.MR.Slice(0, 50), l.b.MR.Slice(100, 200)}; srq != nil {
			_, err = srq.PostRecv(uverbs.RecvWR{SGL: sgl[:]})
		} else {
			_, err = l.b.QP.PostRecv(uverbs.RecvWR{SGL: sgl[:]})
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	var header [48]byte
	inline := l.a.QP.Config().MaxInline
	if _, err := l.a.QP.PostSend(
		uverbs.SendWR{Op: uverbs.OpSend, SGL: []uverbs.Slice{l.a.MR.Slice(0, 8), l.a.MR.Slice(64, 96)}, To: l.to},
		uverbs.SendWR{Op: withImm(l.a, uverbs.OpSendImm), Flags: uverbs.Unsignaled, Inline: header[:min(inline, len(header))], To: l.to},
		uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte(longText)[:min(inline, len(longText))], To: l.to},
	); err != nil {
		t.Fatal(err)
	}
	spinFor(t, l.a.CQ, 2, uverbs.StatusSuccess)
	spinFor(t, l.b.CQ, 3, uverbs.StatusSuccess)
}

func TestNoAllocation(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport, SingleOwner: transport == uverbs.UC})
		rdmatest.NoAllocation(t, func() { l.exchange(t, nil) })
	})

	t.Run("SRQ", func(t *testing.T) {
		needs(t, dev, uverbs.FeatureSRQ)
		srq, links := sharing(t, dev, uverbs.SRQConfig{}, uverbs.RC)
		rdmatest.NoAllocation(t, func() { links[0].exchange(t, srq) })
	})

	t.Run("lone", func(t *testing.T) {
		l := newLink(t, dev, uverbs.QPConfig{Type: uverbs.RC})
		rdmatest.NoAllocation(t, func() {
			var text [8]byte
			local, theirs := l.a.MR.Slice(0, 8), l.b.MR.Remote()
			for _, err := range [...]error{
				l.b.QP.Recv(1, l.b.MR.Slice(64, 128)), l.b.QP.Recv(2, l.b.MR.Slice(128, 192)), l.b.QP.Recv(3, uverbs.Slice{}),
				l.a.QP.Send(4, local), l.a.QP.SendInline(5, text[:]), l.a.QP.SendInline(6, text[:0]),
				l.a.QP.Write(7, local, theirs), l.a.QP.WriteInline(8, []byte("on the stack"), theirs), l.a.QP.Read(9, l.a.MR.Slice(8, 16), theirs),
			} {
				if err != nil {
					t.Fatal(err)
				}
			}
			spinFor(t, l.a.CQ, 6, uverbs.StatusSuccess)
			spinFor(t, l.b.CQ, 3, uverbs.StatusSuccess)
		})
	})

	t.Run("one-sided", func(t *testing.T) {
		e := newExposure(t, dev, uverbs.RC, uverbs.WindowType2)
		rdmatest.NoAllocation(t, func() {
			window, err := e.b.QP.Bind(uverbs.BindWR{Window: e.window, Slice: e.hidden.Slice(0, 64), Access: uverbs.RemoteRead})
			if err == nil {
				_, err = e.b.QP.PostSend(
					uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte(longText), Remote: e.a.MR.Remote()},
					uverbs.SendWR{Op: uverbs.OpRead, SGL: []uverbs.Slice{e.b.MR.Slice(0, 8), e.b.MR.Slice(64, 96)}, Remote: e.a.MR.Remote()},
					uverbs.SendWR{Op: uverbs.OpLocalInvalidate, Flags: uverbs.Fence, Invalidate: window.Key})
			}
			if err != nil {
				t.Fatal(err)
			}
			spinFor(t, e.b.CQ, 4, uverbs.StatusSuccess)
		})
	})

	t.Run("errors", func(t *testing.T) {
		l := newLink(t, dev, uverbs.QPConfig{SendDepth: 1, RecvDepth: 1, MaxInline: 8})
		rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateError}))
		rdmatest.Check(t, l.b.QP.Close())
		rdmatest.Check(t, l.b.CQ.Close())
		rdmatest.NoAllocation(t, func() {
			word := l.a.MR.Slice(0, 8)
			send, recv := uverbs.SendWR{Op: uverbs.OpSend, To: l.to}, uverbs.RecvWR{Local: word}
			var wcs [1]uverbs.Completion
			for _, c := range [...]struct{ got, want error }{
				{errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte(longText)})), uverbs.ErrInlineTooLarge},
				{errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, SGL: []uverbs.Slice{word, word, word}})), uverbs.ErrTooManySGEs},
				{errorOf(l.a.QP.PostSend(send, send)), uverbs.ErrQueueFull},
				{errorOf(l.a.QP.PostRecv(recv, recv)), uverbs.ErrQueueFull},
				{errorOf(l.b.QP.PostRecv(uverbs.RecvWR{})), os.ErrClosed},
				{errorOf(l.b.CQ.Poll(wcs[:])), os.ErrClosed},
			} {
				if !errors.Is(c.got, c.want) {
					t.Fatalf("got error %v, want %v", c.got, c.want)
				}
			}
			spinFor(t, l.a.CQ, 2, uverbs.StatusFlushed)
		})
	})
}

// The test runs itself under strace, and counts the calls between two marks.
func TestSystemCalls(t *testing.T) {
	const (
		tracedVar, mark, batches = "GOVERBS_TEST_TRACED", "/goverbs-test-mark", 5
		// Go's scheduler makes these whenever it takes the CPU from a goroutine.
		scheduling = "/^(futex|sched_yield|nanosleep|getpid|tgkill|(rt_)?sigreturn|clock_gettime)"
	)
	rdmatest.NeedsKernel(t, "a simulated device has no system calls to count")
	if os.Getenv(tracedVar) != "" {
		l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		_, _ = os.Stat(mark)
		for range batches {
			l.exchange(t, nil)
		}
		_, _ = os.Stat(mark)
		return
	}

	var want []string
	if dev := rdmatest.Open(t); isRXE(dev) || rdmatest.IsIWARP(dev) {
		want = slices.Repeat([]string{"write"}, batches)
	}
	dir := t.TempDir()
	cmd := exec.CommandContext(rdmatest.Context(t), testenv.Program(t, "strace"), "-ff", "--seccomp-bpf",
		"-o", filepath.Join(dir, "thread"), "-e", "trace=!"+scheduling, "-e", "signal=none",
		rdmatest.Must(os.Executable())(t), "-test.run=^"+t.Name()+"$")
	cmd.Env = append(cmd.Environ(), tracedVar+"=1", "GOGC=off")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, out)
	}
	for _, file := range rdmatest.Must(os.ReadDir(dir))(t) {
		parts := strings.Split(string(rdmatest.Must(os.ReadFile(filepath.Join(dir, file.Name())))(t)), mark)
		if len(parts) != 3 {
			continue
		}
		var got []string
		lines := strings.Split(parts[1], "\n")
		for _, line := range lines[1 : len(lines)-1] {
			name, _, _ := strings.Cut(line, "(")
			got = append(got, name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%d batches should make the calls %v, and made:\n%s", batches, want, parts[1])
		}
		return
	}
	t.Error("no thread's trace has both marks")
}
