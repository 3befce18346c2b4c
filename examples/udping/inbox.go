package main

import "github.com/goverbs/goverbs/uverbs"

const (
	// A receive that is too short for its datagram fails the QP, so each has room
	// for the largest that any stranger can send.
	receiveSize = uverbs.MaxDatagramLen
	receives    = 32
)

// An inbox keeps a UD QP supplied with receives. A datagram that finds none is lost.
type inbox struct {
	qp      *uverbs.QP
	mr      *uverbs.MR
	buffers []uverbs.Slice
}

func newInbox(qp *uverbs.QP) (*inbox, error) {
	mr, err := qp.PD().Alloc(receives*receiveSize, uverbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	in := &inbox{qp, mr, mr.Split(receiveSize)}
	for id := range uint64(receives) {
		if err := in.post(id); err != nil {
			_ = mr.Close()
			return nil, err
		}
	}
	return in, nil
}

func (in *inbox) Close() error { return in.mr.Close() }

func (in *inbox) post(id uint64) error { return in.qp.Recv(id, in.buffers[id]) }

// datagram returns what a receive took, header first. It is valid until the next
// post of wc.ID.
func (in *inbox) datagram(wc uverbs.Completion) []byte {
	return in.buffers[wc.ID].Bytes()[:wc.Len]
}
