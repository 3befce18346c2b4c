package engine

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

const testDCKey = 0x0102030405060708

// dcAddress is an extended address vector for LID 1.
func dcAddress(key uint64, target uint32) []byte {
	return slices.Concat(be.AppendUint32(be.AppendUint64(nil, key), 1<<31|target), []byte{3: 1, 35: 0})
}

func (r *rig) newInitiator() *end {
	e := r.newEndWith(func(c *QPConfig) { c.Transport, c.RQ = DCI, ReceiveRing{} })
	e.connect(e, r.attr)
	return e
}

func (r *rig) newTarget(access Access) *end {
	e, srq := r.newSRQ(0)
	attr := r.attr
	attr.Access = access
	e.qpn = r.number(r.CreateDCT(DCTConfig{Attr: attr, Key: testDCKey, SRQ: srq, CQ: e.cqn}))
	return e
}

func (e *end) address() []byte { return dcAddress(testDCKey, e.qpn) }

func TestDCReachesEachTarget(t *testing.T) {
	r := newRig(t)
	from, first, second := r.newInitiator(), r.newTarget(allRights), r.newTarget(allRights)
	copy(from.bytes(), "hello")
	from.post(from.build(opSend, first.address(), from.data(5)))
	from.post(from.build(opWrite, second.address(), second.remote(), from.data(5)))
	from.expect(0)
	from.expect(0)
	if entry := first.expect(0); be.Uint32(entry[24:]) != from.qpn {
		t.Errorf("the completion %x does not name the initiator", entry)
	}
	second.expectNothing()
	for _, to := range []*end{first, second} {
		if !bytes.HasPrefix(to.bytes(), []byte("hello")) {
			t.Errorf("%q arrived", to.bytes()[:5])
		}
	}
}

// Each mistake fails its initiator, and leaves the target to serve another.
func TestDCMistakes(t *testing.T) {
	for name, test := range map[string]struct {
		build    func(from, to *end) []byte
		syndrome byte
	}{
		"no address": {func(from, _ *end) []byte { return from.build(opSend, from.data(1)) }, 0x02},
		"a short address": {func(from, to *end) []byte {
			av := to.address()
			av[8] = 0
			return from.build(opSend, av)
		}, 0x02},
		"half the key":  {func(from, to *end) []byte { return from.build(opSend, dcAddress(testDCKey>>32<<32, to.qpn)) }, 0x15},
		"an RC QP":      {func(from, _ *end) []byte { return from.build(opSend, dcAddress(0, from.a.qpn)) }, 0x15},
		"an initiator":  {func(from, _ *end) []byte { return from.build(opSend, dcAddress(0, from.qpn)) }, 0x15},
		"no such right": {func(from, to *end) []byte { return from.build(opRead, to.address(), to.remote(), from.data(1)) }, 0x12},
		"a wrong key":   {func(from, to *end) []byte { return from.build(opWrite, to.address(), make([]byte, 16), from.data(1)) }, 0x13},
		"a long message": {func(from, to *end) []byte {
			return from.build(opSend, to.address(), from.data(bufferSize), from.data(1))
		}, 0x12},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t)
				from, other, to := r.newInitiator(), r.newInitiator(), r.newTarget(RemoteWrite)
				from.post(test.build(from, to))
				time.Sleep(time.Second)
				from.expect(test.syndrome)
				from.expectState(StateError)
				other.post(other.build(opSend, to.address()))
				other.expect(0)
			})
		})
	}
}

func TestDCTargetsLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		from, to := r.newInitiator(), r.newTarget(allRights)
		r.refused("a target without an SRQ", errorOf(r.CreateDCT(DCTConfig{Attr: r.attr, CQ: to.cqn})), ErrParameter)
		r.refused("a target made as a QP", errorOf(r.CreateQP(QPConfig{Transport: DCT})), ErrParameter)
		r.refused("a transition", r.ModifyQP(to.qpn, ToReset, 0, QPAttr{}), ErrState)
		r.refused("destroying before draining", r.DestroyQP(to.qpn), ErrState)
		r.refused("draining an initiator", r.DrainDCT(from.qpn), ErrNoObject)
		r.number(0, r.DrainDCT(to.qpn))
		r.lastEvent(EventDCTDrained)
		from.post(from.build(opSend, to.address()))
		time.Sleep(time.Second)
		from.expect(0x15)
		r.number(0, r.DestroyQP(to.qpn))
	})
}
