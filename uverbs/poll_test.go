package uverbs

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

// idleQP accepts whatever a QP does as it fails or is closed.
type idleQP struct{ driver.QP }

func (idleQP) Modify(driver.Change, driver.Command) (driver.Moved, error) { return driver.Moved{}, nil }
func (idleQP) Close()                                                     {}

// bareCQ is a CQ with no device behind it, and the QPs that complete there.
func bareCQ(count int) (*CQ, []*QP) {
	cq := &CQ{provider: idleCQ{}, qps: &driver.Table[lanes]{}}
	var qps []*QP
	for i := range count {
		qp, _ := bareQP(RC, 1)
		qp.provider, qp.state = idleQP{}, StateRTS
		qp.number.Store(uint32(100 + i))
		qp.send.cq, qp.recv.cq, qp.send.qp, qp.recv.qp = cq, cq, qp.Number(), qp.Number()
		cq.res.dev = qp.res.dev
		qp.config.SendCQ, qp.config.RecvCQ = cq, cq
		l := &lanes{send: *qp.send.progress, recv: *qp.recv.progress, owner: qp}
		qp.index, qp.lanes, qp.send.progress, qp.recv.progress = driver.Index(i), l, &l.send, &l.recv
		cq.qps.Set(qp.index, l)
		qps = append(qps, qp)
	}
	return cq, qps
}

// retirement is a CQ whose QPs have full queues, and a provider's completions for them.
type retirement struct {
	cq     *CQ
	qps    []*QP
	wcs    []Completion
	held   resource
	hidden []*hiddenSend
}

// newRetirement makes the same one for the same seed.
func newRetirement(seed uint64) *retirement {
	random, r := rand.New(rand.NewPCG(seed, 0)), &retirement{}
	r.cq, r.qps = bareCQ(2)
	// With a hold to spare, the last letGo asks for no release.
	r.held.holds.Add(1)
	var queues [][]Completion
	for _, qp := range r.qps {
		queues = append(queues, r.fillSends(random, qp), r.fillReceives(random, qp))
	}
	if random.IntN(8) == 0 {
		queues = append(queues, []Completion{{ID: driver.Ticket(driver.Index(len(r.qps)), 0)}})
	}
	for len(queues) > 0 {
		i := random.IntN(len(queues))
		run := random.IntN(len(queues[i]) + 1)
		r.wcs, queues[i] = append(r.wcs, queues[i][:run]...), queues[i][run:]
		queues = slices.DeleteFunc(queues, func(q []Completion) bool { return len(q) == 0 })
	}
	for i := range r.wcs {
		if random.IntN(16) == 0 {
			r.wcs[i].Status = pick(random, StatusFlushed, StatusRemoteAccess)
		}
	}
	return r
}

// fill gives q receipts from a random number on, and sometimes a watch.
func (r *retirement) fill(random *rand.Rand, q *workQueue) {
	q.tail = pick(random, 0, 1<<32-2, random.Uint32())
	for q.head = q.tail; q.head-q.tail < q.depth; q.head++ {
		q.receipts[q.slot(q.head)] = receipt{id: random.Uint64(), length: random.Uint32N(64), next: q.head + 1}
	}
	if random.IntN(8) == 0 {
		r.held.dev = q.owner.dev
		q.holdUntilRetired(q.slot(q.tail+random.Uint32N(q.depth)), &r.held)
	}
}

func (r *retirement) fillSends(random *rand.Rand, qp *QP) (wcs []Completion) {
	s := &qp.send
	r.fill(random, &s.workQueue)
	if random.IntN(2) == 0 {
		s.requests = make([]uint16, 2*s.depth)
		r.cq.qps.At(qp.index).requests = s.requests
	}
	for request := s.tail; request != s.head; request++ {
		rec, position := &s.receipts[s.slot(request)], request
		rec.op = pick(random, OpSend, OpWrite, OpRead)
		if s.requests != nil {
			position = 2*request + 1
			s.requests[position%uint32(len(s.requests))] = uint16(request)
		}
		switch random.IntN(12) {
		case 0: // Silent.
			rec.flags = uint8(Unsignaled)
			continue
		case 1: // Signalled by the library.
			rec.flags = uint8(Unsignaled)
		case 2:
			rec.flags, r.hidden = uint8(Unsignaled), append(r.hidden, &hiddenSend{})
			s.hidden.push(r.hidden[len(r.hidden)-1], request)
		}
		wcs = append(wcs, Completion{ID: driver.Ticket(qp.index, position), Op: OpSend})
	}
	return wcs
}

func (r *retirement) fillReceives(random *rand.Rand, qp *QP) (wcs []Completion) {
	r.fill(random, &qp.recv)
	for range qp.recv.depth {
		wcs = append(wcs, Completion{
			ID: driver.Ticket(qp.index, 0), Op: pick(random, OpRecv, OpRecvWrite), Len: random.IntN(64),
			Flags: pick(random, 0, 0, 0, 0, HasImm, HasImm, HasImm, HasInvalidated),
		})
	}
	return wcs
}

// effects lists what retiring changes, beside the completions.
func (r *retirement) effects() []uint64 {
	all := []uint64{uint64(r.held.holds.Load())}
	for _, qp := range r.qps {
		all = append(all, uint64(qp.send.tail), uint64(qp.recv.tail), qp.failure.first.ID)
	}
	for _, h := range r.hidden {
		all = append(all, uint64(h.state))
	}
	return all
}

func TestFastRetirementAgreesWithTheFullOne(t *testing.T) {
	sends, receives, stops := 0, 0, 0
	for seed := range uint64(3000) {
		fast, full := newRetirement(seed), newRetirement(seed)
		for i := 0; i < len(fast.wcs); {
			n := fast.cq.retireFast(fast.wcs[i:])
			got, want := fast.wcs[i:][:n], full.wcs[i:][:n]
			if kept := full.cq.retireAll(want); !slices.Equal(got, want[:kept]) || !slices.Equal(fast.effects(), full.effects()) {
				t.Fatalf("seed %d, from completion %d:\nfast %+v, %v\n full %+v, %v", seed, i, got, fast.effects(), want[:kept], full.effects())
			}
			for _, wc := range got {
				if wc.Op == OpRecv || wc.Op == OpRecvWrite {
					receives++
				} else {
					sends++
				}
			}
			i += n
			if i < len(fast.wcs) {
				if !slices.Equal(fast.wcs[i:], full.wcs[i:]) {
					t.Fatalf("seed %d: the fast path changed what it left: %+v", seed, fast.wcs[i:])
				}
				fast.cq.retireAll(fast.wcs[i:][:1])
				full.cq.retireAll(full.wcs[i:][:1])
				i, stops = i+1, stops+1
			}
		}
	}
	if min(sends, receives, stops) < 1000 {
		t.Fatalf("the fast path took only %d sends and %d receives, and left %d", sends, receives, stops)
	}
}

// Forgetting empties both CQs, under their locks.
func TestClosingForgetsRequestsOnce(t *testing.T) {
	for _, windows := range []bool{false, true} {
		_, qps := bareCQ(1)
		qp, d := qps[0], qps[0].res.dev
		qp.config.Windows = windows
		qp.index, _ = d.qps.reserve()
		qp.shut()
		qp.free()
		if qp.send.resets != 1 {
			t.Errorf("with Windows %v, they were forgotten %d times", windows, qp.send.resets)
		}
	}
}

func TestClosingSparesTheNextOwnerOfItsNumber(t *testing.T) {
	cq, qps := bareCQ(1)
	qp, d := qps[0], qps[0].res.dev
	qp.index, _ = d.qps.reserve()
	cq.backlog.add(&Completion{ID: 1, QP: qp.Number()}, qp.send.claim)
	qp.shut()
	// The kernel has destroyed the QP, and given its number to another.
	cq.backlog.add(&Completion{ID: 2, QP: qp.Number()}, new(claim))
	qp.free()
	wcs := make([]Completion, 2)
	if n := cq.backlog.take(wcs); n != 1 || wcs[0].ID != 2 {
		t.Errorf("the CQ has %+v, want only ID 2", wcs[:n])
	}
}
