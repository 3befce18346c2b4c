package main

import (
	"bytes"
	"context"
	"errors"

	"github.com/goverbs/goverbs/uverbs"
)

// A link carries small messages over a QP, with the two ends taking turns. The QP
// has one CQ, and takes slotSize bytes inline.
type link struct {
	qp    *uverbs.QP
	inbox *uverbs.MR
}

func newLink(qp *uverbs.QP) (*link, error) {
	inbox, err := qp.PD().Alloc(slotSize, uverbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	l := &link{qp: qp, inbox: inbox}
	if err := l.expect(); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *link) Close() error { return l.inbox.Close() }

func (l *link) expect() error { return l.qp.Recv(0, l.inbox.All()) }

// send does not wait. If it fails on the way, receive says so.
func (l *link) send(message []byte) error {
	_, err := l.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: message})
	return err
}

func (l *link) receive(ctx context.Context) ([]byte, error) {
	wc, err := l.qp.RecvCQ().Next(ctx)
	if err != nil {
		return nil, err
	}
	message := bytes.Clone(l.inbox.Bytes()[:wc.Len])
	return message, l.expect()
}
