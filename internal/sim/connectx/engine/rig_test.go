package engine

import (
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
)

// These tests play the driver. They spell out the bytes of WQEs and CQEs
// instead of using the engine's fields, so a wrong field fails them.

var be = binary.BigEndian

type flatMemory []byte

func (m flatMemory) Slice(address uint64, n int) []byte {
	if address > uint64(len(m)) || uint64(n) > uint64(len(m))-address {
		return nil
	}
	return m[address:][:n]
}

const (
	testPD     = 7
	ringBlocks = 8
	bufferSize = 4096
	allRights  = LocalRead | LocalWrite | RemoteRead | RemoteWrite | RemoteAtomic
)

// rig is a device with two RC QPs that are connected to each other.
type rig struct {
	*Device
	t      *testing.T
	memory flatMemory
	used   uint64
	uar    uint32
	attr   QPAttr
	a, b   *end

	mu     sync.Mutex
	faults []string
	events []Event
}

type end struct {
	*rig
	config                              QPConfig
	qpn, cqn, key                       uint32
	ring, record, cqRing, cqRecord, buf uint64
	sent, posted                        uint16
	polled                              uint32
}

func newRig(t *testing.T, adjust ...func(*Config, *QPAttr)) *rig {
	t.Helper()
	r := &rig{t: t, memory: make(flatMemory, 1<<17)}
	config := Config{
		Memory: r.memory, FirstUAR: 16, UARs: 2,
		Ports: []Port{{MTU: 4096, LID: 1, PKeys: []uint16{0xffff}}},
		Event: func(e Event) { r.mu.Lock(); r.events = append(r.events, e); r.mu.Unlock() },
		Fault: func(err error) { r.mu.Lock(); r.faults = append(r.faults, err.Error()); r.mu.Unlock() },
	}
	attr := QPAttr{PD: testPD, Path: Path{Port: 1, LID: 1, AckTimeout: 14}, Access: allRights, MTU: 1024, LogMaxMessage: LogMaxMessage}
	for _, f := range adjust {
		f(&config, &attr)
	}
	r.attr = attr
	r.Device = new(Fabric).Attach(config)
	t.Cleanup(func() {
		r.Close()
		if len(r.faults) > 0 {
			t.Errorf("faults: %q", r.faults)
		}
	})
	r.uar = r.number(r.AllocUAR())
	r.a, r.b = r.newEnd(RC, false), r.newEnd(RC, false)
	r.a.connect(r.b, attr)
	r.b.connect(r.a, attr)
	return r
}

func (r *rig) number(n uint32, err error) uint32 {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
	return n
}

func (r *rig) alloc(size uint64) uint64 {
	r.used += size
	return r.used - size
}

func (r *rig) newEnd(transport Transport, kernel bool) *end {
	return r.newEndWith(func(c *QPConfig) { c.Transport, c.Kernel = transport, kernel })
}

func (r *rig) newEndWith(adjust func(*QPConfig)) *end {
	e := r.newInbox()
	e.config = QPConfig{
		Buffer: Contiguous(e.ring), Record: e.record, UAR: r.uar,
		SendBlocks: ringBlocks, RQ: ReceiveRing{LogSize: 2, Stride: 32}, SendCQ: e.cqn, ReceiveCQ: e.cqn,
	}
	adjust(&e.config)
	if e.config.Transport == Frames {
		e.qpn = r.number(r.CreateFrameQueue(FrameQueueConfig{QPConfig: e.config, PD: testPD, TransportDomain: 1, StripVLAN: true}))
	} else {
		e.qpn = r.number(r.CreateQP(e.config))
	}
	return e
}

// newSRQ returns an end whose ring is a linked list of four receives, each for its whole buffer.
func (r *rig) newSRQ(xrcd uint32) (*end, uint32) {
	e := r.newInbox()
	config := SRQConfig{ReceiveRing: ReceiveRing{LogSize: 2, Stride: 32}, Buffer: Contiguous(e.ring), Record: e.record, PD: testPD}
	if xrcd != 0 {
		config.XRCD, config.CQ, config.UserIndex = xrcd, e.cqn, 0x123456
	}
	e.share(e.data(bufferSize))
	return e, r.number(r.CreateSRQ(config))
}

// share fills the ring of an SRQ with one receive.
func (e *end) share(segment []byte) {
	for i := range byte(4) {
		copy(e.memory[e.ring+32*uint64(i):], append([]byte{3: i + 1, 15: 0}, segment...))
	}
	be.PutUint32(e.memory[e.record:], 4)
}

// newInbox returns an end with memory and a CQ, but no QP.
func (r *rig) newInbox() *end {
	e := &end{rig: r, ring: r.alloc(1024), record: r.alloc(64), cqRing: r.alloc(1024), cqRecord: r.alloc(64), buf: r.alloc(bufferSize)}
	for slot := range uint64(16) {
		r.memory[e.cqRing+64*slot+63] = 0xf0
	}
	e.cqn = r.number(r.CreateCQ(CQConfig{CQRing: CQRing{Contiguous(e.cqRing), 4, 64}, Record: e.cqRecord, UAR: r.uar}))
	e.key = r.number(r.CreateMKey(MKey{Variant: 0x5a, PD: testPD, QP: AnyQP, Access: allRights, Start: e.buf, Length: bufferSize}))
	return e
}

func (e *end) connect(peer *end, attr QPAttr) {
	attr.RemoteQP = peer.qpn
	for _, t := range []Transition{ResetToInit, InitToRTR, RTRToRTS} {
		e.number(0, e.ModifyQP(e.qpn, t, 0, attr))
	}
}

func (e *end) bytes() []byte { return e.memory[e.buf:][:bufferSize] }

func dataSegment(count, key uint32, address uint64) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, count), key), address)
}

func (e *end) data(count uint32) []byte { return dataSegment(count, e.key, e.buf) }

func (e *end) remote() []byte { return be.AppendUint64(be.AppendUint64(nil, e.buf), uint64(e.key)<<32) }

func inlineSegment(data []byte) []byte {
	segment := append(be.AppendUint32(nil, 1<<31|uint32(len(data))), data...)
	return append(segment, make([]byte, -len(segment)&15)...)
}

// build returns the next WQE, signalled and padded to whole blocks.
func (e *end) build(op opcode, segments ...[]byte) []byte {
	body := slices.Concat(segments...)
	w := be.AppendUint32(nil, uint32(e.sent)<<8|uint32(op))
	w = be.AppendUint32(w, e.qpn<<8|uint32(1+len(body)/16))
	w = append(append(w, 0, 0, 0, 0x08, 0, 0, 0, 0), body...)
	return append(w, make([]byte, -len(w)&63)...)
}

// queue puts a WQE in the ring and announces it in the doorbell record.
func (e *end) queue(w []byte) []byte {
	receiveRing := uint64(e.config.RQ.bytes())
	for rest := w; len(rest) > 0; rest = rest[64:] {
		copy(e.memory[e.ring+receiveRing+64*uint64(e.sent%ringBlocks):], rest[:64])
		e.sent++
	}
	be.PutUint32(e.memory[e.record+4:], uint32(e.sent))
	return w
}

func (e *end) post(w []byte) { e.WriteUAR(e.uar, 0x800, e.queue(w)[:8]) }

// write queues a WRITE of two blocks, and rings no doorbell.
func (e *end) write() []byte {
	return e.queue(e.build(opWrite, e.remote(), inlineSegment(slices.Repeat([]byte{0xab}, 80))))
}

func (e *end) receive(segments ...[]byte) {
	e.lock() // stands for the atomic store of a real driver, since timers read the record
	defer e.unlock()
	copy(e.memory[e.ring+32*uint64(e.posted%4):][:32], slices.Concat(append(segments, dataSegment(0, 0x100, 0))...))
	e.posted++
	be.PutUint32(e.memory[e.record:], uint32(e.posted))
}

// poll returns the next CQE, or nil.
func (e *end) poll() []byte {
	e.lock()
	defer e.unlock()
	entry := e.memory[e.cqRing+64*uint64(e.polled%16):][:64]
	if entry[63]>>4 == 0xf || uint32(entry[63]&1) != e.polled/16%2 {
		return nil
	}
	e.polled++
	be.PutUint32(e.memory[e.cqRecord:], e.polled)
	return entry
}

// expect takes the next CQE, whose syndrome must be want; zero is success.
func (e *end) expect(want byte) []byte {
	e.t.Helper()
	entry := e.poll()
	if entry == nil {
		e.t.Fatalf("no completion, want syndrome %#x", want)
	}
	var got byte
	if kind := entry[63] >> 4; kind == 13 || kind == 14 {
		got = entry[55]
	}
	if got != want {
		e.t.Fatalf("syndrome %#x, want %#x", got, want)
	}
	return entry
}

func (e *end) expectState(want State) {
	e.t.Helper()
	if got, _, err := e.QueryQP(e.qpn); got != want || err != nil {
		e.t.Errorf("state %d, want %d (%v)", got, want, err)
	}
}

// lastEvent returns the latest event of a type, and forgets them all.
func (r *rig) lastEvent(t EventType) Event {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range slices.Backward(r.events) {
		if e.Type == t {
			r.events = nil
			return e
		}
	}
	r.t.Fatalf("no event %#x among %v", t, r.events)
	return Event{}
}

func (r *rig) refused(what string, err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func (e *end) expectNothing() {
	e.t.Helper()
	if entry := e.poll(); entry != nil {
		e.t.Fatalf("unexpected completion %x", entry)
	}
}

func (e *end) arm(uar, sequence, index uint32) {
	e.WriteUAR(uar, 0x20, be.AppendUint32(be.AppendUint32(nil, sequence<<28|index), e.cqn))
}

func (r *rig) expectFault(want string) {
	r.t.Helper()
	if len(r.faults) == 0 || !strings.Contains(r.faults[0], want) {
		r.t.Errorf("faults %q, want first one with %q", r.faults, want)
	}
	r.faults = nil
}
