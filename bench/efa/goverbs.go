//go:build linux && cgo

package main

import (
	"errors"
	"slices"
	"time"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/internal/sim/plainefa"
	_ "github.com/goverbs/goverbs/provider/efa"
	"github.com/goverbs/goverbs/uverbs"
)

// goverbs uses the public API, as a program would.
type goverbs struct {
	dev     *uverbs.Device
	cq      *uverbs.CQ
	qp      *uverbs.QP
	firstID uint64
	// Either sends or recvs has a batch.
	sends []uverbs.SendWR
	recvs []uverbs.RecvWR
	wcs   []uverbs.Completion
}

func (g *goverbs) open(c benchCase) (a *adapter, err error) {
	plain := plainefa.New(cqRings)
	defer plain.Close()
	if g.dev, err = uverbs.Open(plain.Name()); err != nil {
		return nil, err
	}
	mr, err := g.prepare(c)
	if err != nil {
		return nil, errors.Join(err, g.dev.Close())
	}
	// Package plainefa gives a region the same local and remote key.
	return newAdapter(plain.QP(uint32(g.qp.Number())), c.work, mr.Bytes(), uint32(mr.Remote().Key)), nil
}

// prepare makes the queues and the batch, and returns the region that holds the message.
func (g *goverbs) prepare(c benchCase) (*uverbs.MR, error) {
	pd, err := g.dev.NewPD()
	if err != nil {
		return nil, err
	}
	mr, errMR := pd.Alloc(messageSize, uverbs.LocalWrite)
	ah, errAH := pd.NewAH(uverbs.Path{GID: uverbs.GID{0: 0xfe, 1: 0x80, 15: handle}})
	g.cq, err = g.dev.NewCQ(uverbs.CQConfig{Depth: depth, SingleOwner: c.singleOwner})
	if err := errors.Join(errMR, errAH, err); err != nil {
		return nil, err
	}
	config := uverbs.QPConfig{
		Type: uverbs.SRD, SendCQ: g.cq, SendDepth: depth, RecvDepth: depth, SendSGEs: 1, RecvSGEs: 1, MaxInline: messageSize, SingleOwner: c.singleOwner,
	}
	remote := uverbs.Remote{Addr: remoteAddr, Len: messageSize, Key: remoteKey, Access: uverbs.RemoteRead | uverbs.RemoteWrite}
	wr := uverbs.SendWR{Op: uverbs.OpSend, Local: mr.All(), To: uverbs.Destination{AH: ah, QP: remoteQP, QKey: remoteQKey}}
	switch c.work {
	case inlineSend:
		wr.Local, wr.Inline = uverbs.Slice{}, mr.Bytes()
	case read:
		wr.Op, wr.Remote = uverbs.OpRead, remote
	case write:
		wr.Op, wr.Remote = uverbs.OpWrite, remote
	case udSend:
		config.Type = uverbs.UD
	default:
	}
	if g.wcs = make([]uverbs.Completion, c.batch); c.work == recv {
		g.recvs = slices.Repeat([]uverbs.RecvWR{{Local: mr.All()}}, c.batch)
	} else {
		g.sends = slices.Repeat([]uverbs.SendWR{wr}, c.batch)
	}
	if g.qp, err = pd.NewQP(config); err != nil {
		return nil, err
	}
	return mr, g.qp.Activate()
}

func (g *goverbs) Close()            { _ = g.dev.Close() }
func (*goverbs) Idle() time.Duration { return sidebyside.TimeNothing() }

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
	var err error
	qp, sends, recvs := g.qp, g.sends, g.recvs
	start := sidebyside.Now()
	switch len(recvs) {
	case 0:
		for n := 0; n < depth && err == nil; n += len(sends) {
			_, err = qp.PostSend(sends...)
		}
	case 1:
		for n := 0; n < depth && err == nil; n++ {
			err = qp.Recv(recvs[0].ID, recvs[0].Local)
		}
	default:
		for n := 0; n < depth && err == nil; n += len(recvs) {
			_, err = qp.PostRecv(recvs...)
		}
	}
	return sidebyside.Now() - start, err == nil
}

func (g *goverbs) Poll() (time.Duration, bool) {
	cq, wcs, firstID, shuffle := g.cq, g.wcs, g.firstID, shuffle%len(g.wcs)
	start := sidebyside.Now()
	for n := 0; n < depth; n += len(wcs) {
		if found, err := cq.Poll(wcs); err != nil || found != len(wcs) {
			return 0, false
		}
		for i := range wcs {
			if wc := &wcs[i]; wc.Status != uverbs.StatusSuccess || wc.ID != firstID+uint64(i^shuffle) || wc.Len != messageSize {
				return 0, false
			}
		}
	}
	return sidebyside.Now() - start, true
}
