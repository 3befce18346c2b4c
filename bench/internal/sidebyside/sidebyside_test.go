//go:build linux && cgo

package sidebyside

import (
	"slices"
	"testing"
	"time"
)

func TestEachRowIsAgainstTheFaster(t *testing.T) {
	costs := func(name string, ours, theirs float64) Result {
		return Result{Name: name, Go: Cost{Post: ours}, C: Cost{Post: theirs}}
	}
	// The machine was twice as slow during the second run, whose release has one row more.
	first := []Result{costs("a", 5, 10), costs("c", 5, 10)}
	second := []Result{costs("a", 10, 16), costs("b", 10, 30), costs("c", 10, 24)}
	got := againstFastest([]report{{Results: first}, {Results: second}})
	if want := []Result{second[0], second[1], first[1]}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// wasteful is a library that allocates in each post, and its adapter.
type wasteful struct{ kept *[Depth]byte }

func (w *wasteful) Post() (time.Duration, bool) {
	w.kept = new([Depth]byte)
	return 0, true
}

func (*wasteful) Poll() (time.Duration, bool) { return 0, true }
func (*wasteful) Number(uint64)               {}
func (*wasteful) Idle() time.Duration         { return 0 }
func (*wasteful) Close()                      {}
func (*wasteful) CompleteRound() error        { return nil }
func (*wasteful) Settled() error              { return nil }

func TestAllocationsAreCounted(t *testing.T) {
	results, err := Compare([]*wasteful{{}}, func(w *wasteful) (Row, error) {
		return Row{Contenders: []*Contender{{Library: w, Adapter: w}}, Judge: func() (Cost, string) { return Cost{}, "" }}, nil
	}, 0)
	if err != nil || len(results) != 1 || results[0].Allocations != 1 {
		t.Errorf("got %+v, %v, want one allocation", results, err)
	}
}
