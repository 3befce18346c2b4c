package main

import (
	"context"
	"errors"
	"log"
	"sync"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// serveAll serves the listener's clients until ctx ends.
func (t *table) serveAll(ctx context.Context, listener *cm.Listener) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		clients.Go(func() {
			err := t.accept(ctx, request)
			if ctx.Err() == nil && !errors.Is(err, cm.ErrDisconnected) {
				log.Printf("%v: %v", request.RemoteAddr(), err)
			}
		})
	}
}

func (t *table) accept(ctx context.Context, request *cm.Request) error {
	conn, err := request.Accept(ctx, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	return t.serve(ctx, conn.QP())
}

// serve serves one client on a connected QP. Its first message says where the
// table is, and each later one answers a put: it is empty, or the reason for a
// refusal. Gets never reach this code; the adapter serves them.
func (t *table) serve(ctx context.Context, qp *uverbs.QP) error {
	shared, err := qp.PD().Register(t.memory, uverbs.RemoteRead)
	if err != nil {
		return err
	}
	defer shared.Close()
	link, err := newLink(qp)
	if err != nil {
		return err
	}
	defer link.Close()

	message, err := shared.Remote().MarshalBinary()
	if err != nil {
		return err
	}
	for {
		if err := link.send(message); err != nil {
			return err
		}
		request, err := link.receive(ctx)
		if err != nil {
			return err
		}
		message = nil
		if err := t.put(request); err != nil {
			message = []byte(err.Error())
		}
	}
}
