package simkernel

import (
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

// These ignore what they are given.
type (
	idleQP  struct{ driver.QP }
	idleSRQ struct{ driver.SRQ }
	idleCQ  struct{ driver.CQ }
)

func (idleQP) PostSend([]driver.SendWR, bool) error                   { return nil }
func (idleQP) PostFast([]driver.SendWR, bool) error                   { return nil }
func (idleQP) PostSlot(*driver.SendWR, uint32) error                  { return nil }
func (idleQP) PostRecv([]driver.RecvWR, bool)                         {}
func (idleQP) PostInline(driver.Opcode, []byte, uint64, uint32) error { return nil }
func (idleSRQ) PostRecv([]driver.RecvWR)                              {}
func (idleCQ) Poll([]driver.Completion) int                           { return 0 }

// Package uverbs hides its arguments from escape analysis. Called directly, the
// methods would move these to the heap if they kept a pointer to or from them.
func TestArgumentsDoNotEscape(t *testing.T) {
	b, r := &bus{}, &record{original: new([2]uint32), uar: newUAR(1)}
	b.busy.Store(true)
	q, shared, completions := &tappedQP{idleQP{}, b, r}, &tappedSRQ{idleSRQ{}, b, r}, &tappedCQ{idleCQ{}, b, r}
	if allocations := testing.AllocsPerRun(10, func() {
		b.queued = b.queued[:0]
		sgl := []driver.Slice{{Len: 1, Region: &driver.Region{}}}
		to := driver.Destination{AH: &driver.Address{}}
		_ = q.PostSend([]driver.SendWR{{SGL: sgl, Inline: []byte{1}, To: to}}, false)
		_ = q.PostFast([]driver.SendWR{{SGL: sgl, Inline: []byte{1}, To: to}}, false)
		_ = q.PostSlot(&driver.SendWR{SGL: sgl, Inline: []byte{1}, To: to}, 0)
		q.PostRecv([]driver.RecvWR{{SGL: sgl}}, false)
		_ = q.PostInline(driver.OpSend, []byte{1}, 0, 0)
		shared.PostRecv([]driver.RecvWR{{SGL: sgl}})
		completions.Poll(make([]driver.Completion, 2))
	}); allocations != 0 {
		t.Fatalf("%v allocations", allocations)
	}
}
