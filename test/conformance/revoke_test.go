package conformance

import (
	"os"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func isReleased(mr *uverbs.MR) bool {
	select {
	case <-mr.Released():
		return true
	default:
		return false
	}
}

func TestRevokeEndsAccessWhileARequestHoldsTheRegion(t *testing.T) {
	l := newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	lent := rdmatest.Must(l.b.PD.Share(l.b.MR, uverbs.RemoteWrite))(t)
	remote := lent.Slice(100, 200).Remote()
	holder := rdmatest.Must(l.b.PD.NewQP(uverbs.QPConfig{Type: l.b.QP.Config().Type, SendCQ: l.b.CQ}))(t)
	rdmatest.Must(holder.PostRecv(uverbs.RecvWR{Local: lent.All()}))(t)

	expectError(t, lent.Close(), uverbs.ErrInUse)
	l.expectWrite(t, remote, 100)
	rdmatest.Check(t, lent.Revoke())
	l.expectDenial(t, uverbs.OpWrite, remote, 1)
	equal(t, "released", isReleased(lent), false)

	rdmatest.Check(t, holder.Fail(os.ErrClosed))
	equal(t, "the status", rdmatest.Await(t, l.b.CQ, 1)[0].Status, uverbs.StatusFlushed)
	eventually(t, "the release", func() bool { return isReleased(lent) })
	rdmatest.Check(t, lent.Revoke())
	rdmatest.Check(t, lent.Close())
}

func TestRevokeClosesWindows(t *testing.T) {
	dev := rdmatest.Open(t)
	for kind := range windowFeatures {
		bound := newExposure(t, dev, uverbs.RC, kind)
		remote := bound.bind(t, windowAt, windowLen, uverbs.RemoteWrite)
		bound.expectWrite(t, remote, windowAt)
		rdmatest.Check(t, bound.hidden.Revoke())
		equal(t, "released", isReleased(bound.hidden), true)
		bound.expectDenial(t, uverbs.OpWrite, remote, 1)

		// The device has run this bind, but its completion has yet to be polled.
		unpolled := newExposure(t, dev, uverbs.RC, kind)
		bind := uverbs.BindWR{Window: unpolled.window, Slice: unpolled.hidden.All(), Access: uverbs.RemoteWrite}
		remote = rdmatest.Must(unpolled.b.QP.Bind(bind))(t)
		unpolled.a.Recv(t, uverbs.RecvWR{})
		unpolled.b.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Fence})
		unpolled.a.Succeed(t)
		rdmatest.Check(t, unpolled.hidden.Revoke())
		unpolled.expectDenial(t, uverbs.OpWrite, remote, 1)
		rdmatest.Await(t, unpolled.b.CQ, 2)
		eventually(t, "the release", func() bool { return isReleased(unpolled.hidden) })
	}
}

// The device may give the next region the same key.
func TestRevokedRequestReachesNoOtherRegion(t *testing.T) {
	l := newLink(t, rdmatest.Open(t, uverbs.FeatureIOVA), uverbs.QPConfig{})
	zeroBased := func() (*uverbs.MR, error) {
		return l.b.PD.AllocWithOptions(4096, uverbs.LocalWrite, uverbs.AllocOptions{ZeroBased: true})
	}
	revoked := rdmatest.Must(zeroBased())(t)
	l.b.Recv(t, uverbs.RecvWR{Local: revoked.All()})
	rdmatest.Check(t, revoked.Revoke())
	expectError(t, errorOf(zeroBased()), uverbs.ErrInUse, "MR.Released")
	next := rdmatest.Must(l.b.PD.Alloc(4096, uverbs.LocalWrite))(t)

	l.fill()
	l.a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: l.a.MR.Slice(0, 4096)})
	if wc := rdmatest.Await(t, l.b.CQ, 1)[0]; wc.Status == uverbs.StatusSuccess {
		t.Error("a receive into a revoked region succeeded")
	}
	sameBytes(t, "the next region", next.Bytes(), make([]byte, 4096))
	eventually(t, "the release", func() bool { return isReleased(revoked) })
	rdmatest.Must(zeroBased())(t)
}

func TestShareServesTwoDevices(t *testing.T) {
	first, second := newLink(t, rdmatest.Open(t), uverbs.QPConfig{}), newLink(t, rdmatest.Open(t), uverbs.QPConfig{})
	source := first.b.MR
	second.b.MR = rdmatest.Must(second.b.PD.Share(source, uverbs.RemoteWrite))(t)
	equal(t, "the address", second.b.MR.Remote().Addr, source.Remote().Addr)
	second.expectWrite(t, second.b.MR.Slice(10, 50).Remote(), 10)
	sameBytes(t, "the source", source.Bytes()[10:50], second.a.MR.Bytes()[:40])

	rdmatest.Check(t, first.b.PD.Device().Close())
	equal(t, "released", isReleased(source), true)
	second.expectWrite(t, second.b.MR.Slice(70, 90).Remote(), 70)
	second.expectDenial(t, uverbs.OpRead, second.b.MR.Remote(), 1)
}

func TestIdleRegionIsGoneOnceReleased(t *testing.T) {
	dev := rdmatest.Open(t)
	shared := rdmatest.Must(dev.NewPD())(t)
	var both sync.WaitGroup
	for range 2 {
		both.Go(func() {
			for range 20 {
				mr, err := shared.AllocWithOptions(64, 0, uverbs.AllocOptions{ZeroBased: dev.Supports(uverbs.FeatureIOVA)})
				if err != nil || mr.Revoke() != nil {
					t.Errorf("beside a region that no request uses: %v", err)
					return
				}
			}
		})
	}
	both.Wait()

	mr := rdmatest.Must(shared.Alloc(64, 0))(t)
	both.Go(func() { _ = mr.Close() })
	<-mr.Released()
	rdmatest.Check(t, shared.Close())
	both.Wait()
}
