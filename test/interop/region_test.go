package interop

import (
	"encoding/binary"
	"testing"

	"github.com/goverbs/goverbs/uverbs"
)

// testFirstTouches gives each kind of transfer pages that the device has not used yet, at both ends.
func (b bench) testFirstTouches(t *testing.T) {
	b.eachReliable(t, func(_ *testing.T, from, to *side) {
		deliver(from, to, request{op: uverbs.OpSend, spans: []span{{100, 9000}}})
		source, sink := span{13000, 5000}, span{21000, 5000}
		from.do(request{op: uverbs.OpWrite, spans: []span{source}, remote: to.at(33001)})
		copy(to.want[33001:], source.of(from.want))
		from.do(request{op: uverbs.OpRead, spans: []span{sink}, remote: to.at(41000)})
		copy(sink.of(from.want), to.want[41000:])
		if b.dev.Supports(uverbs.FeatureAtomics) {
			const word = 53256
			before := binary.NativeEndian.Uint64(to.want[word:])
			from.do(request{op: uverbs.OpFetchAdd, spans: []span{{word, 8}}, remote: to.at(word), value: newWord})
			binary.NativeEndian.PutUint64(from.want[word:], before)
			binary.NativeEndian.PutUint64(to.want[word:], before+newWord)
		}
		from.check("the requester")
		to.check("the responder")
	})
}

// testRegions has both ends use each other kind of region.
func (b bench) testRegions(t *testing.T) {
	run := func(name string, feature uverbs.Features, region registration, test func(bench, *testing.T), transports ...uverbs.QPType) {
		t.Run(name, func(t *testing.T) {
			b.need(t, feature)
			b.region, b.transports = region, transports
			test(b, t)
		})
	}
	run("on demand", uverbs.FeatureOnDemand, onDemand, bench.testFirstTouches, uverbs.RC, uverbs.XRCSend, uverbs.DCInitiator)
	run("reregistered", uverbs.FeatureReregister, reregistered, bench.testFirstTouches, uverbs.RC)
	// Peers reach this library's implicit regions only through windows.
	run("implicit", uverbs.FeatureImplicit, implicit, func(b bench, t *testing.T) {
		b.eachReliable(t, func(_ *testing.T, from, owner *side) {
			deliver(from, owner, request{op: uverbs.OpSend, spans: []span{{40000, 9000}}})
			useWindow(from, owner, owner.grant(uverbs.WindowType2, readWrite, exposed), exposed)
		})
	}, uverbs.RC)
}
