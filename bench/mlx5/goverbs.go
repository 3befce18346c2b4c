//go:build linux && cgo

package main

import (
	"errors"
	"slices"
	"time"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
	_ "github.com/goverbs/goverbs/provider/mlx5"
	"github.com/goverbs/goverbs/uverbs"
)

var remote = uverbs.Remote{Addr: remoteAddr, Len: messageSize, Key: remoteKey, Access: uverbs.RemoteWrite | uverbs.RemoteAtomic}

// host is an open device with a CQ, and a region that holds one message.
type host struct {
	plain *plainmlx5.Device
	dev   *uverbs.Device
	pd    *uverbs.PD
	mr    *uverbs.MR
	cq    *uverbs.CQ
}

func openHost(config uverbs.CQConfig) (h *host, err error) {
	h = &host{plain: plainmlx5.New()}
	defer h.plain.Close()
	if h.dev, err = uverbs.Open(h.plain.Name()); err != nil {
		return nil, err
	}
	if h.pd, err = h.dev.NewPD(); err == nil {
		h.mr, err = h.pd.Alloc(messageSize, uverbs.LocalWrite)
	}
	if err == nil {
		config.Depth = depth
		h.cq, err = h.dev.NewCQ(config)
	}
	if err != nil {
		return nil, errors.Join(err, h.dev.Close())
	}
	return h, nil
}

func (h *host) Close() { _ = h.dev.Close() }

func (*host) Idle() time.Duration { return sidebyside.TimeNothing() }

// connect makes a QP on the host's CQ that is ready to send.
func (h *host) connect(config uverbs.QPConfig) (*uverbs.QP, error) {
	config.SendCQ = h.cq
	qp, err := h.pd.NewQP(config)
	if err != nil {
		return nil, err
	}
	if config.Type == uverbs.UD || config.Type == uverbs.DCInitiator {
		return qp, qp.Activate()
	}
	return qp, qp.Connect(uverbs.Endpoint{QP: remoteQP, LID: remoteLID})
}

func (h *host) adapter(qp *uverbs.QP, w work) *adapter {
	// Package plainmlx5 gives a region the same local and remote key.
	return newAdapter(h.plain.QP(uint32(qp.Number())), w, h.mr.Bytes(), uint32(h.mr.Remote().Key))
}

// goverbs uses the public API, as a program would.
type goverbs struct {
	*host
	benchCase
	qp      *uverbs.QP
	srq     *uverbs.SRQ
	firstID uint64
	// Either sends or recvs has a batch.
	sends []uverbs.SendWR
	recvs []uverbs.RecvWR
	wcs   []uverbs.Completion
}

func openGoverbs(c benchCase) (*goverbs, *adapter, error) {
	config := uverbs.CQConfig{SingleOwner: c.singleOwner}
	if c.timestamps {
		config.Clock = uverbs.RealTimeClock
	}
	h, err := openHost(config)
	if err != nil {
		return nil, nil, err
	}
	g := &goverbs{host: h, benchCase: c, wcs: make([]uverbs.Completion, c.batch)}
	if err := g.prepare(); err != nil {
		h.Close()
		return nil, nil, err
	}
	return g, h.adapter(g.qp, c.work), nil
}

// prepare makes the QP and the batch.
func (g *goverbs) prepare() (err error) {
	config := uverbs.QPConfig{SendDepth: depth, RecvDepth: depth, SendSGEs: 1, RecvSGEs: 1, MaxInline: messageSize, SingleOwner: g.singleOwner}
	local := g.mr.Slice(0, messageSize)
	var send uverbs.SendWR
	switch g.work {
	case write:
		send = uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: remote}
	case inlineWrite:
		send = uverbs.SendWR{Op: uverbs.OpWrite, Inline: local.Bytes(), Remote: remote}
	case fetchAdd:
		send = uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: g.mr.Slice(0, wordSize), Remote: remote, Value: addend}
	case datagram:
		config.Type = uverbs.UD
		send = uverbs.SendWR{Op: uverbs.OpSend, Local: local, To: uverbs.Destination{QP: remoteQP, QKey: remoteQKey}}
		send.To.AH, err = g.pd.NewAH(uverbs.Path{LID: remoteLID})
	case xrcWrite:
		config.Type, config.RecvDepth, config.RecvSGEs = uverbs.XRCSend, 0, 0
		send = uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: remote, SRQ: remoteSRQ}
	case dcWrite:
		config.Type, config.RecvDepth, config.RecvSGEs = uverbs.DCInitiator, 0, 0
		send = uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: remote, To: uverbs.Destination{QP: remoteQP, DCKey: remoteDCKey}}
		send.To.AH, err = g.pd.NewAH(uverbs.Path{LID: remoteLID})
	case sharedRecv:
		g.srq, err = g.pd.NewSRQ(uverbs.SRQConfig{Depth: depth, SGEs: 1, SingleOwner: g.singleOwner})
		config.SRQ, config.RecvDepth, config.RecvSGEs = g.srq, 0, 0
	}
	if err != nil {
		return err
	}
	if g.work.receives() {
		g.recvs = slices.Repeat([]uverbs.RecvWR{{Local: local}}, g.batch)
	} else {
		g.sends = slices.Repeat([]uverbs.SendWR{send}, g.batch)
	}
	g.qp, err = g.connect(config)
	return err
}

func (g *goverbs) Number(firstID uint64) {
	g.firstID = firstID
	for i := range g.sends {
		g.sends[i].ID = firstID + uint64(i)
	}
	for i := range g.recvs {
		g.recvs[i].ID = firstID + uint64(i)
	}
}

func (g *goverbs) Post() (time.Duration, bool) {
	fill := [...]func() error{reused: g.postReused, literal: g.postLiterals, typed: g.postTyped}[g.style]
	start := sidebyside.Now()
	err := fill()
	return sidebyside.Now() - start, err == nil
}

func (g *goverbs) postReused() (err error) {
	qp, srq, sends, recvs := g.qp, g.srq, g.sends, g.recvs
	switch g.work {
	case recv:
		for n := 0; n < depth && err == nil; n += len(recvs) {
			_, err = qp.PostRecv(recvs...)
		}
	case sharedRecv:
		for n := 0; n < depth && err == nil; n += len(recvs) {
			_, err = srq.PostRecv(recvs...)
		}
	default:
		for n := 0; n < depth && err == nil; n += len(sends) {
			_, err = qp.PostSend(sends...)
		}
	}
	return err
}

func (g *goverbs) postLiterals() (err error) {
	qp, sends, recvs, firstID := g.qp, g.sends, g.recvs, g.firstID
	if g.work == recv {
		local := recvs[0].Local
		for n := 0; n < depth && err == nil; n += len(recvs) {
			for i := range recvs {
				recvs[i] = uverbs.RecvWR{ID: firstID + uint64(i), Local: local}
			}
			_, err = qp.PostRecv(recvs...)
		}
		return err
	}
	local, inline := sends[0].Local, sends[0].Inline
	for n := 0; n < depth && err == nil; n += len(sends) {
		for i := range sends {
			sends[i] = uverbs.SendWR{ID: firstID + uint64(i), Op: uverbs.OpWrite, Local: local, Inline: inline, Remote: remote}
		}
		_, err = qp.PostSend(sends...)
	}
	return err
}

func (g *goverbs) postTyped() (err error) {
	qp, id := g.qp, g.firstID
	switch g.work {
	case write:
		local := g.sends[0].Local
		for n := 0; n < depth && err == nil; n++ {
			err = qp.Write(id, local, remote)
		}
	case inlineWrite:
		data := g.sends[0].Inline
		for n := 0; n < depth && err == nil; n++ {
			err = qp.WriteInline(id, data, remote)
		}
	default:
		local := g.recvs[0].Local
		for n := 0; n < depth && err == nil; n++ {
			err = qp.Recv(id, local)
		}
	}
	return err
}

func (g *goverbs) Poll() (time.Duration, bool) {
	if g.timestamps {
		return g.pollTimestamps()
	}
	cq, wcs, firstID := g.cq, g.wcs, g.firstID
	start := sidebyside.Now()
	for n := 0; n < depth; n += len(wcs) {
		if found, err := cq.Poll(wcs); err != nil || found != len(wcs) {
			return 0, false
		}
		for i := range wcs {
			if wcs[i].Status != uverbs.StatusSuccess || wcs[i].ID != firstID+uint64(i) {
				return 0, false
			}
		}
	}
	return sidebyside.Now() - start, true
}

func (g *goverbs) pollTimestamps() (time.Duration, bool) {
	cq, wcs, firstID := g.cq, g.wcs, g.firstID
	start := sidebyside.Now()
	for n := 0; n < depth; n += len(wcs) {
		if found, err := cq.Poll(wcs); err != nil || found != len(wcs) {
			return 0, false
		}
		for i := range wcs {
			if wcs[i].Status != uverbs.StatusSuccess || wcs[i].ID != firstID+uint64(i) || wcs[i].Timestamp != timestamp {
				return 0, false
			}
		}
	}
	return sidebyside.Now() - start, true
}
