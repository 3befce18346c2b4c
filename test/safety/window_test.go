//go:build linux

package safety_test

import (
	"errors"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A window's keys repeat after 256 binds, which must not make an old invalidation
// pass for one of the last bind.
func TestWindowHoldsItsRegionAfterItsKeysRepeat(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureWindowType2)
	a, _ := rdmatest.NewPair(t, dev, uverbs.QPConfig{Windows: true, SendDepth: 2048})
	mw := rdmatest.Must(a.PD.NewMW(uverbs.WindowType2))(t)
	bind := uverbs.BindWR{Window: mw, Slice: a.MR.Slice(0, 64), Access: uverbs.RemoteRead, Flags: uverbs.Unsignaled}
	for range 256 {
		remote := rdmatest.Must(a.QP.Bind(bind))(t)
		a.Send(t, uverbs.SendWR{Op: uverbs.OpLocalInvalidate, Invalidate: remote.Key, Flags: uverbs.Unsignaled})
	}
	bind.Flags = 0
	rdmatest.Must(a.QP.Bind(bind))(t)
	a.Succeed(t)
	if err := a.MR.Close(); !errors.Is(err, uverbs.ErrInUse) {
		t.Fatalf("closing a region under a bound window gave %v", err)
	}
	rdmatest.Check(t, mw.Close())
	rdmatest.Check(t, a.MR.Close())
}
