package driver_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

func errorOf[T any](_ T, err error) error { return err }

// bench is a shuffler with a QP that is ready to send.
type bench struct {
	*shuffler
	pd *uverbs.PD
	cq *uverbs.CQ
	qp *uverbs.QP
	to uverbs.Destination
}

// elsewhere has no LID.
var elsewhere = uverbs.Endpoint{GID: uverbs.GID{0: 0xfe, 1: 0x80, 15: 1}}

func newBench(t *testing.T, config uverbs.QPConfig, signalsAll bool) *bench {
	s, dev := newShuffler(t)
	s.signalsAll = signalsAll
	b := &bench{shuffler: s, pd: must(dev.NewPD())(t), cq: must(dev.NewCQ(uverbs.CQConfig{Spin: -1}))(t)}
	config.SendCQ = b.cq
	b.qp = must(b.pd.NewQP(config))(t)
	b.start(t)
	if config.Type == anyOrder {
		b.to.AH = must(b.pd.NewAH(elsewhere.Path()))(t)
	}
	return b
}

func (b *bench) start(t *testing.T) {
	if b.qp.Config().Type == anyOrder {
		rdmatest.Check(t, b.qp.Activate())
	} else {
		rdmatest.Check(t, b.qp.Connect(elsewhere))
	}
}

// walk posts, completes, polls and closes at random, and knows what is owed.
type walk struct {
	*bench
	random *rand.Rand
	srq    *uverbs.SRQ
	open   []*uverbs.MR
	closed []*uverbs.MR
	// posted has the requests that have not been retired, and owed the status of
	// those that the device has ended and the program is to hear of.
	posted map[uint64]posting
	owed   map[uint64]uverbs.Status
	// silent has the sends that ended with no completion, which the next one retires.
	silent, unpolled []uint64
	delivered, held  int
}

type posting struct {
	regions            []*uverbs.MR
	unsignaled, shared bool
}

func (w *walk) post(t *testing.T) {
	w.lastID++
	p, parts := posting{}, []uverbs.Slice{}
	for range 1 + w.random.IntN(2)*w.random.IntN(shufflerSGEs) {
		p.regions = append(p.regions, w.open[w.random.IntN(len(w.open))])
		parts = append(parts, p.regions[len(p.regions)-1].All())
	}
	var err error
	switch recv := (uverbs.RecvWR{ID: w.lastID, Local: parts[0], SGL: parts[1:]}); w.random.IntN(7) {
	case 5:
		p.regions, err = p.regions[:1], w.qp.Recv(recv.ID, recv.Local)
	case 6:
		if w.to.AH != nil {
			return
		}
		p.regions, err = p.regions[:1], w.qp.Send(recv.ID, recv.Local)
	case 0:
		_, err = w.qp.PostRecv(recv)
	case 1:
		p.shared = true
		_, err = w.srq.PostRecv(recv)
	case 2:
		p.unsignaled = true
		_, err = w.qp.PostSend(uverbs.SendWR{ID: recv.ID, Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Local: recv.Local, SGL: recv.SGL, To: w.to})
	default:
		_, err = w.qp.PostSend(uverbs.SendWR{ID: recv.ID, Op: uverbs.OpSend, Local: recv.Local, SGL: recv.SGL, To: w.to})
	}
	if err == nil {
		w.posted[w.lastID] = p
	} else if !errors.Is(err, uverbs.ErrQueueFull) {
		t.Fatal(err)
	}
}

func (w *walk) end(n int) {
	for _, r := range w.complete(w.random, n) {
		id := r.Timestamp
		if !w.posted[id].unsignaled || r.Status != driver.StatusSuccess {
			w.owed[id] = uverbs.Status(r.Status)
		}
		switch {
		case r.silent:
			w.silent = append(w.silent, id)
		case r.Op == driver.OpSend:
			w.unpolled, w.silent = append(append(w.unpolled, w.silent...), id), nil
		default:
			w.unpolled = append(w.unpolled, id)
		}
	}
}

func (w *walk) poll(t *testing.T) {
	for wcs, n := make([]uverbs.Completion, 1+w.random.IntN(4)), 1; n > 0; {
		n = must(w.cq.Poll(wcs))(t)
		for _, wc := range wcs[:n] {
			if status, owed := w.owed[wc.ID]; !owed || wc.Status != status || wc.ID != uint64(wc.Timestamp) {
				t.Fatalf("request %d completed as %+v", wc.Timestamp, wc)
			}
			delete(w.owed, wc.ID)
			w.delivered++
		}
	}
	if len(w.owed) != 0 {
		t.Fatalf("no completion for %v", w.owed)
	}
	for _, id := range w.unpolled {
		delete(w.posted, id)
	}
	w.unpolled = nil
}

func (w *walk) inUse(mr *uverbs.MR) bool {
	for _, p := range w.posted {
		if slices.Contains(p.regions, mr) {
			return true
		}
	}
	return false
}

// closeOne also closes the earlier ones again, which settles what is due.
func (w *walk) closeOne(t *testing.T) {
	i := w.random.IntN(len(w.open))
	w.closed = append(w.closed, w.open[i])
	w.open[i] = must(w.pd.Alloc(8, uverbs.LocalWrite))(t)
	w.closed = slices.DeleteFunc(w.closed, func(mr *uverbs.MR) bool {
		err, inUse := mr.Close(), w.inUse(mr)
		if errors.Is(err, uverbs.ErrInUse) != inUse || w.isAlive(uint32(mr.LKey())) != inUse {
			t.Fatalf("region %d: in use is %v, but Close gave %v", mr.LKey(), inUse, err)
		}
		if inUse {
			w.held++
		}
		return !inUse
	})
	if w.to.AH != nil {
		rdmatest.Check(t, w.to.AH.Close())
		w.to.AH = must(w.pd.NewAH(elsewhere.Path()))(t)
	}
}

func (w *walk) reset(t *testing.T) {
	w.poll(t)
	rdmatest.Check(t, w.qp.Reset())
	w.start(t)
	w.silent = nil
	for id, p := range w.posted {
		if !p.shared {
			delete(w.posted, id)
		}
	}
}

func TestLifetimesInAnyOrderOfCompletion(t *testing.T) {
	for _, c := range []struct {
		transport  uverbs.QPType
		signalsAll bool
	}{{anyOrder, false}, {uverbs.RC, false}, {uverbs.RC, true}} {
		// Rare closes let the queues go round many times between them.
		for _, closeEvery := range []int{8, 200} {
			t.Run(fmt.Sprint(c.transport, c.signalsAll, closeEvery), func(t *testing.T) {
				config := uverbs.QPConfig{Type: c.transport, SendDepth: 7, RecvDepth: 4, SendSGEs: shufflerSGEs, RecvSGEs: shufflerSGEs}
				w := &walk{
					bench: newBench(t, config, c.signalsAll), random: rand.New(rand.NewPCG(1, uint64(closeEvery))),
					posted: map[uint64]posting{}, owed: map[uint64]uverbs.Status{},
				}
				w.srq = must(w.pd.NewSRQ(uverbs.SRQConfig{Depth: 7, SGEs: shufflerSGEs}))(t)
				for range 10 {
					w.open = append(w.open, must(w.pd.Alloc(8, uverbs.LocalWrite))(t))
				}
				for range 100_000 {
					switch dice := w.random.IntN(1000); {
					case w.random.IntN(closeEvery) == 0:
						w.closeOne(t)
					case dice == 0:
						w.reset(t)
					case dice < 150:
						w.poll(t)
					case dice < 400:
						w.end(1 + w.random.IntN(3))
					default:
						w.post(t)
					}
				}
				if err := w.qp.Err(); err != nil || w.delivered < 10_000 || w.held < 100 {
					t.Errorf("%d completions, %d closes in use, and the QP's error is %v", w.delivered, w.held, err)
				}
			})
		}
	}
}

func TestDrainWaitsForTheOldestSlot(t *testing.T) {
	b := newBench(t, uverbs.QPConfig{Type: anyOrder, SendDepth: 2}, false)
	send := uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, To: b.to}
	must(b.qp.PostSend(send, send))(t)
	// Drain looks at the CQ before the context.
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	overtaken := b.held[0]
	b.held = b.held[1:]
	b.complete(rand.New(rand.NewPCG(0, 0)), 1)
	if err := errors.Join(b.qp.WaitRoom(ended), errorOf(b.qp.PostSend(send))); err != nil {
		t.Fatalf("with only the newer send ended: %v", err)
	}
	if err := b.qp.Drain(ended); !errors.Is(err, context.Canceled) {
		t.Fatalf("with the oldest send outstanding, Drain gave %v", err)
	}
	b.held = append(b.held, overtaken)
	b.complete(rand.New(rand.NewPCG(0, 0)), 2)
	rdmatest.Check(t, b.qp.Drain(ended))
}

func TestDefaultsFitTheDevice(t *testing.T) {
	b := newBench(t, uverbs.QPConfig{}, false)
	if c := b.qp.Config(); c.SendDepth != shufflerDepth || c.SendSGEs != 2 || c.MaxInline != 0 {
		t.Errorf("the QP has %+v", c)
	}
	if layer := must(b.pd.Device().Port(1))(t).LinkLayer; layer != 0 {
		t.Errorf("the link layer is %v", layer)
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	b := newBench(t, uverbs.QPConfig{SendDepth: 2}, false)
	post := func(wrs ...uverbs.SendWR) error { return errorOf(b.qp.PostSend(wrs...)) }
	newQP := func(c uverbs.QPConfig) error {
		c.SendCQ = b.cq
		return errorOf(b.pd.NewQP(c))
	}
	send := uverbs.SendWR{Op: uverbs.OpSend, Local: must(b.pd.Alloc(8, 0))(t).All()}
	slotted := newBench(t, uverbs.QPConfig{Type: anyOrder}, false)
	datagram := uverbs.SendWR{Op: uverbs.OpSend, Local: must(slotted.pd.Alloc(8, 0))(t).All(), To: slotted.to}
	b.doorbell, slotted.doorbell = syscall.ENOMEM, syscall.ENOMEM
	for i, c := range []struct {
		err, cause error
		words      string
	}{
		{newQP(uverbs.QPConfig{Type: uverbs.UD}), errors.ErrUnsupported, "the device lacks UD QPs; use RC or any-order"},
		{newQP(uverbs.QPConfig{RecvSGEs: 4}), syscall.EINVAL, "RecvSGEs is 4, above the limit of 3"},
		{errorOf(b.pd.NewSRQ(uverbs.SRQConfig{SGEs: 4})), syscall.EINVAL, "SGEs is 4, above the limit of 3"},
		{errorOf(b.pd.NewMW(uverbs.WindowType1)), errors.ErrUnsupported, "a kernel before Linux 9.9 lacks window-type-1"},
		{errorOf(b.pd.NewMW(uverbs.WindowType2)), errors.ErrUnsupported, "the device lacks window-type-2"},
		{post(uverbs.SendWR{Op: uverbs.OpFetchAdd}), errors.ErrUnsupported, "provider for this device lacks atomics"},
		{post(uverbs.SendWR{Op: uverbs.OpSendImm}), errors.ErrUnsupported, "provider for this device lacks send with immediate"},
		{post(uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte{1}}), uverbs.ErrInlineTooLarge, "MaxInline is 0"},
		{post(send), syscall.ENOMEM, "doorbell"},
		// The queue has room for only one of these.
		{post(send, send), syscall.ENOMEM, "doorbell"},
		{errorOf(slotted.qp.PostSend(datagram)), syscall.ENOMEM, "doorbell"},
	} {
		if !errors.Is(c.err, c.cause) || !strings.Contains(c.err.Error(), c.words) {
			t.Errorf("case %d: got %v, want %v with %q", i, c.err, c.cause, c.words)
		}
	}
}

// Moves are held up here until the poll or post has returned.
func TestLateReceivesAreFlushedOffTheDataPath(t *testing.T) {
	b := newBench(t, uverbs.QPConfig{}, false)
	flushes := func() int {
		b.mu.Lock()
		defer b.mu.Unlock()
		return len(slices.DeleteFunc(slices.Clone(b.moves), func(m driver.Move) bool { return m.From != driver.StateError }))
	}
	must(b.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend}))(t)
	b.held[0].Status = driver.StatusRetryExceeded
	b.complete(rand.New(rand.NewPCG(0, 0)), 1)
	ctx := rdmatest.Context(t)
	for i, call := range []func() (int, error){
		func() (int, error) { return b.cq.Poll(make([]uverbs.Completion, 1)) },
		func() (int, error) { return b.qp.PostRecv(uverbs.RecvWR{}) },
	} {
		b.control.Lock()
		must(call())(t)
		b.control.Unlock()
		for flushes() == i {
			rdmatest.Check(t, ctx.Err())
			runtime.Gosched()
		}
	}
}
