package interop

import (
	"os"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// testSharedDomain has an XRCRecv QP of one process deliver to the other's SRQ, also
// once only that other holds the QP.
func (b bench) testSharedDomain(t *testing.T) {
	b.need(t, uverbs.FeatureXRC)
	directory := t.TempDir()
	b.peer = startPeer(t, b.dev, b.source) // It ends once it has opened a QP.
	for _, direction := range []string{"C to Go", "Go to C"} {
		t.Run(direction, func(t *testing.T) {
			c := plain(uverbs.XRCSend)
			c.domain = rdmatest.Must(os.CreateTemp(directory, "domain"))(t)
			defer c.domain.Close()
			from, to := b.sides(t, c)
			if direction == "C to Go" {
				from, to = to, from
			}
			self := from.endpoint()
			self.SRQ, to.receiver = to.endpoint().SRQ, self.QP
			from.connect(self)
			exchange := func() {
				from.refill()
				// libmlx5 would have the first scattered to a CQE, where it can.
				for _, length := range []int{8, 5000} {
					r := request{op: uverbs.OpSendImm, imm: immediate, spans: []span{{3, length}}}
					deliver(from, to, r)
					to.check(r.String())
				}
			}
			exchange()
			to.holdQP(self.QP)
			from.holdQP(0)
			exchange()
		})
	}
}
