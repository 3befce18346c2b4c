package engine

import (
	"bytes"
	"testing"
)

func xrcSegment(srq uint32) []byte { return append(be.AppendUint32(nil, srq), make([]byte, 12)...) }

// xrcPair returns an initiator and its target. The target's PD is not that of any key.
func xrcPair(r *rig, xrcd uint32) (from, to *end) {
	unused := r.number(r.AllocXRCD())
	from = r.newEndWith(func(c *QPConfig) { c.Transport, c.XRCD, c.RQ = XRC, unused, ReceiveRing{} })
	to = r.newEndWith(func(c *QPConfig) { *c = QPConfig{Transport: XRC, XRCD: xrcd} })
	attr := r.attr
	from.connect(to, attr)
	attr.PD++
	to.connect(from, attr)
	return from, to
}

func TestXRCDeliversToTheNamedSRQ(t *testing.T) {
	r := newRig(t)
	xrcd := r.number(r.AllocXRCD())
	from, to := xrcPair(r, xrcd)
	other, _ := r.newSRQ(xrcd)
	inbox, srq := r.newSRQ(xrcd)
	copy(from.bytes(), "hello")

	from.post(from.build(opSend, xrcSegment(srq), from.data(2)))
	from.expect(0)
	if entry := inbox.expect(0); be.Uint32(entry[32:]) != 0x123456 || be.Uint32(entry[56:]) != to.qpn {
		t.Errorf("the completion %x lacks the SRQ's index or the target's number", entry)
	}
	other.expectNothing()
	from.post(from.build(opWrite, xrcSegment(srq), inbox.remote(), from.data(5)))
	from.expect(0)
	if !bytes.HasPrefix(inbox.bytes(), []byte("hello")) {
		t.Errorf("%q was written", inbox.bytes()[:5])
	}

	r.refused("freeing the domain", r.FreeXRCD(xrcd), ErrInUse)
	r.refused("destroying the SRQ's CQ", r.DestroyCQ(inbox.cqn), ErrInUse)
	r.number(0, firstError(r.DestroySRQ(srq), r.DestroyCQ(inbox.cqn)))
}

func TestXRCRefusesOtherSRQs(t *testing.T) {
	for name, choose := range map[string]func(r *rig, own uint32) uint32{
		"none":              func(*rig, uint32) uint32 { return 0 },
		"a plain one":       func(r *rig, _ uint32) uint32 { _, srq := r.newSRQ(0); return srq },
		"of another domain": func(r *rig, _ uint32) uint32 { _, srq := r.newSRQ(r.number(r.AllocXRCD())); return srq },
		"reserved bits":     func(_ *rig, own uint32) uint32 { return own | 1<<24 },
		"a destroyed one":   func(r *rig, own uint32) uint32 { return r.number(own, r.DestroySRQ(own)) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			xrcd := r.number(r.AllocXRCD())
			from, to := xrcPair(r, xrcd)
			inbox, own := r.newSRQ(xrcd)
			from.post(from.build(opWrite, xrcSegment(choose(r, own)), inbox.remote(), from.data(5)))
			from.expect(0x12)
			to.expectState(StateError)
			r.lastEvent(EventInvalidRequest)
		})
	}
}

func TestXRCMistakes(t *testing.T) {
	r := newRig(t)
	xrcd := r.number(r.AllocXRCD())
	from, to := xrcPair(r, xrcd)
	from.post(from.build(opSend))
	from.expect(0x02)
	to.post(to.build(opSend, xrcSegment(0)))
	r.expectFault("names no send queue")

	config := r.a.config
	config.Transport, config.XRCD = XRC, xrcd
	r.refused("a QP with receives", errorOf(r.CreateQP(config)), ErrParameter)
	r.refused("a QP without a domain", errorOf(r.CreateQP(QPConfig{Transport: XRC})), ErrNoObject)
}
