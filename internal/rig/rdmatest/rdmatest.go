// Package rdmatest sets up devices and connected queue pairs for tests, through
// the public API. Its functions fail the test instead of returning errors.
package rdmatest

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	_ "github.com/goverbs/goverbs/provider/all" // whichever the device needs
	"github.com/goverbs/goverbs/uverbs"
)

// patience turns a hang into a failure. It is far beyond what a loaded emulator needs.
const patience = 2 * time.Minute

// Context returns a context that ends only if the test hangs or is over.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// Check fails the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must takes a call's results, and yields the value or fails the test:
//
//	pd := rdmatest.Must(dev.NewPD())(t)
func Must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		Check(t, err)
		return value
	}
}

// Open opens the device under test until the test ends, and skips the test if the
// device lacks one of the features.
func Open(t testing.TB, features ...uverbs.Features) *uverbs.Device {
	t.Helper()
	dev := Must(uverbs.Open(testenv.Device(t)))(t)
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	for _, feature := range features {
		Needs(t, dev, feature)
	}
	return dev
}

// Needs skips the test unless the device has the features.
func Needs(t testing.TB, dev *uverbs.Device, features uverbs.Features) {
	t.Helper()
	if !dev.Supports(features) {
		need.Feature.Skip(t, dev.Name()+" lacks "+features.String())
	}
}

// Fill fills b with bytes that depend on seed alone.
func Fill(b []byte, seed uint8) {
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // It never fails.
}

// RegionSize is the length of a Side's region.
const RegionSize = 64 << 10

// Side is a QP with a PD, a CQ and a region of its own.
type Side struct {
	PD *uverbs.PD
	CQ *uverbs.CQ
	QP *uverbs.QP
	// MR grants whatever the device can.
	MR *uverbs.MR
	// Peer is where Send sends what has no destination. Join sets it on SRD.
	Peer uverbs.Destination
}

// NeedsType skips the test unless the device has a type of QP, where zero is RC.
func NeedsType(t testing.TB, dev *uverbs.Device, kind uverbs.QPType) {
	t.Helper()
	if transport := driver.Transports[driver.QPType(cmp.Or(kind, uverbs.RC))]; transport != nil {
		Needs(t, dev, uverbs.Features(transport.Feature))
	}
}

// Reliable returns the device's type of QP that can send, write and read.
func Reliable(dev *uverbs.Device) uverbs.QPType {
	if dev.Supports(uverbs.FeatureRC) {
		return uverbs.RC
	}
	return uverbs.SRD
}

// NewSide creates a QP, and unless config has one, a CQ that cannot overrun. It skips the
// test if the device lacks the type.
func NewSide(t testing.TB, dev *uverbs.Device, config uverbs.QPConfig) *Side {
	t.Helper()
	NeedsType(t, dev, config.Type)
	s := &Side{PD: Must(dev.NewPD())(t), CQ: config.SendCQ}
	if s.CQ == nil {
		const defaultDepths = 256
		depth := config.SendDepth + config.RecvDepth + defaultDepths
		s.CQ = Must(dev.NewCQ(uverbs.CQConfig{Depth: depth, SingleOwner: config.SingleOwner}))(t)
		config.SendCQ = s.CQ
	}
	s.QP = Must(s.PD.NewQP(config))(t)
	access := uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead
	for feature, grants := range map[uverbs.Features]uverbs.Access{
		uverbs.FeatureAtomics: uverbs.RemoteAtomic, uverbs.FeatureFlush: uverbs.RemoteFlush, uverbs.FeatureWindowType2: uverbs.WindowBind,
	} {
		if dev.Supports(feature) {
			access |= grants
		}
	}
	s.MR = Must(s.PD.Alloc(RegionSize, access))(t)
	return s
}

// Connect connects two QPs to each other, or activates them if they are UD or SRD. They may
// be one. On iWARP it skips the test if they are, or if there are options other than ReadDepth,
// and the connection ends with the test.
func Connect(t testing.TB, a, b *uverbs.QP, options uverbs.ConnectOptions) {
	t.Helper()
	if kind := a.Config().Type; kind == uverbs.UD || kind == uverbs.SRD {
		Check(t, a.Activate())
		if b != a {
			Check(t, b.Activate())
		}
		return
	}
	if IsIWARP(a.PD().Device()) {
		connectIWARP(t, a, b, options)
		return
	}
	toA, toB := Must(a.Endpoint())(t), Must(b.Endpoint())(t)
	Check(t, a.ConnectWithOptions(toB, options))
	if b != a {
		Check(t, b.ConnectWithOptions(toA, options))
	}
}

// NewPair returns two sides that are ready to talk to each other.
func NewPair(t testing.TB, dev *uverbs.Device, config uverbs.QPConfig) (a, b *Side) {
	t.Helper()
	a, b = NewSide(t, dev, config), NewSide(t, dev, config)
	Join(t, a, b, uverbs.ConnectOptions{})
	return a, b
}

// Join is [Connect], after which two SRD sides can be used as if they were connected.
func Join(t testing.TB, a, b *Side, options uverbs.ConnectOptions) {
	t.Helper()
	Connect(t, a.QP, b.QP, options)
	if a.QP.Config().Type == uverbs.SRD {
		a.Peer, b.Peer = a.To(t, b), b.To(t, a)
	}
}

// To returns the destination of datagrams from s to peer.
func (s *Side) To(t testing.TB, peer *Side) uverbs.Destination {
	t.Helper()
	endpoint := Must(peer.QP.Endpoint())(t)
	return uverbs.Destination{AH: Must(s.PD.NewAH(endpoint.Path()))(t), QP: endpoint.QP, QKey: endpoint.QKey, DCKey: endpoint.DCKey}
}

// Send posts all of wrs.
func (s *Side) Send(t testing.TB, wrs ...uverbs.SendWR) {
	t.Helper()
	if s.Peer.AH != nil {
		wrs = slices.Clone(wrs)
		for i := range wrs {
			wrs[i].To = cmp.Or(wrs[i].To, s.Peer)
		}
	}
	Must(s.QP.PostSend(wrs...))(t)
}

// Recv posts all of wrs. SRD takes no empty receive, so there those get the region's last byte.
func (s *Side) Recv(t testing.TB, wrs ...uverbs.RecvWR) {
	t.Helper()
	if s.Peer.AH != nil {
		wrs = slices.Clone(wrs)
		for i := range wrs {
			if !slices.ContainsFunc(append([]uverbs.Slice{wrs[i].Local}, wrs[i].SGL...), func(s uverbs.Slice) bool { return s.Len() != 0 }) {
				wrs[i].Local = s.MR.Slice(s.MR.Len()-1, s.MR.Len())
			}
		}
	}
	Must(s.QP.PostRecv(wrs...))(t)
}

// Await waits for exactly n completions, whatever their status.
func Await(t testing.TB, cq *uverbs.CQ, n int) []uverbs.Completion {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	wcs := make([]uverbs.Completion, n)
	for got := 0; got < n; {
		more, err := cq.Wait(ctx, wcs[got:])
		if err != nil {
			t.Fatalf("after %d of %d completions: %v", got, n, err)
		}
		got += more
	}
	return wcs
}

// Succeed waits for one completion, which must be a success.
func (s *Side) Succeed(t testing.TB) uverbs.Completion {
	t.Helper()
	wc := Await(t, s.CQ, 1)[0]
	Check(t, wc.Err())
	return wc
}
