package uverbstest_test

import (
	"bytes"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// A host is an adapter, opened, with one QP.
type host struct {
	*uverbstest.Adapter
	*rdmatest.Side
	dev *uverbs.Device
	// peer is where requests go if there is no connection.
	peer uverbs.Destination
}

func newFabric(t *testing.T, config uverbstest.Config) *uverbstest.Fabric {
	fabric := uverbstest.NewFabric(config)
	t.Cleanup(fabric.Close)
	return fabric
}

func newHost(t *testing.T, fabric *uverbstest.Fabric, config uverbs.QPConfig) host {
	t.Helper()
	adapter := fabric.NewAdapter()
	dev := rdmatest.Must(uverbs.Open(adapter.Name()))(t)
	t.Cleanup(func() { rdmatest.Check(t, dev.Close()) })
	return host{Adapter: adapter, Side: rdmatest.NewSide(t, dev, config), dev: dev}
}

var (
	impatient = uverbs.ConnectOptions{AckTimeout: time.Millisecond, Retries: 1}
	patient   = uverbs.ConnectOptions{AckTimeout: uverbs.Forever}
)

func connected(t *testing.T, options uverbs.ConnectOptions) (a, b host) {
	t.Helper()
	fabric := newFabric(t, uverbstest.Config{})
	a, b = newHost(t, fabric, uverbs.QPConfig{}), newHost(t, fabric, uverbs.QPConfig{})
	rdmatest.Connect(t, a.QP, b.QP, options)
	return a, b
}

func (h host) write(t *testing.T, to host, text string) {
	t.Helper()
	h.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte(text), Remote: to.MR.Remote()})
}

func (h host) expectStatus(t *testing.T, want uverbs.Status) {
	t.Helper()
	if wc := rdmatest.Await(t, h.CQ, 1)[0]; wc.Status != want {
		t.Fatalf("got completion %+v, want status %v", wc, want)
	}
}

// poll returns what has completed. A command waits for the requests before it to run.
func (h host) poll(t *testing.T) []uverbs.Completion {
	t.Helper()
	rdmatest.Must(h.dev.Port(1))(t)
	wcs := make([]uverbs.Completion, 16)
	return wcs[:rdmatest.Must(h.CQ.Poll(wcs))(t)]
}

func (h host) expectNothing(t *testing.T) {
	t.Helper()
	if wcs := h.poll(t); len(wcs) != 0 {
		t.Fatalf("unexpected completions: %+v", wcs)
	}
}

func (h host) expectText(t *testing.T, want string) {
	t.Helper()
	if got := h.MR.Bytes()[:len(want)]; string(got) != want {
		t.Fatalf("the region starts with %q, want %q", got, want)
	}
}

func (h host) expectEvent(t *testing.T, want uverbs.Event) {
	t.Helper()
	if got := rdmatest.Must(h.dev.NextEvent(rdmatest.Context(t)))(t); got != want {
		t.Fatalf("got event %v, want %v", got, want)
	}
}

func (h host) expectPort(t *testing.T, want uverbs.PortState) {
	t.Helper()
	if got := rdmatest.Must(h.dev.Port(1))(t).State; got != want {
		t.Fatalf("the port is %v, want %v", got, want)
	}
}

func TestAdaptersReachEachOther(t *testing.T) {
	for _, config := range []uverbstest.Config{{}, {InfiniBand: true}} {
		for _, transport := range []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD} {
			fabric, qp := newFabric(t, config), uverbs.QPConfig{Type: transport}
			// All three QPs have one number, so only the address tells them apart.
			a, bystander, b := newHost(t, fabric, qp), newHost(t, fabric, qp), newHost(t, fabric, qp)
			rdmatest.Connect(t, a.QP, b.QP, uverbs.ConnectOptions{})
			wr := uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("across")}
			if transport == uverbs.UD {
				rdmatest.Check(t, bystander.QP.Activate())
				wr.To = a.To(t, b.Side)
			}
			for _, h := range []host{a, bystander, b} {
				h.Recv(t, uverbs.RecvWR{Local: h.MR.Slice(0, 64)})
			}
			a.Send(t, wr)
			if got := b.MR.Bytes()[:b.Succeed(t).Len]; !bytes.HasSuffix(got, wr.Inline) {
				t.Errorf("%+v, %v: received %q", config, transport, got)
			}
			a.Succeed(t)
			a.expectNothing(t)
			bystander.expectNothing(t)
		}
	}
}

func TestUnknownAddress(t *testing.T) {
	h := newHost(t, newFabric(t, uverbstest.Config{}), uverbs.QPConfig{})
	nobody := uverbs.Endpoint{QP: 1, GID: rdmatest.Must(uverbs.ParseGID("192.0.2.1"))(t)}
	if err := h.QP.Connect(nobody); !errors.Is(err, syscall.ETIMEDOUT) {
		t.Errorf("got error %v, want ETIMEDOUT", err)
	}
}

func TestNeverChosenSilently(t *testing.T) {
	name := newFabric(t, uverbstest.Config{}).NewAdapter().Name()
	devices, _ := uverbs.Devices()
	if slices.ContainsFunc(devices, func(d uverbs.DeviceInfo) bool { return d.Name == name }) {
		t.Errorf("%s is listed", name)
	}
	if len(devices) != 0 {
		need.NoDevice.Skip(t)
	}
	if _, err := uverbs.Open(""); !errors.Is(err, uverbs.ErrNoDevice) {
		t.Errorf("opening any device gave %v, want ErrNoDevice", err)
	}
}

func TestLinkDown(t *testing.T) {
	a, b := connected(t, impatient)
	a.write(t, b, "before")
	a.SetLink(false)
	a.Succeed(t)
	a.expectEvent(t, uverbs.Event{Type: uverbs.EventPortError, Port: 1})
	a.expectPort(t, uverbs.PortDown)
	b.expectPort(t, uverbs.PortActive)
	a.write(t, b, "during")
	a.expectStatus(t, uverbs.StatusRetryExceeded)
	b.expectText(t, "before")
	a.SetLink(true)
	a.expectEvent(t, uverbs.Event{Type: uverbs.EventPortActive, Port: 1})
	a.expectPort(t, uverbs.PortActive)
}

var outages = map[string]func(*uverbstest.Adapter, bool){
	"SetLink": (*uverbstest.Adapter).SetLink, "SetReachable": (*uverbstest.Adapter).SetReachable,
}

func TestRequestOutlastsOutage(t *testing.T) {
	for name, set := range outages {
		t.Run(name, func(t *testing.T) {
			a, b := connected(t, patient)
			set(b.Adapter, false)
			a.write(t, b, "late")
			a.expectNothing(t)
			set(b.Adapter, true)
			a.Succeed(t)
			b.expectText(t, "late")
		})
	}
}

// On RoCE, a path needs the peer's answer to neighbour discovery, which is then remembered.
func TestPathDuringOutage(t *testing.T) {
	for name, set := range outages {
		t.Run(name, func(t *testing.T) {
			fabric := newFabric(t, uverbstest.Config{})
			a, b := newHost(t, fabric, uverbs.QPConfig{}), newHost(t, fabric, uverbs.QPConfig{})
			toA, toB := rdmatest.Must(a.QP.Endpoint())(t), rdmatest.Must(b.QP.Endpoint())(t)
			set(b.Adapter, false)
			for _, err := range []error{a.QP.Connect(toB), errorOf(b.PD.NewAH(toA.Path()))} {
				if !errors.Is(err, syscall.ETIMEDOUT) {
					t.Fatalf("got error %v, want ETIMEDOUT", err)
				}
			}
			set(b.Adapter, true)
			rdmatest.Check(t, a.QP.Connect(toB))
			set(b.Adapter, false)
			rdmatest.Must(a.PD.NewAH(toB.Path()))(t)
			rdmatest.Check(t, b.QP.Connect(toA))
		})
	}
}

func TestPeerGone(t *testing.T) {
	for name, vanish := range map[string]func(host){
		"unreachable": func(h host) { h.SetReachable(false) },
		"link down":   func(h host) { h.SetLink(false) },
		"removed":     func(h host) { h.Remove() },
		"closed":      func(h host) { rdmatest.Check(t, h.dev.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := connected(t, impatient)
			// This send is waiting for a receive, without a limit, when the peer goes.
			a.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
			a.expectNothing(t)
			vanish(b)
			a.expectStatus(t, uverbs.StatusRetryExceeded)
			a.expectPort(t, uverbs.PortActive)
		})
	}
}

func TestUnreachableAdapterReachesItself(t *testing.T) {
	h := newHost(t, newFabric(t, uverbstest.Config{}), uverbs.QPConfig{})
	h.SetReachable(false)
	h.expectPort(t, uverbs.PortActive)
	rdmatest.Check(t, h.QP.Connect(rdmatest.Must(h.QP.Endpoint())(t)))
	h.write(t, h, "alone")
	h.Succeed(t)
	h.expectText(t, "alone")
}

func TestHoldCompletions(t *testing.T) {
	a, b := connected(t, patient)
	first, second := a.HoldCompletions(), a.HoldCompletions()
	for id := range uint64(3) {
		b.Recv(t, uverbs.RecvWR{})
		a.Send(t, uverbs.SendWR{ID: id, Op: uverbs.OpSend})
		b.Succeed(t)
	}
	first()
	first()
	a.expectNothing(t)
	rdmatest.Check(t, a.CQ.Resize(1000))
	a.expectNothing(t)

	var releaser sync.WaitGroup
	defer releaser.Wait()
	releaser.Go(second)
	for id, wc := range rdmatest.Await(t, a.CQ, 3) {
		if wc.ID != uint64(id) || wc.Err() != nil {
			t.Errorf("completion %d is %+v", id, wc)
		}
	}
}

// A held completion must not outlive its request, and be taken for a later one's.
func TestHeldCompletionsEndWithTheirQP(t *testing.T) {
	for name, end := range map[string]func(*uverbs.QP) error{"Close": (*uverbs.QP).Close, "Reset": (*uverbs.QP).Reset} {
		t.Run(name, func(t *testing.T) {
			a, b := connected(t, patient)
			release := a.HoldCompletions()
			a.write(t, b, "forgotten")
			rdmatest.Check(t, end(a.QP))
			rdmatest.Must(a.PD.NewQP(uverbs.QPConfig{SendCQ: a.CQ}))(t)
			release()
			a.expectNothing(t)
		})
	}
}

func TestHeldCompletionsCanOverrun(t *testing.T) {
	h := newHost(t, newFabric(t, uverbstest.Config{}), uverbs.QPConfig{})
	cq := rdmatest.Must(h.dev.NewCQ(uverbs.CQConfig{Depth: 3}))(t)
	qp := rdmatest.Must(h.PD.NewQP(uverbs.QPConfig{SendCQ: cq}))(t)
	rdmatest.Check(t, qp.Connect(rdmatest.Must(qp.Endpoint())(t)))
	defer h.HoldCompletions()()
	rdmatest.Must(qp.PostSend(slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWrite}}, cq.Depth()+2)...))(t)
	h.expectEvent(t, uverbs.Event{Type: uverbs.EventCQError, CQ: cq})
}

const wordSize, messageSize = 8, 256

// ends returns the first and last words of a message at the start of a region.
func ends(t *testing.T, mr *uverbs.MR) (first, last *atomic.Uint64) {
	t.Helper()
	return rdmatest.Must(mr.Word(0))(t), rdmatest.Must(mr.Word(messageSize - wordSize))(t)
}

// sawEndFirst writes ever greater numbers to both ends of a message, and reports
// whether the target saw the last word run ahead of the first within so many rounds.
func sawEndFirst(t *testing.T, a, b host, rounds int) bool {
	ourFirst, ourLast := ends(t, a.MR)
	first, last := ends(t, b.MR)
	for ctx := rdmatest.Context(t); rounds > 0 && ctx.Err() == nil; rounds-- {
		number := ourFirst.Add(1)
		ourLast.Store(number)
		a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, messageSize), Remote: b.MR.Remote(), To: a.peer})
		for last.Load() != number && ctx.Err() == nil {
			runtime.Gosched()
		}
		early := first.Load() != number
		a.Succeed(t)
		if first.Load() != number {
			t.Fatal("a write completed before all its bytes were there")
		}
		if early {
			return true
		}
	}
	return false
}

const untilSeen = 1 << 30

func TestReorderedWrites(t *testing.T) {
	a, b := connected(t, patient)
	b.SetReordering(true)
	if !sawEndFirst(t, a, b, untilSeen) {
		t.Error("with reordering, the end never came first")
	}
	b.SetReordering(false)
	if sawEndFirst(t, a, b, 200) {
		t.Error("without reordering, the end came first")
	}
}

// The owner counts in the last word and then in the first, so a read in order
// never finds the first ahead.
func TestReorderedReads(t *testing.T) {
	a, b := connected(t, patient)
	b.SetReordering(true)
	first, last := ends(t, b.MR)
	ourFirst, ourLast := ends(t, a.MR)
	wcs := make([]uverbs.Completion, 1)
	for ctx := rdmatest.Context(t); ourFirst.Load() <= ourLast.Load(); {
		a.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: a.MR.Slice(0, messageSize), Remote: b.MR.Remote()})
		for rdmatest.Must(a.CQ.Poll(wcs))(t) == 0 {
			first.Store(last.Add(1))
		}
		rdmatest.Check(t, errors.Join(wcs[0].Err(), ctx.Err()))
	}
}

func TestReorderingLosesNothing(t *testing.T) {
	const room = 5 << 10
	a, b := connected(t, patient)
	b.SetReordering(true)
	for i, length := range []int{0, 1, 8, 9, 10, 15, 16, 17, 41, 1024, 1031, 5000} {
		for offset := range wordSize {
			rdmatest.Fill(a.MR.Bytes()[:2*room], uint8(i*wordSize+offset))
			want := slices.Clone(b.MR.Bytes()[:room])
			copy(want[offset:], a.MR.Bytes()[:length])
			remote, cut := rdmatest.Must(b.MR.Remote().Slice(uint64(offset), room))(t), length/3
			a.Send(t,
				uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, SGL: []uverbs.Slice{a.MR.Slice(0, cut), a.MR.Slice(cut, length)}, Remote: remote},
				uverbs.SendWR{Op: uverbs.OpRead, SGL: []uverbs.Slice{a.MR.Slice(room, room+cut), a.MR.Slice(room+cut, room+length)}, Remote: remote})
			a.Succeed(t)
			if got, back := b.MR.Bytes()[:room], a.MR.Bytes()[room:][:length]; !bytes.Equal(got, want) || !bytes.Equal(back, want[offset:][:length]) {
				t.Fatalf("%d bytes at %d: wrote %x and read %x, want %x", length, offset, got, back, want)
			}
		}
	}
}

func TestRemove(t *testing.T) {
	a, b := connected(t, patient)
	a.Recv(t, uverbs.RecvWR{Local: a.MR.Slice(0, 8)})
	release, woken, ctx := a.HoldCompletions(), make(chan error), rdmatest.Context(t)
	go func() { woken <- errorOf(a.CQ.Wait(ctx, make([]uverbs.Completion, 1))) }()

	a.Remove()
	a.expectEvent(t, uverbs.Event{Type: uverbs.EventDeviceFatal})
	for name, err := range map[string]error{
		"Wait": <-woken, "NewPD": errorOf(a.dev.NewPD()), "PostSend": errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend})),
	} {
		if !errors.Is(err, uverbs.ErrDeviceRemoved) {
			t.Errorf("%s gave %v, want ErrDeviceRemoved", name, err)
		}
	}
	if _, err := uverbs.Open(a.Name()); !errors.Is(err, uverbs.ErrNoDevice) {
		t.Errorf("opening it again gave %v, want ErrNoDevice", err)
	}
	release()
	a.SetLink(true)
	a.Remove()
	b.write(t, a, "too late")
	b.expectNothing(t)
	a.expectText(t, "\x00")
}

func TestRemovalHasHappenedOnReturn(t *testing.T) {
	for name, remove := range map[string]func(*uverbstest.Fabric, host){
		"Remove": func(_ *uverbstest.Fabric, h host) { h.Remove() },
		"Close":  func(f *uverbstest.Fabric, _ host) { f.Close() },
	} {
		fabric := newFabric(t, uverbstest.Config{})
		h := newHost(t, fabric, uverbs.QPConfig{})
		h.SetLink(false)
		remove(fabric, h)
		for _, err := range []error{errorOf(h.QP.PostRecv(uverbs.RecvWR{})), errorOf(h.CQ.Poll(make([]uverbs.Completion, 1))), errorOf(h.dev.NewPD())} {
			if !errors.Is(err, uverbs.ErrDeviceRemoved) {
				t.Fatalf("after %s: got error %v, want ErrDeviceRemoved", name, err)
			}
		}
		h.expectEvent(t, uverbs.Event{Type: uverbs.EventPortError, Port: 1})
		h.expectEvent(t, uverbs.Event{Type: uverbs.EventDeviceFatal})
	}
}

func TestRemoveWhileOpening(t *testing.T) {
	fabric := newFabric(t, uverbstest.Config{})
	for yields := range 50 {
		adapter := fabric.NewAdapter()
		var group sync.WaitGroup
		group.Go(func() {
			for dev, err := uverbs.Open(adapter.Name()); err == nil; dev, err = uverbs.Open(adapter.Name()) {
				if err := dev.Close(); err != nil {
					t.Error(err)
				}
				runtime.Gosched()
			}
		})
		for range yields {
			runtime.Gosched()
		}
		group.Go(adapter.Remove)
		adapter.Remove()
		group.Wait()
	}
}

func errorOf[T any](_ T, err error) error { return err }

func TestCloseUnderTraffic(t *testing.T) {
	fabric, ctx := newFabric(t, uverbstest.Config{}), rdmatest.Context(t)
	a, b := newHost(t, fabric, uverbs.QPConfig{}), newHost(t, fabric, uverbs.QPConfig{})
	rdmatest.Connect(t, a.QP, b.QP, patient)
	var going, group sync.WaitGroup
	for from, to := range map[host]host{a: b, b: a} {
		going.Add(1)
		group.Go(func() {
			started := sync.OnceFunc(going.Done)
			var err error
			for err == nil {
				if _, err = from.QP.PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte("busy"), Remote: to.MR.Remote()}); err == nil {
					_, err = from.CQ.Wait(ctx, make([]uverbs.Completion, 1))
				}
				started()
			}
			if !errors.Is(err, uverbs.ErrDeviceRemoved) {
				t.Errorf("the traffic ended with %v, want ErrDeviceRemoved", err)
			}
		})
	}
	going.Wait()
	fabric.Close()
	group.Wait()
}
