//go:build linux

package safety_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"weak"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// readInto has the device fill the start of mr, and returns what it put there.
func readInto(t *testing.T, a, b *rdmatest.Side, mr *uverbs.MR, seed uint8) []byte {
	t.Helper()
	rdmatest.Fill(b.MR.Bytes()[:messageSize], seed)
	a.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: mr.Slice(0, messageSize), Remote: b.MR.Remote()})
	a.Succeed(t)
	return pattern(messageSize, seed)
}

// deviceView returns the start of mr as the device sees it.
func deviceView(t *testing.T, a, b *rdmatest.Side, mr *uverbs.MR) []byte {
	t.Helper()
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: mr.Slice(0, messageSize), Remote: b.MR.Remote()})
	a.Succeed(t)
	if isIWARP(a) { // The write has only left. A read follows it.
		a.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: a.MR.Slice(0, 1), Remote: b.MR.Remote()})
		a.Succeed(t)
	}
	return b.MR.Bytes()[:messageSize]
}

func TestScavengerCannotDetachARegion(t *testing.T) {
	const size = 1 << 20
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	// The program keeps the region, and nothing that points into its memory.
	memory := make([]byte, size)
	mr, whole := must(a.PD.Register(memory, uverbs.LocalWrite))(t), weak.Make((*[size]byte)(memory))
	allocated := must(a.PD.Alloc(size, uverbs.LocalWrite))(t)
	for range 3 {
		debug.FreeOSMemory()
	}
	if whole.Value() == nil {
		t.Fatal("registered memory was collected")
	}
	want := readInto(t, a, b, mr, 1)
	wantBytes(t, "registered memory", whole.Value()[:messageSize], want)
	want = readInto(t, a, b, allocated, 2)
	wantBytes(t, "allocated memory", allocated.Bytes()[:messageSize], want)
}

func TestGoMemoryOutlivesItsRegion(t *testing.T) {
	dev := rdmatest.Open(t)
	a, b := newPair(t, dev, uverbs.QPConfig{})
	memory, want := a.MR.Bytes(), readInto(t, a, b, a.MR, 1)
	check(t, dev.Close())
	collect(rdmatest.RegionSize)
	wantBytes(t, "memory", memory[:messageSize], want)
}

func TestMadviseCannotDetachAnOffHeapRegion(t *testing.T) {
	for name, kind := range map[string]uverbs.Memory{"OffHeap": uverbs.OffHeap, "HugePages": uverbs.HugePages} {
		t.Run(name, func(t *testing.T) {
			const size = 2 << 20
			if kind == uverbs.HugePages {
				reserveHugePages(t)
			}
			a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
			mr := must(a.PD.AllocWithOptions(size, uverbs.LocalWrite, uverbs.AllocOptions{Memory: kind}))(t)
			for name, advice := range map[string]int{
				"MADV_DONTNEED": unix.MADV_DONTNEED, "MADV_DONTNEED_LOCKED": unix.MADV_DONTNEED_LOCKED,
				"MADV_FREE": unix.MADV_FREE, "MADV_PAGEOUT": unix.MADV_PAGEOUT, "MADV_REMOVE": unix.MADV_REMOVE,
			} {
				_ = unix.Madvise(mr.Bytes(), advice) // A refusal is as good as doing no harm.
				want := readInto(t, a, b, mr, uint8(advice))
				wantBytes(t, "after "+name, mr.Bytes()[:messageSize], want)
			}
		})
	}
}

func reserveHugePages(t *testing.T) {
	const setting = "/proc/sys/vm/nr_hugepages"
	testenv.Guest(t)
	before := must(os.ReadFile(setting))(t)
	check(t, os.WriteFile(setting, []byte("2"), 0))
	t.Cleanup(func() { check(t, os.WriteFile(setting, before, 0)) })
}

func mapMemory(t *testing.T, fd, size, protection, flags int) []byte {
	t.Helper()
	memory := must(unix.Mmap(fd, 0, size, protection, flags))(t)
	t.Cleanup(func() { _ = unix.Munmap(memory) }) // Some tests have done so.
	return memory
}

func newFile(t *testing.T, content []byte, flag int) *os.File {
	t.Helper()
	path := filepath.Join(t.TempDir(), "data")
	check(t, os.WriteFile(path, content, 0o600))
	file := must(os.OpenFile(path, flag, 0))(t)
	t.Cleanup(func() { check(t, file.Close()) })
	return file
}

// This is the table in docs/memory.md: the device keeps the pages that it was
// given, and no request fails.
func TestWhatTheCallerCanDoToItsOwnMapping(t *testing.T) {
	const writable = unix.PROT_READ | unix.PROT_WRITE
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	anonymous := func(t *testing.T, sharing int) ([]byte, *uverbs.MR) {
		memory := mapMemory(t, -1, messageSize, writable, unix.MAP_ANONYMOUS|sharing)
		return memory, must(a.PD.Register(memory, uverbs.LocalWrite))(t)
	}
	wantDetached := func(t *testing.T, mr *uverbs.MR) {
		t.Helper()
		want := readInto(t, a, b, mr, 1)
		clear(b.MR.Bytes())
		wantBytes(t, "the program's view", mr.Bytes(), make([]byte, messageSize))
		wantBytes(t, "the device's view", deviceView(t, a, b, mr), want)
	}
	t.Run("MADV_DONTNEED detaches private pages", func(t *testing.T) {
		memory, mr := anonymous(t, unix.MAP_PRIVATE)
		check(t, unix.Madvise(memory, unix.MADV_DONTNEED))
		wantDetached(t, mr)
	})
	t.Run("MADV_DONTNEED leaves shared pages", func(t *testing.T) {
		memory, mr := anonymous(t, unix.MAP_SHARED)
		check(t, unix.Madvise(memory, unix.MADV_DONTNEED))
		wantBytes(t, "memory", memory, readInto(t, a, b, mr, 2))
	})
	t.Run("MADV_REMOVE detaches shared pages", func(t *testing.T) {
		memory, mr := anonymous(t, unix.MAP_SHARED)
		check(t, unix.Madvise(memory, unix.MADV_REMOVE))
		wantDetached(t, mr)
	})
	t.Run("munmap leaves the device its pages", func(t *testing.T) {
		memory, mr := anonymous(t, unix.MAP_PRIVATE)
		rdmatest.Fill(memory, 3)
		check(t, unix.Munmap(memory))
		wantBytes(t, "the device's view", deviceView(t, a, b, mr), pattern(messageSize, 3))
		check(t, mr.Close())
	})
	t.Run("truncation detaches", func(t *testing.T) {
		fd := must(unix.MemfdCreate("region", unix.MFD_CLOEXEC))(t)
		t.Cleanup(func() { check(t, unix.Close(fd)) })
		check(t, unix.Ftruncate(fd, messageSize))
		mr := must(a.PD.Register(mapMemory(t, fd, messageSize, writable, unix.MAP_SHARED), uverbs.LocalWrite))(t)
		check(t, unix.Ftruncate(fd, 0))
		check(t, unix.Ftruncate(fd, messageSize))
		wantDetached(t, mr)
	})
}

func TestReadOnlyMappings(t *testing.T) {
	for name, sharing := range map[string]int{"MAP_PRIVATE": unix.MAP_PRIVATE, "MAP_SHARED": unix.MAP_SHARED} {
		t.Run(name, func(t *testing.T) {
			a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
			content := pattern(messageSize, 1)
			memory := mapMemory(t, int(newFile(t, content, os.O_RDONLY).Fd()), messageSize, unix.PROT_READ, sharing)
			for _, access := range []uverbs.Access{uverbs.LocalWrite, uverbs.RemoteWrite} {
				wantError(t, errorOf(a.PD.Register(memory, access)), syscall.EFAULT, "writable")
			}

			mr, err := a.PD.Register(memory, uverbs.RemoteRead)
			// Older kernels force every pin, which a shared, read-only mapping cannot bear.
			if sharing == unix.MAP_SHARED && !testenv.KernelAtLeast(6, 2) {
				wantError(t, err, syscall.EFAULT, "MAP_PRIVATE")
				return
			}
			check(t, err)
			all, receive := mr.Slice(0, messageSize), receiveLater(t, b)
			a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: all})
			wantBytes(t, "message", receive(), content)
			a.Succeed(t)
			clear(b.MR.Bytes())
			b.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: b.MR.Slice(0, messageSize), Remote: mr.Remote()})
			wantBytes(t, "the peer's read", b.MR.Bytes()[:b.Succeed(t).Len], content)

			wantError(t, errorOf(a.QP.PostRecv(uverbs.RecvWR{Local: all})), uverbs.ErrAccess, "LocalWrite")
			wantError(t, errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpRead, Local: all, Remote: b.MR.Remote(), To: a.Peer})), uverbs.ErrAccess, "LocalWrite")
		})
	}
}

func TestMappingPastTheEndOfItsFile(t *testing.T) {
	pd := must(rdmatest.Open(t).NewPD())(t)
	memory := mapMemory(t, int(newFile(t, []byte("short"), os.O_RDONLY).Fd()), 2*os.Getpagesize(), unix.PROT_READ, unix.MAP_PRIVATE)
	pinned := pinnedKiB(t)
	wantError(t, errorOf(pd.Register(memory, 0)), syscall.EFAULT, "past its end")
	if got := pinnedKiB(t); got != pinned {
		t.Errorf("%d KiB are pinned, want %d", got, pinned)
	}
}

// The two goroutines share a variable and nothing that Go knows to order them:
// single owners take no locks, and spinning keeps out the netpoller. Under -race,
// only the library's account of the device keeps this clean.
func TestCompletionOrdersMemoryAcrossGoroutines(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{SingleOwner: true})
	const turns = 50
	var turn uint64
	play := func(s *rdmatest.Side, serves bool) (err error) {
		wcs := make([]uverbs.Completion, 1)
		for ctx := t.Context(); err == nil && ctx.Err() == nil; serves = true {
			if serves {
				turn++
				binary.NativeEndian.PutUint64(s.MR.Bytes()[8:], turn)
				last := turn >= turns
				if _, err = s.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Local: s.MR.Slice(8, 16), To: s.Peer}); last {
					return err
				}
			}
			for n := 0; n == 0 && err == nil && ctx.Err() == nil; yield() {
				n, err = s.CQ.Poll(wcs)
			}
			if got := binary.NativeEndian.Uint64(s.MR.Bytes()); err == nil && got != turn {
				t.Errorf("received turn %d during turn %d: %+v", got, turn, wcs[0])
			}
		}
		return err
	}
	for range turns {
		a.Recv(t, uverbs.RecvWR{Local: a.MR.Slice(0, 8)})
		b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(0, 8)})
	}
	first, second := inBackground(t, func() error { return play(a, true) }), inBackground(t, func() error { return play(b, false) })
	check(t, first())
	check(t, second())
}

func TestPollingAWordThatThePeerWrites(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	const offset, last = 64, 20
	word := must(b.MR.Word(offset))(t)
	seen := inBackground(t, func() error {
		for word.Load() != last && t.Context().Err() == nil {
			yield()
		}
		return nil
	})
	for value := range uint64(last) {
		binary.NativeEndian.PutUint64(a.MR.Bytes(), value+1)
		a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, 8), Remote: b.MR.Slice(offset, offset+8).Remote()})
		a.Succeed(t)
	}
	check(t, seen())

	wantError(t, errorOf(b.MR.Word(offset+4)), syscall.EINVAL, "aligned")
	wantError(t, errorOf(b.MR.Word(rdmatest.RegionSize)), uverbs.ErrOutOfRange)
	wantError(t, errorOf(b.MR.Word(-8)), uverbs.ErrOutOfRange)
}

func TestIdleWaitsHoldNoThread(t *testing.T) {
	const waiters = 100
	dev, threads := rdmatest.Open(t), processStatus(t, "Threads")
	cqs := []*uverbs.CQ{must(dev.NewCQ(uverbs.CQConfig{}))(t), must(dev.NewCQ(uverbs.CQConfig{Vector: dev.Attr().Vectors - 1}))(t)}
	var results []func() error
	for i := range waiters {
		results = append(results, inBackground(t, func() error { return waitOne(t.Context(), cqs[i%len(cqs)]) }))
	}
	awaitSleepers(t, waiters, "(*CQ).Wait")
	eventually(t, "the library's own goroutines to leave their threads", func() bool {
		for _, stack := range goroutinesIn("goverbs/uverbs.") {
			if !strings.Contains(stack, " [select") && !strings.Contains(stack, " [IO wait") {
				return false
			}
		}
		return true
	})
	if more := processStatus(t, "Threads") - threads; more >= waiters {
		t.Errorf("%d waiters took %d threads", waiters, more)
	}
	check(t, dev.Close())
	for _, result := range results {
		wantError(t, result(), os.ErrClosed)
	}
}

func TestMappingOutlivesEveryRegionOnIt(t *testing.T) {
	const size = 6 << 20
	end := func(mr *uverbs.MR) []byte { return mr.Bytes()[size-1<<16:] }
	for name, register := range map[string]func(*uverbs.PD, *uverbs.MR) (*uverbs.MR, error){
		"Register": func(pd *uverbs.PD, mr *uverbs.MR) (*uverbs.MR, error) { return pd.Register(end(mr), uverbs.LocalWrite) },
		"RegisterAt": func(pd *uverbs.PD, mr *uverbs.MR) (*uverbs.MR, error) {
			return pd.RegisterAt(end(mr), 1<<40, uverbs.LocalWrite)
		},
		"Share": func(pd *uverbs.PD, mr *uverbs.MR) (*uverbs.MR, error) { return pd.Share(mr, uverbs.LocalWrite) },
	} {
		t.Run(name, func(t *testing.T) {
			home := rdmatest.Open(t)
			if name == "RegisterAt" {
				rdmatest.Needs(t, home, uverbs.FeatureIOVA)
			}
			owner := must(must(home.NewPD())(t).AllocWithOptions(size, 0, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(t)
			a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
			borrower, start := must(register(b.PD, owner))(t), owner.Remote().Addr
			if _, err := b.PD.RegisterAt(owner.Bytes(), 1, 0); err == nil {
				t.Fatal("a misplaced IOVA was taken")
			}
			b.Recv(t, uverbs.RecvWR{Local: borrower.All()})
			check(t, errors.Join(owner.Close(), home.Close()))
			wantError(t, errorOf(a.PD.Share(owner, 0)), os.ErrClosed)
			wantError(t, borrower.Close(), uverbs.ErrInUse)
			check(t, borrower.Revoke())
			if !isMapped(t, start) {
				t.Fatal("the memory was unmapped under a posted receive")
			}
			check(t, b.QP.Close())
			if isMapped(t, start) {
				t.Error("the memory outlived its last region")
			}
			check(t, a.QP.Close())
		})
	}
}

// A GPU's driver reserves its addresses in this way.
func TestMemoryThatTheCPUCannotRead(t *testing.T) {
	pd := must(rdmatest.Open(t).NewPD())(t)
	memory := must(unix.Mmap(-1, 0, 1<<20, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))(t)
	defer func() { check(t, unix.Munmap(memory)) }()
	wantError(t, errorOf(pd.Register(memory, readWrite)), unix.EFAULT, "RegisterDMABuf", "peer-memory")
}

// failOnce makes the next call of a kind fail.
func failOnce(t *testing.T, kind sys.Call, err error) {
	var failed atomic.Bool
	t.Cleanup(sys.InjectFaults(func(call sys.Call) error {
		if call == kind && !failed.Swap(true) {
			return err
		}
		return nil
	}))
}

func TestOffHeapWithoutTheWriteSeal(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	failOnce(t, "fcntl", unix.EINVAL)
	l := newLoan(t, a.PD)
	want := readInto(t, a, b, l.MR, 2)
	wantBytes(t, "the region", l.Bytes(), want)
}

func TestOpenWithoutTheClockPage(t *testing.T) {
	rdmatest.Open(t, uverbs.FeatureFreeRunningClock)
	failOnce(t, "mmap", unix.EOPNOTSUPP)
	dev := rdmatest.Open(t)
	wantError(t, errorOf(dev.NewCQ(uverbs.CQConfig{Clock: uverbs.FreeRunningClock})), errors.ErrUnsupported, "clock's page")
	a, b := newPair(t, dev, uverbs.QPConfig{})
	exchange(t, a, b, 1)
}

// Huge pages are contiguous, which lets the kernel describe them as larger pages.
func TestIOVALessAlignedThanItsMemory(t *testing.T) {
	const size = 2 * messageSize
	reserveHugePages(t)
	dev := rdmatest.Open(t, uverbs.FeatureIOVA)
	a, b := newPair(t, dev, uverbs.QPConfig{})
	memory := must(a.PD.AllocWithOptions(size, 0, uverbs.AllocOptions{Memory: uverbs.HugePages}))(t).Bytes()
	page := uint64(os.Getpagesize())
	for _, iova := range []uint64{0, page, 2 * page, 4 * page} {
		mr, err := a.PD.RegisterAt(memory, iova, uverbs.LocalWrite)
		if !isRxe(dev) && !testenv.KernelAtLeast(5, 12) && iova%size != 0 {
			wantError(t, err, errors.ErrUnsupported, "Linux 5.12", fmt.Sprint("a multiple of ", size))
			continue
		}
		check(t, err)
		want := readInto(t, a, b, mr, uint8(iova/page))
		wantBytes(t, fmt.Sprintf("at IOVA %#x", iova), memory[:messageSize], want)
	}
}

func TestOnDemandPinsNothing(t *testing.T) {
	const size = min(64<<30, math.MaxInt/4)
	a, b := newPair(t, rdmatest.Open(t, uverbs.FeatureOnDemand), uverbs.QPConfig{})
	pinned := pinnedKiB(t)
	vast := must(b.PD.AllocWithOptions(size, uverbs.OnDemand|uverbs.RemoteWrite, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(t)
	end := vast.Slice(size-5, size)
	check(t, a.QP.WriteInline(0, []byte("there"), end.Remote()))
	a.Succeed(t)
	wantBytes(t, "the end", end.Bytes(), []byte("there"))
	if got, resident := pinnedKiB(t), processStatus(t, "RssShmem"); got != pinned || resident > 4096 {
		t.Errorf("%d KiB more are pinned, and %d KiB resident", got-pinned, resident)
	}
}
