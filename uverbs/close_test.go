package uverbs

import (
	"errors"
	"runtime"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// These tests count the work that BenchmarkClose, in the conformance suite, times.

func TestCloseVisitsOnlyQueuesThatHavePosted(t *testing.T) {
	first := simulatedQP(t)
	pd := first.pd
	mr := must(pd.Alloc(8, LocalWrite))
	var qps []*QP
	for range 3 {
		qps = append(qps, must(pd.NewQP(QPConfig{SendCQ: first.SendCQ()})))
	}
	for _, posters := range []int{3, 0, 1} {
		for _, qp := range qps[:posters] {
			must(qp.PostRecv(RecvWR{Local: mr.All()}, RecvWR{Local: mr.All()}))
		}
		active := 0
		for range pd.uses.active.all() {
			active++
		}
		if err := must(pd.Alloc(8, 0)).Close(); err != nil || active != posters {
			t.Fatalf("after posts on %d queues, Close had %d to survey, and gave %v", posters, active, err)
		}
	}
	// One place for each survey that found the region, and none once its queue is gone.
	for i, want := range []int{4, 2, 1} {
		if got := len(pd.uses.places[mr.tag-1]); got != want {
			t.Errorf("with %d QPs closed, the region is listed in %d places, want %d", i, got, want)
		}
		if err := qps[i].Close(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestSurveyAfterTheCountersWrap(t *testing.T) {
	qp := simulatedQP(t)
	mr, q := must(qp.pd.Alloc(8, LocalWrite)), &qp.recv
	// The last survey was so long ago that the next post comes round to it.
	q.survey.reached = q.head + 1
	must(qp.PostRecv(RecvWR{Local: mr.All()}))
	if err := mr.Close(); !errors.Is(err, ErrInUse) {
		t.Errorf("Close gave %v", err)
	}
}

// unmoved is a shared queue whose device is not told of a receive's move.
type unmoved struct{ driver.SRQ }

func (unmoved) Repost(uint32) {}

func TestCloseFindsAReceiveThatHasJustMoved(t *testing.T) {
	pd := simulatedQP(t).pd
	mr, srq := must(pd.Alloc(8, LocalWrite)), must(pd.NewSRQ(SRQConfig{}))
	srq.provider = unmoved{srq.provider}
	slot := srq.queue.slots.Of(0)
	must(srq.PostRecv(RecvWR{Local: mr.All()}))
	// The move comes between the survey of a Close and its search.
	pd.uses.survey(pd.uses.takeActive()[0])
	srq.repost(slot)
	pd.uses.takeActive()
	if err := mr.Close(); !errors.Is(err, ErrInUse) {
		t.Errorf("Close gave %v", err)
	}
}

func TestDroppedCompletionsDoNotPileUp(t *testing.T) {
	var b backlog
	b.add(&Completion{ID: 1}, nil)
	for range 100 {
		q := &workQueue{claim: new(claim)}
		b.add(&Completion{}, q.claim)
		b.drop(q)
	}
	if kept, wcs := len(b.entries), make([]Completion, 2); kept > 2 || b.take(wcs) != 1 || wcs[0].ID != 1 {
		t.Errorf("the backlog kept %d entries, and gave %+v", kept, wcs)
	}
}

func TestEndingAQPGivesBackItsRoom(t *testing.T) {
	pd := simulatedQP(t).pd
	cq, srq := must(pd.Device().NewCQ(CQConfig{Depth: 1})), must(pd.NewSRQ(SRQConfig{}))
	qp := must(pd.NewQP(QPConfig{SendCQ: cq, SRQ: srq}))
	for _, end := range []func() error{qp.Reset, qp.Close} {
		if err := qp.Connect(must(qp.Endpoint())); err != nil {
			t.Fatal(err)
		}
		must(qp.PostSend(SendWR{Op: OpSend}, SendWR{Op: OpSend}))
		if err := end(); err != nil || cq.reserved != 0 || cq.capacity <= cq.Depth() {
			t.Errorf("error %v, with %d of %d entries reserved", err, cq.reserved, cq.capacity)
		}
	}
}

func TestTendingWaitsForNoControlCall(t *testing.T) {
	qp := simulatedQP(t)
	d := qp.res.dev
	if err := qp.control("sleep", func() error {
		qp.suspect(errors.New("a stale event"))
		d.tendAiling()
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	for settled := false; !settled; runtime.Gosched() {
		qp.failure.mu.Lock()
		settled = qp.failure.suspicion == nil
		qp.failure.mu.Unlock()
	}
	if err := qp.Err(); err != nil {
		t.Errorf("an event that the QP's state belies gave %v", err)
	}
}
