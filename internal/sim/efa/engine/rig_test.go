package engine

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// The rig is a driver of its own: it takes its offsets from efa_io_defs.h, not from layout.go.

const (
	depth      = 32
	page       = 4096
	regionSize = 3 * page
	start      = 0x7000_0000 // of each region
	qkey       = 0x1234
)

type memory []byte

func (m memory) Slice(address uint64, n int) []byte {
	if address > uint64(len(m)) || n > len(m)-int(address) {
		return nil
	}
	return m[address:][:n]
}

// Where an end's memory holds what.
const cqAt, ringAt, dataAt = 0, 2 * page, 3 * page

// An end is a device with one object of each kind, and a handle for the other end.
type end struct {
	*Device
	t               *testing.T
	memory          memory
	pd, cq, ah      uint32
	localKey, rkey  uint32
	qp              QPInfo
	peer            *end
	sent, described uint16
	polled          [SubCQs]int
	faults          []string
	events          int
}

// run gives a test two ends that are ready to send, on a clock of its own.
func run(t *testing.T, transport Transport, seed uint64, test func(t *testing.T, a, b *end)) {
	synctest.Test(t, func(t *testing.T) {
		fabric := new(Fabric)
		a, b := newEnd(t, fabric, transport, 1, seed), newEnd(t, fabric, transport, 2, seed)
		a.meet(b)
		b.meet(a)
		test(t, a, b)
		for _, e := range []*end{a, b} {
			e.Close()
			if len(e.faults) > 0 {
				t.Errorf("faults: %q", e.faults)
			}
		}
	})
}

func newEnd(t *testing.T, fabric *Fabric, transport Transport, host byte, seed uint64) *end {
	e := &end{t: t, memory: make(memory, dataAt+regionSize)}
	e.Device = fabric.Attach(Config{
		Memory: e.memory, GID: GID{15: host}, Seed: seed,
		Event: func(uint32, uint32) { e.events++ },
		Fault: func(err error) { e.faults = append(e.faults, err.Error()) },
	})
	var err error
	e.pd, err = e.AllocPD()
	e.must(err)
	e.cq, err = e.CreateCQ(e.cqConfig())
	e.must(err)
	e.localKey, e.rkey = e.register(e.pd, LocalWrite|RemoteRead|RemoteWrite)
	e.qp, err = e.CreateQP(e.qpConfig(transport))
	e.must(err)
	e.move(StateInit, StateRTR, StateRTS)
	return e
}

func (e *end) must(err error) {
	e.t.Helper()
	if err != nil {
		e.t.Fatal(err)
	}
}

func (e *end) cqConfig() CQConfig {
	return CQConfig{Address: cqAt, Depth: 2 * depth, EntrySize: 32, Sources: true, Events: true}
}

func (e *end) qpConfig(transport Transport) QPConfig {
	return QPConfig{
		Transport: transport, PD: e.pd, SendCQ: e.cq, ReceiveCQ: e.cq, SendRing: depth * 64, SendDepth: depth,
		ReceiveRing: 2 * depth * 16, ReceiveDepth: depth, ReceiveAddress: ringAt,
	}
}

func (e *end) regionConfig() RegionConfig {
	return RegionConfig{PD: e.pd, Start: start, Length: regionSize, PageShift: 12, Pages: []uint64{dataAt, dataAt + page, dataAt + 2*page}}
}

func (e *end) register(pd uint32, access Access) (local, remote uint32) {
	c := e.regionConfig()
	c.PD, c.Access = pd, access
	local, remote, err := e.Register(c)
	e.must(err)
	return local, remote
}

func (e *end) otherPD() uint32 {
	pd, err := e.AllocPD()
	e.must(err)
	return pd
}

func (e *end) meet(peer *end) {
	ah, err := e.CreateAH(e.pd, peer.config.GID)
	e.must(err)
	e.peer, e.ah = peer, ah
}

func (e *end) move(states ...State) {
	e.t.Helper()
	for _, s := range states {
		e.must(e.ModifyQP(e.qp.Number, Change{To: &s, QKey: new(uint32(qkey))}))
	}
}

func (e *end) setRetries(n uint8) { e.must(e.ModifyQP(e.qp.Number, Change{RNRRetry: &n})) }

type wqe [64]byte

func (w wqe) with8(at int, v byte) wqe    { w[at] = v; return w }
func (w wqe) with16(at int, v uint16) wqe { le.PutUint16(w[at:], v); return w }
func (w wqe) with32(at int, v uint32) wqe { le.PutUint32(w[at:], v); return w }

func (w wqe) withBuffer(at int, length, key, address uint32) wqe {
	return w.with32(at, length).with32(at+4, key).with32(at+8, address)
}

func (e *end) send(length uint32) wqe {
	return wqe{2: 0x80, 3: 0x1c, 6: 1}.with16(4, uint16(e.peer.qp.Number)).with16(12, uint16(e.ah)).with32(16, qkey).
		withBuffer(32, length, e.localKey, start)
}

func (e *end) read(length uint32) wqe {
	return e.send(0).with8(2, 0x81).withBuffer(32, length, e.peer.rkey, start).withBuffer(48, length, e.localKey, start)
}

func (e *end) write(length uint32) wqe { return e.read(length).with8(2, 0x82) }

// stage writes an entry, whose ID is its index, without ringing.
func (e *end) stage(w wqe) {
	w = w.with16(0, e.sent)
	w[3] ^= byte(e.sent / depth % 2)
	e.WriteSendQueue(e.qp.Number, int(e.sent%depth)*64, w[:])
	e.sent++
}

func (e *end) ring() { e.RingSend(e.qp.Number, uint32(e.sent)) }

func (e *end) post(entries ...wqe) {
	for _, w := range entries {
		e.stage(w)
	}
	e.ring()
}

const first, last = 1 << 30, 1 << 31

func (e *end) describe(length uint16, control uint32) {
	d := e.memory[ringAt+int(e.described)%(2*depth)*16:]
	le.PutUint64(d, start)
	le.PutUint16(d[8:], e.described)
	le.PutUint16(d[10:], length)
	le.PutUint32(d[12:], control)
	e.described++
}

func (e *end) announce() { e.RingReceive(e.qp.Number, uint32(e.described)) }

func (e *end) receive(length uint16) {
	e.describe(length, first|last|e.localKey)
	e.announce()
}

// wait lets everything happen that will.
func wait() {
	time.Sleep(time.Second)
	synctest.Wait()
}

// poll returns a ring's next entry, or nil.
func (e *end) poll(ring int) []byte {
	e.lock()
	defer e.unlock()
	n := e.polled[ring]
	entry := e.memory[cqAt+(ring*2*depth+n%(2*depth))*32:][:32]
	if int(entry[3]&1) == n/(2*depth)%2 {
		return nil
	}
	e.polled[ring]++
	return entry
}

// drain returns the ID and status of each completion in a ring.
func (e *end) drain(ring int) (ids []int, statuses []byte) {
	for entry := e.poll(ring); entry != nil; entry = e.poll(ring) {
		ids, statuses = append(ids, int(le.Uint16(entry))), append(statuses, entry[2])
	}
	return ids, statuses
}

func (e *end) expect(what string, ring int, want []byte) {
	e.t.Helper()
	wait()
	if _, got := e.drain(ring); string(got) != string(want) {
		e.t.Errorf("%s have statuses %d, want %d", what, got, want)
	}
}

func (e *end) expectSends(want ...byte) { e.t.Helper(); e.expect("sends", e.qp.SendSubCQ, want) }
func (e *end) expectReceives(want ...byte) {
	e.t.Helper()
	e.expect("receives", e.qp.ReceiveSubCQ, want)
}

func (e *end) expectFault(want string) {
	e.t.Helper()
	if len(e.faults) == 0 || !strings.Contains(e.faults[0], want) {
		e.t.Errorf("faults are %q, want %q", e.faults, want)
	}
	e.faults = nil
}
