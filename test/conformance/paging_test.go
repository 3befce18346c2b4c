package conformance

import (
	"errors"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func untouched(t *testing.T, pd *uverbs.PD, access uverbs.Access) *uverbs.MR {
	t.Helper()
	return rdmatest.Must(pd.AllocWithOptions(rdmatest.RegionSize, access|uverbs.OnDemand, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(t)
}

// patient outlasts a page fault in a busy emulator.
var patient = uverbs.ConnectOptions{AckTimeout: 4 * time.Second}

func TestOnDemand(t *testing.T) {
	const size = 9000
	dev := rdmatest.Open(t, uverbs.FeatureOnDemand)
	l := join(t, rdmatest.NewSide(t, dev, uverbs.QPConfig{}), rdmatest.NewSide(t, dev, uverbs.QPConfig{}), patient)
	for _, op := range []uverbs.Opcode{uverbs.OpSend, uverbs.OpWrite, uverbs.OpRead} {
		ours, theirs := untouched(t, l.a.PD, uverbs.LocalWrite).Slice(100, 100+size), untouched(t, l.b.PD, readWrite).Slice(5000, 5000+size)
		from, to := ours, theirs
		if op == uverbs.OpRead {
			from, to = theirs, ours
		}
		rdmatest.Fill(from.Bytes()[:size/2], uint8(op))
		if op == uverbs.OpSend {
			l.b.Recv(t, uverbs.RecvWR{Local: theirs})
		}
		l.a.Send(t, uverbs.SendWR{Op: op, Local: ours, Remote: theirs.Remote()})
		l.a.Succeed(t)
		if op == uverbs.OpSend {
			l.b.Succeed(t)
		}
		sameBytes(t, op.String(), to.Bytes(), from.Bytes())
	}

	readOnly := untouched(t, l.a.PD, 0).All()
	rdmatest.Check(t, errors.Join(readOnly.Prefetch(uverbs.PrefetchRead), readOnly.Prefetch(uverbs.PrefetchResident)))
	rdmatest.Check(t, untouched(t, l.a.PD, uverbs.LocalWrite).All().Prefetch(uverbs.PrefetchWrite))
	changed, err := untouched(t, l.b.PD, uverbs.LocalWrite).Reregister(uverbs.MRChange{Access: new(readWrite | uverbs.OnDemand)})
	if rdmatest.Simulated() == nil && !testenv.KernelAtLeast(5, 11) {
		expectError(t, err, errors.ErrUnsupported)
	} else {
		rdmatest.Check(t, err)
		rdmatest.Check(t, l.a.QP.WriteInline(0, []byte("now"), changed.Remote()))
		l.a.Succeed(t)
		sameBytes(t, "the region that was registered again", changed.Bytes()[:3], []byte("now"))
	}
	expectError(t, readOnly.Prefetch(uverbs.PrefetchWrite), uverbs.ErrAccess, "LocalWrite")
	expectError(t, l.a.MR.All().Prefetch(uverbs.PrefetchRead), syscall.EINVAL, "OnDemand")

	unreliable := newLink(t, dev, uverbs.QPConfig{Type: uverbs.UC})
	paged := untouched(t, unreliable.a.PD, uverbs.LocalWrite).All()
	expectError(t, unreliable.a.QP.Send(0, paged), errors.ErrUnsupported, "OnDemand")
	expectError(t, unreliable.a.QP.Recv(0, paged), errors.ErrUnsupported, "OnDemand")
	scattering := rdmatest.NewSide(t, dev, uverbs.QPConfig{ScatterToCQE: true})
	expectError(t, scattering.QP.Recv(0, untouched(t, scattering.PD, uverbs.LocalWrite).All()), uverbs.ErrAccess, "OnDemand")
}

// An adapter gives up a shared receive that meets an absent page, and the library posts it again.
func TestOnDemandSharedReceives(t *testing.T) {
	const depth, size = 3, 8192
	dev := rdmatest.Open(t, uverbs.FeatureOnDemand|uverbs.FeatureSRQ)
	a, b := rdmatest.NewSide(t, dev, uverbs.QPConfig{}), rdmatest.NewSide(t, dev, uverbs.QPConfig{})
	srq := rdmatest.Must(b.PD.NewSRQ(uverbs.SRQConfig{Depth: depth}))(t)
	b.QP = rdmatest.Must(b.PD.NewQP(uverbs.QPConfig{SendCQ: b.CQ, SRQ: srq}))(t)
	rdmatest.Connect(t, a.QP, b.QP, patient)
	var regions []*uverbs.MR
	for id := range uint64(depth) {
		regions = append(regions, untouched(t, b.PD, uverbs.LocalWrite))
		rdmatest.Must(srq.PostRecv(uverbs.RecvWR{ID: id, Local: b.MR.Slice(0, 1), SGL: []uverbs.Slice{regions[id].Slice(0, size)}}))(t)
	}
	// A second region keeps the memory mapped for the comparison.
	rdmatest.Must(b.PD.Share(regions[0], uverbs.OnDemand))(t)
	expectError(t, regions[0].Close(), uverbs.ErrInUse)
	for seed, held := uint8(0), true; seed < depth; seed++ {
		rdmatest.Fill(a.MR.Bytes()[:size], seed)
		rdmatest.Check(t, a.QP.Send(0, a.MR.Slice(0, size)))
		wc := b.Succeed(t)
		a.Succeed(t)
		sameBytes(t, "the message", regions[wc.ID].Bytes()[:size-1], a.MR.Bytes()[1:size])
		rdmatest.Check(t, regions[wc.ID].Close())
		held = held && wc.ID != 0
		equal(t, "whether the closed region is in use", errors.Is(regions[0].Close(), uverbs.ErrInUse), held)
	}
	equal(t, "the receiver", b.QP.Stats().Recv, uverbs.QueueStats{Requests: depth, Bytes: depth * size})
}

func TestImplicitRegions(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureImplicit)
	l := join(t, rdmatest.NewSide(t, dev, uverbs.QPConfig{}), rdmatest.NewSide(t, dev, uverbs.QPConfig{Windows: true}), patient)
	expectError(t, errorOf(l.b.PD.RegisterImplicit(uverbs.RemoteRead)), syscall.EINVAL, "whole process")
	implicit := rdmatest.Must(l.b.PD.RegisterImplicit(uverbs.LocalWrite | uverbs.WindowBind))(t)
	var onStack [100]byte
	small, large := rdmatest.Must(implicit.Register(onStack[:]))(t), rdmatest.Must(implicit.Register(make([]byte, 20000)))(t)
	equal(t, "the key", small.LKey(), large.LKey())

	sent, _ := l.fill()
	l.b.Recv(t, uverbs.RecvWR{Local: small.All(), SGL: []uverbs.Slice{large.All()}})
	expectError(t, small.Revoke(), uverbs.ErrInUse)
	l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: l.a.MR.Slice(0, playground)})
	l.b.Succeed(t)
	l.a.Succeed(t)
	sameBytes(t, "the message", slices.Concat(onStack[:], large.Bytes())[:playground], sent)

	window := rdmatest.Must(l.b.PD.NewMW(uverbs.WindowType2))(t)
	remote := rdmatest.Must(l.b.QP.Bind(uverbs.BindWR{Window: window, Slice: large.Slice(19000, 19005), Access: uverbs.RemoteWrite}))(t)
	l.b.Succeed(t)
	rdmatest.Check(t, l.a.QP.WriteInline(0, []byte("lent!"), remote))
	l.a.Succeed(t)
	sameBytes(t, "the window's memory", large.Bytes()[19000:19005], []byte("lent!"))
	l.expectDenial(t, uverbs.OpWrite, large.Remote(), 1)

	expectError(t, implicit.Close(), uverbs.ErrInUse)
	expectError(t, errorOf(implicit.Register(onStack[:])), os.ErrClosed)
	rdmatest.Check(t, errors.Join(large.Revoke(), small.Close(), implicit.Close()))
}
