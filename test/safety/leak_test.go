//go:build linux

package safety_test

import (
	"errors"
	"io"
	"maps"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// fixture is an open device with what its constructors need.
type fixture struct {
	dev *uverbs.Device
	pd  *uverbs.PD
	cq  *uverbs.CQ
	// self is a path to the device's own port.
	self uverbs.Path
}

func newFixture(t *testing.T, self uverbs.Path) *fixture {
	t.Helper()
	dev := must(uverbs.Open(testenv.Device(t)))(t)
	return &fixture{dev: dev, pd: must(dev.NewPD())(t), self: self}
}

func (f *fixture) addCQ(t *testing.T) { f.cq = must(f.dev.NewCQ(uverbs.CQConfig{Depth: 8}))(t) }

var smallQP = uverbs.QPConfig{SendDepth: 4, RecvDepth: 4}

type constructor struct {
	name    string
	needsCQ bool
	make    func(*fixture) (io.Closer, error)
}

var basic = []constructor{
	{"Open", false, func(f *fixture) (io.Closer, error) { return uverbs.Open(f.dev.Name()) }},
	{"PD", false, func(f *fixture) (io.Closer, error) { return f.dev.NewPD() }},
	{"Alloc", false, func(f *fixture) (io.Closer, error) { return f.pd.Alloc(64, readWrite) }},
	{"Alloc off the heap", false, func(f *fixture) (io.Closer, error) {
		return f.pd.AllocWithOptions(64, readWrite, uverbs.AllocOptions{Memory: uverbs.OffHeap})
	}},
	{"Register", false, func(f *fixture) (io.Closer, error) { return f.pd.Register(make([]byte, 64), readWrite) }},
	{"CQ", false, func(f *fixture) (io.Closer, error) { return f.dev.NewCQ(uverbs.CQConfig{Depth: 8}) }},
	{"QP", true, func(f *fixture) (io.Closer, error) {
		config := smallQP
		config.Type, config.SendCQ = rdmatest.Reliable(f.dev), f.cq
		return f.pd.NewQP(config)
	}},
}

// optional has those that need a feature.
var optional = map[uverbs.Features][]constructor{
	uverbs.FeatureResize:      {{"Resize", true, func(f *fixture) (io.Closer, error) { return io.NopCloser(nil), f.cq.Resize(2 * f.cq.Depth()) }}},
	uverbs.FeatureSRQ:         {{"SRQ", false, func(f *fixture) (io.Closer, error) { return f.pd.NewSRQ(uverbs.SRQConfig{Depth: 4}) }}},
	uverbs.FeatureUD:          {{"AH", false, func(f *fixture) (io.Closer, error) { return f.pd.NewAH(f.self) }}},
	uverbs.FeatureWindowType2: {{"MW", false, func(f *fixture) (io.Closer, error) { return f.pd.NewMW(uverbs.WindowType2) }}},
	uverbs.FeatureXRC: {{"XRC", true, func(f *fixture) (io.Closer, error) {
		var made closers
		domain, err := f.dev.NewXRCDomain(nil)
		if made.add(domain, err) && made.add(f.pd.NewSRQ(uverbs.SRQConfig{XRCDomain: domain, CQ: f.cq, Depth: 4})) {
			qp, err := f.pd.NewQP(uverbs.QPConfig{Type: uverbs.XRCRecv, XRCDomain: domain})
			_ = made.add(qp, err) && made.add(f.pd.OpenQP(domain, qp.Number()))
		}
		return made.result()
	}}},
	uverbs.FeatureDC: {{"DC target", true, func(f *fixture) (io.Closer, error) {
		var made closers
		if srq, err := f.pd.NewSRQ(uverbs.SRQConfig{Depth: 4}); made.add(srq, err) {
			qp, err := f.pd.NewQP(uverbs.QPConfig{Type: uverbs.DCTarget, SRQ: srq, RecvCQ: f.cq})
			_ = made.add(qp, err) && made.add(io.NopCloser(nil), qp.Activate())
		}
		return made.result()
	}}},
	uverbs.FeatureRawPacket: {{"Flow", true, func(f *fixture) (io.Closer, error) {
		var made closers
		qp, err := f.pd.NewQP(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: f.cq, SendDepth: 4, RecvDepth: 4})
		_ = made.add(qp, err) && made.add(qp.NewFlow(uverbs.FlowRule{VLAN: 9}))
		return made.result()
	}}},
	uverbs.FeatureImplicit: {{"Implicit", false, func(f *fixture) (io.Closer, error) {
		var made closers
		key, err := f.pd.RegisterImplicit(uverbs.LocalWrite)
		_ = made.add(key, err) && made.add(key.Register(make([]byte, 64)))
		return made.result()
	}}},
	uverbs.FeatureReregister: {{"Reregister", false, func(f *fixture) (io.Closer, error) {
		var made closers
		mr, err := f.pd.AllocWithOptions(64, 0, uverbs.AllocOptions{Memory: uverbs.OffHeap})
		_ = made.add(mr, err) && made.add(mr.Reregister(uverbs.MRChange{Access: new(readWrite)}))
		return made.result()
	}}},
}

// closers is objects that stand on each other, and the error that ended their making.
type closers struct {
	open []io.Closer
	err  error
}

func (c *closers) add(object io.Closer, err error) bool {
	if c.err = err; err == nil {
		c.open = append(c.open, object)
	}
	return err == nil
}

func (c *closers) result() (io.Closer, error) {
	if c.err != nil {
		return nil, errors.Join(c.err, c.Close())
	}
	return c, nil
}

func (c *closers) Close() (err error) {
	for _, object := range slices.Backward(c.open) {
		err = errors.Join(err, object.Close())
	}
	return err
}

// warmUp makes one of everything, after which the kernel and the runtime have
// whatever they create on first use. It returns a path to the device itself, and its constructors.
func warmUp(t *testing.T) (uverbs.Path, []constructor) {
	t.Helper()
	testenv.Guest(t) // Nothing else may be using the device.
	f := newFixture(t, uverbs.Path{})
	f.addCQ(t)
	if s := newSide(t, f.dev, smallQP); !isIWARP(s) {
		f.self = must(s.QP.Endpoint())(t).Path()
	}
	constructors := slices.Clone(basic)
	for _, feature := range slices.Sorted(maps.Keys(optional)) {
		if f.dev.Supports(feature) {
			constructors = append(constructors, optional[feature]...)
		}
	}
	for _, c := range constructors {
		check(t, must(c.make(f))(t).Close())
	}
	check(t, f.dev.Close())
	kernelObjects(t)
	return f.self, constructors
}

// Each cycle makes and closes one object. The kinds take turns, and the device
// stays open, so that closing it cannot hide a leak.
func TestCreateCloseCycles(t *testing.T) {
	long(t)
	self, constructors := warmUp(t)
	idle, idleKernel := takeCensus(t), kernelObjects(t)
	f := newFixture(t, self)
	defer f.dev.Close()
	f.addCQ(t)
	cycles := 10_000
	if *soak == 0 && !isRxe(f.dev) {
		cycles = 1000
	}
	cycle := func(count int) {
		for i := range count {
			c := constructors[i%len(constructors)]
			check(t, must(c.make(f))(t).Close())
			if c.name == "Resize" {
				check(t, f.cq.Resize(8))
			}
		}
	}
	cycle(len(constructors))
	if f.dev.Supports(uverbs.FeatureSRD) { // The provider has a table by QP number, which grows to the highest.
		for range f.dev.Attr().MaxQPs {
			check(t, must(f.pd.NewQP(uverbs.QPConfig{Type: uverbs.SRD, SendCQ: f.cq, SendDepth: 1, RecvDepth: 1}))(t).Close())
		}
	}
	open, openKernel, heap := takeCensus(t), kernelObjects(t), liveHeap()
	cycle(cycles)
	wantCensus(t, open)
	wantKernelObjects(t, openKernel)
	if grown := liveHeap() - heap; grown > 64<<10 {
		t.Errorf("the heap grew by %d bytes in %d cycles", grown, cycles)
	}
	// The kernel does not count windows and handles, but they would keep the PD in use.
	check(t, f.pd.Close())
	check(t, f.dev.Close())
	wantCensus(t, idle)
	wantKernelObjects(t, idleKernel)
}

func TestDeviceCloseReleasesEverything(t *testing.T) {
	self, constructors := warmUp(t)
	before, beforeKernel := takeCensus(t), kernelObjects(t)
	f := newFixture(t, self)
	f.addCQ(t)
	for _, c := range constructors {
		if c.name != "Open" {
			must(c.make(f))(t)
		}
	}
	windows := f.dev.Supports(uverbs.FeatureWindowType2)
	a, b := newPair(t, f.dev, uverbs.QPConfig{Windows: windows})
	if windows {
		window := must(a.PD.NewMW(uverbs.WindowType2))(t)
		must(a.QP.Bind(uverbs.BindWR{Window: window, Slice: a.MR.Slice(0, 64), Access: readWrite}))(t)
	}
	l := newLoan(t, a.PD)
	receiveLater(t, b)
	a.Recv(t, uverbs.RecvWR{Local: l.all()})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: l.all()})
	l.wantHeldBy(t, nameOf(a.QP))
	wantError(t, b.PD.Close(), uverbs.ErrInUse)
	if takeCensus(t) == before || kernelObjects(t) == beforeKernel {
		t.Fatal("the census does not see an open device")
	}

	check(t, f.dev.Close())
	wantCensus(t, before)
	wantKernelObjects(t, beforeKernel)
}

// failNth runs call with its n-th system call failing, and returns the name of
// that, or "" if there were fewer.
func failNth(n int, fault error, call func()) (failed sys.Call) {
	defer sys.InjectFaults(func(name sys.Call) error {
		n--
		if n != 0 {
			return nil
		}
		failed = name
		return fault
	})()
	call()
	return failed
}

func TestFaultAtEverySystemCallOfEveryConstructor(t *testing.T) {
	long(t)
	const fault = syscall.ENOBUFS
	self, constructors := warmUp(t)
	for _, c := range constructors {
		t.Run(c.name, func(t *testing.T) {
			before, beforeKernel := takeCensus(t), kernelObjects(t)
			var calls []sys.Call
			var emptyKernel string
			for {
				// A new device each time, since it allocates some things only once.
				f := newFixture(t, self)
				if c.needsCQ {
					f.addCQ(t)
				}
				var made io.Closer
				var err error
				failed := failNth(len(calls)+1, fault, func() { made, err = c.make(f) })
				// A constructor may do without, as mlx5 does without BlueFlame.
				if err != nil {
					wantError(t, err, fault)
					made, err = c.make(f)
				}
				// TestFailedResizeLosesNoCompletionSilently has the fault that ends a CQ.
				if c.name != "Resize" || !errors.Is(err, uverbs.ErrOverrun) {
					check(t, err)
				}
				check(t, made.Close())
				if c.needsCQ {
					check(t, f.cq.Close())
				}
				check(t, f.pd.Close())
				// Every round must end like the last, which has no fault.
				if emptyKernel == "" {
					emptyKernel = kernelObjects(t)
				} else {
					wantKernelObjects(t, emptyKernel)
				}
				check(t, f.dev.Close())
				wantCensus(t, before)
				if failed == "" {
					break
				}
				calls = append(calls, failed)
			}
			wantKernelObjects(t, beforeKernel)
			t.Log(calls)
			if len(calls) == 0 {
				t.Error("no system call was made to fail")
			}
		})
	}
}

func TestFailedResizeLosesNoCompletionSilently(t *testing.T) {
	const fault, waiting = syscall.ENOBUFS, 3
	dev := rdmatest.Open(t, uverbs.FeatureResize)
	for n := 1; ; n++ {
		a, _ := newPair(t, dev, smallQP)
		for id := range uint64(waiting) {
			a.Send(t, uverbs.SendWR{ID: id, Op: uverbs.OpWrite})
		}
		var err error
		if failNth(n, fault, func() { err = a.CQ.Resize(4 * a.CQ.Depth()) }) == "" {
			return
		}
		wantError(t, err, fault)
		// rxe cannot go back to its old ring if the new one cannot be mapped.
		if _, err := a.CQ.Poll(nil); isRxe(dev) && errors.Is(err, uverbs.ErrOverrun) {
			continue
		}
		wantSuccesses(t, a, waiting)
	}
}
