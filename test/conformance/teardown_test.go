package conformance

import (
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Ending a QP that has an SRQ flushes its sends, which a shared CQ must have room
// for, as QP.Close says. Ending another does not.
func TestTeardownOnSharedCQ(t *testing.T) {
	const sends = 60
	dev := rdmatest.Open(t, uverbs.FeatureSRQ)
	for name, end := range map[string]func(*uverbs.QP) error{"Close": (*uverbs.QP).Close, "Reset": (*uverbs.QP).Reset} {
		for _, c := range []struct {
			name          string
			depth         int
			srq, overruns bool
		}{
			{name: "no SRQ, small CQ", depth: 4},
			{name: "SRQ, large CQ", depth: sends + 1, srq: true},
			{name: "SRQ, small CQ", depth: 4, srq: true, overruns: true},
		} {
			t.Run(name+"/"+c.name, func(t *testing.T) {
				if c.overruns {
					needsKnownDevice(t) // Another may be stopped before it has flushed enough.
					if isRXE(dev) {
						need.ConnectX.Skip(t, "rxe flushes sends in a task of their own, which the reset may overtake")
					}
				}
				cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: c.depth}))(t)
				bystander := loopback(t, rdmatest.NewSide(t, dev, uverbs.QPConfig{}), uverbs.QPConfig{SendCQ: cq})
				config := uverbs.QPConfig{SendCQ: cq}
				if c.srq {
					config.SRQ = rdmatest.Must(bystander.PD.NewSRQ(uverbs.SRQConfig{}))(t)
				}
				// With no receive to take, the first send holds up the others.
				ending := loopback(t, bystander, config)
				ending.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpSend, Flags: uverbs.Unsignaled}}, sends)...)
				rdmatest.Check(t, end(ending.QP))
				if c.overruns {
					expectEvent(t, dev, uverbs.Event{Type: uverbs.EventCQError, CQ: cq})
					expectError(t, errorOf(cq.Poll(nil)), uverbs.ErrOverrun)
					return
				}
				bystander.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite})
				expect(t, bystander, done(1, uverbs.OpWrite, 0))
				expectNothing(t, cq)
			})
		}
	}
}
