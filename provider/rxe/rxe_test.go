package rxe

import (
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// deafNode ignores doorbells.
type deafNode struct{ kernel.Node }

func (deafNode) Ioctl([]byte) error { return nil }

func ringMemory(shift, slots uint32) []byte {
	memory := make([]byte, abi.Size[abi.RxeQueueBuf]()+int(slots<<shift))
	*abi.View[abi.RxeQueueBuf](memory) = abi.RxeQueueBuf{Log2ElemSize: shift, IndexMask: slots - 1}
	return memory
}

func testRing(t testing.TB, shift uint32) ring {
	r, err := newRing(ringMemory(shift, 4), 3, 1<<shift)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// Package uverbs hides its arguments from escape analysis. Called directly, the
// methods would move these to the heap if they kept a pointer to or from them.
func TestArgumentsDoNotEscape(t *testing.T) {
	d := &device{kernel: kernel.NewContext(deafNode{}, abi.RDMA_DRIVER_RXE)}
	doorbell, err := d.kernel.PrepareDoorbell(0)
	if err != nil {
		t.Fatal(err)
	}
	q := &qp{send: testRing(t, 9), recv: testRing(t, 7), datagram: true, doorbell: doorbell}
	connected := &qp{send: q.send, recv: q.recv, doorbell: doorbell}
	shared, completions := &srq{ring: testRing(t, 7), slots: make(driver.Slots, 4)}, &cq{ring: testRing(t, 6), device: d}
	if allocations := testing.AllocsPerRun(10, func() {
		sgl := []driver.Slice{{Len: 1, Region: &driver.Region{}}}
		to := driver.Destination{AH: &driver.Address{}}
		_ = q.PostSend([]driver.SendWR{{Op: driver.OpSend, SGL: sgl, To: to}, {Op: driver.OpSend, Inline: []byte{1}, To: to}}, false)
		q.PostRecv([]driver.RecvWR{{SGL: sgl}}, false)
		_ = q.PostFast([]driver.SendWR{{Op: driver.OpSend, Local: sgl[0], To: to}, {Op: driver.OpSend, Inline: []byte{1}, To: to}}, false)
		_, _ = connected.PostOne(driver.OpSend, 0, 1, 0, 0, 0), connected.PostInline(driver.OpSend, []byte{1}, 0, 0)
		connected.PostOneRecv(0, 1, 0)
		shared.PostRecv([]driver.RecvWR{{SGL: sgl}})
		completions.Poll(make([]driver.Completion, 2))
	}); allocations != 0 {
		t.Fatalf("%v allocations", allocations)
	}
}

// countingNode counts commands.
type countingNode struct {
	kernel.Node
	calls int
}

func (n *countingNode) Ioctl([]byte) error {
	n.calls++
	return nil
}

func TestOnlyAFailedQPIsFlushedAfterADoorbell(t *testing.T) {
	moves := new(countingNode)
	doorbell, errDoorbell := kernel.NewContext(deafNode{}, abi.RDMA_DRIVER_RXE).PrepareDoorbell(0)
	flush, errFlush := kernel.NewContext(moves, abi.RDMA_DRIVER_RXE).PrepareError(0)
	if err := errors.Join(errDoorbell, errFlush); err != nil {
		t.Fatal(err)
	}
	q := &qp{send: testRing(t, 9), doorbell: doorbell, flush: flush}
	// The kernel ends each batch with a status, which only the next post can act on.
	want := 0
	for i, status := range []uint32{0, 0, 5, 5, 0, 12, 0, 5, 5} {
		if err := q.PostSend(slices.Repeat([]driver.SendWR{{Op: driver.OpSend}}, 1+i%3), false); err != nil || moves.calls != want {
			t.Fatalf("post %d: %v after %d moves, want %d", i, err, moves.calls, want)
		}
		q.sendBefore(0).Status, q.send.header.ConsumerIndex = status, q.send.index
		if status != 0 {
			want++
		}
	}
}

func TestSecondResetFollowsOnlySends(t *testing.T) {
	for posted, want := range map[uint64]int{0: 2, 1: 3, 1 << 32: 3} {
		q, calls := &qp{posted: posted}, 0
		for range 2 {
			_, _ = q.Modify(driver.Change{Move: driver.Move{To: driver.StateReset}}, func(kernel.DriverData) (driver.Reply, error) {
				calls++
				return driver.Reply{}, nil
			})
		}
		if calls != want {
			t.Errorf("after %d sends, two resets made %d calls, want %d", posted, calls, want)
		}
	}
}

func TestEmptySlicesNeverReachTheRing(t *testing.T) {
	region := &driver.Region{LKey: 5}
	payload := make([]byte, 3*abi.Size[abi.RxeSGE]())
	dma := encodeSlices(payload, &driver.Slice{}, []driver.Slice{
		{Addr: 10, Len: 1, Region: region}, {Addr: 99, Region: region}, {Addr: 20, Len: 100, Region: region}, {Addr: 30, Len: 7, Region: region}, {},
	})
	want := [3]abi.RxeSGE{{Addr: 10, Length: 1, Lkey: 5}, {Addr: 20, Length: 100, Lkey: 5}, {Addr: 30, Length: 7, Lkey: 5}}
	if got := *abi.View[[3]abi.RxeSGE](payload); got != want || dma != (abi.RxeDMAInfo{Length: 108, Resid: 108, NumSGE: 3}) {
		t.Fatalf("entries %v, totals %+v", got, dma)
	}
}

// FuzzCompletionRing lets the kernel write anything, the ring's header included.
func FuzzCompletionRing(f *testing.F) {
	f.Add(uint32(6), uint32(3), uint32(2), uint32(0), []byte("\x01\x00\x00\x00\x00\x00\x00\x80\x05"))
	f.Add(uint32(60), uint32(1<<32-1), uint32(9), uint32(1<<31), []byte{})
	f.Fuzz(func(t *testing.T, shift, mask, producer, consumer uint32, entries []byte) {
		memory := ringMemory(6, 4)
		*abi.View[abi.RxeQueueBuf](memory) = abi.RxeQueueBuf{Log2ElemSize: shift, IndexMask: mask, ProducerIndex: producer, ConsumerIndex: consumer}
		copy(memory[abi.Size[abi.RxeQueueBuf]():], entries)
		r, err := newRing(memory, 1, abi.Size[abi.WC]())
		if err != nil {
			return
		}
		wcs := make([]driver.Completion, 8)
		n := (&cq{ring: r, device: &device{}}).Poll(wcs)
		if uint32(n) > mask {
			t.Fatalf("%d completions from %d slots", n, mask)
		}
		for _, wc := range wcs[:n] {
			if wc.Len < 0 || wc.Op != driver.OpSend && wc.Op != driver.OpRecv && wc.Op != driver.OpRecvWrite {
				t.Fatalf("decoded %+v", wc)
			}
		}
	})
}

// The real refusal comes with a warning from the kernel, which fails a guest.
func TestRegionTooLargeForTheKernel(t *testing.T) {
	limit := uint64(os.Getpagesize()) << 18
	for config, named := range map[driver.MRConfig]bool{{Length: limit}: false, {Length: limit + 1}: true, {Start: 1, Length: limit}: true} {
		_, err := new(device).NewMR(config, func(kernel.DriverData) (driver.Reply, error) { return driver.Reply{}, syscall.ENOMEM })
		if !errors.Is(err, syscall.ENOMEM) || strings.Contains(err.Error(), "GiB") != named {
			t.Errorf("%+v: got %v", config, err)
		}
	}
}
