package conformance

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestRemoteIOFromReadOnlyMemory(t *testing.T) {
	const size = 1000
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{})
	r, theirs := l.remoteIO(t, size, fewSmallBuffers)
	p := rdmatest.Must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))(t)
	defer func() { rdmatest.Check(t, unix.Munmap(p)) }()
	rdmatest.Fill(p, 1)
	rdmatest.Check(t, unix.Mprotect(p, unix.PROT_READ))
	rdmatest.Check(t, l.writeAndRead(r, theirs, p, 0))
}

func pinnedBytes(t *testing.T) int {
	t.Helper()
	_, line, _ := strings.Cut(string(rdmatest.Must(os.ReadFile("/proc/self/status"))(t)), "VmPin:")
	var kib int
	rdmatest.Must(fmt.Sscan(line, &kib))(t)
	return kib << 10
}

// limitPinning holds this goroutine to a locked-memory limit until the test ends.
func limitPinning(t *testing.T, limit uint64) {
	t.Helper()
	runtime.LockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var capabilities [2]unix.CapUserData
	var old unix.Rlimit
	rdmatest.Check(t, unix.Capget(&header, &capabilities[0]))
	rdmatest.Check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	t.Cleanup(func() {
		rdmatest.Check(t, unix.Capset(&header, &capabilities[0]))
		rdmatest.Check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old))
		runtime.UnlockOSThread()
	})
	fewer := capabilities
	fewer[0].Effective &^= 1 << unix.CAP_IPC_LOCK
	rdmatest.Check(t, unix.Capset(&header, &fewer[0]))
	rdmatest.Check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: old.Max}))
}

func TestRemoteIOPinnedMemory(t *testing.T) {
	const documented, size = 256 << 10, 300 << 10
	testenv.Guest(t)
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureRC), uverbs.QPConfig{})
	mr := rdmatest.Must(l.b.PD.Alloc(size, readWrite))(t)
	before := pinnedBytes(t)
	r := rdmatest.Must(l.a.QP.NewRemoteIO(mr.Remote(), uverbs.RemoteIOConfig{}))(t)
	if pinned := pinnedBytes(t) - before; pinned < documented || pinned > documented+os.Getpagesize() {
		t.Errorf("the default buffers pin %d bytes, want %d", pinned, documented)
	}

	limitPinning(t, documented)
	p := noise(size, 1)
	expectError(t, errorOf(l.a.PD.Register(p, 0)), syscall.ENOMEM)
	expectError(t, errorOf(l.a.QP.NewRemoteIO(mr.Remote(), uverbs.RemoteIOConfig{})), syscall.ENOMEM, "RLIMIT_MEMLOCK")
	rdmatest.Check(t, l.writeAndRead(r, mr.Bytes(), p, 0))
	rdmatest.Check(t, r.Close())
	equal(t, "the pinned bytes after Close", pinnedBytes(t), before)
}
