package uverbs

import "testing"

func TestCatchUpCountsEveryRunOfReceipts(t *testing.T) {
	const size = 16
	receipts := make([]receipt, size)
	for slot := range receipts {
		receipts[slot].length = 1 << (size + slot)
	}
	for back := range uint32(size) {
		// The requests' numbers wrap around too.
		start, want := -back, uint64(0)
		for count := range uint32(size + 1) {
			q := workQueue{sends: true, mask: size - 1, progress: &progress{inOrder: receipts, tail: start + count}, tally: tally{counted: start}}
			if q.catchUp(); q.tally != (tally{counted: q.tail, retired: uint64(count), bytes: want}) {
				t.Errorf("%d requests from %#x give %+v, want %d bytes", count, start, q.tally, want)
			}
			want += uint64(receipts[(start+count)%size].length)
		}
	}
}
