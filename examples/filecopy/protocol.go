package main

import (
	"context"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// The receiver accepts with the address of its pool of buffers. The sender then
// makes these requests:
//
//	SEND             the file's name
//	WRITE_WITH_IMM   each chunk, into the next buffer of the pool, round and round
//	SEND             the SHA-256 of the chunks
//
// The receiver answers each, in order, with a SEND that is empty or says why it
// gives up. The answer to a chunk lets the sender use that buffer again, and the
// last answer means that the file is in place.
const (
	buffers    = 8
	bufferSize = 64 << 10
	maxMessage = 256

	// patience bounds each wait, since a host that dies says nothing.
	patience = 5 * time.Minute
)

var options = cm.Options{QP: uverbs.QPConfig{SendDepth: buffers, RecvDepth: buffers, MaxInline: maxMessage, ScatterToCQE: true}}

// A pool is one region, cut into buffers that are used in turn. Registering is
// slow and counts against RLIMIT_MEMLOCK, so it is done once.
type pool struct {
	*uverbs.MR
	buffers []uverbs.Slice
}

func newPool(pd *uverbs.PD, size int, access uverbs.Access) (pool, error) {
	mr, err := pd.Alloc(buffers*size, access)
	if err != nil {
		return pool{}, err
	}
	return pool{mr, mr.Split(size)}, nil
}

// An inbox is a pool whose buffers are posted as receives.
type inbox struct {
	pool
	qp *uverbs.QP
}

func newInbox(qp *uverbs.QP) (*inbox, error) {
	p, err := newPool(qp.PD(), maxMessage, uverbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	in := &inbox{p, qp}
	for id := range uint64(buffers) {
		if err := in.post(id); err != nil {
			_ = p.Close()
			return nil, err
		}
	}
	return in, nil
}

func (in *inbox) post(id uint64) error { return in.qp.Recv(id, in.buffers[id]) }

// next returns the QP's next completion, with the message if it is for one.
func (in *inbox) next(ctx context.Context) (wc uverbs.Completion, message string, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if wc, err = in.qp.RecvCQ().Next(ctx); err != nil {
		return wc, "", fmt.Errorf("wait for the peer: %w", err)
	}
	switch wc.Op {
	case uverbs.OpRecv:
		message = string(in.buffers[wc.ID].Bytes()[:wc.Len])
		return wc, message, in.post(wc.ID)
	case uverbs.OpRecvWrite:
		return wc, "", in.post(wc.ID)
	}
	return wc, "", nil
}
