package main

import (
	"context"
	"fmt"
	"io"
	"log"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// listenAndEcho answers lookups and probes at address, until ctx ends.
func listenAndEcho(ctx context.Context, address string, out io.Writer) error {
	ud, err := cm.ListenUD(address, cm.Options{})
	if err != nil {
		return err
	}
	defer ud.Close()
	qp, err := ud.NewQP(nil, uverbs.QPConfig{})
	if err != nil {
		return err
	}
	probes, err := newInbox(qp)
	if err != nil {
		return err
	}
	defer probes.Close()
	fmt.Fprintln(out, "listening at", ud.LocalAddr())

	serving, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() { fail(answerLookups(serving, ud)) }()
	fail(echo(serving, probes))
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(serving)
}

func answerLookups(ctx context.Context, ud *cm.UDConn) error {
	for {
		lookup, err := ud.Next(ctx)
		if err != nil {
			return err
		}
		if err := lookup.Accept(nil); err != nil {
			log.Print(err)
		}
	}
}

// echo sends each probe back, and ignores other datagrams.
func echo(ctx context.Context, probes *inbox) error {
	replies := replier{qp: probes.qp}
	defer replies.Close()
	for {
		wc, err := probes.qp.RecvCQ().Next(ctx)
		if err != nil {
			return err
		}
		if wc.Len == uverbs.GRHLen+probeSize {
			// One sender that cannot be reached is no reason to fail the others.
			if err := replies.reply(wc, probes.datagram(wc)); err != nil {
				log.Print(err)
			}
		}
		if err := probes.post(wc.ID); err != nil {
			return err
		}
	}
}

// A replier keeps the address handle of the last sender, since making one takes
// longer than the round trip that is being measured.
type replier struct {
	qp   *uverbs.QP
	path uverbs.Path
	ah   *uverbs.AH
}

func (r *replier) reply(wc uverbs.Completion, datagram []byte) error {
	path, err := r.qp.ReplyPath(wc, datagram)
	if err != nil {
		return err
	}
	if r.ah == nil || path != r.path {
		ah, err := r.qp.PD().NewAH(path)
		if err != nil {
			return err
		}
		_ = r.Close()
		r.path, r.ah = path, ah
	}
	_, err = r.qp.PostSend(uverbs.SendWR{
		Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: datagram[uverbs.GRHLen:],
		To: uverbs.Destination{AH: r.ah, QP: wc.SourceQP, QKey: r.qp.Config().QKey},
	})
	return err
}

func (r *replier) Close() error {
	if r.ah == nil {
		return nil
	}
	return r.ah.Close()
}
