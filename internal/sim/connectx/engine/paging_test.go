package engine

import (
	"testing"
	"testing/synctest"
	"time"
)

// pageOut gives e a key whose pages have the given permissions: 1 to read, 2 to write.
func (e *end) pageOut(permissions uint64) {
	e.key = e.number(e.CreateMKey(MKey{
		Mode: Paged, PD: testPD, QP: AnyQP, Access: allRights, Start: e.buf, Length: bufferSize,
		PageShift: 20, Translation: be.AppendUint64(nil, permissions),
	}))
}

func (e *end) pageIn() {
	e.lock()
	defer e.unlock()
	e.keys.objects[e.key>>8].Translation = PageList(0)
}

func TestPageFaults(t *testing.T) {
	read := func(r *rig) []byte { return r.a.build(opRead, r.b.remote(), r.a.data(8)) }
	write := func(r *rig) []byte { return r.a.build(opWrite, r.b.remote(), r.a.data(8)) }
	send := func(r *rig) []byte {
		r.b.receive(r.b.data(8))
		return r.a.build(opSend, r.a.data(8))
	}
	for name, test := range map[string]struct {
		build       func(*rig) []byte
		atResponder bool
		permissions uint64
		kind        FaultType
		syndrome    byte // if it is not resolved
	}{
		"source":        {write, false, 0, 1, 0x04},
		"read-only end": {read, false, 1, 3, 0x04},
		"receive":       {send, true, 0, 2, 0x14},
		"remote read":   {read, true, 0, 4, 0x13},
		"remote write":  {write, true, 1, 6, 0x13},
	} {
		for _, resolved := range []bool{true, false} {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					r := newRig(t, func(_ *Config, a *QPAttr) { a.RNRRetries = 1 })
					at := map[bool]*end{false: r.a, true: r.b}[test.atResponder]
					at.pageOut(test.permissions)
					r.a.post(test.build(r))
					fault := r.lastEvent(EventPageFault).Page
					want := PageFault{Type: test.kind, Token: fault.Token, Queue: at.qpn}
					if test.kind >= 4 {
						want = PageFault{Type: test.kind, Token: fault.Token, Key: at.key, Address: at.buf, Length: 8}
					}
					if fault != want {
						t.Errorf("got %+v, want %+v", fault, want)
					}
					if resolved {
						at.pageIn()
					}
					// Only the driver's answer ends the wait.
					time.Sleep(time.Minute)
					r.ResumePageFault(fault.Token+1, true)
					r.a.expectNothing()
					r.ResumePageFault(fault.Token, resolved)
					r.a.expect(map[bool]byte{false: test.syndrome}[resolved])
				})
			})
		}
	}
}

func TestPageFaultInAnSRQ(t *testing.T) {
	r := newRig(t, func(_ *Config, a *QPAttr) { a.RNRRetries = 7 })
	from, to := r.newInitiator(), r.newTarget(0)
	to.pageOut(0)
	to.share(to.data(8))
	from.post(from.build(opSend, to.address(), from.data(8)))
	if entry := to.expect(0x22); entry[54] != 0x93 {
		t.Errorf("the completion %x does not blame a page fault", entry)
	}
	to.pageIn()
	r.ResumePageFault(r.lastEvent(EventPageFault).Page.Token, true)
	from.expect(0)
	if entry := to.expect(0); be.Uint16(entry[60:]) != 1 {
		t.Errorf("the completion %x is not that of the next receive", entry)
	}
}

func TestPageFaultsThatEndOtherwise(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(_ *Config, a *QPAttr) { a.RNRRetries = 7 })
		unreliable := r.newEnd(UC, false)
		unreliable.connect(unreliable, r.attr)
		unreliable.pageOut(0)
		unreliable.post(unreliable.build(opSend, unreliable.data(1)))
		unreliable.expect(0x04)

		// The kernel never answers a fault whose QP has gone.
		r.b.pageOut(0)
		r.a.post(r.a.build(opWrite, r.b.remote(), r.a.data(8)))
		r.number(0, r.DestroyQP(r.b.qpn))
		time.Sleep(time.Minute)
		r.a.expect(0x15)
		r.ResumePageFault(r.lastEvent(EventPageFault).Page.Token, false)
		r.a.expectNothing()
	})
}
