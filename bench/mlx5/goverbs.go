//go:build linux && cgo

package main

import (
	"errors"
	"time"

	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
	_ "github.com/goverbs/goverbs/provider/mlx5"
	"github.com/goverbs/goverbs/uverbs"
)

var remote = uverbs.Remote{Addr: remoteAddr, Len: messageSize, Key: remoteKey, Access: uverbs.RemoteWrite}

// host is an open device with a CQ, and a region that holds one message.
type host struct {
	plain *plainmlx5.Device
	dev   *uverbs.Device
	pd    *uverbs.PD
	mr    *uverbs.MR
	cq    *uverbs.CQ
}

func openHost(singleOwner bool) (h *host, err error) {
	h = &host{plain: plainmlx5.New()}
	defer h.plain.Close()
	if h.dev, err = uverbs.Open(h.plain.Name()); err != nil {
		return nil, err
	}
	if h.pd, err = h.dev.NewPD(); err == nil {
		h.mr, err = h.pd.Alloc(messageSize, uverbs.LocalWrite)
	}
	if err == nil {
		h.cq, err = h.dev.NewCQ(uverbs.CQConfig{Depth: depth, SingleOwner: singleOwner})
	}
	if err != nil {
		return nil, errors.Join(err, h.dev.Close())
	}
	return h, nil
}

func (h *host) close() { _ = h.dev.Close() }

// connect makes a QP on the host's CQ that is ready to send.
func (h *host) connect(config uverbs.QPConfig) (*uverbs.QP, error) {
	config.SendCQ = h.cq
	qp, err := h.pd.NewQP(config)
	if err != nil {
		return nil, err
	}
	return qp, qp.Connect(uverbs.Endpoint{QP: qp.Number(), LID: 1})
}

func (h *host) adapter(qp *uverbs.QP, w work) *adapter {
	// Package plainmlx5 gives a region the same local and remote key.
	return newAdapter(h.plain.QP(uint32(qp.Number())), w, h.mr.Bytes(), uint32(h.mr.Remote().Key))
}

// goverbs uses the public API, as a program would.
type goverbs struct {
	*host
	qp       *uverbs.QP
	firstID  uint64
	literals bool
	// Either sends or recvs has a batch.
	sends []uverbs.SendWR
	recvs []uverbs.RecvWR
	wcs   []uverbs.Completion
}

func openGoverbs(c benchCase) (*goverbs, *adapter, error) {
	h, err := openHost(c.singleOwner)
	if err != nil {
		return nil, nil, err
	}
	g := &goverbs{host: h, literals: c.literals, wcs: make([]uverbs.Completion, c.batch)}
	if g.qp, err = h.connect(uverbs.QPConfig{
		SendDepth: depth, RecvDepth: depth, SendSGEs: 1, RecvSGEs: 1, MaxInline: messageSize, SingleOwner: c.singleOwner,
	}); err != nil {
		h.close()
		return nil, nil, err
	}
	for range c.batch {
		switch local := h.mr.Slice(0, messageSize); c.work {
		case write:
			g.sends = append(g.sends, uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: remote})
		case inlineWrite:
			g.sends = append(g.sends, uverbs.SendWR{Op: uverbs.OpWrite, Inline: local.Bytes(), Remote: remote})
		case recv:
			g.recvs = append(g.recvs, uverbs.RecvWR{Local: local})
		}
	}
	return g, h.adapter(g.qp, c.work), nil
}

func (g *goverbs) number(firstID uint64) {
	g.firstID = firstID
	for i := range g.sends {
		g.sends[i].ID = firstID + uint64(i)
	}
	for i := range g.recvs {
		g.recvs[i].ID = firstID + uint64(i)
	}
}

func (*goverbs) idle() time.Duration { return timeNothing() }

func (g *goverbs) post() (time.Duration, bool) {
	qp, sends, recvs := g.qp, g.sends, g.recvs
	if g.literals && sends != nil {
		return g.postLiterals()
	}
	start := now()
	if recvs != nil {
		for n := 0; n < depth; n += len(recvs) {
			if _, err := qp.PostRecv(recvs...); err != nil {
				return 0, false
			}
		}
	} else {
		for n := 0; n < depth; n += len(sends) {
			if _, err := qp.PostSend(sends...); err != nil {
				return 0, false
			}
		}
	}
	return now() - start, true
}

func (g *goverbs) postLiterals() (time.Duration, bool) {
	qp, sends, local, inline := g.qp, g.sends, g.sends[0].Local, g.sends[0].Inline
	start := now()
	for n := 0; n < depth; n += len(sends) {
		for i := range sends {
			sends[i] = uverbs.SendWR{ID: g.firstID + uint64(i), Op: uverbs.OpWrite, Local: local, Inline: inline, Remote: remote}
		}
		if _, err := qp.PostSend(sends...); err != nil {
			return 0, false
		}
	}
	return now() - start, true
}

func (g *goverbs) poll() (time.Duration, bool) {
	cq, wcs, firstID := g.cq, g.wcs, g.firstID
	start := now()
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
	return now() - start, true
}
