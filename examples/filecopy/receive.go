package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

var errChecksum = errors.New("the data does not match its checksum")

// A receiver takes one file from one sender.
type receiver struct {
	qp       *uverbs.QP
	requests *inbox
	chunks   pool
}

// receive accepts a request, stores its file in dir, and returns the file's name.
func receive(ctx context.Context, request *cm.Request, dir *os.Root) (name string, err error) {
	defer request.Close()
	var r receiver
	if r.qp, err = request.NewQP(nil, options.QP); err != nil {
		return "", err
	}
	if r.chunks, err = newPool(r.qp.PD(), bufferSize, uverbs.RemoteWrite); err != nil {
		return "", err
	}
	defer r.chunks.Close()
	if r.requests, err = newInbox(r.qp); err != nil {
		return "", err
	}
	defer r.requests.Close()
	where, err := r.chunks.Remote().MarshalBinary()
	if err != nil {
		return "", err
	}
	conn, err := request.Accept(ctx, where)
	if err != nil {
		return "", err
	}
	defer conn.Close()

	if _, name, err = r.requests.next(ctx); err != nil {
		return "", err
	}
	err = store(dir, name, func(file io.Writer) error { return r.copyTo(ctx, file) })

	// Closing now could lose the last answer, so leave it to the sender to hang up.
	if r.answer(ctx, err) == nil {
		select {
		case <-conn.Done():
		case <-ctx.Done():
		case <-time.After(patience):
		}
	}
	return name, err
}

// copyTo answers the name and each chunk, and checks the sum that follows them.
func (r *receiver) copyTo(ctx context.Context, file io.Writer) error {
	sum := sha256.New()
	for slot := 0; ; slot = (slot + 1) % buffers {
		if err := r.answer(ctx, nil); err != nil {
			return err
		}
		wc, message, err := r.requests.next(ctx)
		switch {
		case err != nil:
			return err
		case wc.Op == uverbs.OpRecv && message == string(sum.Sum(nil)):
			return nil
		case wc.Op == uverbs.OpRecv:
			return errChecksum
		case wc.Len > bufferSize:
			return fmt.Errorf("a chunk has at most %d bytes, not %d", bufferSize, wc.Len)
		}
		if _, err := io.MultiWriter(file, sum).Write(r.chunks.buffers[slot].Bytes()[:wc.Len]); err != nil {
			return err
		}
	}
}

// answer tells the sender the outcome of its oldest request.
func (r *receiver) answer(ctx context.Context, outcome error) error {
	var message []byte
	if outcome != nil {
		message = []byte(outcome.Error())
		message = message[:min(len(message), maxMessage)]
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := r.qp.WaitRoom(ctx); err != nil {
		return err
	}
	_, err := r.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: message})
	return err
}
