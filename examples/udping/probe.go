package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// A probe is its number, in this many bytes.
const probeSize = 8

var errLost = errors.New("no answer in time")

// A prober has one probe on its way at a time, on a QP with one CQ.
type prober struct {
	answers *inbox
	to      uverbs.Destination
	number  uint64
}

// withProber runs do with a prober of the listener at address.
func withProber(ctx context.Context, address string, do func(*prober) error) error {
	ud, err := cm.DialUD(ctx, address, cm.Options{})
	if err != nil {
		return err
	}
	defer ud.Close()
	dev, err := ud.Device()
	if err != nil {
		return err
	}
	cq, err := dev.NewCQ(uverbs.CQConfig{Clock: dev.Clock()})
	if err != nil {
		return err
	}
	defer cq.Close()
	qp, err := ud.NewQP(nil, uverbs.QPConfig{SendCQ: cq})
	if err != nil {
		return err
	}
	answers, err := newInbox(qp)
	if err != nil {
		return err
	}
	defer answers.Close()
	to, _, err := ud.Lookup(ctx, address, nil)
	if err != nil {
		return err
	}
	defer to.AH.Close()
	return do(&prober{answers: answers, to: to})
}

func (p *prober) clock() uverbs.Clock { return p.answers.qp.SendCQ().Config().Clock }

// probe returns the time of one round trip, or errLost.
func (p *prober) probe(ctx context.Context, timeout time.Duration) (time.Duration, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errLost)
	defer cancel()
	qp, cq := p.answers.qp, p.answers.qp.SendCQ()
	p.number++
	payload := binary.BigEndian.AppendUint64(nil, p.number)

	posted := time.Now()
	if _, err := qp.PostSend(uverbs.SendWR{ID: p.number, Op: uverbs.OpSend, Inline: payload, To: p.to}); err != nil {
		return 0, err
	}
	// What is left of earlier probes, and whatever strangers send, is passed over.
	var sent, answered time.Time
	for sent.IsZero() || answered.IsZero() {
		wc, err := cq.Next(ctx)
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			return 0, context.Cause(ctx)
		case err != nil:
			return 0, err
		case wc.Op == uverbs.OpSend && wc.ID == p.number:
			sent = p.when(wc, posted)
		case wc.Op == uverbs.OpRecv:
			if bytes.Equal(p.answers.datagram(wc)[uverbs.GRHLen:], payload) {
				answered = p.when(wc, time.Now())
			}
			if err := p.answers.post(wc.ID); err != nil {
				return 0, err
			}
		}
	}
	return answered.Sub(sent), nil
}

// when returns the adapter's time for a completion if it has a clock, or else the host's.
func (p *prober) when(wc uverbs.Completion, host time.Time) time.Time {
	if p.clock() == uverbs.NoClock {
		return host
	}
	return p.answers.qp.SendCQ().Time(wc.Timestamp)
}
