//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"log"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

// This file mirrors ../testdata/work.c.

const (
	depth = 32
	// operations takes a job twice round its queues.
	operations = 2 * depth
	// slotSize is the room of each request in a batch.
	slotSize = 2048
	qkey     = 0x1234
)

// end is one end of the connection.
type end struct {
	mr  *uverbs.MR
	cq  *uverbs.CQ
	srq *uverbs.SRQ
	qp  *uverbs.QP
}

func newEnd(pd *uverbs.PD, j job) (e end) {
	e.mr = must(pd.Alloc(j.batch*slotSize, uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RemoteRead|uverbs.RemoteAtomic))
	e.cq = must(pd.Device().NewCQ(uverbs.CQConfig{Depth: depth}))
	config := uverbs.QPConfig{SendCQ: e.cq, SendDepth: depth, SendSGEs: 1, RecvDepth: depth, RecvSGEs: 1, ScatterToCQE: true}
	if j.inline {
		config.MaxInline = j.size
	}
	switch j.queues {
	case "UD":
		config.Type, config.QKey = uverbs.UD, qkey
	case "SRQ":
		e.srq = must(pd.NewSRQ(uverbs.SRQConfig{Depth: depth, SGEs: 1, ScatterToCQE: true}))
		config.SRQ, config.RecvDepth, config.RecvSGEs = e.srq, 0, 0
	}
	e.qp = must(pd.NewQP(config))
	return e
}

func (e end) close() {
	check(e.qp.Close())
	if e.srq != nil {
		check(e.srq.Close())
	}
	check(e.cq.Close())
	check(e.mr.Close())
}

func (e end) slot(i int) uverbs.Slice { return e.mr.Slice(i*slotSize, (i+1)*slotSize) }

func (e end) receive(i int) {
	if e.srq != nil {
		must(e.srq.PostRecv(uverbs.RecvWR{Local: e.slot(i)}))
	} else {
		check(e.qp.Recv(0, e.slot(i)))
	}
}

// await polls, since a wait might arm the CQ, and might not.
func (e end) await(n int) {
	var wc [1]uverbs.Completion
	for n > 0 {
		got := must(e.cq.Poll(wc[:]))
		if got == 1 {
			check(wc[0].Err())
			n--
		}
	}
}

// post uses the call for a lone request, where there is one.
func (e end) post(j job, wrs []uverbs.SendWR) error {
	if wr := &wrs[0]; len(wrs) == 1 && j.queues != "UD" {
		switch {
		case j.op == uverbs.OpSend && j.inline:
			return e.qp.SendInline(0, wr.Inline)
		case j.op == uverbs.OpSend:
			return e.qp.Send(0, wr.Local)
		case j.op == uverbs.OpWrite && j.inline:
			return e.qp.WriteInline(0, wr.Inline, wr.Remote)
		case j.op == uverbs.OpWrite:
			return e.qp.Write(0, wr.Local, wr.Remote)
		case j.op == uverbs.OpRead:
			return e.qp.Read(0, wr.Local, wr.Remote)
		}
	}
	_, err := e.qp.PostSend(wrs...)
	return err
}

func work(dev *uverbs.Device, j job) {
	pd := must(dev.NewPD())
	defer func() { check(pd.Close()) }()
	a, b := newEnd(pd, j), newEnd(pd, j)
	var to uverbs.Destination
	peer := must(b.qp.Endpoint())
	if j.queues == "UD" {
		check(a.qp.Activate())
		check(b.qp.Activate())
		to = uverbs.Destination{AH: must(pd.NewAH(peer.Path())), QP: peer.QP, QKey: qkey}
		defer func() { check(to.AH.Close()) }()
	} else {
		check(a.qp.Connect(peer))
		check(b.qp.Connect(must(a.qp.Endpoint())))
	}
	for round := range operations / j.batch {
		exchange(j, a, b, to, bytes.Repeat([]byte{byte(round + 1)}, j.size))
	}
	a.close()
	b.close()
}

// exchange posts one batch, in which each request moves the payload, and checks that it arrived.
func exchange(j job, a, b end, to uverbs.Destination, payload []byte) {
	source, sink, skip := a, b, 0
	if j.op != uverbs.OpSend && j.op != uverbs.OpWrite {
		source, sink = b, a
	}
	if j.queues == "UD" {
		skip = uverbs.GRHLen
	}
	wrs, signalled := make([]uverbs.SendWR, j.batch), 0
	for i := range wrs {
		copy(source.slot(i).Bytes(), payload)
		wr := &wrs[i]
		*wr = uverbs.SendWR{Op: j.op, Local: a.slot(i).Slice(0, j.size), To: to}
		if j.inline {
			wr.Local, wr.Inline = uverbs.Slice{}, payload
		}
		if j.op == uverbs.OpSend {
			b.receive(i)
		} else {
			wr.Remote = b.slot(i).Remote()
		}
		if j.op == uverbs.OpCompareSwap {
			wr.Compare = binary.NativeEndian.Uint64(payload)
		}
		if j.signalAll || i == j.batch-1 {
			signalled++
		} else {
			wr.Flags = uverbs.Unsignaled
		}
	}
	check(a.post(j, wrs))
	a.await(signalled)
	if j.op == uverbs.OpSend {
		b.await(j.batch)
	}
	for i := range wrs {
		if !slices.Equal(sink.slot(i).Bytes()[skip:][:j.size], payload) {
			log.Fatalf("%v: request %d moved the wrong bytes", j, i)
		}
	}
}
