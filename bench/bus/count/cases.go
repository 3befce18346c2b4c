//go:build linux

package main

import (
	"fmt"

	"github.com/goverbs/goverbs/uverbs"
)

// A job is one case. Both libraries get the same.
type job struct {
	// queues is RC, UD, or SRQ for RC with a shared receive queue.
	queues string
	op     uverbs.Opcode
	size   int
	inline bool
	// batch is how many requests are posted at once, and signalAll whether each
	// of them completes, or only the last.
	batch     int
	signalAll bool
}

var opNames = map[uverbs.Opcode]string{
	uverbs.OpSend: "SEND", uverbs.OpWrite: "WRITE", uverbs.OpRead: "READ",
	uverbs.OpFetchAdd: "FETCH_ADD", uverbs.OpCompareSwap: "CMP_SWAP",
}

func (j job) String() string {
	name := fmt.Sprintf("%s %s %d B", j.queues, opNames[j.op], j.size)
	if j.inline {
		name += " inline"
	}
	switch {
	case j.batch == 1:
		return name + ", alone"
	case j.signalAll:
		return fmt.Sprintf("%s, batch of %d", name, j.batch)
	}
	return fmt.Sprintf("%s, batch of %d, last signalled", name, j.batch)
}

// line is how work.c reads a job.
func (j job) line() string {
	return fmt.Sprintln(j.queues, opNames[j.op], j.size, j.inline, j.batch, j.signalAll)
}

// jobs has sizes on both sides of each limit: 32 bytes fit a CQE, and an inline
// send of up to 236 a BlueFlame register.
func jobs() (all []job) {
	const batch = 16
	for _, kind := range []struct {
		queues string
		op     uverbs.Opcode
		inline bool
		sizes  []int
	}{
		{"RC", uverbs.OpSend, false, []int{8, 32, 64, 256, 1024}},
		{"RC", uverbs.OpSend, true, []int{8, 32, 64, 128, 236, 256}},
		{"RC", uverbs.OpWrite, false, []int{8, 1024}},
		{"RC", uverbs.OpWrite, true, []int{8, 64}},
		{"RC", uverbs.OpRead, false, []int{8, 32, 64, 1024}},
		{"RC", uverbs.OpFetchAdd, false, []int{8}},
		{"RC", uverbs.OpCompareSwap, false, []int{8}},
		{"UD", uverbs.OpSend, false, []int{8, 1024}},
		{"UD", uverbs.OpSend, true, []int{8, 64}},
		{"SRQ", uverbs.OpSend, false, []int{8, 64, 1024}},
		{"SRQ", uverbs.OpSend, true, []int{8}},
	} {
		for _, size := range kind.sizes {
			all = append(all,
				job{kind.queues, kind.op, size, kind.inline, 1, true},
				job{kind.queues, kind.op, size, kind.inline, batch, true},
				job{kind.queues, kind.op, size, kind.inline, batch, false})
		}
	}
	return all
}
