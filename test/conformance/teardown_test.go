package conformance

import (
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Ending a QP that has an SRQ, or is drained, flushes its requests.
func TestTeardownOnSharedCQ(t *testing.T) {
	const sends = 60
	for name, end := range map[string]func(*uverbs.QP) error{"Close": (*uverbs.QP).Close, "Reset": (*uverbs.QP).Reset} {
		for kind, feature := range map[string]uverbs.Features{"plain": 0, "SRQ": uverbs.FeatureSRQ, "SQD": uverbs.FeatureStateSQD} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				dev := rdmatest.Open(t, feature)
				cq := rdmatest.Must(dev.NewCQ(uverbs.CQConfig{Depth: 4}))(t)
				bystander := loopback(t, rdmatest.NewSide(t, dev, uverbs.QPConfig{}), uverbs.QPConfig{SendCQ: cq})
				config, depth := uverbs.QPConfig{SendCQ: cq}, cq.Depth()
				if feature == uverbs.FeatureSRQ {
					config.SRQ = rdmatest.Must(bystander.PD.NewSRQ(uverbs.SRQConfig{}))(t)
				}
				ending := loopback(t, bystander, config)
				if feature == uverbs.FeatureStateSQD {
					rdmatest.Check(t, ending.QP.Modify(uverbs.QPChange{State: uverbs.StateSQD}))
					ending.Recv(t, make([]uverbs.RecvWR, 2*sends)...)
				}
				// Without a receive to take, or in a drained QP, these stay in the queue.
				ending.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpSend, Flags: uverbs.Unsignaled}}, sends)...)
				bystander.Send(t, uverbs.SendWR{ID: 1, Op: uverbs.OpWrite})
				rdmatest.Check(t, end(ending.QP))
				bystander.Send(t, uverbs.SendWR{ID: 2, Op: uverbs.OpWrite})
				expect(t, bystander, done(1, uverbs.OpWrite, 0), done(2, uverbs.OpWrite, 0))
				expectNothing(t, cq)
				equal(t, "the CQ's depth", cq.Depth(), depth)
			})
		}
	}
}
